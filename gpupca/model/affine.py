"""The linear maps that fitted models apply to rows."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from gpupca.backends import HOST, Backend, HostArray, Products
from gpupca.backends.passes import Passes, PreparedMap
from gpupca.moments.columns import Columns

T = TypeVar("T")

# A centre within this many deviations of zero is not subtracted before a narrow product. The rows
# are then only about twice as long, which was judged worth the time saved. `project` checks errors.
SMALL_CENTRE = 2
MILD_MAGNIFICATION = 4  # Past this, rows twice as long would be near to failing that check.
WHITE_PEAK = 5.5  # The largest of many whitened scores is about this, as in a normal sample.


class DeviceCache:
    """The arrays that have been sent to each device, so that a repeated call uploads nothing."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCache, ()  # A copy starts empty, as its process may not have the devices.

    def get(self, backend: Backend, name: Hashable, make: Callable[[], T]) -> T:
        key = type(backend), backend.xp.__name__, backend.name, backend.has_float64, name
        found: T | None = self._kept.get(key)
        if found is None:
            with backend.lasting() as may_keep:
                found = make()
            if may_keep:
                self._kept[key] = found
        return found


@dataclass(frozen=True)
class Affine:
    """The map `(x - centre) @ linear.T + bias`, in host float64, and its form on each device."""

    linear: HostArray
    centre: HostArray
    deviation: HostArray  # The columns of x are expected to have these deviations.
    bias: HostArray | float = 0.0
    # A narrow product errs with the longest row times the largest gain, over the largest result.
    # This foretells that figure for a whitening map, which has the largest. Otherwise it is 0.
    magnification: float = 0.0
    _cache: DeviceCache = field(default_factory=DeviceCache, init=False, repr=False)

    @classmethod
    def about(cls, columns: Columns, linear: HostArray, longest_row: float = 0.0) -> "Affine":
        """Return the map that subtracts the centre of these columns and applies `linear`.

        `longest_row` is given for a map that whitens.
        """
        rest = columns.centre_rest
        bias = -linear @ rest if rest.any() else 0.0
        gain = longest_row and float(HOST.row_squares(linear).max(initial=0)) ** 0.5
        return cls(linear, columns.centre, columns.deviation, bias, longest_row * gain / WHITE_PEAK)

    @classmethod
    def to_rows(cls, linear: HostArray, centre: HostArray) -> "Affine":
        """Return the map from scores back to rows about this centre."""
        zeros = np.zeros(linear.shape[1])
        return cls(linear, zeros, zeros, centre)

    def prepared(self, passes: Passes) -> PreparedMap:
        name = type(passes).__name__, passes.products
        return self._cache.get(passes.backend, name, lambda: self._prepare(passes))

    def _prepare(self, passes: Passes) -> PreparedMap:
        """Send the map to the device. Any part of the centre left in the rows goes in the bias."""
        shift = passes.shift_for(self.centre, self.deviation).astype(passes.products.dtype)
        is_small = np.linalg.norm(shift) <= SMALL_CENTRE * np.linalg.norm(self.deviation)
        is_small &= self.magnification < MILD_MAGNIFICATION
        if is_small and passes.products is not Products.DOUBLE:
            shift = np.zeros_like(shift)
        return passes.prepare(shift, self.linear, self.linear @ (shift - self.centre) + self.bias)
