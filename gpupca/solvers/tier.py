"""One arithmetic applied to one source of rows, with its heavy rows apart in float64."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from gpupca.backends import Array, Products
from gpupca.backends.passes import Passes
from gpupca.backends.rows import Rows
from gpupca.backends.tiers import float64_passes, row_lengths
from gpupca.backends.weights import Weights
from gpupca.data.matrix import Matrix, Source
from gpupca.model.attempts import Attempt
from gpupca.moments.moments import Moments


@dataclass
class Tier:
    """By default all is float64. Narrow passes need one matrix, and what a sample says of it."""

    source: Source
    narrow: Passes | None = None
    shift: Array | None = None
    reach: Array | None = None  # about the largest magnitude in each shifted, weighted column
    heavy_rows: int = 0
    passes_made: int = 0

    @property
    def matrix(self) -> Matrix:
        assert isinstance(self.source, Matrix)
        return self.source

    @property
    def passes(self) -> Passes:
        return self.narrow or float64_passes(self.source.backend)

    @property
    def products(self) -> Products:
        return Products.DOUBLE if self.narrow is None else self.narrow.products

    def attempt(self, route: str, failure: str = "") -> Attempt:
        return Attempt(route, self.products.value, self.passes_made, self.heavy_rows, failure)

    def parts(self) -> Iterator[tuple[Rows, Passes]]:
        """Make one pass: the rows in parts whose products add up, each with its own passes."""
        if self.heavy_rows:
            yield from zip(
                self._apart, (self.passes, float64_passes(self.source.backend)), strict=True
            )
        else:
            for part in self.source.parts():
                yield part, self.narrow or float64_passes(part.backend)
        self.passes_made += 1

    @cached_property
    def _apart(self) -> tuple[Rows, Rows]:
        """All the rows with the heavy ones at weight 0, and then the heavy ones.

        Taking a set number of the longest rows, where a threshold would do, needs no wait for
        the device. The error estimate holds whichever rows are taken.
        """
        matrix = self.matrix
        f64, xp, weights = matrix.storage.f64, matrix.storage.f64.xp, matrix.weights
        lengths = f64.put(row_lengths(matrix, self.shift, self.passes))
        self.passes_made += 1
        if weights is not None:
            lengths = xp.where(weights.values > 0, lengths, -1.0)
        heavy = xp.sort(f64.smallest(-lengths[None, :], self.heavy_rows)[0, :])
        every = f64.arange(matrix.rows)
        is_light = f64.take_rows(heavy, xp.searchsorted(heavy[:-1], every)) != every
        light = xp.astype(is_light, xp.float64)
        light = light if weights is None else light * weights.values
        return replace(matrix, weights=Weights(light, f64)), matrix.chosen(heavy)

    def moments(self, diagonal: bool = False) -> Moments:
        """The moments of all the rows, with the whole p x p matrix or only its diagonal."""
        if self.narrow is None:
            self.passes_made += 1
            return reduce(
                Moments.merge, (Moments.of(part, diagonal) for part in self.source.parts())
            )
        light, *heavy = (
            passes.column_moments(rows, self.shift)
            if diagonal
            else passes.moments(rows, self.shift, self.reach)
            for rows, passes in self.parts()
        )
        for part in heavy:  # the statement stays the light rows', beside which float64 is exact
            assert light.sums is not None
            light = replace(light, matrix=light.matrix + part.matrix, sums=light.sums + part.sums)
        return Moments.of_squares(self.matrix, self.shift, light)
