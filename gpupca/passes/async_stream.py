"""A stream that never waits for its GPU, as it reads nothing back until its last batch is in.

Its total weight and count stay on the GPU, as arrays of one entry. NaN, infinity and negative
weights all make its summary non-finite for good, so they are still refused, but only at the end.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import sqrt
from typing import Any, Self

from gpupca.backends import Array, Backend
from gpupca.backends.weights import Weights
from gpupca.data.matrix import ALL, Matrix
from gpupca.passes.stream import SUMMARY_LAUNCHES, Stream, is_summarised_at_once


def worth_joining(backend: Backend) -> int:
    """Return the width up to which one summary of several parts is cheaper than one of each.

    It multiplies the parts by each other for nothing, and saves all but one part's launches.
    """
    costs = backend.costs
    return int(sqrt(costs.overhead(SUMMARY_LAUNCHES, 0) / (2**14 * costs.double)))


class _AsyncMatrix(Matrix):
    """Rows whose total weight and count stay on the device, as 0-D arrays."""

    @cached_property
    def weight(self) -> Any:
        return self.backend.xp.sum(self.weights.values) if self.weights else float(self.rows)

    @cached_property
    def count(self) -> Any:
        return self.backend.xp.count_nonzero(self.weights.values) if self.weights else self.rows

    def sample_rows(self, size: int) -> Array:
        # Where every row is padding, what was drawn may be NaN, and must not become the shift.
        rows = super().sample_rows(size)
        return rows if self.weights is None else self.backend.xp.where(self.weight > 0, rows, 0)


class AsyncStream(Stream):
    """A stream of GPU batches that never waits for the GPU, until `read` checks it."""

    most_entries = 2**22  # A model has a stream for each layer, so each gathers only 16 MB.

    def with_batch(self, matrix: Matrix, decay: float = 1.0) -> Self:
        if matrix.rows == 0:
            return self
        matrix = _AsyncMatrix(**vars(matrix))
        with matrix.scope():
            if is_summarised_at_once(matrix, limit := self._limit(matrix)):
                return self._summarising(matrix)
            return self._gathering(matrix, limit)

    def _buffered(self) -> tuple[Matrix, float]:
        return _AsyncMatrix(**vars(super()._buffered()[0])), 1.0

    def read(self, width: int) -> Iterator[Stream]:
        """Wait for the GPU, and yield an ordinary, checked stream for each `width` columns."""
        summary, pending = self._summary, super()._buffered()[0] if self._pending else None
        if summary is not None:
            summary = replace(summary, weight=float(summary.weight), count=int(summary.count))
        whole = summary.shift.shape[0] if summary else pending.width if pending else 0
        for start in range(0, whole, width):
            stream, columns = Stream(), slice(start, start + width)
            if summary is not None and summary.count:
                with summary.backend.scope():
                    part = summary if width == whole else summary.part(columns)
                    stream = Stream.of(part).checked()
            if pending is not None:
                rows = pending.reader.read(ALL, columns)
                held = Matrix.of(rows, pending.backend, pending.precision)
                weights = pending.weights and Weights(pending.weights.values, pending.backend)
                stream = stream.with_batch(replace(held, weights=weights))
            yield stream
