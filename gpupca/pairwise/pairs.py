"""Products and distances between two blocks of rows, dense or sparse, in float64."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import array_api_extra as xpx
import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.backends.digits import matmul
from gpupca.backends.norms import unit_vectors
from gpupca.data.matrix import Matrix
from gpupca.data.sparse import shifted
from gpupca.moments.moments import typical_row
from gpupca.pairwise.kept_rows import KeptRows
from gpupca.pairwise.tiles import Tiles, tile_spans

# A squared distance under this share of a squared length has lost 10 bits, and is computed again.
CANCELLED = 2.0**-10
MOST_DIFFERENCES = 2**20  # This was chosen to keep a block of differences at 8 MiB.
MOST_KEPT_ENTRIES = 2**22  # Rows up to this size, chosen as 32 MiB, are converted only once.

# Tiles are made on several threads, and a caller's function may not expect that.
OUTSIDE_CODE = threading.RLock()


@dataclass(frozen=True)
class Points:
    """A float64 block, and a point near its rows about which they are multiplied."""

    backend: Backend
    rows: Array
    origin: Array | None = None
    is_narrow: bool = False  # The rows were float32 or narrower, so int8 digits may multiply them.

    def times(self, left: Array, right: Array) -> Array:
        return self.dense(matmul(self.backend, left, right) if self.is_narrow else left @ right)

    @cached_property
    def shifted(self) -> Array:
        return self.backend.subtract(self.rows, self.origin, "float64")

    @cached_property
    def reach(self) -> Array:
        """The squared distance of each row from the origin."""
        return self.squared_lengths(self.shifted)

    def squared_lengths(self, block: Array) -> Array:
        return self.backend.xp.linalg.vecdot(block, block)

    def dense(self, block: Array) -> Array:
        return block

    def on_host(self) -> Array:
        return self.backend.to_host(self.rows)

    @cached_property
    def directions(self) -> "Points":
        """The rows at length 1, or 0. The origin must already be such a direction."""
        return replace(self, rows=unit_vectors(self.backend.xp, self.rows, 1)[0])


class SparsePoints(Points):
    """Points whose block is a CSR matrix on the host."""

    @cached_property
    def shifted(self) -> Array:
        return shifted(self.rows, self.origin)

    def squared_lengths(self, block: Array) -> Array:
        return block.multiply(block).sum(axis=1)

    def dense(self, block: Array) -> Array:
        return block.toarray()

    def on_host(self) -> Array:
        return self.rows

    @cached_property
    def directions(self) -> Points:
        return replace(self, rows=normalize(normalize(self.rows, "max")))


Pairwise = Callable[[Points, Points], Array]


def products(left: Points, right: Points) -> Array:
    """Return the inner products of the rows, taken about their origin."""
    return right.times(left.shifted, right.shifted.T)


def squared_distances(left: Points, right: Points) -> Array:
    """Return squared distances by one product, or by differences for pairs where it cancels."""
    backend, xp = left.backend, left.backend.xp
    lengths = left.reach[:, None]
    squares = right.times(-2 * left.shifted, right.shifted.T)
    squares += lengths
    squares += right.reach
    cancelled = squares < CANCELLED * lengths
    if not bool(xp.any(cancelled)):
        return squares
    (places,) = xp.nonzero(xp.reshape(cancelled, (-1,)))
    count, step = places.shape[0], max(MOST_DIFFERENCES // left.rows.shape[1], 1)
    exact = []
    for start in range(0, count, step):
        some = places[start : min(start + step, count)]
        ours = backend.take_rows(left.rows, some // squares.shape[1])
        theirs = backend.take_rows(right.rows, some % squares.shape[1])
        exact.append(left.squared_lengths(ours - theirs))
    return xpx.at(squares)[cancelled].set(xp.concat(exact))


def origin_of(matrix: Matrix) -> HostArray:
    """Return a point among the rows, which one distant row does not move."""
    with matrix.scope():
        return matrix.storage.f64.to_host(typical_row(matrix))


class Pairs:
    """A function of pairs of rows, between the kept rows themselves or from others to them."""

    def __init__(
        self, backend: Backend, kept: KeptRows, function: Pairwise, origin: HostArray | None
    ) -> None:
        self.backend, self.kept, self.function = backend, kept, function
        self.origin = None if origin is None else backend.put(origin)
        self.is_sparse = kept.is_sparse and backend.xp is np
        self.width = 1 if self.is_sparse else kept.width
        self._points: dict[tuple[int, int], Points] = {}

    def points(self, span: slice) -> Points:
        if (found := self._points.get((span.start, span.stop))) is not None:
            return found
        points: Points
        if self.is_sparse:
            points = SparsePoints(HOST, self.kept.array[span].astype(np.float64), self.origin)
        else:
            block = self.kept.block(self.backend, span)
            points = Points(self.backend, block, self.origin, self.kept.precision.is_narrow)
        if self.kept.count * self.width <= MOST_KEPT_ENTRIES:
            self._points[span.start, span.stop] = points
        return points

    def tile(self, rows: slice, columns: slice) -> Array:
        left = self.points(rows)
        return self.function(left, left if rows == columns else self.points(columns))

    def tiles(self) -> Tiles:
        return Tiles(self.backend, self.kept.count, self.tile, self.width)

    def mixed_directions(self, weights: Array) -> Array:
        """Return `D.T @ weights`, where D has the kept rows' directions about the origin."""
        spans = tile_spans(self.backend, self.kept.count, self.width)
        parts = (self.points(span).directions.shifted.T @ weights[span, :] for span in spans)
        return sum(parts, next(parts))

    def times(self, block: Array, weights: Array) -> Array:
        """Return `function(block, kept) @ weights` for a dense block, one tile at a time."""
        backend, spans = self.backend, tile_spans(self.backend, self.kept.count, self.width)

        def of_rows(rows: slice) -> Array:
            left = Points(backend, block[rows, :], self.origin)
            if self.is_sparse:
                left = SparsePoints(HOST, scipy.sparse.csr_array(HOST.put(left.rows)), self.origin)
            parts = (self.function(left, self.points(span)) @ weights[span, :] for span in spans)
            return sum(parts, next(parts))

        return backend.joined(of_rows, tile_spans(backend, block.shape[0], self.width))
