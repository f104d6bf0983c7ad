"""Sample weights, which stay on the rows' device, and their totals on the host."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.backends.base import Array, Backend, HostArray


@dataclass(frozen=True)
class WeightTotals:
    weight: float
    count: int  # rows whose weight is not 0
    least: float
    most: float


class Weights:
    """The float64 weight of each row. Their totals are read from the device once, if needed."""

    def __init__(self, values: Array, backend: Backend, totals: WeightTotals | None = None) -> None:
        self.values, self.backend, self._totals = values, backend, totals

    @cached_property
    def roots(self) -> Array:
        return self.backend.xp.sqrt(self.values)

    @cached_property
    def running_sums(self) -> Array:
        return self.backend.xp.cumulative_sum(self.values)

    @property
    def totals(self) -> WeightTotals:
        if self._totals is None:
            with self.backend.scope():
                self.read_beside(self.values[:0])
        assert self._totals is not None
        return self._totals

    def read_beside(self, vector: Array) -> HostArray:
        """Read a float64 vector back, and in the same transfer the totals if they are unknown."""
        backend, xp, values = self.backend, self.backend.xp, self.values
        if self._totals is not None:
            return backend.to_host(vector)
        if values.shape[0] == 0:
            values = backend.zeros((1,))
        count = xp.sum(xp.astype(values != 0, values.dtype))
        totals = xp.stack([xp.sum(values), count, xp.min(values), xp.max(values)])
        both = backend.to_host(xp.concat([totals, vector]))
        weight, count, least, most = map(float, both[:4])
        self._totals = WeightTotals(weight, int(count), least, most)
        return np.asarray(both[4:])

    def recounted(self) -> "Weights":
        """Return the weights without the totals that were given, which may lack the extremes."""
        return Weights(self.values, self.backend)

    def to(self, backend: Backend) -> "Weights":
        return Weights(backend.asarray(self.values), backend, self._totals)

    def take(self, indices: Array) -> "Weights":
        return Weights(self.backend.take_rows(self.values, indices), self.backend)
