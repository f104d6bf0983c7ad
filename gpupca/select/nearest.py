"""Search among the first k columns of the same vectors, for many values of k."""

from math import frexp

from gpupca.backends import Array, Backend
from gpupca.backends.base import concat_blocks, fits, unit_vectors

METRICS = ("cosine", "euclidean", "dot")
_BLOCK_ENTRIES = 2**20  # This was chosen to keep each thread's temporary arrays at 8 MiB.
_STRIDE = 32  # Sums are kept at multiples of this. It was chosen so that nearby ks share them.


class Nearest:
    """A search of rows by queries. If it is `reused`, a larger k builds on a smaller one's sums."""

    def __init__(
        self,
        backend: Backend,
        queries: Array,
        rows: Array,
        metric: str = "cosine",
        reused: bool = False,
    ) -> None:
        self.backend, self.metric = backend, metric
        self.queries, self.rows = _prepared(backend, queries, rows, metric)
        self._blocks = blocks_of(queries.shape[0], rows.shape[0])
        self._sums: dict[int, Array] = {}  # A block's sums are under its first query.
        self._summed = 0  # This counts the leading columns that `_sums` covers.
        # With few columns the sums would save little time, and take far more memory than the rows.
        pays = reused and 4 * rows.shape[1] >= queries.shape[0]
        self._keeps_sums = pays and fits(backend, 2 * queries.shape[0] * rows.shape[0])

    def _products(self, block: slice, start: int, stop: int) -> Array:
        return self.queries[block, start:stop] @ self.rows[:, start:stop].T

    def nearest(self, count: int, k: int) -> Array:
        """Return the indices of the rows nearest to each query in k columns: (queries, count)."""
        # A query's own length does not change the order, so only those of the rows are needed.
        xp, norms = self.backend.xp, self.backend.row_norms(self.rows[:, :k])
        factors = -1 / xp.where(norms > 0, norms, 1.0) if self.metric == "cosine" else -2.0
        stop = (k - 1) // _STRIDE * _STRIDE if self._keeps_sums else 0
        if stop < self._summed:  # Start again, since subtracting columns could cancel digits.
            self._sums, self._summed = {}, 0

        def of_block(block: slice) -> Array:
            if stop > self._summed:
                more = self._products(block, self._summed, stop)
                more += self._sums.get(block.start, 0.0)
                self._sums[block.start] = more
            products = self._products(block, stop, k)
            if stop:
                products += self._sums[block.start]
            products *= factors
            if self.metric == "euclidean":
                products += norms * norms
            return self.backend.smallest(products, count)

        found = concat_blocks(self.backend, of_block, self._blocks)
        self._summed = stop
        return found

    def closeness(self, found: Array) -> Array:
        """Return how close each query is to its found rows in all columns. Larger is closer."""
        xp, (count, width) = self.backend.xp, (found.shape[1], self.rows.shape[1])

        def of_block(block: slice) -> Array:
            chosen = xp.take(self.rows, xp.reshape(found[block, :], (-1,)), axis=0)
            chosen, queries = xp.reshape(chosen, (-1, count, width)), self.queries[block, :]
            if self.metric == "euclidean":
                return -xp.sum((chosen - queries[:, None, :]) ** 2, axis=2)
            return (chosen @ queries[:, :, None])[:, :, 0]

        return concat_blocks(
            self.backend, of_block, blocks_of(self.queries.shape[0], count * width)
        )


def _prepared(backend: Backend, queries: Array, rows: Array, metric: str) -> tuple[Array, Array]:
    """Return vectors with the same neighbours, whose products neither overflow nor cancel."""
    xp = backend.xp
    if metric == "cosine":
        return unit_vectors(xp, queries, 1)[0], unit_vectors(xp, rows, 1)[0]
    # A row lies among the others, where a mean might follow one outlier. Integers stay exact too.
    origin = rows[:1, :] if metric == "euclidean" else 0.0
    queries, rows = queries - origin, rows - origin
    unit = 2.0 ** frexp(backend.number(backend.peak(rows)))[1]
    return queries / unit, rows / unit


def blocks_of(length: int, entries_each: int) -> list[slice]:
    step = max(1, _BLOCK_ENTRIES // entries_each)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
