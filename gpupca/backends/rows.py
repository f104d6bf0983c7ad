"""What a pass reads: weighted rows, a block at a time, on the device that computes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol, Self

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import THIN, Array, Backend
from gpupca.backends.integers import LONG_INTEGERS, rounded_off
from gpupca.backends.totals import Total
from gpupca.backends.weights import Weights

ALL = slice(None)


class Reader(Protocol):
    """Gives rows and columns out of a container, without copying the rest of it."""

    @property
    def dtype(self) -> str: ...

    @property
    def whole(self) -> Array | None:
        """The two-axis array of which every block is a view, if there is one."""

    def read(self, rows: slice, columns: slice) -> Array: ...

    def take(self, indices: Array) -> Array: ...

    def rounded_off(self, rows: slice, columns: slice) -> Array | None:
        """What these entries lose as float64, if they lose anything."""


@dataclass(frozen=True)
class ArrayReader:
    """Reads an array of shape (..., p) in any memory order, or a sparse matrix."""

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
        if self.dtype not in LONG_INTEGERS:
            return None
        engine = self.backend.engine(Products.DOUBLE)
        return rounded_off(engine, engine.put(self.read(rows, columns)))

    def _pieces(self, array: Array, start: int, stop: int) -> list[Array]:
        """Flattening all of a strided array would copy it, so flatten only these rows."""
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
    """Reads some rows of another reader, gathering each block only when it is asked for."""

    reader: Reader
    indices: Array
    backend: Backend  # of the indices
    whole = None

    @property
    def dtype(self) -> str:
        return self.reader.dtype

    def read(self, rows: slice, columns: slice) -> Array:
        return self.reader.take(self.indices[rows])[:, columns]

    def take(self, indices: Array) -> Array:
        return self.reader.take(self.backend.take_rows(self.indices, indices))

    def rounded_off(self, rows: slice, columns: slice) -> None:
        """Only floats are read apart, and the autoencoder's noisy batches need no such digits."""


@dataclass(frozen=True)
class Rows:
    reader: Reader
    shape: tuple[int, ...]  # as the caller gave it: (..., width)
    storage: Backend  # what the reader returns
    backend: Backend  # what computes
    weights: Weights | None = None  # on `storage.f64`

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
        """The rows at these indices, with their weights."""
        f64 = self.storage.f64
        indices = f64.put(indices)
        reader, weights = ChosenRows(self.reader, indices, f64), self.weights
        shape = (indices.shape[0], self.width)
        return replace(self, reader=reader, shape=shape, weights=weights and weights.take(indices))

    def vector(self, values: Array, products: Products) -> Array:
        """Values from any backend, ready for arithmetic with the blocks."""
        return self.backend.engine(products).put(values, products.dtype)

    def block(
        self, rows: slice, products: Products, shift: Array | None = None, columns: slice = ALL
    ) -> Array:
        """These rows, less `shift`, in the arithmetic of `products`. Never write into it."""
        engine = self.backend.engine(products)
        block = engine.put(self.reader.read(rows, columns))
        if products is Products.STORED:
            return block
        block = engine.subtract(block, shift, products.dtype)
        rest = None if shift is None else self.reader.rounded_off(rows, columns)
        return block if rest is None else block + engine.put(rest)

    def root_weights(self, rows: slice, products: Products) -> Array | None:
        """The square roots of these rows' weights, as a column."""
        return self.weights and self.vector(self.weights.roots[rows][:, None], products)

    def weighted_block(
        self, rows: slice, products: Products, shift: Array | None = None, columns: slice = ALL
    ) -> Array:
        """A block whose rows are multiplied by the square roots of their weights."""
        block = self.block(rows, products, shift, columns)
        roots = self.root_weights(rows, products)
        return block if roots is None else self.backend.engine(products).scale(block, roots)

    def total(
        self,
        terms: Callable[[slice], Sequence[Array]],
        products: Products,
        result_rows: int = 1,
        transposed: bool = False,
        unchanged: bool = False,
    ) -> list[Array]:
        """The float64 sums of `terms` over spans of the rows, or of the columns if `transposed`.

        `unchanged` says that `terms` multiplies blocks as they are read.
        """
        engine = self.backend.engine(products)
        spans, workspace = self._layout(engine, result_rows, transposed)
        if unchanged and result_rows > 4 * THIN and self._reads_views(engine, products):
            spans = engine.longer(spans)

        def add_up(share: Iterable[slice]) -> Total:
            total = Total(engine)
            for span in share:
                total.add(terms(span))
            return total

        first, *others = engine.share_out(add_up, spans, workspace)
        for other in others:
            first.add(other.sums)
        return list(first.result())

    def _reads_views(self, engine: Backend, products: Products) -> bool:
        array = self.reader.whole
        if engine is not self.storage or array is None or self.weights is not None:
            return False
        return engine.is_contiguous(array) and self.reader.dtype == products.dtype

    def _layout(
        self, engine: Backend, result_rows: int, transposed: bool
    ) -> tuple[list[slice], int]:
        """The spans of a pass, and the bytes that one worker may need."""
        length, width = (self.width, self.rows) if transposed else (self.rows, self.width)
        rows = min(length, engine.block_rows(length, width, result_rows))
        return engine.spans(length, width, result_rows), 8 * width * (rows + 2 * result_rows)

    def sharing(self, result_rows: int, transposed: bool = False) -> AbstractContextManager[Any]:
        """Hold this over a task whose main work is `total` with these arguments."""
        return self.backend.sharing(*self._layout(self.backend, result_rows, transposed))


@contextmanager
def _all_scopes(backends: Iterable[Backend]) -> Iterator[None]:
    with ExitStack() as scopes:
        for backend in backends:
            scopes.enter_context(backend.scope())
        yield
