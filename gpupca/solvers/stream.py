"""The stream solver: one pass that merges the summaries of batches or chunks, then their PCA."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import TypeVar

from gpupca.backends import MatmulPrecision
from gpupca.backends.arithmetic import SQUARED_R_BOUND
from gpupca.backends.base import fits
from gpupca.backends.checks import AccuracyError
from gpupca.data.batches import Batches, no_batches
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.model.fitted import Model
from gpupca.moments.r_factor import RFactor
from gpupca.passes.stream import Stream, Summary, summarise
from gpupca.solvers.accuracy import checked_columns, in_range
from gpupca.solvers.covariance import solve_moments
from gpupca.solvers.plan import MIN_SQUARED_SIDE, one_pass_refusal, qr_fits, steps_by_solver
from gpupca.solvers.qr import has_small_columns, solve_graded_moments, solve_r_factor
from gpupca.solvers.step import Scan

T = TypeVar("T")

SMALL_FOR_SQUARES = 2e-6  # Under this fraction of the largest value, `eigh` loses small columns.
HELD_COPIES = 16  # float64 copies of wide rows that are held, joined and solved
TOO_WIDE = "one pass would have needed more memory than is free"


class BatchParts:
    """Batches as the `Parts` of a fit. The first is read at once, for its width and dtype."""

    is_distributed = False

    def __init__(self, batches: Batches) -> None:
        self._batches, self._started = batches, iter(batches)
        self._first_rows: int | None = None  # Each later pass must give as many rows.
        if (head := next(self._started, None)) is None:
            raise no_batches()
        self.head, self.device_name = head, head.backend.f64.name
        self._started = chain([head], self._started)
        self.can_reread, self.is_stored = batches.can_read_again, batches.is_stored

    def __iter__(self) -> Iterator[Matrix]:
        """Yield each batch that has weight. Use it before the next, which may reuse its memory."""
        matrices, self._started, rows = self._started, iter(self._batches), 0
        for matrix in matrices:
            rows += matrix.rows
            if matrix.count:
                yield matrix
        if self._first_rows not in (None, rows):
            raise ValueError(
                f"The batches held {self._first_rows} rows when first read, and {rows} when read "
                "again. This fit takes several passes: pass batches that stay the same."
            )
        self._first_rows = rows

    def reduce(self, function: Callable[[Matrix], T], combine: Callable[[T, T], T]) -> T:
        results = map(function, map(self._checked, self))
        if (first := next(results, None)) is None:
            raise ValueError(
                "The batches held no rows when read again. This fit takes several passes: pass "
                "batches that stay the same."
            )
        return reduce(combine, results, first)

    def _checked(self, matrix: Matrix) -> Matrix:
        if self._first_rows is None:
            with matrix.scope():
                matrix.check_finite()
        return matrix

    def stream(self, summarise: Callable[[Matrix], Summary]) -> Stream:
        return reduce(Stream.with_batch, self, Stream(summarise=summarise))


def stream_of(scan: Scan, options: Options) -> Stream:
    """Make the pass of a "stream", "exact stream" or "held rows" step."""
    data, solver = scan.data, scan.step.solver
    assert not isinstance(data, Matrix)
    scan.method = "covariance" if data.head.precision.is_low else "qr", *scan.method[1:]
    if solver == "held rows":
        assert isinstance(data, BatchParts)
        stream = Stream()
        for matrix in data:
            if not can_hold(matrix, stream.count + matrix.rows):
                raise AccuracyError(TOO_WIDE)
            stream = stream.with_batch(matrix)
        return stream
    scan.n_passes += 1
    return data.stream(partial(_summarise_cheaply, options) if solver == "stream" else summarise)


def _summarise_cheaply(options: Options, matrix: Matrix) -> Summary:
    """Summarise one part in the cheapest precision that its own sample predicts will do."""
    matrix = replace(matrix, weights=matrix.weights and matrix.weights.recounted())
    with matrix.scope():
        for step in steps_by_solver(matrix, options)("covariance")[:-1]:
            # Stochastic rounding depends on a row's index, so its errors would repeat in each part.
            if step.matmul is not MatmulPrecision.ROUNDED:
                with suppress(AccuracyError):
                    moments = Scan(matrix, step).moments()
                    checked_columns(matrix, moments, options)
                    return moments
    return summarise(matrix)


def solve_summary(summary: Summary | None, options: Options) -> Model:
    """Return the PCA of a summary. Only one of low-precision products can fail its check."""
    if summary is None:
        raise ValueError("Found 0 sample(s): no batch had a row with a non-zero weight. Pass rows.")
    options.check_size(summary.weight, summary.count, summary.shift.shape[0])
    with summary.backend.scope():
        if isinstance(summary, RFactor):
            return _solve_squared(summary, options) or solve_r_factor(summary, options)
        columns = summary.columns(options)
        if summary.bound.dtype != "float64":
            return solve_moments(summary, columns, options)
        try:
            model = solve_moments(summary, columns, options)
        except AccuracyError as error:  # The model is within the contract, and no QR can follow.
            model = error.model
        is_graded = has_small_columns(columns, model.singular_values, model.size, SMALL_FOR_SQUARES)
        if is_graded and qr_fits(summary.backend, columns.width):
            return solve_graded_moments(summary, columns, options)
        return model


def _solve_squared(factor: RFactor, options: Options) -> Model | None:
    """Return a few components from `R.T @ R`, in a fifth of an SVD's time, if accurate."""
    width = factor.shift.shape[0]
    kept = options.most_components(factor.weight, factor.count, width)
    if width < MIN_SQUARED_SIDE or 2 * kept > min(width, factor.count):
        return None
    moments = replace(factor.moments(), bound=SQUARED_R_BOUND)
    columns, host = factor.columns(options), moments.on_host
    if in_range(host.sums, host.diagonal, "float64", columns, options):
        with suppress(AccuracyError):
            return replace(solve_moments(moments, columns, options), solver="qr")
    return None


def can_hold(matrix: Matrix, rows: int) -> bool:
    """Tell whether that many rows like these can be kept, and then solved as one matrix."""
    is_few = not matrix.is_sparse and rows < matrix.width
    return is_few and fits(matrix.backend.f64, HELD_COPIES * rows * matrix.width)


def extended(
    stream: Stream, matrix: Matrix, options: Options, half_life: float | None = None
) -> Stream:
    """Return the stream with these rows too, unless it could not be solved for these options."""
    if isinstance(options.n_components, int) and options.n_components > matrix.width:
        raise ValueError(
            f"n_components={options.n_components} invalid for n_features={matrix.width}: there "
            "cannot be more components than columns. Ask for fewer."
        )
    if stream.count < matrix.width and (refusal := one_pass_refusal(matrix, options)) is not None:
        raise refusal
    return stream.with_batch(matrix, decay_after(matrix.weight, half_life))


def decay_after(weight: float, half_life: float | None) -> float:
    """Return the factor by which a batch of this weight multiplies every earlier weight."""
    return 1.0 if half_life is None else float(0.5 ** (weight / half_life))
