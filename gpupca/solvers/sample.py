"""Statistics of a sample of the rows, and the precision that they predict a fit can afford.

A misleading sample costs only time, as the error estimate checks each pass by what it computed.
"""

from dataclasses import dataclass

import numpy as np

from gpupca.backends import Array, Backend, MatmulPrecision
from gpupca.backends.arithmetic import FLOAT32_BOUND, PACKED, ROUNDING_NOISE
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.moments.moments import median_row
from gpupca.passes.blocks import Passes
from gpupca.solvers.accuracy import CLEAR_OF_ERROR, dropped_tolerance
from gpupca.solvers.step import Step

# One row in 32 is sampled, which costs a few percent of a pass. Longer rows are read in part.
SAMPLE_RATIO, LEAST_ROWS, MOST_ROWS = 32, 128, 4096
MOST_ENTRIES, MOST_COLUMNS = 2**22, 2**14
LAUNCHES = 60  # array operations for the statistics

HEAVY_NORM = 3.0  # A row is heavy from 3 median norms. Language models' first tokens have 40.
# Heavy rows are set apart if they add this fraction to the others' variance, and are at most this
# fraction of the rows. With more of them, float64 for all the rows would cost little more.
HEAVY_VARIANCE, MOST_HEAVY = 0.5, 0.25

PIVOTS = 16  # rows whose median residual estimates the dropped variance
RIDGE = 1e-5  # outweighs the rounding of the sample's float32 products
# The last kept variance over the mean dropped one: 1 for white noise, and 3 to 6 for embeddings.
LAST_OVER_DROPPED = 2.5

TAIL = 0.75  # From this fraction of the components, a fit depends on the end of the spectrum.
TAIL_ROWS, TAIL_SHRINKAGE = 4, 0.5  # With 4 sampled rows a column, the least variance looks halved.
LEAST_TAIL_ROWS = 32  # With fewer rows a column in all, that sample would cost too much.
# Float32 products resolve a variance to 1e-4 down to this fraction of its columns' variance.
FLOAT32_RESOLVED = FLOAT32_BOUND.column_factor * FLOAT32_BOUND.unit / 1e-4

# Fitted to the error estimate's verdicts. A wrong value costs time, never accuracy.
SMALL_MEAN = 6.0  # A mean whose square is within 6 total variances need not be subtracted.
MEAN_ALIGNMENT = 6  # Some component has 6 times the average part of such a mean.
ABSMAX_GROWTH = 1.35  # all rows' maximum over the sample's: 5 deviations over 3.7
ANGLE_DEVIATIONS = 11  # of a column's stochastic rounding, which the estimate charges for angles
OVERSTATED = 2  # the most that a sample overstates the dropped variance, unless there is a cliff


@dataclass(frozen=True)
class SampleStats:
    """What a sample showed, for the columns after any standardising.

    Each pair is indexed by `without_heavy`: it is for all the rows, then without the heavy ones.
    """

    shift: Array  # (p,): the column medians
    shift_square: float
    absmax: Array | None  # (p,): each shifted column's largest magnitude, only for float16
    heavy_rows: int  # in the whole matrix
    traces: tuple[float, float]  # the total variance about the shift
    peaks: tuple[float, float]  # the root mean square of the columns' largest magnitudes
    dropped: float  # the variance outside the kept components
    last: float  # the variance of the last kept one


def predict_step(
    matrix: Matrix, options: Options, stats: SampleStats, solver: str, passes: Passes
) -> Step | None:
    """Return the step that runs the solver on these passes, or None if it is expected to fail."""
    matmul, heavy_rows = passes.matmul, 0 if solver == "gram" else stats.heavy_rows
    is_plain = solver == "covariance" and matrix.weights is None and not heavy_rows
    if matmul is MatmulPrecision.STORED and not is_plain:
        return None
    # Stochastic rounding blurs the norm of a rare column, which standardising would divide by.
    if matmul is MatmulPrecision.ROUNDED and (solver == "krylov" or options.standardize):
        return None
    # A shift costs block loops a copy, and makes 16-bit values inexact in float16. It is always
    # needed for the column norms that give the scale or the Gram trace, which nothing checks.
    gains_unshifted = matrix.precision.name != "float32" or matmul not in PACKED
    may_skip = gains_unshifted and solver != "gram" and not options.standardize
    has_small_mean = stats.shift_square <= SMALL_MEAN * stats.traces[heavy_rows > 0]
    shifts = [False] if may_skip and has_small_mean else []  # Unshifted is cheaper, so it is first.
    shifts += [] if matmul is MatmulPrecision.STORED else [True]
    for is_shifted in shifts:
        # The other solvers subtract the exact mean, or nothing if the rows are not centred.
        keeps_mean = not (is_shifted if solver == "covariance" else options.center)
        if _is_enough(matrix, options, stats, passes, heavy_rows > 0, keeps_mean):
            absmax = None
            if solver == "covariance" and matmul in PACKED:
                mean = 0.0 if is_shifted else abs(matrix.storage.asarray(stats.shift, "float32"))
                absmax = (stats.absmax + mean) * _largest_root(matrix)  # type: ignore[operator]
            return Step(solver, passes, stats.shift if is_shifted else None, absmax, heavy_rows)
    return None


