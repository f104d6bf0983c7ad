"""pandas and Polars DataFrames, of which large ones are read in blocks and never copied whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from gpupca.backends import HOST, Array, HostArray
from gpupca.backends.integers import LARGEST_EXACT, LONG_INTEGERS, rounded_off
from gpupca.data.matrix import ArrayReader, Matrix, Reader
from gpupca.data.objects import as_floats
from gpupca.data.precision import PRECISIONS

# Up to this many entries, which take 8 MB, indexing a frame costs more than copying all of it.
CONVERTED_AT_ONCE = 2**20


@dataclass(frozen=True)
class FrameReader:
    """A reader of a DataFrame of numbers. A missing value is read as NaN."""

    frame: Any
    dtype: str
    long_integers: dict[int, str]  # It maps each column of 64-bit integers to its dtype.
    whole = None

    def read(self, rows: slice | HostArray, columns: slice) -> Array:
        return _values(getattr(self.frame, "iloc", self.frame)[rows, columns], self.dtype)

    def take(self, indices: HostArray) -> Array:
        return self.read(indices, slice(None))

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        if not self._inexact:
            return None
        places = range(self.frame.shape[1])[columns]
        rest = np.zeros((len(range(len(self.frame))[rows]), len(places)))
        for place in filter(places.__contains__, self._inexact):
            found = rounded_off(HOST, self._integers(rows, place))
            rest[:, places.index(place)] = 0 if found is None else found
        return rest

    @cached_property
    def _inexact(self) -> list[int]:
        """The columns with integers that float64 cannot hold exactly."""
        if not self.long_integers or len(self.frame) == 0:
            return []
        chosen = getattr(self.frame, "iloc", self.frame)[:, list(self.long_integers)]
        ends = np.array([end.to_numpy() for end in (chosen.min(), chosen.max())], object)
        pairs = zip(self.long_integers, ends.reshape(2, -1).T, strict=True)
        return [place for place, pair in pairs if any(map(_is_too_long, pair))]

    def _integers(self, rows: slice, place: int) -> HostArray:
        if hasattr(self.frame, "iloc"):
            column = self.frame.iloc[rows, place].fillna(0)
        else:
            column = self.frame[rows, place].fill_null(0)
        return np.asarray(column.to_numpy(), self.long_integers[place])


def _values(frame: Any, dtype: str) -> HostArray:
    if hasattr(frame, "iloc"):
        return np.asarray(frame.to_numpy(dtype, na_value=np.nan))
    return np.asarray(frame.to_numpy(), dtype)


def _reader(frame: Any, dtype: str, long_integers: dict[int, str]) -> Reader:
    if 0 < prod(frame.shape) <= CONVERTED_AT_ONCE:
        values = _values(frame, dtype)
        if not long_integers or HOST.peak(values) < LARGEST_EXACT:
            return ArrayReader(values, HOST)
    return FrameReader(frame, dtype, long_integers)


def _is_too_long(end: Any) -> bool:
    # A column with nothing but missing values has no number as its least or largest one.
    return isinstance(end, int | float | np.number) and abs(float(end)) >= LARGEST_EXACT


def frame_matrix(frame: Any, name: str) -> Matrix:
    labels = frame.columns.tolist() if hasattr(frame, "iloc") else frame.columns
    dtypes = list(frame.dtypes)
    native = {
        index: dtype.newbyteorder()
        for index, dtype in enumerate(dtypes)
        if isinstance(dtype, np.dtype) and not dtype.isnative
    }
    if native:  # pandas cannot index big-endian columns, which FITS files give.
        frame = frame.set_axis(range(frame.shape[1]), axis=1).astype(native)
        dtypes = list(frame.dtypes)
    # NumPy takes microseconds to name a dtype, and most columns share theirs.
    kind_of = {dtype: str(dtype).lower().removesuffix("[pyarrow]") for dtype in set(dtypes)}
    kinds = [kind_of[dtype] for dtype in dtypes]
    for index, kind in enumerate(kinds):
        if not kind.startswith(("float", "double", "int", "uint", "bool", "sparse")):
            column = np.asarray(getattr(frame, "iloc", frame)[:, index])
            if column.dtype.kind not in "fiub":  # A category of numbers has one of these kinds.
                values = column.astype(str) if column.dtype.kind in "mM" else column
                as_floats(values[:, None], name, f"{index} ({labels[index]!r})")
    names = set(kinds)
    dtype = "float64" if names - {"float16", "float32"} else max(names)
    long_integers = {index: kind for index, kind in enumerate(kinds) if kind in LONG_INTEGERS}
    reader, precision = _reader(frame, dtype, long_integers), PRECISIONS[dtype]
    if long_integers:
        precision = replace(precision, long_integers=tuple(kind in LONG_INTEGERS for kind in kinds))
    return Matrix(
        reader, frame.shape, HOST, HOST, precision=precision, home=HOST, labels=labels, name=name
    )
