"""Data as the solvers see it: weighted rows, read a block at a time on the device that computes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Protocol

import numpy as np

from gpupca.backends import Array, Backend, HostArray, Products
from gpupca.backends.base import THIN
from gpupca.core.precision import Precision
from gpupca.core.readers import ArrayReader, Reader
from gpupca.core.totals import Total

ALL = slice(None)
SMALL_ENTRIES = 100_000  # below this, narrow products save nothing
_JITTER = np.random.default_rng(0).random(2**16)


@dataclass(frozen=True)
class Matrix:
    reader: Reader
    shape: tuple[int, ...]  # as the caller gave it: (..., width)
    precision: Precision
    home: Backend  # the caller's library and device, where results go
    storage: Backend  # what the reader returns
    backend: Backend  # what computes
    weights: HostArray | None = None
    labels: Sequence[Any] | None = None
    name: str = "X"

    @classmethod
    def of(cls, array: Array, backend: Backend, precision: Precision) -> "Matrix":
        """An array that is known to be valid."""
        reader = ArrayReader(array, backend)
        return cls(reader, tuple(array.shape), precision, backend, backend, backend)

    @cached_property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def is_small(self) -> bool:
        return self.rows * self.width < SMALL_ENTRIES

    @cached_property
    def weight(self) -> float:
        return float(self.rows if self.weights is None else self.weights.sum())

    @cached_property
    def count(self) -> int:
        """The rows that carry weight."""
        return self.rows if self.weights is None else int(np.count_nonzero(self.weights))

    def row_weights(self) -> HostArray:
        return np.ones(self.rows) if self.weights is None else self.weights

    def parts(self) -> Iterator["Matrix"]:
        yield self

    @contextmanager
    def scope(self) -> Iterator[None]:
        with ExitStack() as scopes:
            for backend in dict.fromkeys([self.storage, self.backend.wide, self.backend]):
                scopes.enter_context(backend.scope())
            yield

    def vector(self, values: HostArray, products: Products) -> Array:
        """Host values, ready for arithmetic with this matrix's blocks."""
        return self.backend.engine(products).put(values, products.dtype)

    def block(
        self, rows: slice, products: Products, shift: Array | None = None, columns: slice = ALL
    ) -> Array:
        """These rows, less `shift`, in the arithmetic of `products`. Never write into it."""
        engine = self.backend.engine(products)
        block = engine.put(self.reader.read(rows, columns))
        if products is Products.HALF:
            return block
        return engine.subtract(block, shift, products.dtype)

    def root_weights(self, rows: slice, products: Products) -> Array | None:
        if self.weights is None:
            return None
        return self.vector(np.sqrt(self.weights[rows, None]), products)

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
        array = self.reader.array if isinstance(self.reader, ArrayReader) else None
        if engine is not self.storage or not isinstance(array, np.ndarray):
            return False
        return array.flags.c_contiguous and array.dtype == products.dtype and self.weights is None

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

    def sample(self, size: int) -> "Matrix":
        """Rows spread over the whole matrix and drawn by weight, the same ones every time."""
        positions = (np.arange(size) + _JITTER[:size]) / size
        if self.weights is None:
            indices = (positions * self.rows).astype(np.int64)
        else:
            reached = np.cumsum(self.weights)
            indices = np.searchsorted(reached, positions * reached[-1], side="right")
        reader = ArrayReader(self.reader.take(indices), self.storage)
        return replace(self, reader=reader, shape=(size, self.width), weights=None)

    def peak(self) -> float:
        """The largest magnitude among floats, whatever their weight, or NaN."""
        storage = self.storage
        blocks = (self.reader.read(rows, ALL) for rows in storage.spans(self.rows, self.width))
        peaks = [storage.peak(block) for block in blocks if "float" in storage.dtype_name(block)]
        return storage.number(storage.xp.max(storage.xp.stack(peaks))) if peaks else 0.0

    def refuse_non_finite(self) -> None:
        """Raise, naming the first NaN or infinity in a row that carries weight."""
        storage, xp = self.storage, self.storage.xp
        for rows in storage.spans(self.rows, self.width):
            found = storage.non_finite(self.reader.read(rows, ALL))
            if found is None:
                continue
            bad_rows, bad_columns = found
            if self.weights is not None:
                counted = self.weights[rows][bad_rows] > 0
                bad_rows, bad_columns = bad_rows[counted], bad_columns[counted]
            if len(bad_rows):
                row, column = rows.start + int(bad_rows[0]), int(bad_columns[0])
                entry = storage.dense(self.reader.read(slice(row, row + 1), ALL))
                kind = "NaN" if bool(xp.isnan(entry[0, column])) else "infinity"
                raise ValueError(
                    f"Input {self.name} contains {kind} at {self.place(row, column)}. Remove or "
                    "impute it, or in a fit give its row a sample_weight of 0."
                )

    def place(self, row: int, column: int) -> str:
        index = tuple(map(int, np.unravel_index(row, self.shape[:-1])))
        label = "" if self.labels is None else f" ({self.labels[column]!r})"
        return f"row {index[0] if len(index) == 1 else index}, column {column}{label}"


class Source(Protocol):
    """Rows that can be read many times: one matrix, or batches."""

    @property
    def width(self) -> int: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def backend(self) -> Backend: ...

    def parts(self) -> Iterator[Matrix]: ...
