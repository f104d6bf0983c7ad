"""One pass over batches of any sizes, in memory that does not grow with the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, TypeAlias

import numpy as np

from gpupca.backends import Array, Backend
from gpupca.backends.base import norm
from gpupca.backends.weights import Weights, WeightTotals
from gpupca.data.matrix import ALL, Matrix
from gpupca.data.options import Options
from gpupca.data.precision import Precision, coarser, overflow
from gpupca.moments.moments import Moments, median_row
from gpupca.moments.r_factor import RFactor
from gpupca.passes.dispatch import exact_passes

Summary: TypeAlias = Moments | RFactor

# Small batches are buffered until their products outweigh the fixed costs of a summary.
LEAST_SUMMARISED = 1024  # rows: on a CPU, those costs equal the products of a few hundred
SUMMARY_LAUNCHES = 50  # On a GPU, a summary also takes about this many array operations.
# So a GPU buffers up to this many rows and entries. Summarising takes up to 24 bytes an entry, and
# one entry for each 200 free bytes keeps that to an eighth of the free memory.
MOST_GATHERED_ROWS, MOST_GATHERED_ENTRIES, FREE_BYTES_PER_ENTRY = 2**16, 2**26, 200
SAFE_VALUE = 1e15  # Smaller values have squares under 1e30, so no variance overflows float32.
LARGEST_NORM = 1e153  # Its square is about 180 times under the largest float64.


def exact_moments(matrix: Matrix, diagonal: bool = False) -> Moments:
    with matrix.scope():
        return exact_passes(matrix).moments(matrix, median_row(matrix), diagonal=diagonal)


def summarise(matrix: Matrix) -> Summary:
    """Summarise the rows accurately enough for any components, so that one pass is enough."""
    with matrix.scope():
        if matrix.precision.is_low:
            return exact_moments(matrix)
        # Products are several times as fast as QR, but checking them would make a GPU wait.
        may_serve = not matrix.backend.is_gpu and matrix.count > matrix.width
        found = RFactor.of_moments(exact_moments(matrix), matrix) if may_serve else None
        return found or RFactor.of(matrix)


def merge(first: Summary | None, second: Summary | None) -> Summary | None:
    """Return the summary of both, on the first one's backend. None stands for no rows."""
    if first is None or second is None:
        return first or second
    with first.backend.scope():
        second = second.to(first.backend)
        if isinstance(first, RFactor) and isinstance(second, RFactor):
            return first.merge(second)
        left, right = (s.moments() if isinstance(s, RFactor) else s for s in (first, second))
        return left.merge(right)


def is_summarised_at_once(matrix: Matrix, limit: int) -> bool:
    # The buffer holds floats, which long integers may not fit.
    return matrix.rows >= limit or not matrix.is_exact_as_floats()


@dataclass(frozen=True)
class _Pending:
    """A copy of a buffered batch. It links to earlier ones, so adding a batch copies no list."""

    rows: Array
    weights: Array | None
    weight: float
    precision: Precision
    backend: Backend
    earlier: "_Pending | None"
    limit: int  # The buffer is summarised once it has this many rows.
    decay: float  # This batch multiplied the weight of every earlier row by this.


