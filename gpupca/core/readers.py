"""Rows and columns out of a DataFrame, without copying the rest of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import Array, HostArray


@dataclass(frozen=True)
class FrameReader:
    """A pandas or Polars DataFrame of numbers. A missing value is read as NaN."""

    frame: Any
    dtype: str
    whole = None

    def read(self, rows: slice | HostArray, columns: slice) -> Array:
        if hasattr(self.frame, "iloc"):
            return self.frame.iloc[rows, columns].to_numpy(self.dtype, na_value=np.nan)
        return np.asarray(self.frame[rows, columns].to_numpy(), self.dtype)

    def take(self, indices: HostArray) -> Array:
        return self.read(indices, slice(None))
