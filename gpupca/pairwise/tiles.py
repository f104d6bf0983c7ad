"""A symmetric n x n matrix as its upper tiles. Those that do not fit are made again when needed."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import combinations_with_replacement
from math import hypot
from typing import Any

import array_api_extra as xpx
import numpy as np

from gpupca.backends import Array, Backend, HostArray, base

MOST_ROW_ENTRIES = 2**24  # The rows behind one side of a tile take at most 128 MiB.

Tile = Callable[[slice, slice], Array]


def tile_slices(backend: Backend, size: int, width: int = 1) -> list[slice]:
    side = min(backend.tile_side, max(MOST_ROW_ENTRIES // width, 16))
    if size > side:  # Equal sides waste no storage, and matrix kernels prefer multiples of 8.
        side = -(-size // (-(-size // side) * 8)) * 8
    return [slice(start, min(start + side, size)) for start in range(0, size, side)]


class Tiles:
    """A matrix whose `tile(rows, columns)` is made in `dtype` from rows of `width` columns."""

    def __init__(
        self, backend: Backend, size: int, tile: Tile, width: int = 1, dtype: str = "float64"
    ) -> None:
        self.backend, self.size, self._tile, self.dtype = backend, size, tile, dtype
        self.width, self.slices = width, tile_slices(backend, size, width)
        self._places = list(combinations_with_replacement(range(len(self.slices)), 2))
        self._kept: dict[int, Array] = {}
        self._most_kept = 0
        self.passes = 0  # over all the tiles

    def keep(self, reserved: int = 0) -> "Tiles":
        """Keep tiles in half the memory that is left after `reserved` float64 entries."""
        entries = max(self.backend.free_memory() // 8 - reserved, 0) // 2
        self._most_kept = max(entries, base.ALWAYS_FITS // 8) // self.slices[0].stop ** 2
        return self

    def rounded(self) -> "Tiles":
        """Return the same matrix in float32."""

        def tile(rows: slice, columns: slice) -> Array:
            number = self._places.index((self.slices.index(rows), self.slices.index(columns)))
            return self.backend.asarray(self._at(number), "float32")

        return Tiles(self.backend, self.size, tile, self.width, "float32").keep()

    def _at(self, number: int) -> Array:
        tile = self._kept.get(number)
        if tile is None:
            row, column = self._places[number]
            tile = self._tile(self.slices[row], self.slices[column])
            if number < self._most_kept:
                self._kept[number] = tile
        return tile

    def _map_tiles(self, work: Callable[[Iterable[tuple[int, int, Array]]], Any]) -> list[Any]:
        """Run `work` on each thread's run of tiles, given as (row, column, tile)."""

        def of_run(run: Iterable[slice]) -> Any:
            return work((*self._places[one.start], self._at(one.start)) for one in run)

        self.passes += 1
        ones = [slice(number, number + 1) for number in range(len(self._places))]
        return self.backend.map_blocks(of_run, ones, 0)

    def times(self, vectors: Array) -> Array:
        """Return the product in float64. A sum in lower precision runs over only one tile."""
        pieces = [self.backend.asarray(vectors[part, :], self.dtype) for part in self.slices]

        def multiply(tiles: Iterable[tuple[int, int, Array]]) -> Array:
            sums = [self.backend.zeros(piece.shape) for piece in pieces]
            for row, column, tile in tiles:
                sums[row] += tile @ pieces[column]
                if row != column:
                    sums[column] += tile.T @ pieces[row]
            return self.backend.xp.concat(sums)

        first, *others = self._map_tiles(multiply)
        return sum(others, first)

    def norm_of(self, function: Callable[[slice, slice, Array], Array]) -> float:
        """Return the Frobenius norm of the symmetric matrix that `function` makes of the tiles."""

        def of_run(tiles: Iterable[tuple[int, int, Array]]) -> float:
            total = 0.0
            for row, column, tile in tiles:
                part = base.norm(function(self.slices[row], self.slices[column], tile))
                total = hypot(total, part, part if row != column else 0.0)
            return total

        return hypot(*self._map_tiles(of_run))

    @cached_property
    def norm(self) -> float:
        return self.norm_of(lambda rows, columns, tile: tile)

    @cached_property
    def means(self) -> HostArray:
        """The mean of each row, which is also that of each column."""
        sums = self.times(self.backend.zeros((self.size, 1)) + 1)
        return np.asarray(self.backend.to_host(sums)[:, 0] / self.size)

    def dense(self, dtype: str = "float64") -> Array:
        matrix = self.backend.zeros((self.size, self.size), dtype)
        for number, (row, column) in enumerate(self._places):
            tile = self.backend.asarray(self._at(number), dtype)
            matrix = xpx.at(matrix)[self.slices[column], self.slices[row]].set(tile.T)
            matrix = xpx.at(matrix)[self.slices[row], self.slices[column]].set(tile)
        return matrix
