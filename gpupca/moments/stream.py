"""One exact pass over batches of any sizes, in memory that does not depend on the rows."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, TypeAlias

import numpy as np

from gpupca.backends import HOST, Array, Backend
from gpupca.backends.norms import norm
from gpupca.backends.rows import ALL
from gpupca.backends.weights import Weights
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import Precision, coarser, overflow
from gpupca.moments.moments import Moments
from gpupca.moments.triangle import Triangle

Summary: TypeAlias = Moments | Triangle

# Small batches are gathered until their products outweigh the fixed costs of a summary. These
# sizes were chosen from estimates of those costs.
LEAST_SUMMARISED = 1024  # A summary costs as much as the arithmetic of a few hundred rows.
SUMMARY_LAUNCHES = 50  # On a card, it also costs about this many array operations.
# So a card gathers up to this many rows and entries. Summarising takes up to 24 bytes an entry,
# and an entry for each 200 free bytes keeps that to an eighth of the free memory.
MOST_GATHERED_ROWS, MOST_GATHERED_ENTRIES, FREE_BYTES_PER_ENTRY = 2**16, 2**26, 200
TAME = 1e15  # Smaller values have squares under 1e30, so no variance overflows float32.
LARGEST_NORM = 1e153  # Its square is about 180 times under the largest float64.


def summarise(matrix: Matrix) -> Summary:
    """Summarise the rows well enough for any components, since a stream cannot be read again."""
    with matrix.scope():
        if matrix.precision.is_narrow:
            return Moments.of(matrix)
        # Products are several times as fast as QR, but a card would wait to learn if they serve.
        may_serve = not matrix.backend.is_card and matrix.count > matrix.width
        found = Triangle.of_moments(Moments.of(matrix), matrix) if may_serve else None
        return found or Triangle.of(matrix)


def merge(first: Summary | None, second: Summary | None) -> Summary | None:
    """Return the summary of both, on the first one's backend. None stands for no rows."""
    if first is None or second is None:
        return first or second
    with first.backend.scope():
        second = second.to(first.backend)
        if isinstance(first, Triangle) and isinstance(second, Triangle):
            return first.merge(second)
        left, right = (s.moments() if isinstance(s, Triangle) else s for s in (first, second))
        return left.merge(right)


def is_summarised_at_once(matrix: Matrix, limit: int) -> bool:
    # Rows are kept for later as floats, which long integers may not fit.
    return matrix.rows >= limit or not matrix.is_exact_as_floats()


@dataclass(frozen=True)
class _Pending:
    """A copy of a small batch. It links to earlier ones, so adding a batch copies no list."""

    rows: Array
    weights: Array | None
    precision: Precision
    backend: Backend
    earlier: "_Pending | None"
    limit: int = 0  # The batches are summarised once they have this many rows.


