"""A matrix as several shorter ones, for work whose intermediate results would be too large."""

from collections.abc import Iterator
from dataclasses import replace

from gpupca.backends import HOST, Array
from gpupca.backends.base import even_slices
from gpupca.backends.weights import Weights
from gpupca.data.matrix import Matrix, Reader
from gpupca.data.sparse import SparseReader, sparse_array


class _SliceReader(Reader):
    """Reads a slice of another reader's rows."""

    def __init__(self, reader: Reader, part: slice) -> None:
        self.reader, self.part, self.dtype = reader, part, reader.dtype
        self.whole = None if reader.whole is None else reader.whole[part, :]

    def read(self, rows: slice, columns: slice) -> Array:
        return self.reader.read(self._within(rows), columns)

    def take(self, indices: Array) -> Array:
        return self.reader.take(indices + self.part.start)

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        return self.reader.rounded_off(self._within(rows), columns)

    def _within(self, rows: slice) -> slice:
        chosen = range(self.part.start, self.part.stop)[rows]
        return slice(chosen.start, chosen.stop)


def in_blocks(matrix: Matrix, entries: int) -> Iterator[Matrix]:
    """Yield the rows as one or more matrices of two axes, each of about that many entries.

    Each numbers its rows from 0, so an error that names a row must come from `matrix`.
    """
    count = -(-matrix.rows * matrix.width // entries)
    for part in even_slices(matrix.rows, count) or [slice(0, 0)]:
        reader: Reader = _SliceReader(matrix.reader, part)
        if matrix.is_sparse:
            reader = SparseReader(sparse_array(matrix)[part], HOST)
        weights = matrix.weights and Weights(matrix.weights.values[part], matrix.weights.backend)
        shape = part.stop - part.start, matrix.width
        yield replace(matrix, reader=reader, shape=shape, weights=weights)
