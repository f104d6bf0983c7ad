"""The affine maps that fitted models apply to rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.moments.columns import ColumnStats

WHITE_ABSMAX = 5.5  # about the largest of many standard normal scores


@dataclass(frozen=True, eq=False)
class Affine:
    """The map `(x - centre) @ linear.T + bias`, in host float64.

    `Passes.prepare` returns a copy whose arrays are on a device, in the form that its passes take.
    """

    linear: Any  # (k, p)
    centre: Any
    deviation: HostArray  # expected of each column of x
    bias: Any = 0.0
    # For a whitening map, the expected `max norm(x) * gain / max abs(score)`, to which the relative
    # error of a float32 product is proportional. Otherwise 0.
    magnification: float = 0.0
    # Only a prepared copy has these: k, and the largest norm of a row of `linear`.
    size: int = 0
    gain: float = 0.0

    @classmethod
    def about(cls, columns: ColumnStats, linear: HostArray, longest_row: float = 0.0) -> "Affine":
        """Return the map that subtracts the centre of these columns and applies `linear`.

        `longest_row` is given for a map that whitens.
        """
        rest = columns.centre_rest
        bias = -linear @ rest if rest.any() else 0.0
        gain = longest_row and float(HOST.row_squares(linear).max(initial=0)) ** 0.5
        return cls(
            linear, columns.centre, columns.deviation, bias, longest_row * gain / WHITE_ABSMAX
        )

    @classmethod
    def to_rows(cls, linear: HostArray, centre: HostArray) -> "Affine":
        """Return the map from scores back to rows about this centre."""
        zeros = np.zeros(linear.shape[1])
        return cls(linear, zeros, zeros, centre)
