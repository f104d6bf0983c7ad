"""Each column's mean and spread, and what follows from them: scale, rounding noise, rank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.backends import Array, HostArray, backend_of
from gpupca.backends.base import norm
from gpupca.data.noise import LAST_BIT, column_noise, is_resolved, noise_along, power_below
from gpupca.data.options import Options, sample_count
from gpupca.data.precision import INTEGER_NOISE, Precision


def along(components: Array, sizes: HostArray) -> HostArray:
    """Return `sqrt(components**2 @ sizes**2)`: independent column errors, along each component."""
    backend, largest = backend_of(components), sizes.max() or 1.0
    squares = backend.to_host(components**2 @ backend.asarray((sizes / largest) ** 2))
    return np.asarray(largest * np.sqrt(squares))


@dataclass(frozen=True)
class ColumnStats:
    """Host float64 statistics of the fitted rows."""

    mean: HostArray
    norms: HostArray  # of the weighted columns about their mean
    weight: float
    count: int  # rows whose weight is not 0
    precision: Precision
    center: bool
    standardize: bool
    ddof: float
    mean_rest: HostArray | float = 0.0  # what float64 rounds off the mean of long integers
    stored_scale: HostArray | None = None  # the scale that a loaded model was fitted with

    @classmethod
    def of(
        cls,
        shift: HostArray,
        offset: HostArray,
        norms: HostArray,
        weight: float,
        count: int,
        precision: Precision,
        options: Options,
    ) -> "ColumnStats":
        """Return the columns whose mean is `shift + offset`."""
        mean = shift + offset
        rest: HostArray | float = 0.0
        if any(precision.long_integers):
            is_constant = norms < INTEGER_NOISE * np.abs(mean) * np.sqrt(weight)
            norms, rest = np.where(is_constant, 0.0, norms), (shift - mean) + offset
        settings = options.center, options.standardize, options.ddof
        return cls(mean, norms, weight, count, precision, *settings, rest)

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

    @property
    def centre_rest(self) -> HostArray:
        """What is still to be subtracted from rows after `centre`."""
        return np.zeros_like(self.mean) + self.center * self.mean_rest

    def mean_from(self, other: "ColumnStats") -> HostArray:
        """Return this mean less the other's."""
        return np.asarray((self.mean - other.mean) + (self.mean_rest - other.mean_rest))

    @cached_property
    def deviation(self) -> HostArray:
        return np.asarray(self.norms / np.sqrt(self.divisor))

    @cached_property
    def scale(self) -> HostArray:
        """The divisor of each column.

        A constant column may differ in its last bit. Such a column is made negligible, since
        dividing by its deviation would magnify that rounding.
        """
        if not self.standardize:
            return np.ones(self.width)
        if self.stored_scale is not None:
            return self.stored_scale
        precision = self.precision
        size = power_below(np, self.mean, self.norms / np.sqrt(self.weight))
        step = precision.eps * np.maximum(size, precision.smallest_normal)
        return self.scale_above(np.where(precision.long_integers, 0.0, LAST_BIT * step))

    def scale_above(self, least: HostArray) -> HostArray:
        """Return the deviations, except for columns that spread by no more than `least`."""
        varies, size = self.norms > least * np.sqrt(self.weight), np.abs(self.mean)
        return np.where(varies, self.deviation, np.where(self.norms > 0, np.maximum(size, 1), 1.0))

    @cached_property
    def noise(self) -> HostArray:
        """The norm of each scaled column's rounding noise."""
        root = self.weight**0.5
        noise = column_noise(np, self.precision.noise, self.mean, self.norms / root)
        return np.asarray(noise * root / self.scale)

    @cached_property
    def fitted_norms(self) -> HostArray:
        """The norms of the columns as they are decomposed: about the centre, and scaled."""
        norms = self.norms
        if not self.center:
            norms = np.hypot(norms, self.mean * np.sqrt(self.weight))
        return norms / self.scale if self.standardize else norms

    @cached_property
    def total_norm(self) -> float:
        return norm(self.fitted_norms)

    @cached_property
    def rank_bound(self) -> int:
        """The most singular values that can be non-zero, given the rows and non-zero columns."""
        return min(self.count - self.center, int(np.count_nonzero(self.fitted_norms)))

    @cached_property
    def least_resolved(self) -> float:
        """The smallest norm of a column that the input clearly resolves."""
        norms = self.fitted_norms
        counts = is_resolved(norms, self.noise, self.precision.clearly_resolved)
        return float(norms.min(initial=np.inf, where=counts))

    def noise_along(self, components: Array) -> HostArray:
        """Return the largest singular value that the input's rounding gives each direction."""
        backend, largest = backend_of(components), float(self.noise.max()) or 1.0
        noise = noise_along(components, backend.asarray(self.noise / largest), self.count)
        return np.asarray(largest * backend.to_host(noise))
