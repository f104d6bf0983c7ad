"""The error estimate, and the check of a solver's eigenpairs against the accuracy contract.

The contract holds each singular value within `rtol * s[i] + atol * s[0]` of a float64 SVD's (see
`Precision`). docs/accuracy.md has the formulas of the estimate.
"""

from collections.abc import Callable
from functools import partial
from math import isfinite, sqrt

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.backends.arithmetic import NOISE_DEVIATIONS, SMALLEST_NORMAL, UNIT
from gpupca.backends.checks import AccuracyError
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import PRECISIONS
from gpupca.model.fitted import Model, count_to_keep
from gpupca.moments.moments import ColumnStats, Moments
from gpupca.solvers.eigen.choose import top_eigenpairs
from gpupca.solvers.eigen.subspace import Eigenpairs, Tolerance

# A variance counts as resolved at this many times its error, whatever `tol` allows. Whitening is
# then right to 0.1% even if the whole estimated error occurs.
CLEAR_OF_ERROR = 1000
SOLVER_ERROR = 4 * UNIT["float64"]  # of LAPACK's eigenvalues, relative to the largest
FIRST_COUNT = 32  # components with which the search for a fraction of the variance starts
EXTRA_CHECKED = 64  # The first 2k + 64 pairs each get an error estimate. One bound serves the rest.

# Why a fit falls back, as `explain()` says it.
FLOAT16_RANGE = "a value far larger than any in the sample overflowed float16"
RANGE = "the squares of the data overflowed or vanished"
STOCHASTIC = "random rounding would have taken the estimated error past the contract"
ROUNDING = "the estimated rounding error was past the contract"
UNRESOLVED = "the dropped variance, or the smallest kept one, was too near the rounding error"
SLOW = "the iteration had cost as much as the next solver"


def checked_columns(data: object, moments: Moments, options: Options) -> ColumnStats:
    """Return the column statistics. Refuse NaN in a `Matrix`, and squares that left their range."""
    _, sums, diagonal, _, _ = moments.on_host
    columns = moments.columns(options)
    if in_range(sums, diagonal, moments.bound.dtype, columns, options):
        return columns
    has_finite_sums, was_packed = np.isfinite(sums).all(), moments.noise is not None
    if not has_finite_sums and isinstance(data, Matrix):
        data.check_finite()
    overflowed = was_packed and has_finite_sums and not np.isfinite(diagonal).all()
    raise AccuracyError(FLOAT16_RANGE if overflowed else RANGE)


def in_range(
    sums: HostArray, diagonal: HostArray, dtype: str, columns: ColumnStats, options: Options
) -> bool:
    """Tell whether squares in that dtype neither overflowed nor vanished where it matters.

    A column whose squares vanished looks constant. In low precision that is harmless while the
    other columns hold every kept component and more, as the error estimate covers underflow.
    """
    if not isfinite(sums.sum() + diagonal.sum() + columns.total_norm * columns.total_norm):
        return False
    is_low = dtype != "float64"
    if columns.precision.is_low and not is_low:
        return True
    vanished = diagonal < columns.count * SMALLEST_NORMAL[dtype] / UNIT[dtype]
    if is_low and columns.standardize:
        return not vanished.any()
    wanted = options.most_components(columns.weight, columns.count, columns.width)
    is_fraction = isinstance(options.n_components, float)
    if is_low and (1 if is_fraction else wanted) < np.count_nonzero(~vanished):
        return True
    return not (vanished.all() or (vanished & (sums != 0)).any())


def checked_model(
    pairs: Eigenpairs,
    kept: int,
    moments: Moments,
    columns: ColumnStats,
    options: Options,
    solver: str,
    components_of: Callable[[], Array] | None = None,
) -> Model:
    """Return the model of these eigenpairs of `moments`, or raise if it may miss the contract.

    The eigenvectors are the components. For a Gram matrix, `components_of` computes them instead.
    """
    values = np.maximum(pairs.values[: 2 * kept + EXTRA_CHECKED], 0)
    vectors = HOST.asarray(pairs.vectors[:, : len(values)])
    scale = columns.scale if columns.standardize and components_of is None else 1.0
    product_errors, stochastic_errors = eigenvalue_errors(moments, scale, values, vectors, kept)
    errors = product_errors + stochastic_errors
    # Float64 products of low-precision input always meet the contract.
    always_enough = moments.bound.dtype == "float64" and columns.precision.is_low
    if not (always_enough or meets_contract(values, errors, kept, columns, options)):
        is_stochastic = meets_contract(values, product_errors, kept, columns, options)
        raise AccuracyError(STOCHASTIC if is_stochastic else ROUNDING)

    roots = np.sqrt(values)
    if kept > len(values):
        values, errors = (np.pad(each, (0, kept)) for each in (values, errors))
    values, errors = values[:kept], errors[:kept]
    components = vectors[:, :kept].T if components_of is None else components_of()
    dropped_norm = sqrt(max(columns.total_norm**2 - values.sum(), 0))
    noise = columns.noise_along(components)
    model = Model.of(columns, components, roots, 2 * np.sqrt(errors), dropped_norm, solver, noise)

    # Each kept value must be well above its error, or surely the input's own rounding noise. The
    # size of noise is reported too, so its root must be within the contract.
    is_decided = values >= CLEAR_OF_ERROR * errors
    if not is_decided.all():
        allowed = allowed_errors(np.sqrt(values), columns, options)
        is_accurate = np.sqrt(values + errors) - np.sqrt(values) <= allowed
        is_decided |= ~model.is_signal & (values + errors <= noise**2) & is_accurate
    errors_of_dropped = dropped_errors(moments, scale, model, solver == "krylov")
    if is_decided[: columns.rank_bound].all() and is_rest_accurate(
        model, sum(errors_of_dropped), options
    ):
        return model
    is_stochastic = errors_of_dropped[1] > 0 and is_rest_accurate(
        model, errors_of_dropped[0], options
    )
    raise AccuracyError(STOCHASTIC if is_stochastic else UNRESOLVED, model)


