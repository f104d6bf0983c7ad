"""`Matrix`: weighted rows as the solvers read them, a block at a time, from any container."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np

from gpupca.backends import Array, Backend, HostArray, MatmulPrecision, backend_of
from gpupca.backends.integers import LONG_INTEGERS, rounded_off
from gpupca.backends.weights import Weights, WeightTotals
from gpupca.data.precision import Precision

ALL = slice(None)
SMALL_ENTRIES = 100_000  # Below this, low-precision products save less than their checks cost.
LARGEST_WEIGHT = 1e100  # leaves room in float64 for weighted sums of squares
_JITTER = np.random.default_rng(0).random(2**16)  # keeps samples out of step with periodic rows


class Reader:
    """Reads blocks of a container's rows, and copies nothing else out of it."""

    dtype: Any  # the name of the blocks' dtype
    whole: Any = None  # the 2-D array of which every block is a view, if there is one

    def read(self, rows: slice, columns: slice) -> Array:
        raise NotImplementedError

    def take(self, indices: Array) -> Array:
        raise NotImplementedError

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        """Return what these entries lose as float64, or None if they lose nothing."""
        if self.dtype not in LONG_INTEGERS:
            return None
        block = self.read(rows, columns)
        f64 = backend_of(block).f64
        return rounded_off(f64, f64.asarray(block))


