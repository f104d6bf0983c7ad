"""One arithmetic applied to one source of rows, with its heavy rows apart in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TypeVar

from gpupca.backends import Array, Products
from gpupca.backends.passes import Passes
from gpupca.backends.weights import Weights
from gpupca.data.matrix import Matrix, Source
from gpupca.model.attempts import Attempt
from gpupca.moments.moments import Moments, typical_row

T = TypeVar("T")


@dataclass
class Tier:
    """The rows and the arithmetic of one attempt, which is float64 unless `narrow` is given."""

    source: Source
    narrow: Passes | None = None
    shift: Array | None = None
    reach: Array | None = None  # This is about the largest magnitude in each shifted column.
    heavy_rows: int = 0
    passes_made: int = 0

    @property
    def matrix(self) -> Matrix:
        assert isinstance(self.source, Matrix)
        return self.source

    @property
    def passes(self) -> Passes:
        return self.narrow or self.source.float64_passes()

    @property
    def products(self) -> Products:
        return Products.DOUBLE if self.narrow is None else self.narrow.products

    def attempt(self, route: str, failure: str = "") -> Attempt:
        passes = self.passes
        arithmetic = self.products.value if route in ("krylov", "qr") else passes.arithmetic
        library = passes.library if passes.backend.is_card else ""
        return Attempt(route, arithmetic, self.passes_made, self.heavy_rows, failure, library)

    def chosen_shift(self) -> Array | None:
        """Return what to subtract from the rows. A survey may have found that nothing need be."""
        return typical_row(self.matrix) if self.narrow is None else self.shift

    def parts(self) -> Iterator[tuple[Matrix, Passes]]:
        """Make one pass: yield the rows in parts whose products add up, each with its passes."""
        if self.heavy_rows:
            yield from zip(self._apart, (self.passes, self.source.float64_passes()), strict=True)
        else:
            for part in self.source.parts():
                yield part, self.narrow or part.float64_passes()
        self.passes_made += 1

    def reduce(self, function: Callable[[Matrix, Passes], T], combine: Callable[[T, T], T]) -> T:
        """Make one pass, and combine what `function` gives for each part."""
        return reduce(combine, (function(rows, passes) for rows, passes in self.parts()))

    def column_moments(self) -> Moments:
        """Make one pass for the sums of the columns and of their squares."""
        if self.narrow is None:
            return self.reduce(_column_moments, Moments.merge)
        parts = [passes.moments(rows, self.shift, diagonal=True) for rows, passes in self.parts()]
        return Moments.of_parts(self.matrix, self.shift, parts)

    @cached_property
    def _apart(self) -> tuple[Matrix, Matrix]:
        """Return all the rows with the heavy ones at weight 0, and then the heavy ones.

        Taking a set number of the longest rows, where a threshold would do, needs no wait for
        the device. The error estimate holds whichever rows are taken.
        """
        matrix, passes = self.matrix, self.passes
        f64, xp, weights = matrix.storage.f64, matrix.storage.f64.xp, matrix.weights
        # Rows on the host are measured there, so that they are not sent twice.
        passes = Passes(matrix.storage, Products.SINGLE) if matrix.is_sent else passes
        lengths = f64.put(passes.row_lengths(replace(matrix, backend=passes.backend), self.shift))
        self.passes_made += 1
        if weights is not None:
            lengths = xp.where(weights.values > 0, lengths, -1.0)
        heavy = xp.sort(f64.smallest(-lengths[None, :], self.heavy_rows)[0, :])
        every = f64.arange(matrix.rows)
        is_light = f64.take_rows(heavy, xp.searchsorted(heavy[:-1], every)) != every
        light = xp.astype(is_light, xp.float64)
        light = light if weights is None else light * weights.values
        return replace(matrix, weights=Weights(light, f64)), matrix.chosen(heavy)


def _column_moments(rows: Matrix, passes: Passes) -> Moments:
    return Moments.of(rows, diagonal=True)
