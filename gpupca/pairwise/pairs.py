"""The fitted rows that a model keeps, and products and distances between blocks of rows."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import array_api_extra as xpx
import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.preprocessing import normalize

from gpupca.backends import HOST, Array, Backend, HostArray, MatmulPrecision, backend_of
from gpupca.backends.base import concat_blocks, fits, unit_vectors
from gpupca.backends.digits import matmul
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import ALL, Matrix
from gpupca.data.precision import PRECISIONS, Precision
from gpupca.data.sparse import dense, sparse_array
from gpupca.moments.moments import median_row
from gpupca.pairwise.tiles import Tiles, tile_slices
from gpupca.passes.sparse import shifted

_SPARSE_PARTS = ("data", "indices", "indptr")
# A squared distance under this fraction of a squared norm has lost 10 bits, and is computed again.
CANCELLED = 2.0**-10
MOST_DIFFERENCES = 2**20  # entries: 8 MiB
MOST_KEPT_ENTRIES = 2**22  # Up to 32 MiB of rows are converted to float64 only once.

# Tiles are made on several threads, and a caller's function may not expect that.
OUTSIDE_CODE = threading.RLock()


def on_host(block: Array) -> Array:
    return block if issparse(block) else backend_of(block).to_host(block)


def _checksum(matrix: Matrix) -> HostArray:
    """Return a sum for each column that changes when an entry changes its size, sign or row."""
    f64 = matrix.backend.f64
    with matrix.scope():
        total = f64.zeros((matrix.width,))
        for rows in f64.row_blocks(matrix.rows, matrix.width):
            block = matrix.block(rows, MatmulPrecision.FLOAT64)
            total += f64.asarray(np.arange(rows.start, rows.stop) + 1.0) @ (abs(block) + block / 2)
        return f64.to_host(total)


@dataclass(frozen=True)
class KeptRows:
    """The fitted rows. They stay on their device until the model is saved or pickled."""

    array: Array  # (n, p), dense or CSR
    precision: Precision
    checksum: HostArray | None = None  # only for rows that were too large to copy

    @classmethod
    def of(cls, matrix: Matrix, copy: bool = True) -> "KeptRows":
        """Keep a copy of the rows, or a reference and a checksum if a copy would not fit."""
        if matrix.is_sparse:
            return cls(csr_array(sparse_array(matrix), copy=copy), matrix.precision)
        array, storage = matrix.reader.read(slice(0, matrix.rows), ALL), matrix.storage
        if copy and fits(storage, 2 * matrix.rows * matrix.width):
            with matrix.scope():
                array = storage.xp.asarray(array, copy=True)
        elif copy:
            return cls(array, matrix.precision, _checksum(matrix))
        return cls(array, matrix.precision)

    def checked(self) -> "KeptRows":
        """Return these rows, and refuse if the caller has written into them since the fit."""
        if self.checksum is not None:
            found = _checksum(as_matrix(self.array))
            if not np.allclose(found, self.checksum, rtol=1e-12, atol=0):
                raise ValueError(
                    "The fitted rows were too large to copy, and they have been changed since. "
                    "Fit again, and leave the array as it is."
                )
        return self

    @property
    def count(self) -> int:
        return int(self.array.shape[0])

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    @property
    def is_sparse(self) -> bool:
        return bool(issparse(self.array))

    def matrix(self, device: Any = None, name: str = "X") -> Matrix:
        matrix = as_matrix(self.checked().array, device=device, name=name)
        return replace(matrix, precision=self.precision)

    def block(self, backend: Backend, rows: slice, columns: slice = ALL) -> Array:
        """Return a dense float64 block. It may be a view, so never write into it."""
        return backend.subtract(backend.asarray(dense(self.array[rows, columns])), None, "float64")

    def exposed(self, output: Backend) -> Array:
        """Return the rows in a form through which the caller cannot change the model."""
        if self.checked().is_sparse:
            return self.array.copy()
        if output is not HOST:
            with output.scope():
                return output.xp.asarray(output.asarray(self.array), copy=True)
        view = on_host(self.array).view()
        view.flags.writeable = False
        return view

    def stored(self, name: str) -> dict[str, Any]:
        array = on_host(self.checked().array)
        if array.dtype.kind not in "biu":
            array = array.astype(self.precision.result, copy=False)
        if not self.is_sparse:
            return {name: array}
        parts = {f"{name}_{part}": getattr(array, part) for part in _SPARSE_PARTS}
        return {**parts, f"{name}_shape": list(array.shape)}

    @classmethod
    def restored(cls, stored: dict[str, Any], name: str) -> "KeptRows":
        precision = PRECISIONS[stored["precision"]]
        if name in stored:
            return cls(np.asarray(stored[name]), precision)
        parts = tuple(stored[f"{name}_{part}"] for part in _SPARSE_PARTS)
        return cls(csr_array(parts, tuple(stored[f"{name}_shape"])), precision)


@dataclass(frozen=True)
class Points:
    """A float64 block, and a point near its rows about which they are multiplied."""

    backend: Backend
    rows: Array  # dense, or CSR on the host
    origin: Array | None = None
    allows_digits: bool = False  # The rows were float32 or less, so int8 digits may multiply them.

    def matmul(self, left: Array, right: Array) -> Array:
        return dense(matmul(self.backend, left, right) if self.allows_digits else left @ right)

    @cached_property
    def shifted(self) -> Array:
        if issparse(self.rows):
            return shifted(self.rows, self.origin)
        return self.backend.subtract(self.rows, self.origin, "float64")

    @cached_property
    def squared_norms(self) -> Array:
        """The squared distance of each row from the origin."""
        return self.squared_lengths(self.shifted)

    def squared_lengths(self, block: Array) -> Array:
        if issparse(block):
            return block.multiply(block).sum(axis=1)
        return self.backend.xp.linalg.vecdot(block, block)

    @cached_property
    def directions(self) -> "Points":
        """The rows at length 1, or 0. The origin must already be such a direction."""
        if issparse(self.rows):
            return replace(self, rows=normalize(normalize(self.rows, "max")))
        return replace(self, rows=unit_vectors(self.backend.xp, self.rows, 1)[0])


Pairwise = Callable[[Points, Points], Array]


def products(left: Points, right: Points) -> Array:
    """Return the inner products of the rows, taken about their origin."""
    return right.matmul(left.shifted, right.shifted.T)


def squared_distances(left: Points, right: Points) -> Array:
    """Return squared distances by one product, or by differences for pairs where it cancels."""
    backend, xp = left.backend, left.backend.xp
    lengths = left.squared_norms[:, None]
    squares = right.matmul(-2 * left.shifted, right.shifted.T)
    squares += lengths
    squares += right.squared_norms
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
        return matrix.storage.f64.to_host(median_row(matrix))


class Pairs:
    """A function of pairs of rows, between the kept rows themselves or from others to them."""

    def __init__(
        self, backend: Backend, kept: KeptRows, function: Pairwise, origin: HostArray | None
    ) -> None:
        self.backend, self.kept, self.function = backend, kept, function
        self.origin = None if origin is None else backend.asarray(origin)
        self.is_sparse = kept.is_sparse and backend.xp is np
        self.width = 1 if self.is_sparse else kept.width
        self._points: dict[tuple[int, int], Points] = {}

    def points(self, part: slice) -> Points:
        if (found := self._points.get((part.start, part.stop))) is not None:
            return found
        if self.is_sparse:
            points = Points(HOST, self.kept.array[part].astype(np.float64), self.origin)
        else:
            block = self.kept.block(self.backend, part)
            points = Points(self.backend, block, self.origin, self.kept.precision.is_low)
        if self.kept.count * self.width <= MOST_KEPT_ENTRIES:
            self._points[part.start, part.stop] = points
        return points

    def tile(self, rows: slice, columns: slice) -> Array:
        left = self.points(rows)
        return self.function(left, left if rows == columns else self.points(columns))

    def tiles(self) -> Tiles:
        return Tiles(self.backend, self.kept.count, self.tile, self.width)

    def mixed_directions(self, weights: Array) -> Array:
        """Return `D.T @ weights`, where D has the kept rows' directions about the origin."""
        slices = tile_slices(self.backend, self.kept.count, self.width)
        parts = (self.points(part).directions.shifted.T @ weights[part, :] for part in slices)
        return sum(parts, next(parts))

    def times(self, block: Array, weights: Array) -> Array:
        """Return `function(block, kept) @ weights` for a dense block, one tile at a time."""
        backend, slices = self.backend, tile_slices(self.backend, self.kept.count, self.width)

        def of_rows(rows: slice) -> Array:
            left = Points(backend, block[rows, :], self.origin)
            if self.is_sparse:
                left = Points(HOST, csr_array(HOST.asarray(left.rows)), self.origin)
            parts = (self.function(left, self.points(part)) @ weights[part, :] for part in slices)
            return sum(parts, next(parts))

        return concat_blocks(backend, of_rows, tile_slices(backend, block.shape[0], self.width))
