"""Column statistics, and the mergeable sums of rows and their products from which they come."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends import Array, Backend, HostArray, backend_of
from gpupca.backends.arithmetic import FLOAT64_BOUND, SMALLEST_NORMAL, ErrorBound
from gpupca.backends.base import norm
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options, sample_count
from gpupca.data.precision import (
    INTEGER_NOISE,
    LAST_BIT,
    Precision,
    coarser,
    column_noise,
    is_resolved,
    noise_along,
    power_below,
)

# The error estimate was fitted with medians of 255 rows. The other limits keep the sorting cheap.
LEAST_SAMPLED, MOST_SAMPLED = 15, 255
ROWS_PER_SAMPLED, MOST_SAMPLED_ENTRIES = 32, 2**22
_ARRAYS = "shift", "sums", "products", "sums_of_squares", "noise", "offsets"


def along(components: Array, errors: HostArray) -> HostArray:
    """Return `sqrt(components**2 @ errors**2)`: independent column errors, along each component."""
    backend, largest = backend_of(components), errors.max() or 1.0
    squares = backend.to_host(components**2 @ backend.asarray((errors / largest) ** 2))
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
        """The vector that is subtracted from rows: the mean if `center` is true, and else zeros."""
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
        least = np.where(precision.long_integers, 0.0, LAST_BIT * step)
        return self.scale_above(least.clip(min=SMALLEST_NORMAL["float64"]))  # 1 / scale is finite.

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


def median_row(matrix: Matrix) -> Array:
    """Return the shift: the column medians of a sample, in float64 on `storage.f64`.

    Subtracting it leaves little mean for centring to cancel. A median is a value like the data's
    own, where a mean would turn 0/1 data into values that all round the same way.
    """
    size = min(matrix.rows // ROWS_PER_SAMPLED, MOST_SAMPLED, MOST_SAMPLED_ENTRIES // matrix.width)
    size = max(size, LEAST_SAMPLED) | 1  # The median of an odd number of values is one of them.
    storage, f64 = matrix.storage, matrix.storage.f64
    rows = matrix.sample_rows(size)
    sorter = storage if matrix.precision.is_low else f64
    return f64.asarray(sorter.medians(sorter.asarray(rows, matrix.precision.result)), "float64")


class HostVectors(NamedTuple):
    """The (p,) vectors of a `Moments`, on the host."""

    shift: HostArray
    sums: HostArray
    diagonal: HostArray
    sums_of_squares: HostArray
    noise: HostArray


@dataclass(frozen=True)
class Moments:
    """Weighted sums of `x - shift` and of its outer products, in float64 on `backend`."""

    backend: Backend
    precision: Precision  # of the input
    weight: float
    count: int  # rows whose weight is not 0
    shift: Array  # (p,)
    sums: Array  # (p,)
    products: Array  # the cross products, (p, p), or only their diagonal, (p,)

    # How the products were made, and what the error estimate needs of that.
    arithmetic: str = "float64"
    library: str = ""
    bound: ErrorBound = FLOAT64_BOUND
    sums_of_squares: Array = None  # (p,): those that `bound` multiplies, if not the diagonal
    noise: Array = None  # (p,): the largest deviation of an entry's stochastic rounding, if any
    offsets: Array = None  # (parts, p): each merged part's `sums / sqrt(weight)`, before merging

    @property
    def diagonal(self) -> Array:
        products = self.products
        return products if products.ndim == 1 else self.backend.xp.linalg.diagonal(products)

    @property
    def _inexact_squares(self) -> Array:
        return self.diagonal if self.sums_of_squares is None else self.sums_of_squares

    @cached_property
    def on_host(self) -> HostVectors:
        """The vectors, read from the device in one transfer."""
        given = [v for v in (self.sums_of_squares, self.noise) if v is not None]
        vectors = [self.shift, self.sums, self.diagonal, *given]
        if self.backend.xp is not np:
            vectors = list(self.backend.to_host(self.backend.xp.stack(vectors)))
        shift, sums, diagonal, *given = vectors
        noise = np.zeros(len(sums)) if self.noise is None else given[1]
        return HostVectors(shift, sums, diagonal, given[0] if given else diagonal, noise)

    def columns(self, options: Options) -> ColumnStats:
        shift, sums, diagonal, _, _ = self.on_host
        offset = sums / self.weight
        norms = np.sqrt(np.maximum(diagonal - sums * offset, 0))
        return ColumnStats.of(
            shift, offset, norms, self.weight, self.count, self.precision, options
        )

    def scatter(self, center: bool) -> Array:
        """Return the summed outer products about the mean, or about the origin."""
        root = self.weight**0.5
        offset = self.sums / root
        if not center:
            return self._plus_outer_squares([self.shift * root + offset], [offset])
        scatter = offset[:, None] * -offset
        scatter += self.products
        return scatter

    def to(self, backend: Backend) -> "Moments":
        if backend is self.backend:
            return self
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        moved = {
            name: backend.asarray(array) for name, array in arrays.items() if array is not None
        }
        return replace(self, backend=backend, **moved)

    def part(self, columns: slice) -> "Moments":
        """Return a copy of the float64 moments of these columns alone."""
        parts = self.shift[columns], self.sums[columns], self.products[columns, columns]
        shift, sums, products = (self.backend.xp.asarray(part, copy=True) for part in parts)
        return replace(self, shift=shift, sums=sums, products=products)

    def scaled(self, factor: float) -> "Moments":
        """Return the float64 moments with every row's weight multiplied by `factor`."""
        sums, products = self.sums * factor, self.products * factor
        return replace(self, weight=self.weight * factor, sums=sums, products=products)

    def plus_exact(self, other: "Moments") -> "Moments":
        """Add float64 sums about the same shift, of rows that this weight and count include."""
        sums, products = self.sums + other.sums, self.products + other.products
        return replace(self, sums=sums, products=products, sums_of_squares=self._inexact_squares)

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows, shifted to their joint mean.

        The sums keep what float64 rounds off that mean, which a running mean would lose.
        """
        other, weight = other.to(self.backend), self.weight + other.weight
        offset = self.sums / divisor(self.weight)
        difference = (other.shift - self.shift) + (other.sums / divisor(other.weight) - offset)
        step, between = pooled(self.weight, other.weight, difference)
        step = offset + step
        shift = self.shift + step
        sums = ((self.shift - shift) + step) * weight
        removed = [part.sums / divisor(part.weight) ** 0.5 for part in (self, other)]
        products = self._plus_outer_squares([between, sums / divisor(weight) ** 0.5], removed)
        products += other.products
        totals = coarser(self.precision, other.precision), weight, self.count + other.count
        worst = max(self, other, key=_coarseness)
        joint = Moments(
            self.backend, *totals, shift, sums, products, worst.arithmetic, worst.library
        )
        pairs = zip((self, other), removed, strict=True)
        inexact = [(part, offset) for part, offset in pairs if part.bound.dtype != "float64"]
        return joint._with_errors_of(inexact, worst.bound) if inexact else joint

    def _with_errors_of(self, parts: list[tuple["Moments", Array]], bound: ErrorBound) -> "Moments":
        """Add up the error terms of low-precision parts. None may be rounded stochastically."""
        squares = sum(part._inexact_squares for part, _ in parts)
        rows = [own[None, :] if part.offsets is None else part.offsets for part, own in parts]
        offsets = self.backend.xp.concat(rows)
        if offsets.shape[0] > 2 * offsets.shape[1]:  # Only `offsets.T @ offsets` matters.
            offsets = self.backend.r_factor(offsets)
        return replace(self, bound=bound, sums_of_squares=squares, offsets=offsets)

    def _plus_outer_squares(self, added: list[Array], removed: list[Array]) -> Array:
        xp = self.backend.xp
        left, right = xp.stack([*added, *removed]), xp.stack([*added, *(-v for v in removed)])
        result = xp.sum(left * right, axis=0) if self.products.ndim == 1 else left.T @ right
        result += self.products
        return result


def _coarseness(moments: Moments) -> tuple[float, bool]:
    return moments.bound.unit * moments.bound.trace_factor, moments.arithmetic != "float64"


def divisor(weight: Any) -> Any:
    """Return a total weight, or 1 for 0. It has no branch, so the total may be on a device."""
    return weight + (weight == 0)


def pooled(first_weight: Any, second_weight: Any, difference: Any) -> tuple[Any, Any]:
    """Pool two sets of rows. The second mean less the first is `difference`, (..., p).

    The joint mean is the first's plus the first result. The joint scatter matrix is the sum of
    both sets' own, plus the outer square of the second result (Chan, Golub and LeVeque 1979).
    """
    fraction = second_weight / divisor(first_weight + second_weight)
    return difference * fraction, difference * (first_weight * fraction) ** 0.5


def double_centred(xp: Any, matrix: Any, direction: Any) -> Any:
    """Return `H @ matrix @ H` without forming H, which is `I` less a unit vector's outer square."""
    of_rows, of_columns = matrix @ direction, direction @ matrix
    half = direction * (xp.sum(direction * of_rows) / 2)
    left, right = xp.stack([direction, half - of_rows]), xp.stack([half - of_columns, direction])
    centred = left.T @ right
    centred += matrix
    return centred
