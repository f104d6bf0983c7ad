"""Nearest rows by cosine, at many widths of the same vectors."""

from gpupca.backends import Array, Backend
from gpupca.backends.norms import unit_vectors
from gpupca.data.memory import fits

_BLOCK_ENTRIES = 2**21
_STRIDE = 32  # products are kept up to a multiple of this many columns


class Cosines:
    """Of queries and rows, by their first k columns. A larger k builds on a smaller one's sums."""

    def __init__(self, backend: Backend, queries: Array, rows: Array, reused: bool) -> None:
        self.backend = backend
        self.queries, self.rows = (unit_vectors(backend.xp, a, 1)[0] for a in (queries, rows))
        self._blocks = blocks_of(queries.shape[0], rows.shape[0])
        self._sums: list[Array] = [0.0] * len(self._blocks)
        self._summed = 0  # columns
        # Under this width the sums would save little, and far outweigh the rows.
        is_wide = 4 * rows.shape[1] >= queries.shape[0]
        self._keeps_sums = (
            reused and is_wide and fits(backend, 2 * queries.shape[0] * rows.shape[0])
        )

    def _products(self, block: slice, start: int, stop: int) -> Array:
        return self.queries[block, start:stop] @ self.rows[:, start:stop].T

    def _sum_to(self, stop: int) -> None:
        if stop < self._summed:  # to subtract columns could cancel
            self._sums, self._summed = [0.0] * len(self._blocks), 0
        if stop > self._summed:
            for index, block in enumerate(self._blocks):
                self._sums[index] += self._products(block, self._summed, stop)
            self._summed = stop

    def nearest(self, count: int, k: int) -> Array:
        """The `count` nearest rows to each query, whose own length changes no order."""
        xp, norms = self.backend.xp, self.backend.row_norms(self.rows[:, :k])
        factors, found = -1 / xp.where(norms > 0, norms, 1.0), []
        self._sum_to((k - 1) // _STRIDE * _STRIDE if self._keeps_sums else 0)
        for block, sums in zip(self._blocks, self._sums, strict=True):
            products = self._products(block, self._summed, k)
            if self._summed:
                products += sums
            products *= factors
            found.append(self.backend.smallest(products, count))
        return xp.concat(found)


def blocks_of(length: int, entries_each: int) -> list[slice]:
    step = max(1, _BLOCK_ENTRIES // entries_each)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
