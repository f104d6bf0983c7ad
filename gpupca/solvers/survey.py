"""What a sample of the rows shows: their mean, their heavy rows, and roughly their spectrum.

A misleading sample costs only time, as the error estimate judges each pass by what it computed.
"""

from dataclasses import dataclass

import numpy as np

from gpupca.backends import Array, Backend
from gpupca.backends.arithmetic import FLOAT32_BOUND
from gpupca.backends.rows import ALL
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.moments.moments import typical_row

# One row in this many is sampled, so that a survey costs a few percent of a pass. Of rows with
# more than MOST_COLUMNS, only some columns are read.
SAMPLE_SHARE, LEAST_ROWS, MOST_ROWS = 32, 128, 4096
MOST_ENTRIES, MOST_COLUMNS = 2**22, 2**14
LAUNCHES = 60  # A survey makes about this many array operations.

# A row is heavy from this many times the median length. Language models' first tokens are at 40.
HEAVY_LENGTH = 3.0
# Heavy rows go apart if they add this share to the others' variance, and are at most this share
# of the rows. With more of them, float64 for all the rows would cost little more.
HEAVY_VARIANCE, MOST_HEAVY = 0.5, 0.25

PIVOTS = 16  # The dropped variance is judged from the median of this many rows.
RIDGE = 1e-5  # This outweighs the rounding of the sample's float32 products.
# The last kept variance is about this many times the mean dropped one. The ratio is 1 for white
# noise, and 3 to 6 for embeddings at k = 64 or 128.
LAST_OVER_DROPPED = 2.5

# From this share of the components, the fit depends on the very end of the spectrum.
TAIL = 0.75
# That end is judged from this many rows a column, in which the least variance seems about halved.
TAIL_ROWS, TAIL_SHRINKAGE = 4, 0.5
LEAST_TAIL_ROWS = 32  # With fewer rows a column, that sample would cost too much of a pass.
# Float32 products resolve a variance to 1e-4 down to this share of its columns' variance.
LEAST_RESOLVED = FLOAT32_BOUND.of_columns * FLOAT32_BOUND.unit / 1e-4


@dataclass(frozen=True)
class Spread:
    """The size of some of the sampled rows, about the shift."""

    trace: float  # Their summed squares are divided by the number of all the sampled rows.
    peak: float  # This is the root mean square of the columns' largest magnitudes.


@dataclass(frozen=True)
class Survey:
    """What a sample showed. Its variances are those of the columns after any standardising.

    `reach` is about each shifted column's largest magnitude, and is found only for float16.
    `dropped` is the variance outside the kept components, and `last` that of the last kept one.
    """

    shift: Array
    shift_square: float
    reach: Array | None
    heavy_rows: int
    light: Spread
    every: Spread
    dropped: float
    last: float


def survey_seconds(matrix: Matrix, options: Options) -> float:
    """Return the price of a survey, which is infinite where no affordable sample could tell."""
    costs, kept = matrix.storage.costs, _kept(matrix, options)
    factored, length = kept + 2 * PIVOTS, min(matrix.width, MOST_COLUMNS)
    if kept > TAIL * min(matrix.rows, matrix.width):
        if matrix.rows < LEAST_TAIL_ROWS * matrix.width or matrix.width > MOST_COLUMNS:
            return np.inf
        factored, length = matrix.width, TAIL_ROWS * matrix.width
    of_factor = factored**2 * (length * costs.single + factored * costs.double)
    return of_factor + costs.overhead(LAUNCHES, 1)


