"""Arrays of 8-bit floats, which have next to no arithmetic and so are widened a block at a time."""

from dataclasses import dataclass

from gpupca.backends import Array, Backend
from gpupca.data.matrix import Reader


@dataclass(frozen=True)
class Float8Reader(Reader):
    """A reader that gives another's blocks as float32, which holds each of their values exactly."""

    reader: Reader
    backend: Backend
    dtype = "float32"

    def read(self, rows: slice, columns: slice) -> Array:
        return self.backend.put(self.reader.read(rows, columns), self.dtype)

    def take(self, indices: Array) -> Array:
        return self.backend.put(self.reader.take(indices), self.dtype)
