"""What a pass reads: weighted rows, a block at a time, on the device that computes."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol, Self

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import Array, Backend
from gpupca.backends.integers import LONG_INTEGERS, rounded_off
from gpupca.backends.lookup import backend_of
from gpupca.backends.weights import Weights

ALL = slice(None)


class Reader(Protocol):
    """A source of rows and columns, which copies nothing else out of its container."""

    @property
    def dtype(self) -> str: ...

    @property
    def whole(self) -> Array | None:
        """The two-axis array of which every block is a view, if there is one."""

    def read(self, rows: slice, columns: slice) -> Array: ...

    def take(self, indices: Array) -> Array: ...

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        """Return what these entries lose as float64, or None if they lose nothing."""


class BlockReader:
    """The base of readers whose blocks are not views of one array."""

    dtype: str
    whole = None

    def read(self, rows: slice, columns: slice) -> Array:
        raise NotImplementedError

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        return _rounded_off(self, rows, columns)


def _rounded_off(reader: "BlockReader | Reader", rows: slice, columns: slice) -> Array | None:
    if reader.dtype not in LONG_INTEGERS:
        return None
    block = reader.read(rows, columns)
    f64 = backend_of(block).f64
    return rounded_off(f64, f64.put(block))


@dataclass(frozen=True)
class ArrayReader:
    """A reader of an array of shape (..., p) in any memory order."""

    array: Array
    backend: Backend

    @property
    def dtype(self) -> str:
        return self.backend.dtype_name(self.array)

    @property
    def whole(self) -> Array | None:
        return self.array if self.array.ndim == 2 else None

    def read(self, rows: slice, columns: slice) -> Array:
        if self.array.ndim == 2:
            return self.array[rows, columns]
        pieces = self._pieces(self.array[..., columns], rows.start, rows.stop)
        return pieces[0] if len(pieces) == 1 else self.backend.xp.concat(pieces)

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        return _rounded_off(self, rows, columns)

    def _pieces(self, array: Array, start: int, stop: int) -> list[Array]:
        """Flatten only these rows, since flattening all of a strided array would copy it."""
        if start == stop:
            return []
        if array.ndim == 2:
            return [array[start:stop, :]]
        inner = prod(array.shape[1:-1])
        (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
        if first == last:
            return self._pieces(array[first, ...], head, tail)
        pieces = self._pieces(array[first, ...], head, inner) if head else []
        if (whole := first + (head > 0)) < last:
            pieces.append(self.backend.xp.reshape(array[whole:last, ...], (-1, array.shape[-1])))
        return pieces + (self._pieces(array[last, ...], 0, tail) if tail else [])

    def take(self, indices: Array) -> Array:
        backend, shape = self.backend, self.array.shape
        if len(shape) == 2:
            return backend.take_rows(self.array, indices)
        column = backend.put(indices)[:, None]
        places = [column // prod(shape[axis + 1 : -1]) % n for axis, n in enumerate(shape[:-1])]
        return self.array[(*places, backend.arange(shape[-1])[None, :])]


@dataclass(frozen=True)
class ChosenRows:
    """A reader of some of another's rows, which gathers each block when it is asked for."""

    reader: Reader
    indices: Array
    backend: Backend  # It holds the indices.
    whole = None

    @property
    def dtype(self) -> str:
        return self.reader.dtype

    def read(self, rows: slice, columns: slice) -> Array:
        return self.reader.take(self.indices[rows])[:, columns]

    def take(self, indices: Array) -> Array:
        return self.reader.take(self.backend.take_rows(self.indices, indices))

    def rounded_off(self, rows: slice, columns: slice) -> None:
        """Return None. Heavy rows are floats, and the autoencoder's batches need no such digits."""


@dataclass(frozen=True)
class Rows:
    reader: Reader
    shape: tuple[int, ...]  # (..., width), as the caller gave it
    storage: Backend  # The reader returns arrays of this backend.
    backend: Backend  # This one computes.
    weights: Weights | None = None  # They are on `storage.f64`.
    is_one_block: bool = False  # A stream's buffered batches were sized to be multiplied at once.

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def is_sent(self) -> bool:
        """Whether each block travels to another device before it is multiplied."""
        return self.storage is not self.backend and (
            self.backend.is_card or self.storage.name != self.backend.name
        )

    def scope(self) -> AbstractContextManager[Any]:
        backends = dict.fromkeys([self.storage, self.backend.f64, self.backend])
        return self.backend.scope() if len(backends) == 1 else _all_scopes(backends)

    def chosen(self, indices: Array) -> Self:
        """Return the rows at these indices, with their weights."""
        f64 = self.storage.f64
        indices = f64.put(indices)
        reader, weights = ChosenRows(self.reader, indices, f64), self.weights
        shape = (indices.shape[0], self.width)
        return replace(self, reader=reader, shape=shape, weights=weights and weights.take(indices))

    def block(
        self, rows: slice, products: Products, shift: Array | None = None, columns: slice = ALL
    ) -> Array:
        """Return these rows less `shift`, in the dtype of `products`. Never write into them."""
        backend = self.backend.for_products(products)
        block = backend.put(self.reader.read(rows, columns))
        if products is Products.STORED:
            return block
        block = backend.subtract(block, shift, products.dtype)
        rest = None if shift is None else self.reader.rounded_off(rows, columns)
        return block if rest is None else block + backend.put(rest)

    def root_weights(self, rows: slice, products: Products) -> Array | None:
        """Return the square roots of these rows' weights as a column, or None without weights."""
        backend = self.backend.for_products(products)
        return self.weights and backend.put(self.weights.roots[rows][:, None], products.dtype)

    def weighted_block(self, rows: slice, shift: Array | None, columns: slice = ALL) -> Array:
        """Return a float64 block whose rows are multiplied by the square roots of their weights."""
        block = self.block(rows, Products.DOUBLE, shift, columns)
        roots = self.root_weights(rows, Products.DOUBLE)
        return block if roots is None else self.backend.f64.scale(block, roots)


@contextmanager
def _all_scopes(backends: Iterable[Backend]) -> Iterator[None]:
    with ExitStack() as scopes:
        for backend in backends:
            scopes.enter_context(backend.scope())
        yield