def survey(matrix: Matrix, options: Options, for_float16: bool) -> Survey:
    """Take the sample, and read all that the host needs of it in one transfer."""
    storage, f64, xp = matrix.storage, matrix.storage.f64, matrix.storage.xp
    kept, side = _kept(matrix, options), min(matrix.rows, matrix.width)
    wants_tail, stride = kept > TAIL * side, -(-matrix.width // MOST_COLUMNS)
    size = max(matrix.rows // SAMPLE_SHARE, LEAST_ROWS)
    size = min(size, MOST_ROWS, MOST_ENTRIES * stride // matrix.width)
    size = min(max(size, TAIL_ROWS * side if wants_tail else kept + 2 * PIVOTS), matrix.rows)

    # Measure the sample on its device.
    shift = typical_row(matrix)
    centre = storage.put(shift, "float32")[::stride]
    rows = matrix.sample(size).reader.read(ALL, slice(None, None, stride))
    rows, scale = storage.subtract(rows, centre, "float32"), 1.0
    if options.standardize:
        scale = xp.sqrt(xp.mean(rows * rows, axis=0))
        rows, centre = rows / scale, centre / scale
    squares = storage.row_norms(rows) ** 2
    light = xp.astype(squares <= HEAVY_LENGTH**2 * xp.sort(squares)[size // 2], rows.dtype)
    sums, reach = [xp.sum(light), light @ squares, xp.sum(squares), centre @ centre], None
    if for_float16:
        light_peaks, peaks = (xp.max(xp.abs(r), axis=0) for r in (rows * light[:, None], rows))
        sums += [light_peaks @ light_peaks, peaks @ peaks]
        reach = _with_room(storage, light_peaks * scale, matrix.width, options)
    if wants_tail:
        finding = _resolves_every_direction(storage, rows * light[:, None])
    else:
        finding = _residual_variance(storage, rows, kept, side)
    found = f64.xp.concat([finding, f64.put(xp.stack(sums), "float64")])
    finding, light_rows, light_trace, trace, shift_square, *peaks = matrix.read_back(found)

    # Scale the measures up to all the rows and columns, on the host.
    light_trace, trace = light_trace * stride / size, trace * stride / size
    if wants_tail:
        last = finding * LEAST_RESOLVED / TAIL_SHRINKAGE * light_trace / side
        dropped = last * (side - kept) if kept < side else np.inf
    else:
        dropped = finding * stride
        if isinstance(options.n_components, float):
            dropped = min((1 - options.n_components) * trace, light_trace)
        last = LAST_OVER_DROPPED * dropped / (side - kept)
    heavy, heavy_rows = size - light_rows, 0
    if trace > (1 + HEAVY_VARIANCE) * light_trace and heavy <= MOST_HEAVY * size:
        # Taking two standard deviations more than the sample had is likely to leave none.
        heavy_rows = int((heavy + 2 * np.sqrt(heavy) + 2) / size * matrix.count) + 1
        heavy_rows = min(heavy_rows, matrix.rows - 1)
    light_peak, peak = np.sqrt(np.divide(peaks or [0, 0], rows.shape[1]))
    spreads = Spread(light_trace, light_peak), Spread(trace, peak)
    return Survey(shift, shift_square * stride, reach, heavy_rows, *spreads, dropped, last)


def _kept(matrix: Matrix, options: Options) -> int:
    """Count the components that a fit keeps, from the shape alone. A share counts as none."""
    side = min(matrix.rows, matrix.width)
    if isinstance(options.n_components, float):
        return 0
    return min(options.n_components, side) if isinstance(options.n_components, int) else side


def _factor_diagonal(backend: Backend, rows: Array, ridge: float) -> Array:
    """Multiply the diagonal of `rows @ rows.T` by `1 + ridge`, and return its Cholesky pivots."""
    f64 = backend.f64
    gram, places = f64.put(rows @ rows.T, "float64"), f64.arange(rows.shape[0])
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
    lost = (rows.shape[1] - kept) / max(rows.shape[1] - count + window / 2, 1)
    return distances[window // 2 : window // 2 + 1] ** 2 * lost


def _resolves_every_direction(backend: Backend, rows: Array) -> Array:
    """Return [1] if float32 resolves the variance of every direction, and else [0]."""
    xp = backend.f64.xp
    diagonal = _factor_diagonal(backend, rows.T, -TAIL_SHRINKAGE * LEAST_RESOLVED)
    return xp.astype(xp.all(diagonal > 0, keepdims=True), xp.float64)


def _with_room(backend: Backend, peaks: Array, width: int, options: Options) -> Array:
    """Give the usual reach to a column that is small in the sample, as it may be large elsewhere.

    Standardising needs all the bits of a small column, so there only a constant one does.
    """
    xp = backend.xp
    if peaks.shape[0] < width:  # Only some of the columns were sampled.
        return backend.zeros((width,), "float32") + xp.max(peaks)
    usual = xp.mean(peaks)
    return xp.where(peaks > (0 if options.standardize else usual), peaks, usual)
