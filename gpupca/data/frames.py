"""Rows and columns out of a DataFrame, without copying the rest of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.backends import HOST, Array, HostArray
from gpupca.backends.integers import LARGEST_EXACT, rounded_off


@dataclass(frozen=True)
class FrameReader:
    """A pandas or Polars DataFrame of numbers. A missing value is read as NaN."""

    frame: Any
    dtype: str
    long_integers: dict[int, str]  # the places and dtypes of the columns of 64-bit integers
    whole = None

    def read(self, rows: slice | HostArray, columns: slice) -> Array:
        if hasattr(self.frame, "iloc"):
            return self.frame.iloc[rows, columns].to_numpy(self.dtype, na_value=np.nan)
        return np.asarray(self.frame[rows, columns].to_numpy(), self.dtype)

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
        """The columns that hold integers which float64 does not."""
        if not self.long_integers or len(self.frame) == 0:
            return []
        chosen = getattr(self.frame, "iloc", self.frame)[:, list(self.long_integers)]
        ends = np.array([end.to_numpy() for end in (chosen.min(), chosen.max())], object)
        is_exact = [all(map(_is_exact, pair)) for pair in ends.reshape(2, -1).T]
        return [
            place for place, exact in zip(self.long_integers, is_exact, strict=True) if not exact
        ]

    def _integers(self, rows: slice, place: int) -> HostArray:
        if hasattr(self.frame, "iloc"):
            column = self.frame.iloc[rows, place].fillna(0)
        else:
            column = self.frame[rows, place].fill_null(0)
        return np.asarray(column.to_numpy(), self.long_integers[place])


def _is_exact(end: Any) -> bool:
    """A column with nothing but missing values has no least or largest one."""
    return not (isinstance(end, int | float | np.number) and abs(float(end)) >= LARGEST_EXACT)
