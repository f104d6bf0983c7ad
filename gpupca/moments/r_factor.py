"""The R factor of a QR decomposition: a mergeable summary that does not square the data."""

from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray, MatmulPrecision
from gpupca.backends.arithmetic import FLOAT64_BOUND, SMALLEST_NORMAL
from gpupca.backends.base import column_norms, even_slices
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, Precision, coarser
from gpupca.moments.moments import ColumnStats, Moments, median_row, pooled

# By the error estimate, float64 products resolve a variance within half of the contract down to
# this fraction of its columns' variance. The other half is left for factoring them.
LEAST_RESOLVED = FLOAT64_BOUND.column_factor * FLOAT64_BOUND.unit / FLOAT64.rtol
# QR adds each column in one sum, in which repeated rows all round the same way. So a long block is
# factored in leaves (TSQR). Without them, MKL missed the contract by up to 14 times.
LEAF_ROWS, MOST_LEAVES = 512, 32


def update_factor(backend: Backend, factor: Array | None, block: Array) -> Array:
    """Return the R factor of the rows so far together with those of `block`."""
    leaves = even_slices(block.shape[0], min(block.shape[0] // LEAF_ROWS, MOST_LEAVES))
    if len(leaves) > 1 and not backend.has_short_sums:
        block = backend.xp.concat([backend.r_factor(block[leaf, :]) for leaf in leaves])
    # Added one by one to a large triangle, repeated rows would also round alike.
    if factor is not None and block.shape[0] > 2 * block.shape[1]:
        return backend.joint_r_factor(factor, backend.r_factor(block))
    return backend.r_factor(block if factor is None else backend.xp.concat([factor, block]))


@dataclass(frozen=True)
class RFactor:
    """The R of `sqrt(weights) * [1 | X - shift]`, in float64 on `backend`.

    Its first row holds the mean, and the rest is the R factor of the centred rows.
    """

    backend: Backend
    precision: Precision
    weight: float
    count: int
    shift: Array
    factor: Array

    @classmethod
    def of(cls, matrix: Matrix) -> "RFactor":
        f64 = matrix.backend.f64
        shift = f64.asarray(median_row(matrix))
        factor = f64.zeros((1, matrix.width + 1))  # With this, even one row leaves a centred part.
        for rows in matrix.dense_blocks():
            block = matrix.weighted_block(rows, shift)
            roots = matrix.root_weights(rows, MatmulPrecision.FLOAT64)
            first = f64.zeros((block.shape[0], 1)) + 1 if roots is None else roots
            factor = update_factor(f64, factor, f64.xp.concat([first, block], axis=1))
        return cls(f64, matrix.precision, matrix.weight, matrix.count, shift, factor)

    @classmethod
    def of_moments(cls, moments: Moments, matrix: Matrix) -> "RFactor | None":
        """Return the Cholesky factor of the matrix's float64 moments, if it is as good as QR's.

        That holds if the products resolve the variance of every direction. The condition does not
        depend on the columns' units and holds for a sum too, so such factors can be merged.
        """
        backend, xp, sums = moments.backend, moments.backend.xp, moments.sums
        sizes = np.append(moments.weight, moments.on_host.diagonal)
        vanished = sizes < moments.count * SMALLEST_NORMAL["float64"] / FLOAT64_BOUND.unit
        if vanished[0] or not np.isfinite(sizes).all():
            return None
        top = xp.concat([backend.asarray(sizes[:1]), sums])[None, :]
        below = xp.concat([sums[:, None], moments.products], axis=1)

        def factored(added: HostArray) -> Array:
            squares = backend.plus_diagonal(xp.concat([top, below]), backend.asarray(added))
            return backend.cholesky(squares)

        pivots = 1.0 * vanished  # A constant column gets a pivot of 1, which is taken out again.
        if not bool(xp.all(xp.linalg.diagonal(factored(pivots - LEAST_RESOLVED * sizes)) > 0)):
            return None
        if vanished.any() and not _are_constant(matrix, moments.shift, vanished[1:].nonzero()[0]):
            return None
        factor = backend.plus_diagonal(factored(pivots), backend.asarray(-pivots))
        return cls(backend, moments.precision, moments.weight, moments.count, moments.shift, factor)

    def to(self, backend: Backend) -> "RFactor":
        shift, factor = backend.asarray(self.shift), backend.asarray(self.factor)
        return replace(self, backend=backend, shift=shift, factor=factor)

    def part(self, columns: slice) -> "RFactor":
        """Return the R factor of these columns alone."""
        kept = self.backend.xp.concat([self.factor[:, :1], self.factor[:, 1:][:, columns]], axis=1)
        return replace(self, shift=self.shift[columns], factor=self.backend.r_factor(kept))

    def scaled(self, factor: float) -> "RFactor":
        """Return the R factor with every row's weight multiplied by `factor`."""
        return replace(self, weight=self.weight * factor, factor=self.factor * factor**0.5)

    @property
    def offset(self) -> Array:
        """The mean, less the shift. It is 0 if no row has a weight."""
        corner = self.factor[0, 0]
        return self.factor[0, 1:] / self.backend.xp.where(corner == 0, 1.0, corner)

    def shifted(self, shift: Array) -> Array:
        """Return the factor for another shift. Only its first row changes."""
        xp, corner = self.backend.xp, self.factor[:1, :1]
        top = xp.concat([corner, self.factor[:1, 1:] + corner * (self.shift - shift)], axis=1)
        return xp.concat([top, self.factor[1:, :]])

    def root(self, center: bool) -> Array:
        """Return a matrix that has the singular values and right singular vectors of the rows."""
        return self.factor[1:, 1:] if center else self.shifted(0 * self.shift)[:, 1:]

    def merge(self, other: "RFactor") -> "RFactor":
        other = other.to(self.backend)
        weight = self.weight + other.weight
        difference = (other.shift - self.shift) + (other.offset - self.offset)
        shift = self.shift + (self.offset + pooled(self.weight, other.weight, difference)[0])
        factor = self.backend.joint_r_factor(self.shifted(shift), other.shifted(shift))
        precision = coarser(self.precision, other.precision)
        return RFactor(self.backend, precision, weight, self.count + other.count, shift, factor)

    def moments(self) -> Moments:
        squares = self.factor.T @ self.factor
        totals = self.precision, self.weight, self.count
        return Moments(self.backend, *totals, self.shift, squares[0, 1:], squares[1:, 1:])

    def columns(self, options: Options) -> ColumnStats:
        shift, offset = HOST.asarray(self.backend.xp.stack([self.shift, self.offset]))
        norms = column_norms(self.root(center=True))
        return ColumnStats.of(
            shift, offset, norms, self.weight, self.count, self.precision, options
        )


def _are_constant(matrix: Matrix, shift: Array, columns: HostArray) -> bool:
    """Tell whether these columns equal the shift, as opposed to having squares that underflow."""
    f64 = matrix.backend.f64
    blocks = (
        matrix.weighted_block(rows, shift) for rows in f64.row_blocks(matrix.rows, matrix.width)
    )
    return not any(bool(f64.xp.any(f64.take_rows(block.T, columns) != 0)) for block in blocks)
