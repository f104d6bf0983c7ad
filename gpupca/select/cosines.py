"""Cosine search among the first k columns of the same vectors, for many values of k."""

from gpupca.backends import Array, Backend
from gpupca.backends.norms import unit_vectors
from gpupca.data.memory import fits

_BLOCK_ENTRIES = 2**21  # This was chosen to keep a temporary array at 16 MiB.
_STRIDE = 32  # Sums are kept at multiples of this. It was chosen so that nearby ks share them.


class Cosines:
    """A search of rows by queries. If it is `reused`, a larger k builds on a smaller one's sums."""

    def __init__(self, backend: Backend, queries: Array, rows: Array, reused: bool) -> None:
        self.backend = backend
        self.queries, self.rows = (unit_vectors(backend.xp, a, 1)[0] for a in (queries, rows))
        self._blocks = blocks_of(queries.shape[0], rows.shape[0])
        self._sums: list[Array] = [0.0] * len(self._blocks)
        self._summed = 0  # This counts the leading columns that `_sums` covers.
        # With few columns the sums would save little time, and take far more memory than the rows.
        pays = reused and 4 * rows.shape[1] >= queries.shape[0]
        self._keeps_sums = pays and fits(backend, 2 * queries.shape[0] * rows.shape[0])

    def _products(self, block: slice, start: int, stop: int) -> Array:
        return self.queries[block, start:stop] @ self.rows[:, start:stop].T

    def nearest(self, count: int, k: int) -> Array:
        """Return the indices of the rows nearest to each query in k columns: (queries, count)."""
        # A query's own length does not change the order, so only the rows are normalised again.
        xp, norms = self.backend.xp, self.backend.row_norms(self.rows[:, :k])
        factors = -1 / xp.where(norms > 0, norms, 1.0)
        stop = (k - 1) // _STRIDE * _STRIDE if self._keeps_sums else 0
        if stop < self._summed:  # Start again, since subtracting columns could cancel digits.
            self._sums, self._summed = [0.0] * len(self._blocks), 0
        found = []
        for index, block in enumerate(self._blocks):
            if stop > self._summed:
                self._sums[index] += self._products(block, self._summed, stop)
            products = self._products(block, stop, k)
            if stop:
                products += self._sums[index]
            products *= factors
            found.append(self.backend.smallest(products, count))
        self._summed = stop
        return xp.concat(found)


def blocks_of(length: int, entries_each: int) -> list[slice]:
    step = max(1, _BLOCK_ENTRIES // entries_each)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
