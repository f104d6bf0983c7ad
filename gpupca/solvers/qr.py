"""The QR solver, which never squares the data: an R factor built block by block, then its SVD."""

import numpy as np
from scipy.linalg import lapack

from gpupca.backends import HOST, Array, Backend, HostArray, MatmulPrecision
from gpupca.backends.base import column_norms, fits, norm
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, overflow
from gpupca.model.fitted import Model, count_to_keep
from gpupca.moments.moments import ColumnStats, Moments, along
from gpupca.moments.r_factor import RFactor, update_factor
from gpupca.solvers.accuracy import singular_values
from gpupca.solvers.gram import Standardised, centred, mean_direction
from gpupca.solvers.step import Scan

QR_ERROR = 16  # in eps * sqrt(rows). Repeated rows round alike, and reached 9.
SVD_ERROR, SVD_ERROR_PER_ROOT_COLUMN = 16, 4  # in eps of the largest value. Wide rows add sqrt(p).
# Under this fraction of the largest value, an ordinary SVD loses digits that the R factor holds.
SMALL_FOR_SVD = 1e-9
DENSE_COPIES = 8  # of wide rows, held while their own R factor is solved
# Correcting the vectors of a wide Jacobi SVD. A round gains about 16 orders of magnitude.
CORRECTIONS = 6
FAR_LARGER = 1e3  # A value nearer than this changes no score's variance by leaking into a vector.
LARGEST_CORRECTION = 1e-10  # A larger correction would spoil the vectors' orthogonality.


def fit_qr(scan: Scan, options: Options) -> Model:
    matrix = scan.matrix
    if matrix.rows < matrix.width and not matrix.is_small:
        return _fit_wide(scan, options)
    scan.n_passes += 1
    return solve_r_factor(RFactor.of(matrix), options, matrix)


def solve_r_factor(factor: RFactor, options: Options, matrix: Matrix | None = None) -> Model:
    backend, columns = factor.backend, factor.columns(options)
    _require_finite(columns, matrix)
    root = factor.root(options.center)
    root = root / backend.asarray(columns.scale) if options.standardize else root
    return _solve_root(backend, root, columns, options, _qr_error(columns), "qr")


def solve_graded_moments(moments: Moments, columns: ColumnStats, options: Options) -> Model:
    """Solve moments through a root of their correlations, which keeps small columns' digits."""
    backend, norms = moments.backend, columns.fitted_norms
    sizes = backend.asarray(np.where(norms > 0, norms, 1.0) * columns.scale)
    values, vectors = backend.eigh(moments.scatter(options.center) / sizes / sizes[:, None])
    roots = backend.asarray(singular_values(values))
    root = vectors.T * roots[:, None] * backend.asarray(norms)
    error = 2 * np.sqrt(moments.bound.unit * (2 * moments.bound.column_factor + 4 * values[0]))
    return _solve_root(backend, root, columns, options, error, "covariance")


def has_small_columns(columns: ColumnStats, values: HostArray, kept: int, ratio: float) -> bool:
    """Tell whether a kept component and a resolved column are under `ratio` of the largest."""
    last = values[: min(kept, columns.rank_bound)].min(initial=np.inf)
    limit = ratio * values.max(initial=0)
    return bool(last < limit and columns.least_resolved < limit)


def _solve_root(
    backend: Backend, root: Array, columns: ColumnStats, options: Options, error: float, solver: str
) -> Model:
    """Solve a matrix that has the rows' SVD, and whose columns have this relative `error`."""
    missing = options.most_components(columns.weight, columns.count, columns.width) - root.shape[0]
    if missing > 0:
        root = backend.xp.concat([root, backend.zeros((missing, columns.width))])
    values, vectors = backend.svd(root)
    kept, of_whole = count_to_keep(values, columns, options), _svd_error(columns, values)
    if has_small_columns(columns, values, kept, SMALL_FOR_SVD):
        (values, vectors), of_whole = graded_svd(HOST.asarray(root)), 0.0
    return _model(columns, HOST.asarray(vectors[:, :kept]).T, values, error, of_whole, solver)