class ArrayReader(Reader):
    """Reads an array of shape (..., p) in any memory order."""

    def __init__(self, array: Array, backend: Backend) -> None:
        self.array, self.backend, self.dtype = array, backend, backend.dtype_name(array)
        self.whole = array if array.ndim == 2 else None

    def read(self, rows: slice, columns: slice) -> Array:
        if self.array.ndim == 2:
            return self.array[rows, columns]
        # Only these rows are flattened, since flattening all of a strided array would copy it.
        xp, boxes = self.backend.xp, boxes_of(self.array.shape[:-1], rows.start, rows.stop)
        parts = (self.array[(*box, columns)] for box in boxes)
        pieces = [xp.reshape(part, (-1, part.shape[-1])) for part in parts]
        return pieces[0] if len(pieces) == 1 else xp.concat(pieces)

    def take(self, indices: Array) -> Array:
        backend, shape = self.backend, self.array.shape
        if len(shape) == 2:
            return backend.take_rows(self.array, indices)
        column = backend.asarray(indices)[:, None]
        places = [column // prod(shape[axis + 1 : -1]) % n for axis, n in enumerate(shape[:-1])]
        return self.array[(*places, backend.arange(shape[-1])[None, :])]


def boxes_of(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Yield a few slicings of `shape` that together cover these flat positions, in order."""
    inner = prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        if offset == 0 and (count := (stop - start) // inner):
            yield slice(index, index + count), *[ALL] * len(shape[1:])
            start += count * inner
        else:
            end = min(inner, offset + stop - start)
            yield from ((slice(index, index + 1), *box) for box in boxes_of(shape[1:], offset, end))
            start += end - offset


@dataclass(frozen=True)
class ConvertedReader(Reader):
    """Reads another reader's rows as `dtype`, each divided by its entry of any `divisors`."""

    reader: Reader
    backend: Backend
    dtype: str
    divisors: Array = None  # (n, 1)

    def read(self, rows: slice, columns: slice) -> Array:
        block = self.backend.asarray(self.reader.read(rows, columns), self.dtype)
        return block if self.divisors is None else block / self.divisors[rows, :]

    def take(self, indices: Array) -> Array:
        block, divisors = self.backend.asarray(self.reader.take(indices), self.dtype), self.divisors
        return block if divisors is None else block / self.backend.take_rows(divisors, indices)


class SubsetReader(Reader):
    """Reads another reader's rows at `indices`, which `backend` holds, one block at a time."""

    def __init__(self, reader: Reader, indices: Array, backend: Backend) -> None:
        self.reader, self.indices, self.backend, self.dtype = reader, indices, backend, reader.dtype

    def read(self, rows: slice, columns: slice) -> Array:
        return self.reader.take(self.indices[rows])[:, columns]

    def take(self, indices: Array) -> Array:
        return self.reader.take(self.backend.take_rows(self.indices, indices))

    def rounded_off(self, rows: slice, columns: slice) -> None:
        """Return None: heavy rows are floats, and the autoencoder's batches need no such digits."""


@dataclass(frozen=True)
class Matrix:
    """Rows, with where they are stored, where they are multiplied and where results go."""

    reader: Reader
    shape: tuple[int, ...]  # (..., width), as the caller gave it
    storage: Backend  # holds the arrays that `reader` returns
    backend: Backend  # computes
    precision: Precision
    output_backend: Backend  # receives the results: the caller's library and device
    weights: Weights | None = None  # on `storage.f64`
    labels: Sequence[Any] | None = None
    name: str = "X"
    origin: tuple[int, ...] | None = None  # where a chunk starts, in the array that errors name
    is_one_block: bool = False  # A stream's buffer was sized to be multiplied at once.
    is_sparse = False

    @classmethod
    def of(cls, array: Array, backend: Backend, precision: Precision) -> "Matrix":
        """Wrap an array that is known to be valid."""
        reader, shape = ArrayReader(array, backend), tuple(array.shape)
        return cls(reader, shape, backend, backend, precision, backend)

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def is_sent(self) -> bool:
        """Whether each block travels to another device before it is multiplied."""
        return self.storage is not self.backend and (
            self.backend.is_gpu or self.storage.name != self.backend.name
        )

    @property
    def device_name(self) -> str:
        return self.backend.name

    @property
    def is_small(self) -> bool:
        return self.rows * self.width < SMALL_ENTRIES

    @property
    def weight(self) -> float:
        return float(self.rows) if self.weights is None else self.checked_weights().weight

    @property
    def count(self) -> int:
        """The number of rows whose weight is not 0."""
        return self.rows if self.weights is None else self.checked_weights().count

    def checked_weights(self) -> WeightTotals:
        """Return the totals of the weights, or raise an error that names an invalid weight."""
        assert self.weights is not None
        totals = self.weights.totals
        if not (totals.least >= 0 and totals.most < np.inf) or np.isnan(totals.weight):
            values = self.host_weights()
            row = int(np.argmin(np.isfinite(values) & (values >= 0)))
            place = self.place(row, 0).partition(", column")[0]
            raise ValueError(
                f"sample_weight is {values[row]} at {place}. Negative and non-finite weights have "
                "no meaning: use 0 to leave a row out."
            )
        if totals.most >= LARGEST_WEIGHT:
            raise ValueError("sample_weight is so large that sums would overflow. Scale it down.")
        return totals

    def host_weights(self) -> HostArray:
        """Return every row's weight. This copies them from their device, so a PCA fit avoids it."""
        weights = self.weights
        return np.ones(self.rows) if weights is None else weights.backend.to_host(weights.values)

    def read_back(self, vector: Array) -> HostArray:
        """Copy a float64 vector from `storage.f64` to the host, along with the weights' totals."""
        weights = self.weights
        return self.storage.f64.to_host(vector) if weights is None else weights.read_beside(vector)

    def scope(self) -> AbstractContextManager[Any]:
        backends = dict.fromkeys([self.storage, self.backend.f64, self.backend])
        return self.backend.scope() if len(backends) == 1 else _all_scopes(backends)

    def chosen(self, indices: Array) -> Self:
        """Return the rows at these indices, with their weights."""
        f64 = self.storage.f64
        indices = f64.asarray(indices)
        reader, weights = SubsetReader(self.reader, indices, f64), self.weights
        shape = (indices.shape[0], self.width)
        return replace(self, reader=reader, shape=shape, weights=weights and weights.take(indices))

    def block(
        self, rows: slice, matmul: MatmulPrecision, shift: Array | None = None, columns: slice = ALL
    ) -> Array:
        """Return these rows less `shift`, in the dtype of `matmul`. Never write into them."""
        backend = self.backend.for_matmul(matmul)
        block = backend.asarray(self.reader.read(rows, columns))
        if matmul is MatmulPrecision.STORED:
            return block
        block = backend.subtract(block, shift, matmul.dtype)
        rest = None if shift is None else self.reader.rounded_off(rows, columns)
        return block if rest is None else block + backend.asarray(rest)

    def root_weights(self, rows: slice, matmul: MatmulPrecision) -> Array | None:
        """Return the square roots of these rows' weights as a column, or None without weights."""
        backend = self.backend.for_matmul(matmul)
        return self.weights and backend.asarray(self.weights.roots[rows][:, None], matmul.dtype)

    def weighted_block(self, rows: slice, shift: Array | None, columns: slice = ALL) -> Array:
        """Return a float64 block whose rows are multiplied by the square roots of their weights."""
        block = self.block(rows, MatmulPrecision.FLOAT64, shift, columns)
        roots = self.root_weights(rows, MatmulPrecision.FLOAT64)
        return block if roots is None else self.backend.f64.scale(block, roots)

    def dense_blocks(self, transposed: bool = False) -> list[slice]:
        """Cut the rows, or the columns, into blocks that are small enough to hold in float64."""
        length, width = (self.width, self.rows) if transposed else (self.rows, self.width)
        return self.backend.f64.row_blocks(length, width, min(length, width))

    def rows_at(self, indices: Array) -> "Matrix":
        """Return this matrix with a copy of those rows to read. Its shape is left to the caller."""
        return replace(self, reader=ArrayReader(self.reader.take(indices), self.storage))

    def sample(self, size: int) -> "Matrix":
        """Draw rows by weight, spread over the whole matrix. They are the same ones every time."""
        return replace(self.rows_at(self._drawn(size)), shape=(size, self.width), weights=None)

    def sample_rows(self, size: int) -> Array:
        """Return the rows of `sample(size)`, dense."""
        return self.reader.take(self._drawn(size))

    def _drawn(self, size: int) -> Array:
        positions = (np.arange(size) + _JITTER[:size]) / size
        if self.weights is None:
            return (positions * self.rows).astype(np.int64)
        f64, sums = self.weights.backend, self.weights.running_sums
        # Leaving out the last sum keeps every index in range, even for invalid weights.
        return f64.xp.searchsorted(sums[:-1], f64.asarray(positions) * sums[-1], side="right")

    def absmax(self) -> float:
        """Return the largest magnitude in any row, whatever its weight, or NaN. Integers give 0."""
        storage = self.storage
        is_view = storage.is_gpu and self.reader.whole is not None  # Blocks would save no memory.
        slices = [ALL] if is_view else storage.row_blocks(self.rows, self.width)
        blocks = (self.reader.read(rows, ALL) for rows in slices)
        peaks = [storage.absmax(block) for block in blocks if "float" in self.reader.dtype]
        return storage.number(storage.largest(peaks)) if peaks else 0.0

    def is_exact_as_floats(self) -> bool:
        if not any(self.precision.long_integers):
            return True
        slices = self.storage.row_blocks(self.rows, self.width)
        return all(self.reader.rounded_off(rows, ALL) is None for rows in slices)

    def check_finite(self) -> None:
        """Raise, naming the first NaN or infinity in a row that carries weight."""
        weights = None
        for bad_rows, bad_columns in self._non_finite():
            weights = self.host_weights() if weights is None else weights
            if len(counted := np.flatnonzero(weights[bad_rows] > 0)):
                row, column = int(bad_rows[counted[0]]), int(bad_columns[counted[0]])
                entry = self.reader.read(slice(row, row + 1), ALL)[0, column]
                kind = "NaN" if bool(self.storage.xp.isnan(entry)) else "infinity"
                raise ValueError(
                    f"Input {self.name} contains {kind} at {self.place(row, column)}. Remove or "
                    "impute it, or in a fit give its row a sample_weight of 0."
                )

    def _non_finite(self) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield the rows and columns of NaN and infinite entries, in order."""
        for rows in self.storage.row_blocks(self.rows, self.width):
            if (found := self.storage.non_finite(self.reader.read(rows, ALL))) is not None:
                yield rows.start + found[0], found[1]

    def place(self, row: int, column: int) -> str:
        index = tuple(np.add(np.unravel_index(row, self.shape[:-1]), self.origin or 0).tolist())
        label = "" if self.labels is None else f" ({self.labels[column]!r})"
        return f"row {index[0] if len(index) == 1 else index}, column {column}{label}"


@contextmanager
def _all_scopes(backends: Iterable[Backend]) -> Iterator[None]:
    with ExitStack() as scopes:
        for backend in backends:
            scopes.enter_context(backend.scope())
        yield
