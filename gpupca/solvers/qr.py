"""The QR route, which never squares the data: a triangle built block by block, then its SVD."""

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray, Products
from gpupca.backends.norms import column_norms, norm
from gpupca.backends.passes import Passes
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, overflow
from gpupca.model.counts import count_to_keep
from gpupca.model.fitted import Model
from gpupca.moments.columns import Columns, along
from gpupca.moments.moments import Moments
from gpupca.moments.triangle import Triangle, extended
from gpupca.solvers.eigen.graded import graded_svd
from gpupca.solvers.gram import FittedColumns, centred, mean_direction
from gpupca.solvers.outcome import Outcome
from gpupca.solvers.tier import Tier

# Repeated rows round alike. On those, QR erred by up to 9 times eps and the root of the rows.
QR_ERROR = 16
# An ordinary SVD errs by a little of the largest value, so under this share of that, a component
# of small columns has lost digits that the triangle still holds.
SMALL_FOR_SVD = 1e-9
# An SVD errs by this many eps of the largest value. On wide rows that grows with p.
SVD_ERROR, SVD_ERROR_PER_ROOT_COLUMN = 16, 4
DENSE_COPIES = 8  # Wide rows are held about so many times while their own triangle is solved.


def fit_qr(tier: Tier, options: Options) -> Outcome:
    matrix = tier.matrix
    if matrix.rows < matrix.width and not matrix.is_small:
        tier.passes_made += 3
        return Outcome(_fit_wide(matrix, tier.passes, options))
    tier.passes_made += 1
    return Outcome(solve_triangle(Triangle.of(matrix), options, matrix))


def solve_triangle(triangle: Triangle, options: Options, matrix: Matrix | None = None) -> Model:
    backend, columns = triangle.backend, triangle.columns(options)
    _require_finite(columns, matrix)
    root = triangle.root(options.center) / backend.put(columns.scale)
    return _solve_root(backend, root, columns, options, _qr_error(columns), "qr")


def solve_graded_moments(moments: Moments, columns: Columns, options: Options) -> Model:
    """Solve moments through a root of their correlations, which keeps small columns' digits."""
    backend, norms = moments.backend, columns.fitted_norms
    sizes = backend.put(np.where(norms > 0, norms, 1.0) * columns.scale)
    values, vectors = backend.eigh(moments.scatter(options.center) / sizes / sizes[:, None])
    root = vectors.T * backend.put(np.sqrt(np.maximum(values, 0)))[:, None] * backend.put(norms)
    error = 2 * np.sqrt(moments.bound.unit * (2 * moments.bound.of_columns + 4 * values[0]))
    return _solve_root(backend, root, columns, options, error, "covariance")


def has_small_columns(columns: Columns, values: HostArray, kept: int, share: float) -> bool:
    """Tell whether a kept component and a resolved column are under that share of the largest."""
    last = values[: min(kept, columns.rank_bound)].min(initial=np.inf)
    return bool(max(last, columns.least_resolved) < share * values.max(initial=0))


def _solve_root(
    backend: Backend, root: Array, columns: Columns, options: Options, error: float, route: str
) -> Model:
    """Solve a matrix that has the rows' SVD, and whose columns have this relative `error`."""
    missing = options.most_components(columns.weight, columns.count, columns.width) - root.shape[0]
    if missing > 0:
        root = backend.xp.concat([root, backend.zeros((missing, columns.width))])
    values, vectors = backend.svd(root)
    kept, of_whole = count_to_keep(values, columns, options), _svd_error(columns, values)
    if has_small_columns(columns, values, kept, SMALL_FOR_SVD):
        (values, vectors), of_whole = graded_svd(HOST.put(root)), 0.0
    return _model(columns, HOST.put(vectors[:, :kept]).T, values, error, of_whole, route)


def _fit_wide(matrix: Matrix, passes: Passes, options: Options) -> Model:
    """Fit wide rows by the triangle of their transpose, which gives the left singular vectors."""
    f64, spans = matrix.backend.f64, matrix.dense_spans(transposed=True)
    columns = _wide_columns(matrix, options, spans)
    _require_finite(columns, matrix)
    fitted, direction = FittedColumns(matrix, columns, passes), mean_direction(matrix)
    triangle, centre, scale = None, f64.put(columns.centre), f64.put(columns.scale)
    for span in spans:
        block = matrix.weighted_block(slice(0, matrix.rows), centre[span], span) / scale[span]
        block = centred(block, direction) if options.center else block
        triangle = extended(f64, triangle, block.T)
    values, left = f64.svd(triangle)
    kept = count_to_keep(values, columns, options)
    # The transpose's triangle mixes the columns, and that of the rows themselves does not.
    is_graded = has_small_columns(columns, values, kept, SMALL_FOR_SVD)
    if is_graded and fits(f64, DENSE_COPIES * matrix.rows * matrix.width):
        return solve_triangle(Triangle.of(matrix), options, matrix)
    components = fitted.components(left[:, : min(kept, columns.rank_bound)], kept)
    errors = _qr_error(columns), _svd_error(columns, values)
    return _model(columns, components, values, *errors, "qr")


def _wide_columns(matrix: Matrix, options: Options, spans: list[slice]) -> Columns:
    """Find the means and norms from whole columns, with no square that could overflow or vanish."""
    f64 = matrix.backend.f64
    direction, rows = mean_direction(matrix), slice(0, matrix.rows)
    weights = matrix.weights
    heaviest = 0 if weights is None else int(weights.backend.xp.argmax(weights.values))
    shift = matrix.block(slice(heaviest, heaviest + 1), Products.DOUBLE)[0, :]
    offsets, norms = [], []
    for span in spans:
        block = matrix.weighted_block(rows, shift[span], span)
        offsets.append(f64.to_host(direction @ block / matrix.weight**0.5))
        norms.append(column_norms(centred(block, direction)))
    totals = matrix.weight, matrix.count, matrix.precision
    offset = np.concatenate(offsets)
    return Columns.of(f64.to_host(shift), offset, np.concatenate(norms), *totals, options)


def _require_finite(columns: Columns, matrix: Matrix | None) -> None:
    if not np.isfinite(columns.fitted_norms).all():
        if matrix is not None:
            matrix.refuse_non_finite()
        raise overflow("The variances", "float64")


def _qr_error(columns: Columns) -> float:
    return float(QR_ERROR * np.sqrt(columns.count) * FLOAT64.eps)


def _svd_error(columns: Columns, values: HostArray) -> float:
    is_wide = columns.count < columns.width
    growth = max(SVD_ERROR, SVD_ERROR_PER_ROOT_COLUMN * np.sqrt(columns.width) * is_wide)
    return float(growth * FLOAT64.eps * values[0])


def _model(
    columns: Columns,
    components: Array,
    values: HostArray,
    of_columns: float,
    of_whole: float,
    route: str,
) -> Model:
    """Make the model. A value errs by the share `of_columns` of its columns, plus `of_whole`."""
    resolution = along(components, of_columns * columns.fitted_norms) + of_whole
    dropped_norm = norm(values[components.shape[0] :])
    return Model.of(columns, components, values, resolution, dropped_norm, route)