def meets_contract(
    values: HostArray, errors: HostArray, kept: int, columns: ColumnStats, options: Options
) -> bool:
    """Tell whether each kept eigenvalue is accurate, and no dropped one could overtake it.

    The last of `errors` is for directions outside those of `values`, if there are any.
    """
    if columns.width - columns.rank_bound > 1:  # Any directions serve for tied zeros.
        kept = min(kept, columns.rank_bound)
    if kept == 0:
        return True
    if kept > len(values):
        return False
    if len(values) == columns.width:
        errors = errors[:-1]
    else:
        values = np.append(values, values[-1])
    last = values[kept - 1]
    allowed = 2 * options.rtol(columns.precision) * np.maximum(values, last)
    return bool(np.all(errors <= allowed + np.maximum(last - values, 0)))


def is_rest_accurate(model: Model, error: float, options: Options) -> bool:
    """Tell whether no column is hidden, and this `error` in the dropped variance is allowed."""
    columns, tolerance = model.columns, dropped_tolerance(options)
    if model.hidden_column is not None or model.size >= columns.rank_bound:
        return model.hidden_column is None
    if (excess := error - tolerance * model.dropped_norm**2) <= 0:
        return True
    # The contract's absolute term covers what is dropped, unless whole columns are that small.
    least = columns.precision.atol * model.singular_values[:1].sum()
    of_values = (columns.rank_bound - model.size) * least**2
    return bool(excess <= min(of_values, tolerance * columns.least_resolved**2))


# The estimate


def _offsets(moments: Moments) -> HostArray:
    """Return the rank-1 terms that centring subtracts, `sums / sqrt(weight)`, as rows."""
    if moments.offsets is not None:
        return HOST.asarray(moments.offsets)  # type: ignore[no-any-return]
    return np.asarray(moments.on_host.sums[None, :] / moments.weight**0.5)


def eigenvalue_errors(
    moments: Moments, scale: HostArray | float, values: HostArray, vectors: HostArray, kept: int
) -> tuple[HostArray, HostArray | float]:
    """Return each eigenvalue's error from the products, and that from stochastic rounding.

    A last entry is for any direction outside `vectors`. The error of a kept value also covers its
    vector's angle, times the gap to its neighbour. The columns were divided by `scale`.
    """
    bound, squares, offsets = moments.bound, vectors**2, _offsets(moments) / scale
    diagonal = moments.on_host.sums_of_squares / scale**2
    along = ((offsets @ vectors) ** 2).sum(axis=0)
    weighted = np.append(diagonal @ squares, diagonal.max())  # sum(v[j]**2 * diagonal[j])
    outside = values[-1] + max(np.vdot(offsets, offsets) - along.sum(), 0)
    uncentred = np.append(values + along, outside)
    errors = bound.unit * (bound.column_factor * weighted + bound.value_factor * uncentred)
    errors += SOLVER_ERROR * values[0] + moments.count * SMALLEST_NORMAL[bound.dtype]
    if moments.noise is None or not moments.on_host.noise.any():
        return errors, 0.0
    noise, kept = moments.on_host.noise / scale, min(kept, len(values))
    return errors, _stochastic_errors(noise, values, squares, np.sqrt(uncentred), kept)