@dataclass(frozen=True)
class Stream:
    """The rows seen so far. It is immutable, so a batch that fails loses nothing."""

    weight: float = 0.0
    count: int = 0
    _summary: Summary | None = None
    _pending: _Pending | None = None
    _pending_rows: int = 0
    summarise: Callable[[Matrix], Summary] = summarise
    most_entries = MOST_GATHERED_ENTRIES

    @classmethod
    def of(cls, summary: Summary | None) -> Self:
        return cls() if summary is None else cls(summary.weight, summary.count, summary)

    def with_batch(self, matrix: Matrix, decay: float = 1.0) -> Self:
        """Return the stream with these rows too, after multiplying its own weights by `decay`."""
        if matrix.count == 0:
            return self
        with matrix.scope():
            limit = self._limit(matrix)
            is_large = is_summarised_at_once(matrix, limit)
            # Checking rows before they are sent to a device avoids a wait for their summary.
            is_checked = (matrix.is_sent or not is_large) and matrix.absmax() < SAFE_VALUE
            if is_large or not is_checked:
                stream = self._summarising(matrix, decay)
                return stream if is_checked else stream.checked(matrix)
        return self._gathering(matrix, limit, decay)

    def with_summary(self, summary: Summary | None, decay: float = 1.0) -> Self:
        """Like `with_batch`, for summarised rows. The joint summary is on the new one's backend."""
        if summary is None:
            return self
        own = self.flushed()
        joint = merge(summary, _decayed(own._summary, decay))
        weight, count = self.weight * decay + summary.weight, self.count + summary.count
        return replace(own, weight=weight, count=count, _summary=joint)

    def all_rows(self) -> Matrix | None:
        """Return the rows themselves while they are too few to summarise, and else None."""
        pending = self._pending
        if self._summary is not None or pending is None:
            return None
        is_few = self._pending_rows < max(LEAST_SUMMARISED, pending.rows.shape[1])
        if not is_few:
            return None
        matrix = self._buffered()[0]
        return replace(matrix, weights=matrix.weights and matrix.weights.recounted())

    def summary(self) -> Summary | None:
        """Return the summary of all the rows, or None if there are none."""
        return self.flushed()._summary

    def flushed(self) -> Self:
        if self._pending is None:
            return self
        matrix, decay = self._buffered()
        summary = self.summarise(replace(matrix, is_one_block=matrix.backend.is_gpu))
        joint = merge(summary, _decayed(self._summary, decay))
        return replace(self, _summary=joint, _pending=None, _pending_rows=0)

    def checked(self, latest: Matrix | None = None) -> Self:
        """Refuse NaN and variances that overflow, which would spoil the summary for good."""
        assert self._summary is not None
        columns = self._summary.columns(Options(ddof=0))
        dtype = columns.precision.result
        variance = columns.deviation.max() ** 2
        if not (variance < np.finfo(dtype).max and norm(columns.norms) < LARGEST_NORM):
            if latest is not None:
                latest.check_finite()
            raise overflow("The variances", dtype)
        return self

    def _limit(self, matrix: Matrix) -> int:
        """Return how many rows like these are worth a summary. Fewer are buffered."""
        f64, width, pending = matrix.backend.f64, matrix.width, self._pending
        if not f64.is_gpu:
            return max(LEAST_SUMMARISED, width)
        if pending is not None and pending.backend is f64:
            return pending.limit
        entries = min(self.most_entries, f64.free_memory() // FREE_BYTES_PER_ENTRY)
        return max(LEAST_SUMMARISED, width, min(MOST_GATHERED_ROWS, entries // width))

    def _summarising(self, matrix: Matrix, decay: float = 1.0) -> Self:
        with exact_passes(matrix).serial_blas(matrix, matrix.width):
            return self.with_summary(self.summarise(matrix), decay)

    def _gathering(self, matrix: Matrix, limit: int, decay: float = 1.0) -> Self:
        f64 = matrix.backend.f64
        with matrix.scope():
            rows = f64.asarray(matrix.reader.read(slice(0, matrix.rows), ALL))
            # The rows are copied because the caller may reuse its buffer.
            rows = f64.xp.astype(rows, f64.dtype(matrix.precision.result), copy=True)
            weights = matrix.weights and f64.asarray(matrix.weights.values)
        stream = self.flushed() if self._pending and self._pending.backend is not f64 else self
        kept = rows, weights, matrix.weight, matrix.precision, f64
        pending = _Pending(*kept, stream._pending, limit, decay)
        stream = replace(
            stream,
            weight=self.weight * decay + matrix.weight,
            count=self.count + matrix.count,
            _pending=pending,
            _pending_rows=stream._pending_rows + matrix.rows,
        )
        return stream.flushed() if stream._pending_rows >= limit else stream

    def _buffered(self) -> tuple[Matrix, float]:
        """Return the buffered rows with their decayed weights, and the decay of the summary."""
        batches, factors, batch = [], [1.0], self._pending
        while batch is not None:
            batches.append(batch)
            factors.append(factors[-1] * batch.decay)
            batch = batch.earlier
        backend, decay = batches[0].backend, factors.pop()
        precision = reduce(coarser, (batch.precision for batch in batches))
        with backend.scope():
            matrix = Matrix.of(backend.xp.concat([b.rows for b in batches]), backend, precision)
            if factors[-1] == 1 and all(batch.weights is None for batch in batches):
                return matrix, decay
            ones, sizes = backend.zeros((matrix.rows,)) + 1, [b.rows.shape[0] for b in batches]
            given = (ones[: b.rows.shape[0]] if b.weights is None else b.weights for b in batches)
            values = backend.xp.concat(list(given))
            if factors[-1] != 1:
                values = values * backend.asarray(np.repeat(factors, sizes))
        # Each batch's totals are known already, so reading the sum would be a needless wait.
        weight = sum(batch.weight * factor for batch, factor in zip(batches, factors, strict=True))
        count = self.count - (self._summary.count if self._summary else 0)
        totals = WeightTotals(weight, count, 0.0, 0.0)
        return replace(matrix, weights=Weights(values, backend, totals)), decay


def _decayed(summary: Summary | None, decay: float) -> Summary | None:
    if summary is None or decay == 1:
        return summary
    with summary.backend.scope():
        return summary.scaled(decay)
