"""Each column's mean and spread, and what follows from them: scale, rounding noise, rank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.backends import Array, HostArray, backend_of
from gpupca.core.options import Options, sample_count
from gpupca.core.precision import Precision


def norm(values: HostArray) -> float:
    """The Euclidean norm, safe from overflow and underflow."""
    largest = float(np.abs(values).max(initial=0))
    return largest and largest * float(np.linalg.norm(values / largest))


def along(components: Array, sizes: HostArray) -> HostArray:
    """The size, along each component, of independent errors with these sizes by column."""
    backend, largest = backend_of(components), sizes.max() or 1.0
    squares = backend.to_host(components**2 @ backend.put((sizes / largest) ** 2))
    return np.asarray(largest * np.sqrt(squares))


@dataclass(frozen=True)
class Columns:
    """Host float64 statistics of the fitted rows."""

    mean: HostArray
    norms: HostArray  # of the weighted columns about their mean
    weight: float
    count: int  # rows that carry weight
    precision: Precision
    center: bool
    standardize: bool
    ddof: float

    @classmethod
    def of(
        cls,
        mean: HostArray,
        norms: HostArray,
        weight: float,
        count: int,
        precision: Precision,
        options: Options,
    ) -> "Columns":
        center, standardize, ddof = options.center, options.standardize, options.ddof
        return cls(mean, norms, weight, count, precision, center, standardize, ddof)

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def samples(self) -> int:
        return sample_count(self.weight, self.count)

    @property
    def divisor(self) -> float:
        return self.weight - self.ddof

    @cached_property
    def centre(self) -> HostArray:
        return self.mean if self.center else np.zeros_like(self.mean)

    @cached_property
    def deviation(self) -> HostArray:
        return np.asarray(self.norms / np.sqrt(self.divisor))

    @cached_property
    def _noise(self) -> HostArray:
        precision = self.precision
        size = np.maximum(np.abs(self.mean), precision.smallest_normal)  # subnormals are coarser
        of_mean = precision.eps * precision.noise_of_mean * size * np.sqrt(self.weight)
        return np.asarray(np.hypot(of_mean, precision.eps * precision.noise_of_spread * self.norms))

    @cached_property
    def scale(self) -> HostArray:
        """What columns are divided by. One that varies only in its last bit is made negligible."""
        if not self.standardize:
            return np.ones_like(self.mean)
        size = np.maximum(np.abs(self.mean), self.precision.smallest_normal)
        varies = self.norms > self.precision.eps / 2 * size * np.sqrt(self.weight)
        return np.where(varies, self.deviation, np.where(self.norms > 0, np.maximum(size, 1), 1.0))

    @cached_property
    def noise(self) -> HostArray:
        """The norm of each scaled column's rounding noise."""
        return self._noise / self.scale

    @cached_property
    def fitted_norms(self) -> HostArray:
        """The norms of the columns as they are decomposed: about the centre, and scaled."""
        norms = (
            self.norms if self.center else np.hypot(self.norms, self.mean * np.sqrt(self.weight))
        )
        return np.asarray(norms / self.scale)

    @cached_property
    def total_norm(self) -> float:
        return norm(self.fitted_norms)

    @cached_property
    def rank_bound(self) -> int:
        """Past this many, singular values are exactly 0: there are too few rows or live columns."""
        return min(self.count - self.center, int(np.count_nonzero(self.fitted_norms)))

    def noise_along(self, components: Array) -> HostArray:
        """The largest singular value that the input's rounding alone gives each direction."""
        return np.asarray(self.noise_edge * along(components, self.noise))

    @property
    def noise_edge(self) -> float:
        """The largest singular value of a random matrix of this shape, over a column's norm."""
        return float(1 + np.sqrt(self.width / self.count))