def _fit_wide(scan: Scan, options: Options) -> Model:
    """Fit wide rows by the R factor of their transpose, which gives the left singular vectors."""
    matrix = scan.matrix
    scan.n_passes += 2
    f64, slices = matrix.backend.f64, matrix.dense_blocks(transposed=True)
    columns = _wide_columns(matrix, options, slices)
    _require_finite(columns, matrix)
    fitted, direction = Standardised(scan, columns), mean_direction(matrix)
    factor, centre, scale = None, f64.asarray(columns.centre), f64.asarray(columns.scale)
    for part in slices:
        block = matrix.weighted_block(slice(0, matrix.rows), centre[part], part) / scale[part]
        block = centred(block, direction) if options.center else block
        factor = update_factor(f64, factor, block.T)
    values, left = f64.svd(factor)
    kept = count_to_keep(values, columns, options)
    # The transpose's factor mixes small columns with large ones, and the rows' own does not.
    is_graded = has_small_columns(columns, values, kept, SMALL_FOR_SVD)
    if is_graded and fits(f64, DENSE_COPIES * matrix.rows * matrix.width):
        scan.n_passes += 1
        return solve_r_factor(RFactor.of(matrix), options, matrix)
    components = fitted.components(left, kept)
    errors = _qr_error(columns), _svd_error(columns, values)
    return _model(columns, components, values, *errors, "qr")


def _wide_columns(matrix: Matrix, options: Options, slices: list[slice]) -> ColumnStats:
    """Find the means and norms from whole columns, with no square that could overflow or vanish."""
    f64 = matrix.backend.f64
    direction, rows = mean_direction(matrix), slice(0, matrix.rows)
    weights = matrix.weights
    heaviest = 0 if weights is None else int(weights.backend.xp.argmax(weights.values))
    shift = matrix.block(slice(heaviest, heaviest + 1), MatmulPrecision.FLOAT64)[0, :]
    offsets, norms = [], []
    for part in slices:
        block = matrix.weighted_block(rows, shift[part], part)
        offsets.append(f64.to_host(direction @ block / matrix.weight**0.5))
        norms.append(column_norms(centred(block, direction)))
    totals = matrix.weight, matrix.count, matrix.precision
    offset = np.concatenate(offsets)
    return ColumnStats.of(f64.to_host(shift), offset, np.concatenate(norms), *totals, options)


def _require_finite(columns: ColumnStats, matrix: Matrix | None) -> None:
    if not np.isfinite(columns.fitted_norms).all():
        if matrix is not None:
            matrix.check_finite()
        raise overflow("The variances", "float64")


def _qr_error(columns: ColumnStats) -> float:
    return float(QR_ERROR * np.sqrt(columns.count) * FLOAT64.eps)


def _svd_error(columns: ColumnStats, values: HostArray) -> float:
    is_wide = columns.count < columns.width
    growth = max(SVD_ERROR, SVD_ERROR_PER_ROOT_COLUMN * np.sqrt(columns.width) * is_wide)
    return float(growth * FLOAT64.eps * values[0])


def _model(
    columns: ColumnStats,
    components: Array,
    values: HostArray,
    of_columns: float,
    of_whole: float,
    solver: str,
) -> Model:
    """Make the model. A value errs by `of_columns` times its columns' norm, plus `of_whole`."""
    resolution = along(components, of_columns * columns.fitted_norms) + of_whole
    dropped_norm = norm(values[components.shape[0] :])
    return Model.of(columns, components, values, resolution, dropped_norm, solver)


def graded_svd(matrix: HostArray) -> tuple[HostArray, HostArray]:
    """Return the singular values, each as accurate as its own columns, and the right vectors.

    The method is LAPACK's preconditioned Jacobi method (Drmač and Veselić 2008).
    """
    is_wide = matrix.shape[0] < matrix.shape[1]
    # The options ask for pivoting of rows and columns, for one side's vectors, and for all values.
    values, left, right, work, _, _ = lapack.dgejsv(
        matrix.T if is_wide else matrix,
        joba=2,
        jobu=0 if is_wide else 3,
        jobv=3 if is_wide else 0,
        jobr=0,
        jobt=0,
        jobp=0,
    )
    values = values * (work[0] / work[1])
    return values, _uncorrelated(matrix, values, left) if is_wide else right


def _uncorrelated(matrix: HostArray, values: HostArray, vectors: HostArray) -> HostArray:
    """Remove what leaked into each vector from those of far larger values: it swamps the scores."""
    divisors = np.where(values > 0, values, np.inf)
    is_far_larger = values[:, None] > FAR_LARGER * values
    for _ in range(CORRECTIONS):
        scores = matrix @ vectors
        leaks = (scores / divisors).T @ scores / divisors[:, None]
        # The leak into a value that is almost 0 may be infinite, so a mask must not multiply it.
        is_usable = is_far_larger & (abs(leaks) < LARGEST_CORRECTION)
        vectors = vectors - vectors @ np.where(is_usable, leaks, 0.0)
    return vectors
