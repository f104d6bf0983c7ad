"""Square matrices that a caller computed: their checks, their tiles, and `double_center`."""

from math import frexp, hypot, ldexp, sqrt
from typing import Any

import array_api_extra as xpx
import numpy as np

from gpupca.backends import Array, Backend, HostArray, MatmulPrecision
from gpupca.backends.base import norm, require
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix
from gpupca.data.precision import PRECISIONS, Precision, overflow
from gpupca.moments.moments import double_centred
from gpupca.pairwise.pairs import KeptRows
from gpupca.pairwise.tiles import Tiles

SINGLE_EPS = PRECISIONS["float32"].eps
SYMMETRY = 1e-5  # scikit-learn's relative tolerance
# Distances that were computed by float32 products miss 0 by up to these fractions of the largest:
# upward as the root of a rounded square, and downward as in `1 - cosine`.
LARGEST_DIAGONAL, MOST_NEGATIVE = 0.04, 1e-3


def storage_noise(precision: Precision, size: int) -> float:
    """Return how far rounding its entries can move a matrix's eigenvalues, over its Frobenius norm.

    Independent errors mostly cancel. Those of repeated entries, and of arithmetic, do not.
    """
    independent = 4 * precision.noise_of_mean * precision.eps / sqrt(size)
    return independent + min(precision.eps, SINGLE_EPS)


def _first(backend: Backend, flags: Array, rows: slice, columns: slice) -> tuple[int, int]:
    row, column = np.argwhere(backend.to_host(flags))[0]
    return rows.start + int(row), columns.start + int(column)


def largest_distance(matrix: Matrix) -> float:
    """Return the largest entry, and refuse non-finite or negative ones. Call it in the scope."""
    storage, xp, every = matrix.storage, matrix.storage.xp, slice(0, matrix.width)
    slices, extremes = storage.f64.row_blocks(matrix.rows, matrix.width), [np.zeros(2)]

    def read(rows: slice) -> Array:
        return storage.subtract(matrix.reader.read(rows, every), None, matrix.precision.result)

    for block in map(read, slices):
        extremes.append(storage.to_host(xp.stack([xp.min(block), xp.max(block)])))
    lows, highs = np.array(extremes, np.float64).T
    if not np.isfinite([lows, highs]).all():
        matrix.check_finite()
    least = -max(MOST_NEGATIVE, 8 * matrix.precision.eps) * float(highs.max())
    if lows.min() < least:
        rows = slices[int(np.argmax(lows < least)) - 1]
        place = matrix.place(*_first(storage, read(rows) < least, rows, every))
        raise ValueError(
            f"Negative values in data: {matrix.name} has a negative distance at {place}. "
            "Distances are 0 or more. For similarities, use KernelPCA(kernel='precomputed')."
        )
    return float(highs.max())


def unit_near(size: float) -> float:
    """Return a power of two near `size`. Dividing by it is exact, and keeps squares in range."""
    return ldexp(1.0, max(frexp(size)[1] - 1, -1000))


def distance_tiles(backend: Backend, kept: KeptRows, unit: float, matrix: Matrix | None) -> Tiles:
    """Return `-(D / unit)**2 / 2` with D symmetrised. D is checked if its `matrix` is given."""
    xp, eps = backend.xp, kept.precision.eps

    def tile(rows: slice, columns: slice) -> Array:
        upper = kept.block(backend, rows, columns)
        lower = kept.block(backend, columns, rows).T
        distances = upper * (1 / unit)
        if bool(xp.any(upper != lower)):
            mirrored = lower * (1 / unit)
            gaps, distances = xp.abs(distances - mirrored), (distances + mirrored) / 2
            # Distances that were computed by products carry the rounding of their squares.
            uneven = gaps * distances > 256 * min(eps, SINGLE_EPS)
            uneven &= gaps > max(SYMMETRY, 2 * eps) * distances
            if matrix is not None and bool(xp.any(uneven)):
                raise _asymmetric(matrix, *_first(backend, uneven, rows, columns))
        if matrix is not None and rows == columns:
            far = backend.to_host(xp.linalg.diagonal(distances)) > LARGEST_DIAGONAL
            if far.any():
                row = rows.start + int(far.argmax())
                raise ValueError(
                    f"{matrix.name} is not 0 on its diagonal, at {matrix.place(row, row)}, but a "
                    "point is at distance 0 from itself. For similarities, use "
                    "KernelPCA(kernel='precomputed')."
                )
        distances *= distances
        distances *= -0.5
        return distances

    return Tiles(backend, kept.count, tile)