def _is_enough(
    matrix: Matrix,
    options: Options,
    stats: SampleStats,
    passes: Passes,
    without_heavy: bool,
    keeps_mean: bool,
) -> bool:
    """Apply the error estimate to a typical column and to the predicted variances."""
    bound, mean_square = passes.bound, stats.shift_square if keeps_mean else 0.0
    trace, root = stats.traces[without_heavy] + mean_square, _largest_root(matrix)
    product_errors = bound.column_factor * trace + bound.value_factor * MEAN_ALIGNMENT * mean_square
    error = bound.unit * product_errors / min(matrix.rows, matrix.width)
    # Float16 holds unshifted 16-bit values exactly, if each weight is 0 or 1.
    is_mask = root == 1 and matrix.weight == matrix.count
    is_exact = matrix.precision.name != "float32" and keeps_mean and is_mask
    if passes.matmul is MatmulPrecision.ROUNDED and not is_exact:
        peak = stats.peaks[without_heavy] * ABSMAX_GROWTH + np.sqrt(mean_square / matrix.width)
        noise = ANGLE_DEVIATIONS * ROUNDING_NOISE * peak * root
        error += 2 * noise * np.sqrt(stats.last / matrix.weight)
    allowed = min(2 * options.rtol(matrix.precision), 1 / CLEAR_OF_ERROR) * stats.last
    allowed_in_trace = dropped_tolerance(options) * stats.dropped / OVERSTATED
    return bool(error < allowed and bound.trace_factor * bound.unit * trace < allowed_in_trace)


def _largest_root(matrix: Matrix) -> float:
    return 1.0 if matrix.weights is None else float(matrix.checked_weights().most ** 0.5)


def sample_seconds(matrix: Matrix, options: Options) -> float:
    """Estimate `sample_stats`. The cost is infinite where no affordable sample could predict."""
    costs, kept = matrix.storage.costs, _kept(matrix, options)
    factored, length = kept + 2 * PIVOTS, min(matrix.width, MOST_COLUMNS)
    if kept > TAIL * min(matrix.rows, matrix.width):
        if matrix.rows < LEAST_TAIL_ROWS * matrix.width or matrix.width > MOST_COLUMNS:
            return np.inf
        factored, length = matrix.width, TAIL_ROWS * matrix.width
    of_factor = factored**2 * (length * costs.single + factored * costs.double)
    return of_factor + costs.overhead(LAUNCHES, 1)


