"""Whitening maps. Each is a diagonal plus a low rank, so wide data needs no p x p matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.backends import HOST, Array, HostArray
from gpupca.backends.base import require
from gpupca.data.matrix import Matrix
from gpupca.model.fitted import Model
from gpupca.model.projection import map_rows, project
from gpupca.passes.blocks import Affine


@dataclass(frozen=True)
class Factored:
    """The p x p matrix `diag(diagonal) + left @ right`."""

    diagonal: HostArray
    left: HostArray
    right: HostArray

    def scaled(self, rows: HostArray, columns: HostArray) -> "Factored":
        diagonal = rows * self.diagonal * columns
        return Factored(diagonal, rows[:, None] * self.left, self.right * columns)

    def transposed(self) -> "Factored":
        return Factored(self.diagonal, self.right.T, self.left.T)

    @cached_property
    def dense(self) -> HostArray:
        size = len(self.diagonal)
        require(HOST, 2 * size**2, "A p x p matrix", "Call transform, which does not form it.")
        return np.asarray(HOST.plus_diagonal(self.left @ self.right, self.diagonal))


def completed(components: HostArray) -> Factored:
    """Return an orthogonal matrix whose first rows are these. A block reflection gives the rest."""
    count, width = components.shape
    outer, cosines, inner = np.linalg.svd(components[:, :count])
    turned = (outer @ inner).T @ components  # This rotation makes the first block symmetric.
    turned[:, :count] += np.eye(count)
    left = np.eye(width, 2 * count)
    left[count:, count:] = -turned[:, count:].T @ (inner.T / (1 + cosines)) @ inner
    return Factored(1.0 * (np.arange(width) >= count), left, np.vstack([components, turned]))


@dataclass(frozen=True, eq=False)
class Whitener:
    model: Model  # It has every component.
    method: str
    shrinkage: float

    @cached_property
    def _floor(self) -> float:
        """The deviation that shrinkage gives a direction in which the rows did not vary."""
        columns = self.model.columns
        fraction = self.shrinkage * self.model.is_signal.any() / (columns.width * columns.divisor)
        return float(np.sqrt(fraction) * columns.total_norm)

    @cached_property
    def _spectrum(self) -> tuple[HostArray, HostArray]:
        """The components that are scaled one by one, and their shrunk deviations."""
        model, floor = self.model, self._floor
        apart = model.is_signal
        if floor:  # Shrinkage amplifies no noise, so even noise is scaled by its own spread.
            apart = apart | (model.deviations > model.columns.precision.rtol**0.5 * floor / 10)
        deviations = np.hypot(np.sqrt(1 - self.shrinkage) * model.deviations[apart], floor)
        return model.components[apart], deviations

    def _powered(self, power: int) -> Factored:
        """Return the map that scales each direction by this power of its deviation, or by 0."""
        components, deviations = self._spectrum
        count, width = components.shape
        gains, rest = deviations**power, self._floor and self._floor**power
        rest = rest if count < width else 0.0
        if self.method == "zca":
            return Factored(np.full(width, rest), components.T * (gains - rest), components)
        if not rest:
            return Factored(np.zeros(width), np.eye(width, count) * gains, components)
        gains = np.append(gains, np.full(width - count, rest))
        return completed(components).scaled(gains, np.ones(width))

    @cached_property
    def _forward(self) -> Factored:
        scale = self.model.columns.scale
        return self._powered(-1).scaled(np.ones_like(scale), 1 / scale)

    @cached_property
    def _backward(self) -> Factored:
        scale = self.model.columns.scale
        return self._powered(1).transposed().scaled(scale, np.ones_like(scale))

    def affine(self, inverse: bool = False) -> Affine:
        def make() -> Affine:
            columns = self.model.columns
            if inverse:
                return Affine.to_rows(self._backward.dense, columns.centre)
            return Affine.about(columns, self._forward.dense, self.model.longest_row)

        return HOST.cached(self, ("affine", inverse), make)

    def apply(self, matrix: Matrix, inverse: bool = False) -> Array:
        factored = self._backward if inverse else self._forward
        if matrix.width <= 4 * len(factored.right):  # The factors would then save little work.
            return project(matrix, self.affine(inverse))
        columns, f64 = self.model.columns, matrix.backend.f64
        factors = factored.diagonal, factored.left, factored.right
        parts = columns.centre, columns.centre_rest, *factors
        with matrix.scope():
            sent = f64.cached(self, inverse, lambda: [f64.asarray(part) for part in parts])
            centre, rest, diagonal, left, right = sent

            def mapped(block: Array) -> Array:
                block = block if inverse else block - rest
                result = block * diagonal + (block @ right.T) @ left.T
                return result + centre if inverse else result

            return map_rows(matrix, mapped, matrix.width, shift=None if inverse else centre)
