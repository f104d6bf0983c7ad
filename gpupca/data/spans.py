"""A matrix as several shorter ones, for work whose intermediate results would be too large."""

from collections.abc import Iterator
from dataclasses import replace

from gpupca.backends import HOST, Array
from gpupca.backends.base import even_spans
from gpupca.backends.weights import Weights
from gpupca.data.matrix import Matrix, Reader
from gpupca.data.sparse import SparseReader, sparse_array


class _Span(Reader):
    """Reads a slice of another reader's rows."""

    def __init__(self, reader: Reader, span: slice) -> None:
        self.reader, self.span, self.dtype = reader, span, reader.dtype
        self.whole = None if reader.whole is None else reader.whole[span, :]

    def read(self, rows: slice, columns: slice) -> Array:
        return self.reader.read(self._within(rows), columns)

    def take(self, indices: Array) -> Array:
        return self.reader.take(indices + self.span.start)

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        return self.reader.rounded_off(self._within(rows), columns)

    def _within(self, rows: slice) -> slice:
        chosen = range(self.span.start, self.span.stop)[rows]
        return slice(chosen.start, chosen.stop)


def in_spans(matrix: Matrix, entries: int) -> Iterator[Matrix]:
    """Yield the rows as one or more matrices of two axes, each of about that many entries.

    Each numbers its rows from 0, so an error that names a row must come from `matrix`.
    """
    count = -(-matrix.rows * matrix.width // entries)
    for span in even_spans(matrix.rows, count) or [slice(0, 0)]:
        reader: Reader = _Span(matrix.reader, span)
        if matrix.is_sparse:
            reader = SparseReader(sparse_array(matrix)[span], HOST)
        weights = matrix.weights and Weights(matrix.weights.values[span], matrix.weights.backend)
        shape = span.stop - span.start, matrix.width
        yield replace(matrix, reader=reader, shape=shape, weights=weights)
