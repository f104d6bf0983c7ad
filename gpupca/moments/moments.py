"""Mergeable sums of shifted rows and of their products."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.arithmetic import FLOAT64_BOUND, ErrorBound
from gpupca.backends.passes import Squares, Stated
from gpupca.backends.rows import ALL
from gpupca.backends.tiers import float64_passes
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import Precision, coarser
from gpupca.moments.centring import recentring
from gpupca.moments.columns import Columns
from gpupca.solvers.accuracy import Rounding


def typical_row(matrix: Matrix) -> Array:
    """What to subtract before multiplying, in float64 on `storage.f64`.

    Column medians of a sample are values like the data's own. A mean would turn 0/1 data into
    values that all round the same way.
    """
    # What the medians miss the mean by is rounded too, so more columns need a larger sample.
    size = min(max(matrix.rows // 32, 15), 255, max(2**22 // matrix.width, 15)) | 1
    storage, f64 = matrix.storage, matrix.storage.f64
    rows = storage.dense(matrix.sample(size).reader.read(slice(0, size), ALL))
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

    @classmethod
    def of(cls, matrix: Matrix, diagonal: bool = False) -> "Moments":
        """One pass in float64."""
        with matrix.scope():
            passes, shift = float64_passes(matrix.backend), typical_row(matrix)
            found = (passes.column_moments if diagonal else passes.moments)(matrix, shift)
            return replace(cls.of_squares(matrix, shift, found), stated=None)

    @classmethod
    def of_squares(cls, matrix: Matrix, shift: Array | None, found: Squares) -> "Moments":
        f64 = matrix.backend.f64
        shift = f64.zeros((matrix.width,)) if shift is None else f64.put(shift)
        totals = matrix.precision, matrix.weight, matrix.count
        return cls(f64, *totals, shift, found.sums, found.matrix, found.stated)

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

    def correction(self, step: Array) -> tuple[Array, Array]:
        """Factors whose product `left.T @ right` is what adding `step` to the rows adds."""
        return recentring(self.backend.xp, self.sums, self.weight, step)

    def step_to_centre(self, center: bool) -> Array:
        return -self.sums / self.weight if center else self.shift

    def scatter(self, center: bool) -> Array:
        """The summed outer products about the mean, or about the origin."""
        left, right = self.correction(self.step_to_centre(center))
        scatter = left.T @ right
        scatter += self.squares
        return scatter

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows, shifted to their common mean as float64 has it.

        The sums keep what that rounds off, which a running mean would lose.
        """
        xp, other = self.backend.xp, other.to(self.backend)
        weight = self.weight + other.weight
        offset = self.sums + other.sums + other.weight * (other.shift - self.shift)
        shift = self.shift + offset / weight
        steps = self.shift - shift, other.shift - shift
        factors = self.correction(steps[0]), other.correction(steps[1])
        left, right = (xp.concat(pair) for pair in zip(*factors, strict=True))
        squares = xp.sum(left * right, axis=0) if self.squares.ndim == 1 else left.T @ right
        squares += self.squares
        squares += other.squares
        sums = (self.sums + self.weight * steps[0]) + (other.sums + other.weight * steps[1])
        precision = coarser(self.precision, other.precision)
        count = self.count + other.count
        return Moments(self.backend, precision, weight, count, shift, sums, squares)

    @cached_property
    def _read_back(self) -> HostArray:
        stated = [] if self.stated is None else [self.stated.sizes, self.stated.noise]
        return self.backend.to_host(
            self.backend.xp.stack([self.shift, self.sums, self.diagonal, *stated])
        )

    def on_host(self) -> tuple[HostArray, HostArray, HostArray]:
        """The shift, the sums and the diagonal, which are read from the device only once."""
        shift, sums, diagonal = self._read_back[:3]
        return shift, sums, diagonal

    def rounding(self, columns: Columns) -> Rounding:
        """What the error estimate needs of these products, for the columns as they are scaled."""
        _, sums, diagonal = self.on_host()
        sizes, noise = (diagonal, 0 * sums) if self.stated is None else self._read_back[3:]
        offset, scale = sums / np.sqrt(self.weight), columns.scale
        return Rounding(self.bound, sizes / scale**2, noise / scale, offset / scale, self.count)

    def columns(self, options: Options) -> Columns:
        shift, sums, diagonal = self.on_host()
        offset = sums / self.weight
        norms = np.sqrt(np.maximum(diagonal - sums * offset, 0))
        return Columns.of(shift, offset, norms, self.weight, self.count, self.precision, options)
