"""The mergeable QR triangle: what moments hold, without squaring the condition number."""

from dataclasses import dataclass, replace

from gpupca.backends import HOST, Array, Backend, HostArray, Products
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import Precision, coarser
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments, typical_row


def extended(backend: Backend, triangle: Array | None, block: Array) -> Array:
    """The triangle of the rows so far and these."""
    # Added one by one to a large triangle, repeated rows would all round the same way.
    if triangle is not None and block.shape[0] > 2 * block.shape[1]:
        block = backend.triangle(block)
    return backend.triangle(block if triangle is None else backend.xp.concat([triangle, block]))


def column_norms(backend: Backend, array: Array) -> HostArray:
    """Safe from overflow and underflow."""
    xp = backend.xp
    largest = xp.max(xp.abs(array), axis=0)
    largest = xp.where(largest > 0, largest, 1.0)
    return backend.to_host(largest * xp.linalg.vector_norm(array / largest, axis=0))


def dense_spans(matrix: Matrix, length: int, width: int) -> list[slice]:
    """Spans short enough to be made dense, in float64."""
    return matrix.backend.f64.spans(length, width, min(length, width))


@dataclass(frozen=True)
class Triangle:
    """The R of `sqrt(weights) * [1 | X - shift]`, in float64 on `backend`.

    Its first row holds the mean, and the rest is the triangle of the centred rows.
    """

    backend: Backend
    precision: Precision
    weight: float
    count: int
    shift: Array
    factor: Array

    @classmethod
    def of(cls, matrix: Matrix) -> "Triangle":
        engine, f64 = matrix.backend.engine(Products.DOUBLE), matrix.backend.f64
        shift = f64.put(typical_row(matrix))
        factor = f64.zeros((1, matrix.width + 1))  # so that even one row leaves a centred part
        for rows in dense_spans(matrix, matrix.rows, matrix.width):
            block = engine.dense(matrix.weighted_block(rows, Products.DOUBLE, shift))
            roots = matrix.root_weights(rows, Products.DOUBLE)
            first = f64.zeros((block.shape[0], 1)) + 1 if roots is None else roots
            factor = extended(f64, factor, f64.xp.concat([first, block], axis=1))
        return cls(f64, matrix.precision, matrix.weight, matrix.count, shift, factor)

    def to(self, backend: Backend) -> "Triangle":
        shift, factor = backend.put(self.shift), backend.put(self.factor)
        return replace(self, backend=backend, shift=shift, factor=factor)

    @property
    def offset(self) -> Array:
        """The mean, less the shift."""
        return self.factor[0, 1:] / self.factor[0, 0]

    def shifted(self, shift: Array) -> Array:
        """The factor for another shift: only its first row changes."""
        xp, corner = self.backend.xp, self.factor[:1, :1]
        top = xp.concat([corner, self.factor[:1, 1:] + corner * (self.shift - shift)], axis=1)
        return xp.concat([top, self.factor[1:, :]])

    def root(self, center: bool) -> Array:
        """A matrix with the singular values and right vectors of the rows."""
        return self.factor[1:, 1:] if center else self.shifted(0 * self.shift)[:, 1:]

    def merge(self, other: "Triangle") -> "Triangle":
        other = other.to(self.backend)
        weight = self.weight + other.weight
        other_offset = other.offset + (other.shift - self.shift)
        shift = self.shift + (self.weight * self.offset + other.weight * other_offset) / weight
        factor = extended(self.backend, self.shifted(shift), other.shifted(shift))
        precision = coarser(self.precision, other.precision)
        return Triangle(self.backend, precision, weight, self.count + other.count, shift, factor)

    def moments(self) -> Moments:
        squares = self.factor.T @ self.factor
        totals = self.precision, self.weight, self.count
        return Moments(self.backend, *totals, self.shift, squares[0, 1:], squares[1:, 1:])

    def columns(self, options: Options) -> Columns:
        shift, offset = HOST.put(self.backend.xp.stack([self.shift, self.offset]))
        norms = column_norms(self.backend, self.root(center=True))
        return Columns.of(shift, offset, norms, self.weight, self.count, self.precision, options)
