"""Mergeable sums of shifted rows and of their products."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.arithmetic import FLOAT64_BOUND, ErrorBound
from gpupca.backends.passes import Squares, Stated
from gpupca.backends.rows import ALL
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import Precision, coarser
from gpupca.moments.centring import divisor, pooled
from gpupca.moments.columns import Columns

# Any mean that the shift leaves in adds to the rounding. The error estimate was fitted with medians
# of 255 rows. The other limits were chosen to keep the sorting cheap: one row in 32, and 32 MB.
LEAST_SAMPLED, MOST_SAMPLED = 15, 255
ROWS_PER_SAMPLED, MOST_SAMPLED_ENTRIES = 32, 2**22


def typical_row(matrix: Matrix) -> Array:
    """Return the shift: the column medians of a sample, in float64 on `storage.f64`.

    Medians are values like the data's own. A mean would turn 0/1 data into values that all round
    the same way.
    """
    size = min(matrix.rows // ROWS_PER_SAMPLED, MOST_SAMPLED, MOST_SAMPLED_ENTRIES // matrix.width)
    size = max(size, LEAST_SAMPLED) | 1  # The median of an odd number of values is one of them.
    storage, f64 = matrix.storage, matrix.storage.f64
    rows = matrix.sample(size).reader.read(slice(0, size), ALL)
    sorter = storage if matrix.precision.is_narrow else f64
    return f64.put(sorter.medians(sorter.put(rows, matrix.precision.result)), "float64")


@dataclass(frozen=True)
class Moments:
    """Weighted sums of `x - shift` and of its outer products, in float64 on `backend`.

    `squares` is p x p, or only its diagonal. It is from float64 products unless `stated` is given.
    """

    backend: Backend
    precision: Precision
    weight: float
    count: int
    shift: Array
    sums: Array
    squares: Array
    stated: Stated | None = None
    arithmetic: str = "float64"  # It is "int8 digits" if any of the rows were multiplied so.

    @classmethod
    def of(cls, matrix: Matrix, diagonal: bool = False) -> "Moments":
        """Make one pass in float64."""
        with matrix.scope():
            shift, passes = typical_row(matrix), matrix.float64_passes()
            found = cls.of_parts(matrix, shift, [passes.moments(matrix, shift, diagonal=diagonal)])
            return replace(found, stated=None, arithmetic=passes.arithmetic)

    @classmethod
    def of_parts(cls, matrix: Matrix, shift: Array | None, parts: list[Squares]) -> "Moments":
        """Add up the parts of a pass. The first states the rounding, as the rest are float64."""
        f64 = matrix.backend.f64
        first, *others = parts
        shift = f64.zeros((matrix.width,)) if shift is None else f64.put(shift)
        sums = sum((part.sums for part in others), first.sums)
        squares = sum((part.matrix for part in others), first.matrix)
        totals = matrix.precision, matrix.weight, matrix.count
        return cls(f64, *totals, shift, sums, squares, first.stated)

    @property
    def bound(self) -> ErrorBound:
        return FLOAT64_BOUND if self.stated is None else self.stated.bound

    @property
    def diagonal(self) -> Array:
        squares = self.squares
        return squares if squares.ndim == 1 else self.backend.xp.linalg.diagonal(squares)

    def to(self, backend: Backend) -> "Moments":
        shift, sums, squares = map(backend.put, (self.shift, self.sums, self.squares))
        return replace(self, backend=backend, shift=shift, sums=sums, squares=squares)

    def part(self, columns: slice) -> "Moments":
        """Return the moments of these columns alone. They keep no view of the others."""
        parts = self.shift[columns], self.sums[columns], self.squares[columns, columns]
        shift, sums, squares = (self.backend.xp.asarray(part, copy=True) for part in parts)
        return replace(self, shift=shift, sums=sums, squares=squares)

    def scatter(self, center: bool) -> Array:
        """Return the summed outer products about the mean, or about the origin."""
        root = self.weight**0.5
        added = [] if center else [self.shift * root + self.sums / root]
        return self._plus_outer_squares(added, [self.sums / root])

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows, shifted to their joint mean in float64.

        The sums keep what float64 rounds off that mean, which a running mean would lose.
        """
        other, weight = other.to(self.backend), self.weight + other.weight
        offset = self.sums / divisor(self.weight)
        apart = (other.shift - self.shift) + (other.sums / divisor(other.weight) - offset)
        step, between = pooled(self.weight, other.weight, apart)
        shift = self.shift + (offset + step)
        sums = ((self.shift - shift) + (offset + step)) * weight
        removed = [part.sums / divisor(part.weight) ** 0.5 for part in (self, other)]
        squares = self._plus_outer_squares([between, sums / divisor(weight) ** 0.5], removed)
        squares += other.squares
        totals = coarser(self.precision, other.precision), weight, self.count + other.count
        arithmetic = other.arithmetic if self.arithmetic == "float64" else self.arithmetic
        return Moments(self.backend, *totals, shift, sums, squares, None, arithmetic)

    def _plus_outer_squares(self, added: list[Array], removed: list[Array]) -> Array:
        xp = self.backend.xp
        left, right = xp.stack([*added, *removed]), xp.stack([*added, *(-v for v in removed)])
        result = xp.sum(left * right, axis=0) if self.squares.ndim == 1 else left.T @ right
        result += self.squares
        return result

    @cached_property
    def read_back(self) -> HostArray:
        """The shift, the sums, the diagonal, and any stated sizes and noise, in one transfer."""
        stated = [] if self.stated is None else [self.stated.sizes, self.stated.noise]
        vectors = [self.shift, self.sums, self.diagonal, *stated]
        return self.backend.to_host(self.backend.xp.stack(vectors))

    def on_host(self) -> tuple[HostArray, HostArray, HostArray]:
        """Return the shift, the sums and the diagonal. They are read from the device only once."""
        shift, sums, diagonal = self.read_back[:3]
        return shift, sums, diagonal

    def columns(self, options: Options) -> Columns:
        shift, sums, diagonal = self.on_host()
        offset = sums / self.weight
        norms = np.sqrt(np.maximum(diagonal - sums * offset, 0))
        return Columns.of(shift, offset, norms, self.weight, self.count, self.precision, options)
