"""Rows and columns out of each kind of container, without copying the rest of it."""

from dataclasses import dataclass
from math import prod
from typing import Any, Protocol

import numpy as np

from gpupca.backends import Array, Backend, HostArray


class Reader(Protocol):
    def read(self, rows: slice, columns: slice) -> Array: ...

    def take(self, indices: HostArray) -> Array: ...


@dataclass(frozen=True)
class ArrayReader:
    """An array of shape (..., p) in any memory order, or a sparse matrix."""

    array: Array
    backend: Backend

    def read(self, rows: slice, columns: slice) -> Array:
        if self.array.ndim == 2:
            return self.array[rows, columns]
        pieces = self._pieces(self.array[..., columns], rows.start, rows.stop)
        return pieces[0] if len(pieces) == 1 else self.backend.xp.concat(pieces)

    def _pieces(self, array: Array, start: int, stop: int) -> list[Array]:
        """Flattening all of a strided array would copy it, so flatten only these rows."""
        if start == stop:
            return []
        if array.ndim == 2:
            return [array[start:stop, :]]
        inner = prod(array.shape[1:-1])
        (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
        if first == last:
            return self._pieces(array[first, ...], head, tail)
        pieces = self._pieces(array[first, ...], head, inner) if head else []
        if (whole := first + (head > 0)) < last:
            pieces.append(self.backend.xp.reshape(array[whole:last, ...], (-1, array.shape[-1])))
        return pieces + (self._pieces(array[last, ...], 0, tail) if tail else [])

    def take(self, indices: HostArray) -> Array:
        if self.array.ndim == 2:
            return self.backend.take_rows(self.array, indices)
        places = np.stack(np.unravel_index(indices, self.array.shape[:-1]), axis=1).tolist()
        return self.backend.xp.stack([self.array[(*place, slice(None))] for place in places])


@dataclass(frozen=True)
class FrameReader:
    """A pandas or Polars DataFrame of numbers. A missing value is read as NaN."""

    frame: Any
    dtype: str

    def read(self, rows: slice | HostArray, columns: slice) -> Array:
        if hasattr(self.frame, "iloc"):
            return self.frame.iloc[rows, columns].to_numpy(self.dtype, na_value=np.nan)
        return np.asarray(self.frame[rows, columns].to_numpy(), self.dtype)

    def take(self, indices: HostArray) -> Array:
        return self.read(indices, slice(None))
