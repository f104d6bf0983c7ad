"""The rows of a large input that lie nearest to some queries, gathered in one pass.

Codes lose a neighbour to a row that is almost as near. So a search of these rows alone loses about
what one of the whole input would, where a random sample has too few close rows and loses less.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpupca.backends import Array, Backend, Products
from gpupca.data.matrix import Matrix
from gpupca.estimators.sample import Sample
from gpupca.select.nearest import blocks_of

RIVALS = 50  # Each query brings this many rows. It was chosen as five times the usual neighbours.
_COPY = 1e-13  # A row is a query's copy if their squared distance is within this share of rounding.


class _Distances:
    """A measure of rows from the queries that can be compared across blocks. Less is nearer."""

    def __init__(self, queries: Sample, metric: str, drops_copies: bool) -> None:
        self.backend, self._metric, self._drops_copies = queries.backend, metric, drops_copies
        self._origin = queries.rows[:1, :] if metric == "euclidean" else None
        self._queries = self._centred(queries.rows)
        self._squares = self.backend.row_squares(self._queries)[:, None]

    def _centred(self, rows: Array) -> Array:
        return rows if self._origin is None else rows - self._origin

    def of(self, rows: Array) -> Array:
        rows = self._centred(rows)
        products = (-2 * self._queries) @ rows.T
        if self._metric == "euclidean":
            products += self.backend.row_squares(rows)
        return products

    def are_copies(self, rows: Array, distances: Array) -> Array:
        xp, squares = self.backend.xp, self.backend.row_squares(self._centred(rows))
        apart = distances + self._squares + (0.0 if self._metric == "euclidean" else squares)
        return xp.any(apart <= _COPY * (self._squares + squares), axis=0) & self._drops_copies


def rivals(
    parts: Iterable[Matrix], metric: str, queries: Sample, neighbors: int, drops_copies: bool
) -> Sample:
    """Return each query's nearest rows, together. For cosine search, all must have unit length."""
    backend, xp = queries.backend, queries.backend.xp
    distances, held = _Distances(queries, metric, drops_copies), [queries.rows[:0, :]]
    bar = backend.zeros((len(queries), 1)) + np.inf  # No row beyond it can be a query's rival.

    def trimmed() -> tuple[Array, Array]:
        return _trimmed(distances, _with_few_copies(queries, xp.concat(held), neighbors))

    for block in _blocks(parts, backend, len(queries)):
        with backend.scope():
            found = distances.of(block)
            near = np.flatnonzero(backend.to_host(xp.any(found < bar, axis=0)))
            block, found = backend.take_rows(block, near), xp.take(found, backend.put(near), axis=1)
            others = np.flatnonzero(~backend.to_host(distances.are_copies(block, found)))
            held.append(backend.take_rows(block, others))
            if sum(rows.shape[0] for rows in held) > 1.5 * RIVALS * len(queries):
                rows, bar = trimmed()
                held = [rows]
    with backend.scope():
        return replace(queries, rows=trimmed()[0])


def _blocks(parts: Iterable[Matrix], backend: Backend, queries: int) -> Iterator[Array]:
    """Yield the rows that carry weight, in float64 blocks on that backend."""
    for matrix in parts:
        weights = matrix.host_weights()
        for span in blocks_of(matrix.rows, max(queries, matrix.width)):
            with matrix.scope():
                block = backend.put(matrix.block(span, Products.DOUBLE))
            counted = np.flatnonzero(weights[span])
            yield block if len(counted) == block.shape[0] else backend.take_rows(block, counted)


def _with_few_copies(like: Sample, rows: Array, most: int) -> Array:
    """Keep as many copies of a row as a search returns. More would only crowd out other rivals."""
    keys = replace(like, rows=rows).fingerprints()
    order = np.argsort(keys, kind="stable")
    surplus = order[most:][keys[order[most:]] == keys[order[:-most]]]
    return like.backend.take_rows(rows, np.delete(np.arange(len(keys)), surplus))


def _trimmed(distances: _Distances, rows: Array) -> tuple[Array, Array]:
    """Return the rows that are some query's rivals, and each query's distance to its last one."""
    backend, found = distances.backend, distances.of(rows)
    if rows.shape[0] < RIVALS:
        return rows, backend.zeros((found.shape[0], 1)) + np.inf
    nearest = backend.smallest(found, RIVALS)
    bar = backend.xp.max(backend.xp.take_along_axis(found, nearest, axis=1), axis=1, keepdims=True)
    return backend.take_rows(rows, np.unique(backend.to_host(nearest))), bar
