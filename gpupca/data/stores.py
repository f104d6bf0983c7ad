"""Arrays that stay on disk until they are sliced, such as h5py's and zarr's."""

import threading
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.base import CACHED_BLOCK
from gpupca.data.matrix import ALL, Matrix, Reader
from gpupca.data.precision import precision_of

# A thread keeps at most this many bytes of decompressed rows. It was chosen as the size that
# zarr's largest default chunk has.
LARGEST_BAND = 2**26


def is_store(X: Any) -> bool:
    """Tell whether X, which is no array of a known library, can be sliced into blocks of rows."""
    has_numbers = hasattr(X, "dtype") and getattr(X.dtype, "kind", None) not in tuple("OUST")
    is_sliceable = hasattr(X, "__getitem__") and not hasattr(X, "tocsr")  # Blocks must be dense.
    return has_numbers and is_sliceable and len(getattr(X, "shape", None) or ()) >= 2


class StoreReader(Reader):
    """A reader that asks a store for nothing but slices.

    A store decompresses a whole chunk to give any part of it. So where chunks are taller than
    blocks, each thread reads a band of whole chunks at once and cuts its blocks from that.
    """

    def __init__(self, store: Any, name: str) -> None:
        self._store, self._name, self._shape = store, name, tuple(store.shape)
        # netCDF unpacks integers to floats, so only a slice tells the dtype that blocks will have.
        self._dtype = np.asarray(store[(slice(0, 1),) * len(self._shape)]).dtype.newbyteorder("=")
        self.dtype = HOST.dtype_name(np.empty(0, self._dtype))
        chunks = getattr(store, "chunks", None)
        is_chunked = isinstance(chunks, tuple) and isinstance(chunks[0], int)
        height = chunks[0] * prod(self._shape[1:-1]) if chunks and is_chunked else 1
        self._band = max(1, min(height, LARGEST_BAND // (self._shape[-1] * self._dtype.itemsize)))
        self._held = threading.local()

    def read(self, rows: slice, columns: slice) -> HostArray:
        start, stop, _ = rows.indices(prod(self._shape[:-1]))
        if not 0 < stop - start < self._band or columns != ALL:
            return self._sliced(start, stop, columns)
        firsts = range(start - start % self._band, stop, self._band)
        # The first piece is copied, since a view would keep its band beside the next one.
        pieces = [self._band_at(at)[max(start - at, 0) : stop - at].copy() for at in firsts]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def take(self, indices: HostArray) -> HostArray:
        """Read rows that lie close together in one slice, so that no chunk is read for each."""
        width, order = self._shape[-1], np.argsort(indices)
        groups = indices[order] // max(self._band, CACHED_BLOCK // width)
        taken = np.empty((len(indices), width), self._dtype)
        for places in np.split(order, np.flatnonzero(np.diff(groups)) + 1) if len(order) else ():
            rows = indices[places]
            taken[places] = self._sliced(int(rows[0]), int(rows[-1]) + 1, ALL)[rows - rows[0]]
        return taken

    def _band_at(self, first: int) -> HostArray:
        held = self._held
        if getattr(held, "first", None) != first:
            held.first = held.rows = None  # This frees the last band before the next is read.
            held.rows = self._sliced(first, min(first + self._band, prod(self._shape[:-1])), ALL)
            held.first = first
        return np.asarray(held.rows)

    def _sliced(self, start: int, stop: int, columns: slice) -> HostArray:
        width = len(range(self._shape[-1])[columns])
        pieces: list[HostArray] = []
        for box in _boxes(self._shape[:-1], start, stop):
            piece = self._store[(*box, columns)]
            if np.ma.is_masked(piece):
                first = start + sum(map(len, pieces))
                row = first + int(piece.mask.reshape(-1, width).any(axis=1).argmax())
                raise ValueError(
                    f"{self._name} has a masked entry at row {row}. Load it, and fill or impute "
                    "its masked entries."
                )
            pieces.append(np.asarray(piece, self._dtype).reshape(-1, width))
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate([np.empty((0, width), self._dtype), *pieces])


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Yield a few slicings of `shape` that together cover these flat positions, in order."""
    inner = prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        if offset == 0 and (count := (stop - start) // inner):
            yield slice(index, index + count), *[ALL] * len(shape[1:])
            start += count * inner
        else:
            end = min(inner, offset + stop - start)
            yield from ((slice(index, index + 1), *box) for box in _boxes(shape[1:], offset, end))
            start += end - offset


def store_matrix(store: Any, name: str) -> Matrix:
    reader = StoreReader(store, name)
    precision = precision_of(reader.dtype, name)
    return Matrix(reader, tuple(store.shape), HOST, HOST, precision=precision, home=HOST, name=name)