@dataclass(frozen=True)
class Stream:
    """The rows seen so far. It is immutable, so a batch that fails loses nothing."""

    weight: float = 0.0
    count: int = 0
    _summary: Summary | None = None
    _pending: _Pending | None = None
    _pending_rows: int = 0
    most_entries = MOST_GATHERED_ENTRIES

    @classmethod
    def of(cls, summary: Summary | None) -> Self:
        return cls() if summary is None else cls(summary.weight, summary.count, summary)

    def __reduce__(self) -> tuple[Any, ...]:
        held = None
        if (pending := self._pending_matrix()) is not None:
            rows = HOST.put(pending.reader.read(ALL, ALL))
            weights = pending.weights and pending.host_weights()
            held = _Pending(rows, weights, pending.precision, HOST, None)
        summary = self._summary and self._summary.to(HOST)
        return Stream, (self.weight, self.count, summary, held, self._pending_rows)

    def with_batch(self, matrix: Matrix) -> Self:
        if matrix.count == 0:
            return self
        with matrix.scope():
            limit = self._limit(matrix)
            is_large = is_summarised_at_once(matrix, limit)
            # Checking rows before they are sent to a device avoids a wait for their summary.
            is_tame = (matrix.is_sent or not is_large) and matrix.peak() < TAME
            if is_large or not is_tame:
                stream = self._summarising(matrix)
                return stream if is_tame else stream.checked(matrix)
        return self._gathering(matrix, limit)

    def _limit(self, matrix: Matrix) -> int:
        """Return how many rows like these are worth a summary. Fewer are kept for later."""
        f64, width, pending = matrix.backend.f64, matrix.width, self._pending
        if not f64.is_card:
            return max(LEAST_SUMMARISED, width)
        if pending is not None and pending.backend is f64:
            return pending.limit
        entries = min(self.most_entries, f64.free_memory() // FREE_BYTES_PER_ENTRY)
        return max(LEAST_SUMMARISED, width, min(MOST_GATHERED_ROWS, entries // width))

    def _summarising(self, matrix: Matrix) -> Self:
        with matrix.float64_passes().sharing(matrix, matrix.width):
            return self.flushed().with_summary(summarise(matrix))

    def _gathering(self, matrix: Matrix, limit: int) -> Self:
        f64 = matrix.backend.f64
        with matrix.scope():
            rows = f64.put(matrix.reader.read(slice(0, matrix.rows), ALL))
            # The rows are copied because the caller may reuse its buffer.
            rows = f64.xp.astype(rows, f64.dtype(matrix.precision.result), copy=True)
            weights = matrix.weights and f64.put(matrix.weights.values)
        stream = self.flushed() if self._pending and self._pending.backend is not f64 else self
        stream = replace(
            stream,
            weight=self.weight + matrix.weight,
            count=self.count + matrix.count,
            _pending=_Pending(rows, weights, matrix.precision, f64, stream._pending, limit),
            _pending_rows=stream._pending_rows + matrix.rows,
        )
        return stream.flushed() if stream._pending_rows >= limit else stream

    def checked(self, latest: Matrix | None = None) -> Self:
        """Refuse NaN and variances that overflow, which would spoil the summary for good."""
        assert self._summary is not None
        columns = self._summary.columns(Options(ddof=0))
        dtype = columns.precision.result
        variance = columns.deviation.max() ** 2
        if not (variance < np.finfo(dtype).max and norm(columns.norms) < LARGEST_NORM):
            if latest is not None:
                latest.refuse_non_finite()
            raise overflow("The variances", dtype)
        return self

    def with_summary(self, summary: Summary | None) -> Self:
        """Return the stream with these rows too. Its summary moves to the new one's backend."""
        if summary is None:
            return self
        weight, count = self.weight + summary.weight, self.count + summary.count
        joint = merge(summary, self._summary)
        return replace(self, weight=weight, count=count, _summary=joint)

    def _pending_matrix(self) -> Matrix | None:
        batches, batch = [], self._pending
        while batch is not None:
            batches.append(batch)
            batch = batch.earlier
        if not batches:
            return None
        backend = batches[0].backend
        precision = reduce(coarser, (batch.precision for batch in batches))
        with backend.scope():
            matrix = Matrix.of(backend.xp.concat([b.rows for b in batches]), backend, precision)
            if all(batch.weights is None for batch in batches):
                return matrix
            ones = backend.zeros((matrix.rows,)) + 1
            weights = [ones[: b.rows.shape[0]] if b.weights is None else b.weights for b in batches]
            return replace(matrix, weights=Weights(backend.xp.concat(weights), backend))

    def all_rows(self) -> Matrix | None:
        """Return the rows themselves while they are too few to summarise, and else None."""
        pending = self._pending
        if self._summary is not None or pending is None:
            return None
        is_few = self._pending_rows < max(LEAST_SUMMARISED, pending.rows.shape[1])
        return self._pending_matrix() if is_few else None

    def flushed(self) -> Self:
        if (matrix := self._pending_matrix()) is None:
            return self
        summary = summarise(replace(matrix, is_one_block=matrix.backend.is_card))
        return self.of(self._summary).with_summary(summary)

    def summary(self) -> Summary | None:
        """Return the summary of all the rows, or None if there are none."""
        return self.flushed()._summary