def _stochastic_errors(
    column_stds: HostArray, values: HostArray, squares: HostArray, lengths: HostArray, kept: int
) -> HostArray:
    """Return the eigenvalues' errors from stochastic rounding with these deviations by column.

    The roundings are independent. So to first order, in the axes of the eigenvectors, entry
    (i, j) has a deviation of at most `lengths[i] * noise[j] + lengths[j] * noise[i]`.
    """
    variances, outside = column_stds**2 @ squares, squares.shape[0] - squares.shape[1]
    outside_variance = max(column_stds @ column_stds - variances.sum(), 0) if outside else 0.0
    noise = np.sqrt(np.append(variances, min(outside_variance, column_stds.max() ** 2)))
    errors = 2 * NOISE_DEVIATIONS * lengths * noise

    # A vector turns toward each other one by that entry over the gap between their values.
    # So a lone eigenvalue, which is about as far from all the others, collects all their noise.
    roots = np.sqrt(np.append(values, values[-1]))
    apart = np.abs(roots[:kept, None] - roots) + np.finfo(np.float64).tiny
    apart[np.arange(kept), np.arange(kept)] = np.inf
    apart[:, -1] = apart[:, -1] if outside else np.inf
    sums = roots[:kept, None] + roots + np.finfo(np.float64).tiny
    weights = apart.min(axis=1, keepdims=True, initial=np.finfo(np.float64).max) / apart / sums
    turns = weights * (lengths[:kept, None] * noise + lengths * noise[:kept, None])
    of_rest = lengths[:kept] * np.sqrt(outside_variance) + lengths[-1] * noise[:kept] * np.sqrt(
        outside
    )
    typical = np.hypot(np.linalg.norm(turns[:, :-1], axis=1), weights[:, -1] * of_rest)
    angles = typical + (NOISE_DEVIATIONS - 1) * turns.max(axis=1)
    errors[:kept] = np.maximum(errors[:kept], 2 * roots[:kept] * angles)
    return np.asarray(errors)


def dropped_errors(
    moments: Moments, scale: HostArray | float, model: Model, is_unshifted: bool
) -> tuple[float, float]:
    """Return the dropped variance's error from the products, and that from stochastic rounding.

    It is the trace less the kept eigenvalues. `is_unshifted` says that an uncentred fit found those
    from rows that still had their mean.
    """
    bound, columns, host = moments.bound, model.columns, moments.on_host
    product_errors = bound.trace_factor * (host.sums_of_squares / scale**2).sum()
    if is_unshifted and not columns.center:
        product_errors += (
            bound.value_factor * columns.weight * ((columns.mean / columns.scale) ** 2).sum()
        )
    product_errors = float(bound.unit * product_errors + SOLVER_ERROR * columns.total_norm**2)
    if moments.noise is None:
        return product_errors, 0.0
    uncentred = np.sqrt(model.dropped_norm**2 + ((_offsets(moments) / scale) ** 2).sum())
    return product_errors, float(2 * NOISE_DEVIATIONS * (host.noise / scale).max() * uncentred)


# What the contract allows


def dropped_tolerance(options: Options) -> float:
    """Return the relative error allowed in the dropped variance: that of a float32 variance."""
    return max(2 * PRECISIONS["float32"].rtol, options.tol)


def allowed_errors(singular_values: HostArray, columns: ColumnStats, options: Options) -> HostArray:
    """Return the error that the contract allows in each singular value."""
    precision = columns.precision
    return np.asarray(
        options.rtol(precision) * singular_values + precision.atol * singular_values[0]
    )


def singular_values(values: HostArray) -> HostArray:
    return np.asarray(np.sqrt(np.maximum(values, 0)))


def contract_tolerance(columns: ColumnStats, options: Options) -> Tolerance:
    """Allow an iteration at most half of the contract's error, which leaves half for rounding."""
    margin = 2 if columns.precision.is_low else options.margin

    def tolerance(values: HostArray) -> HostArray:
        roots = singular_values(values)
        return np.asarray(roots * allowed_errors(roots, columns, options) / margin)

    return tolerance


def enough_pairs(
    solve: Callable[[int], Eigenpairs],
    size: int,
    at_once: bool,
    columns: ColumnStats,
    options: Options,
) -> tuple[Eigenpairs, int]:
    """Return enough eigenpairs from `solve`, and how many of them to keep.

    A fraction of the variance has no known count. It is solved for all the pairs if `at_once` is
    true, and otherwise for twice as many each time until they hold that fraction.
    """
    count = options.most_components(columns.weight, columns.count, columns.width)
    if isinstance(options.n_components, float) and not at_once:
        count = min(count, FIRST_COUNT)
    count = min(max(count, 1), size)
    while True:
        pairs = solve(count)
        exact = len(pairs.values) if pairs.are_exact else count
        kept = count_to_keep(singular_values(pairs.values[:exact]), columns, options)
        if kept <= exact or exact == size:
            return pairs, kept
        count = min(2 * exact, size)


def pairs_of_matrix(
    backend: Backend, matrix: Array, columns: ColumnStats, options: Options
) -> tuple[Eigenpairs, int]:
    """Return `enough_pairs` of a scatter or Gram matrix that has been formed."""
    size, tolerance = matrix.shape[0], contract_tolerance(columns, options)
    solve = partial(top_eigenpairs, backend, matrix, columns.total_norm**2, tolerance=tolerance)
    return enough_pairs(solve, size, size <= backend.largest_dense, columns, options)
