"""Mergeable sums of shifted rows and of their products."""

from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends import Array, Backend, HostArray, Products
from gpupca.core.centring import recentring
from gpupca.core.columns import Columns
from gpupca.core.matrix import ALL, Matrix
from gpupca.core.options import Options
from gpupca.core.precision import Precision, coarser

# A mean whose square is within this many variances costs float32 products little accuracy.
SMALL_MEAN = 6.0


def typical_row(matrix: Matrix, products: Products) -> HostArray | None:
    """What to subtract before multiplying, or None where the mean is too small to matter.

    Column medians of a sample are values like the data's own. A mean would turn 0/1 data into
    values that all round the same way.
    """
    if products is Products.HALF:
        return None
    # What the medians miss the mean by is rounded too, so more columns need a larger sample.
    size = min(max(matrix.rows // 32, 15), 255)
    sample, storage, xp = matrix.sample(size | 1), matrix.storage, matrix.storage.xp
    rows = storage.dense(sample.reader.read(slice(0, sample.rows), ALL))
    dtype = "float32" if matrix.precision.is_narrow else "float64"
    if not storage.has_float64 and dtype == "float64":
        storage, xp = storage.wide, storage.wide.xp
    ordered = xp.sort(storage.put(rows, dtype), axis=0)
    quantiles = xp.stack([ordered[sample.rows * sixth // 6, :] for sixth in (1, 3, 5)])
    low, median, high = storage.to_host(quantiles).astype(np.float64)
    variance = np.sum(((high - low) / 2) ** 2)
    if products is Products.SINGLE and median @ median <= SMALL_MEAN * variance:
        return None
    return np.asarray(median)


@dataclass(frozen=True)
class Moments:
    """Weighted sums of `x - shift` and of its outer products, in float64 on `backend`.

    `squares` is p x p, or only its diagonal.
    """

    backend: Backend
    precision: Precision
    weight: float
    count: int
    shift: Array
    sums: Array
    squares: Array

    @classmethod
    def of(cls, matrix: Matrix, products: Products, diagonal: bool = False) -> "Moments":
        """One pass: shift, multiply in `products`, add up in float64."""
        engine, wide = matrix.backend.engine(products), matrix.backend.wide
        typical = typical_row(matrix, products)
        shift = None if typical is None else matrix.vector(typical, products)
        square = engine.column_squares if diagonal else engine.symmetric_product

        def terms(rows: slice) -> list[Array]:
            block = matrix.weighted_block(rows, products, shift)
            roots = matrix.root_weights(rows, products)
            weighted = block if roots is None else engine.scale(block, roots)
            return [engine.column_sums(weighted), square(block)]

        result_rows = 1 if diagonal else matrix.width
        sums, squares = matrix.total(terms, products, result_rows, unchanged=shift is None)
        shift = wide.zeros((matrix.width,)) if typical is None else wide.put(typical)
        return cls(wide, matrix.precision, matrix.weight, matrix.count, shift, sums, squares)

    @property
    def diagonal(self) -> Array:
        squares = self.squares
        return squares if squares.ndim == 1 else self.backend.xp.linalg.diagonal(squares)

    def to(self, backend: Backend) -> "Moments":
        shift, sums, squares = map(backend.put, (self.shift, self.sums, self.squares))
        return replace(self, backend=backend, shift=shift, sums=sums, squares=squares)

    def correction(self, step: Array) -> tuple[Array, Array]:
        """Factors whose product `left.T @ right` is what adding `step` to the rows adds."""
        return recentring(self.backend.xp, self.sums, self.weight, step)

    def step_to_centre(self, center: bool) -> Array:
        return -self.sums / self.weight if center else self.shift

    def scatter(self, center: bool) -> Array:
        """The summed outer products about the mean, or about the origin."""
        left, right = self.correction(self.step_to_centre(center))
        return self.squares + left.T @ right

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows, shifted to their common mean as float64 has it.

        The sums keep what that rounds off, which a running mean would lose.
        """
        xp, other = self.backend.xp, other.to(self.backend)
        weight = self.weight + other.weight
        offset = self.sums + other.sums + other.weight * (other.shift - self.shift)
        shift = self.shift + offset / weight
        steps = self.shift - shift, other.shift - shift
        factors = self.correction(steps[0]), other.correction(steps[1])
        left, right = (xp.concat(pair) for pair in zip(*factors, strict=True))
        squares = xp.sum(left * right, axis=0) if self.squares.ndim == 1 else left.T @ right
        squares += self.squares
        squares += other.squares
        sums = (self.sums + self.weight * steps[0]) + (other.sums + other.weight * steps[1])
        precision = coarser(self.precision, other.precision)
        count = self.count + other.count
        return Moments(self.backend, precision, weight, count, shift, sums, squares)

    def on_host(self) -> tuple[HostArray, HostArray, HostArray]:
        """The shift, the sums and the diagonal."""
        stacked = self.backend.xp.stack([self.shift, self.sums, self.diagonal])
        shift, sums, diagonal = self.backend.to_host(stacked)
        return shift, sums, diagonal

    def columns(self, options: Options) -> Columns:
        shift, sums, diagonal = self.on_host()
        offset = sums / self.weight
        norms = np.sqrt(np.maximum(diagonal - sums * offset, 0))
        return Columns.of(shift + offset, norms, self.weight, self.count, self.precision, options)
