"""One step of a fit's plan, and the passes over the data that carry it out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, TypeVar

from gpupca.backends import Array, MatmulPrecision
from gpupca.backends.weights import Weights, WeightTotals
from gpupca.data.matrix import Matrix
from gpupca.model.attempts import Attempt
from gpupca.moments.moments import Moments, median_row
from gpupca.passes.blocks import Passes
from gpupca.passes.dispatch import exact_passes
from gpupca.passes.stream import Stream, Summary

T = TypeVar("T")


class Parts(Protocol):
    """Rows that come as many matrices: batches, or the chunks of a Dask array."""

    head: Matrix  # has the parts' width, dtype and backend
    device_name: str  # where the last pass ran
    can_reread: bool
    is_stored: bool  # Another pass gives the same rows, at the cost of reading them.
    is_distributed: bool

    def reduce(self, function: Callable[[Matrix], T], combine: Callable[[T, T], T]) -> T:
        """Make one pass, and combine what `function` gives for each part."""

    def stream(self, summarise: Callable[[Matrix], Summary]) -> Stream:
        """Make one pass, and merge the parts' summaries. Small parts may be joined first."""


@dataclass(frozen=True)
class Step:
    """A solver, and how it multiplies the rows."""

    solver: str
    passes: Passes | None = None  # what multiplies in low precision, or None for float64
    shift: Array | None = None  # what low-precision passes subtract from the rows
    absmax: Array | None = None  # about the largest magnitude in each shifted column
    heavy_rows: int = 0  # This many rows, those of largest norm, are multiplied in float64.
    max_passes: int = 0  # of Krylov
    is_last: bool = False  # No other solver follows Krylov, so failing to converge is an error.

    @property
    def matmul(self) -> MatmulPrecision:
        return MatmulPrecision.FLOAT64 if self.passes is None else self.passes.matmul


class Scan:
    """Makes a step's passes over the data, and counts them for the step's `Attempt`."""

    def __init__(self, data: Matrix | Parts, step: Step) -> None:
        self.data, self.step = data, step
        self.matrix = data if isinstance(data, Matrix) else data.head
        self.passes = step.passes or exact_passes(self.matrix)
        self.n_passes = 0
        # Only symmetric products can take int8 digits.
        is_symmetric = step.solver in ("covariance", "gram")
        arithmetic = self.passes.arithmetic if is_symmetric else step.matmul.value
        self.method = step.solver, arithmetic, self.passes.library

    def attempt(self, failure: str = "") -> Attempt:
        solver, arithmetic, library = self.method
        return Attempt(solver, arithmetic, self.n_passes, self.step.heavy_rows, failure, library)

    def reduce(self, function: Callable[[Matrix, Passes], T], combine: Callable[[T, T], T]) -> T:
        """Make one pass, and combine `function(rows, passes)` over the parts of the data."""
        if not isinstance(self.data, Matrix):
            result = self.data.reduce(partial(_in_float64, function), combine)
        elif self.step.heavy_rows:
            light, heavy = self._light_and_heavy
            result = combine(function(light, self.passes), _in_float64(function, heavy))
        else:
            result = function(self.data, self.passes)
        self.n_passes += 1
        return result

    def moments(self, diagonal: bool = False) -> Moments:
        """Make one pass for the sums of the shifted rows, and their products or only squares."""
        step = self.step
        if step.passes is None:  # Each part has a shift of its own.
            return self.reduce(partial(_shifted_moments, diagonal), Moments.merge)
        return self.reduce(
            lambda rows, passes: passes.moments(rows, step.shift, step.absmax, diagonal),
            Moments.plus_exact,
        )

    @cached_property
    def _light_and_heavy(self) -> tuple[Matrix, Matrix]:
        """Return all the rows with the heavy ones at weight 0, and then the heavy ones.

        Taking a set number of the longest rows, and not those over a threshold, needs no wait for
        the device. For the same reason both parts carry the totals of the whole matrix.
        """
        matrix, passes, count = self.matrix, self.passes, self.step.heavy_rows
        f64, xp, weights = matrix.storage.f64, matrix.storage.f64.xp, matrix.weights
        # Rows on the host are measured there, so that they are not sent twice.
        passes = Passes(matrix.storage, MatmulPrecision.FLOAT32) if matrix.is_sent else passes
        norms = f64.asarray(
            passes.row_norms(replace(matrix, backend=passes.backend), self.step.shift)
        )
        self.n_passes += 1
        if weights is not None:
            norms = xp.where(weights.values > 0, norms, -1.0)
        indices = xp.sort(f64.smallest(-norms[None, :], count)[0, :])
        every = f64.arange(matrix.rows)
        is_light = f64.take_rows(indices, xp.searchsorted(indices[:-1], every)) != every
        light, heavy = xp.astype(is_light, xp.float64), matrix.chosen(indices)
        totals = WeightTotals(matrix.weight, matrix.count, 0.0, 0.0)
        if weights is not None and heavy.weights is not None:
            light = light * weights.values
            heavy = replace(heavy, weights=Weights(heavy.weights.values, f64, totals))
        return replace(matrix, weights=Weights(light, f64, totals)), heavy


# Dask's workers run these, so they are no closures over a `Scan`.


def _in_float64(function: Callable[[Matrix, Passes], T], matrix: Matrix) -> T:
    with matrix.scope():
        return function(matrix, exact_passes(matrix))


def _shifted_moments(diagonal: bool, matrix: Matrix, passes: Passes) -> Moments:
    return passes.moments(matrix, median_row(matrix), diagonal=diagonal)
