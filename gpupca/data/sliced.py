"""The reader of every container that is not an array: stores, tables and columns of vectors."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.base import CACHED_BLOCK
from gpupca.backends.integers import rounded_off
from gpupca.data.matrix import ALL, Reader, boxes_of


@dataclass(frozen=True)
class SlicedReader(Reader):
    """Reads blocks of rows from a container of shape (..., p), which is never copied whole."""

    fetch: Callable[[tuple[Any, ...]], HostArray]  # container[key] for a slice on each axis
    shape: tuple[int, ...]
    dtype: str
    name: str
    nulls_as_nan: bool = False  # Otherwise an entry that `fetch` masks is refused.
    takes_indices: bool = False  # The first item of a key may be an array of indices.
    max_rows: int = sys.maxsize  # per fetch, for containers that load whole rows for any columns
    chunk_rows: int = 1  # Each thread caches this many rows, so a chunk is decompressed once.
    exact_columns: dict[int, HostArray] = field(default_factory=dict)  # integers past 2**53
    _cache: threading.local = field(default_factory=threading.local)

    def read(self, rows: slice, columns: slice) -> HostArray:
        start, stop, _ = rows.indices(prod(self.shape[:-1]))
        if not 0 < stop - start < self.chunk_rows or columns != ALL:
            return self._read(start, stop, columns)
        firsts = range(start - start % self.chunk_rows, stop, self.chunk_rows)
        # A view would keep its chunk alive beside the next one.
        pieces = [self._chunk_at(at)[max(start - at, 0) : stop - at].copy() for at in firsts]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def take(self, indices: HostArray) -> HostArray:
        if self.takes_indices and len(self.shape) == 2 and len(indices):
            return self._checked(self.fetch((indices, ALL)), indices)
        # Rows that lie close together are read in one slice.
        width, order = self.shape[-1], np.argsort(indices)
        groups = indices[order] // max(self.chunk_rows, CACHED_BLOCK // width)
        taken = np.empty((len(indices), width), HOST.dtype(self.dtype))
        for group in np.split(order, np.flatnonzero(np.diff(groups)) + 1) if len(order) else ():
            rows = indices[group]
            taken[group] = self._read(int(rows[0]), int(rows[-1]) + 1, ALL)[rows - rows[0]]
        return taken

    def rounded_off(self, rows: slice, columns: slice) -> Any:
        if not self.exact_columns:
            return super().rounded_off(rows, columns)
        wanted = range(self.shape[-1])[columns]
        rest = np.zeros((len(range(self.shape[0])[rows]), len(wanted)))
        for column, integers in self.exact_columns.items():
            if column in wanted and (lost := rounded_off(HOST, integers[rows])) is not None:
                rest[:, wanted.index(column)] = lost
        return rest

    def _chunk_at(self, first: int) -> HostArray:
        cache = self._cache
        if getattr(cache, "first", None) != first:
            cache.first = cache.rows = None  # Free the last chunk before the next is read.
            cache.rows = self._read(first, min(first + self.chunk_rows, prod(self.shape[:-1])), ALL)
            cache.first = first
        return np.asarray(cache.rows)

    def _read(self, start: int, stop: int, columns: slice) -> HostArray:
        leading, firsts = self.shape[:-1], range(start, stop, self.max_rows)
        boxes = [b for at in firsts for b in boxes_of(leading, at, min(at + self.max_rows, stop))]
        if len(boxes) == 1:
            return self._checked(self.fetch((*boxes[0], columns)), range(start, stop))
        width, row = len(range(self.shape[-1])[columns]), 0
        block = np.empty((max(stop - start, 0), width), HOST.dtype(self.dtype))
        for box in boxes:
            piece = self._checked(self.fetch((*box, columns)), range(start + row, stop))
            block[row : row + len(piece)] = piece
            row += len(piece)
        return block

    def _checked(self, piece: Any, rows: range | HostArray) -> HostArray:
        """Return a fetched piece as 2-D in the reader's dtype. `rows` numbers it for errors."""
        piece, dtype = piece.reshape(-1, piece.shape[-1]), HOST.dtype(self.dtype)
        if not np.ma.is_masked(piece):
            return np.asarray(piece, dtype)
        if self.nulls_as_nan:
            return np.asarray(piece.astype(dtype).filled(np.nan))
        raise ValueError(
            f"{self.name} has a null at row {rows[piece.mask.any(axis=1).argmax()]}. Drop or fill "
            "the rows that have one."
        )