def _asymmetric(matrix: Matrix, row: int, column: int) -> ValueError:
    return ValueError(
        f"Array must be symmetric, but {matrix.name} differs between {matrix.place(row, column)} "
        f"and {matrix.place(column, row)}. If both are right, pass (X + X.T) / 2."
    )


def kernel_tiles(
    backend: Backend, kept: KeptRows, matrix: Matrix
) -> tuple[Tiles, HostArray, float]:
    """Return the centred kernel, which must be symmetric, and its earlier column means and norm."""
    xp, size = backend.xp, kept.count
    total = peak = 0.0
    of_rows, of_columns = backend.zeros((size,)), backend.zeros((size,))
    for rows in backend.row_blocks(size, size):
        block = kept.block(backend, rows)
        of_rows = xpx.at(of_rows)[rows].set(xp.mean(block, axis=1))
        of_columns += xp.sum(block, axis=0) / size
        total = hypot(total, norm(block))
        peak = max(peak, float(xp.max(xp.abs(block))))
    rest = of_rows - xp.mean(of_rows)
    allowed = max(SYMMETRY, 4 * kept.precision.eps) * peak

    def centred(rows: slice, columns: slice) -> Array:
        return kept.block(backend, rows, columns) - of_columns[columns] - rest[rows][:, None]

    def tile(rows: slice, columns: slice) -> Array:
        upper, lower = centred(rows, columns), centred(columns, rows).T
        gaps = xp.abs(upper - lower)
        if float(xp.max(gaps)) > allowed:
            raise _asymmetric(matrix, *_first(backend, gaps == xp.max(gaps), rows, columns))
        return (upper + lower) / 2

    return Tiles(backend, size, tile), backend.to_host(of_columns), total


def require_square(matrix: Matrix, remedy: str) -> None:
    if matrix.shape != (matrix.width, matrix.width):
        raise ValueError(
            f"{matrix.name} has shape {matrix.shape}, but the array must be 2-dimensional and "
            f"square. {remedy}"
        )


def double_center(M: Any) -> Array:
    """Return `H @ M @ H` for the centring matrix `H = I - 1/n`, without forming H.

    Every row and column of the result sums to 0. It is computed in float64, and returned in the
    library and on the device of M. Gradients pass through it.

    Examples
    --------
    >>> double_center([[1, 2], [3, 40]]).round(9)
    array([[ 9., -9.],
           [-9.,  9.]])
    """
    matrix = as_matrix(M, differentiable=True, name="M")
    require_square(matrix, "To centre the columns of a table, subtract their means.")
    size, f64 = matrix.width, matrix.backend.f64
    require(f64, 3 * size**2, f"Centring a {size:,} x {size:,} matrix", "Pass a smaller one.")
    with matrix.scope():
        values = matrix.block(slice(0, size), MatmulPrecision.FLOAT64)
        direction = f64.zeros((size,)) + size**-0.5
        # Centring removes any constant, and rounds less once a large one has gone.
        centred = double_centred(f64.xp, values - values[0, 0], direction)
        result = matrix.output_backend.asarray(centred, matrix.precision.result)
        if matrix.output_backend.non_finite(result) is not None:
            matrix.check_finite()
            raise overflow("The centred entries", matrix.precision.result)
    return result