def sample_stats(matrix: Matrix, options: Options, for_float16: bool) -> SampleStats:
    """Take the sample, and read all that the host needs of it in one transfer."""
    storage, f64, xp = matrix.storage, matrix.storage.f64, matrix.storage.xp
    kept, side = _kept(matrix, options), min(matrix.rows, matrix.width)
    wants_tail, stride = kept > TAIL * side, -(-matrix.width // MOST_COLUMNS)
    size = max(matrix.rows // SAMPLE_RATIO, LEAST_ROWS)
    size = min(size, MOST_ROWS, MOST_ENTRIES * stride // matrix.width)
    size = min(max(size, TAIL_ROWS * side if wants_tail else kept + 2 * PIVOTS), matrix.rows)

    # Measure the sample on its device.
    shift = median_row(matrix)
    centre = storage.asarray(shift, "float32")[::stride]
    rows = matrix.sample_rows(size)[:, ::stride]
    rows, scale = storage.subtract(rows, centre, "float32"), 1.0
    if options.standardize:
        scale = xp.sqrt(xp.mean(rows * rows, axis=0))
        rows, centre = rows / scale, centre / scale
    squares = storage.row_norms(rows) ** 2
    light = xp.astype(squares <= HEAVY_NORM**2 * xp.sort(squares)[size // 2], rows.dtype)
    sums, absmax = [xp.sum(light), light @ squares, xp.sum(squares), centre @ centre], None
    if for_float16:
        light_peaks, peaks = (xp.max(xp.abs(r), axis=0) for r in (rows * light[:, None], rows))
        sums += [light_peaks @ light_peaks, peaks @ peaks]
        absmax = _floored(storage, light_peaks * scale, matrix.width, options)
    if wants_tail:
        probe = _resolves_every_direction(storage, rows * light[:, None])
    else:
        probe = _residual_variance(storage, rows, kept, side)
    found = f64.xp.concat([probe, f64.asarray(xp.stack(sums), "float64")])
    probe, light_rows, light_trace, trace, shift_square, *peaks = matrix.read_back(found)

    # Scale the measures up to all the rows and columns, on the host.
    light_trace, trace = light_trace * stride / size, trace * stride / size
    if wants_tail:
        last = probe * FLOAT32_RESOLVED / TAIL_SHRINKAGE * light_trace / side
        dropped = last * (side - kept) if kept < side else np.inf
    else:
        dropped = probe * stride
        if isinstance(options.n_components, float):
            dropped = min((1 - options.n_components) * trace, light_trace)
        last = LAST_OVER_DROPPED * dropped / (side - kept)
    heavy, heavy_rows = size - light_rows, 0
    if trace > (1 + HEAVY_VARIANCE) * light_trace and heavy <= MOST_HEAVY * size:
        # Two standard deviations more than the sample implies should cover every heavy row.
        heavy_rows = int((heavy + 2 * np.sqrt(heavy) + 2) / size * matrix.count) + 1
        heavy_rows = min(heavy_rows, matrix.rows - 1)
    light_peak, peak = np.sqrt(np.divide(peaks or [0, 0], rows.shape[1]))
    pairs = (trace, light_trace), (peak, light_peak)
    return SampleStats(shift, shift_square * stride, absmax, heavy_rows, *pairs, dropped, last)


def _kept(matrix: Matrix, options: Options) -> int:
    """Count the components that a fit keeps, from the shape alone. A fraction counts as none."""
    side = min(matrix.rows, matrix.width)
    if isinstance(options.n_components, float):
        return 0
    return min(options.n_components, side) if isinstance(options.n_components, int) else side


def _factor_diagonal(backend: Backend, rows: Array, ridge: float) -> Array:
    """Multiply the diagonal of `rows @ rows.T` by `1 + ridge`, and return its Cholesky pivots."""
    f64 = backend.f64
    gram, places = f64.asarray(rows @ rows.T, "float64"), f64.arange(rows.shape[0])
    gram = f64.xp.where(places[:, None] == places, gram * (1 + ridge), gram)
    return f64.xp.linalg.diagonal(f64.cholesky(gram))


def _residual_variance(backend: Backend, rows: Array, kept: int, side: int) -> Array:
    """Estimate the variance that `kept` components leave out, as a vector of one entry.

    It is a row's squared distance from the span of a few more than `kept` others, and those
    distances are the diagonal of the Cholesky factor of the rows' products.
    """
    window = max(min(PIVOTS, (side - kept) // 4), 1)
    count = min(kept + 2 * window, rows.shape[0])
    spaced = backend.take_rows(rows, backend.arange(count) * rows.shape[0] // count)
    # A sampled row may equal the shift, and its pivot of 0 must not fail the factor.
    spaced = backend.xp.where(spaced == 0, 2.0**-50, spaced)
    distances = backend.f64.xp.sort(_factor_diagonal(backend, spaced, RIDGE)[count - window :])
    # Correct for the rows beyond `kept`, each of which took a degree of freedom.
    correction = (rows.shape[1] - kept) / max(rows.shape[1] - count + window / 2, 1)
    return distances[window // 2 : window // 2 + 1] ** 2 * correction


def _resolves_every_direction(backend: Backend, rows: Array) -> Array:
    """Return [1] if float32 resolves the variance of every direction, and else [0]."""
    xp = backend.f64.xp
    diagonal = _factor_diagonal(backend, rows.T, -TAIL_SHRINKAGE * FLOAT32_RESOLVED)
    return xp.astype(xp.all(diagonal > 0, keepdims=True), xp.float64)


def _floored(backend: Backend, peaks: Array, width: int, options: Options) -> Array:
    """Floor each column's estimated maximum, so that unsampled values do not overflow float16.

    Standardising needs all the bits of a small column, so it floors only the constant ones.
    """
    xp = backend.xp
    if peaks.shape[0] < width:  # Only some of the columns were sampled.
        return backend.zeros((width,), "float32") + xp.max(peaks)
    usual = xp.mean(peaks)
    return xp.where(peaks > (0 if options.standardize else usual), peaks, usual)
