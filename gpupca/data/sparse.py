"""SciPy sparse matrices, whose passes keep them sparse. Other code reads dense blocks of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from gpupca.backends import HOST, Array, HostArray, Products, threads
from gpupca.backends.base import even_spans, rounded_up
from gpupca.backends.integers import rounded_off
from gpupca.backends.passes import Passes
from gpupca.backends.rows import ALL, ArrayReader, Rows
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits
from gpupca.data.precision import precision_of
from gpupca.data.sparse_products import (
    column_counts,
    row_span,
    short_columns,
    symmetric_product,
    with_values,
)

ENTRIES_PER_BLOCK = 2**21  # Such a block takes 24 MB in float64.
ENTRIES_PER_THREAD = 2**16  # Fewer would not repay a thread's waking.
RESULT_COPIES = 8  # A worker holds about 3 copies of its result, and the rest is left for others.
EVEN_RATIO = 2  # Counts that follow Zipf's law have 5, and even ones 1.
MOST_BLOCKS = 16  # Slicing across the compressed axis reads every index, so it is kept rare.
# A multiply-add with a dense or a sparse factor is priced at this many dense float32 ones.
PRICE_WITH_DENSE, PRICE_WITH_SPARSE = 30, 300


@dataclass(frozen=True)
class SparseReader(ArrayReader):
    """A reader of a CSR or CSC array."""

    whole = None

    def read(self, rows: slice, columns: slice) -> Array:
        return self.array[rows, columns].toarray()

    def take(self, indices: Array) -> Array:
        return self.array[indices].toarray()


class SparseMatrix(Matrix):
    is_sparse = True

    def float64_passes(self) -> Passes:
        return SparsePasses(self.backend, Products.DOUBLE)

    def narrow_passes(self) -> list[Passes]:
        return []  # Sparse products wait on memory, so narrow ones would gain little.

    def rows_at(self, indices: Array) -> "SparseMatrix":
        return replace(self, reader=SparseReader(sparse_array(self)[indices], HOST))

    def peak(self) -> float:
        return float(np.abs(sparse_array(self).data).max(initial=0))

    def is_exact_as_floats(self) -> bool:
        return _rounded_off(sparse_array(self)) is None

    def _non_finite(self) -> Iterator[tuple[HostArray, HostArray]]:
        if not np.isfinite(sparse_array(self).data).all():
            entries = sparse_array(self).tocsr().tocoo()
            is_bad = ~np.isfinite(entries.data)
            yield entries.row[is_bad], entries.col[is_bad]


class SparsePasses(Passes):
    """The generic loops, over sparse float64 blocks."""

    def seconds(self, rows: Rows, multiply_adds: float) -> float:
        price = PRICE_WITH_DENSE * self.backend.costs.single
        return float(price * sparse_array(rows).nnz * multiply_adds)

    def square_seconds(self, rows: Rows) -> float:
        side, other = sorted((rows.rows, rows.width))
        multiply_adds = sparse_array(rows).nnz ** 2 / other + side**2
        return float(PRICE_WITH_SPARSE * self.backend.costs.single * multiply_adds)

    def shift_for(self, mean: HostArray, deviation: HostArray) -> HostArray:
        # Only a column that is mostly filled already can have a mean this far above its spread.
        return np.where(np.abs(mean) > 2 * deviation, mean, 0)

    def _spans(self, rows: Rows, length: int, width: int, result_rows: int) -> list[slice]:
        entries, limit = sparse_array(rows).nnz, threads.thread_limit()
        count = min(MOST_BLOCKS, -(-entries // ENTRIES_PER_BLOCK)) or 1
        return even_spans(length, rounded_up(count, min(limit, entries // ENTRIES_PER_THREAD) or 1))

    def _layout(
        self, rows: Rows, result_rows: int, transposed: bool = False
    ) -> tuple[list[slice], int]:
        """SciPy has no threads of its own, so workers share the blocks whenever memory allows."""
        spans, workspace = super()._layout(rows, result_rows, transposed)
        of_worker = RESULT_COPIES * result_rows * (rows.rows if transposed else rows.width)
        return spans, 0 if fits(HOST, threads.thread_limit() * of_worker) else workspace

    def _projection_spans(self, rows: Rows, width: int) -> list[slice]:
        return self._spans(rows, rows.rows, rows.width, width)

    def _read(self, rows: Rows, span: slice, shift: Array | None, columns: slice = ALL) -> Array:
        block = row_span(sparse_array(rows), span)
        return shifted(block if columns is ALL else block[:, columns], shift)

    def _scaled(self, block: Array, factors: Array) -> Array:
        # A sparse diagonal holds no zeros, so a factor of 0 erases even NaN.
        diagonal = scipy.sparse.diags_array(factors.ravel(), format="csr")
        diagonal.eliminate_zeros()
        return diagonal @ block if factors.ndim == 2 else block @ diagonal

    def _block_moments(
        self, rows: Rows, span: slice, shift: Array | None, diagonal: bool
    ) -> list[Array]:
        block, roots = self._read(rows, span, shift), rows.root_weights(span, self.products)
        block = block if roots is None else self._scaled(block, roots)
        roots = np.ones(block.shape[0]) if roots is None else roots[:, 0]
        runs = list(short_columns(block))
        sums = sum(roots[span] @ run for span, run in runs)
        if diagonal:
            return [sums, sum(run.multiply(run).sum(axis=0) for _, run in runs)]
        return [sums, symmetric_product(block)]

    def _symmetric_product(self, block: Array) -> Array:
        return symmetric_product(block)


def shifted(block: Array, shift: HostArray | None) -> Array:
    """Return a sparse block less `shift`, in float64. Only the shifted columns are filled."""
    result = with_values(block, block.data.astype(np.float64, copy=False))
    if shift is None or not shift.any():
        return result
    ones = scipy.sparse.csr_array(np.ones((block.shape[0], 1)))
    result, rest = result - ones @ scipy.sparse.csr_array(shift[None, :]), _rounded_off(block)
    return result if rest is None else result + rest


def has_even_columns(rows: Rows, count: int) -> bool:
    """Tell whether the `count` fullest columns are hardly fuller than the next, unlike words."""
    counts = np.sort(column_counts(sparse_array(rows)))[::-1]
    return bool(counts[:count].mean() < EVEN_RATIO * counts[: 8 * count].mean())


def sparse_array(rows: Rows) -> Array:
    assert isinstance(rows.reader, SparseReader)
    return rows.reader.array


def _rounded_off(block: Array) -> Array | None:
    rest = rounded_off(HOST, block.data)
    return None if rest is None else type(block)((rest, block.indices, block.indptr), block.shape)


def sparse_matrix(X: Array, name: str) -> Matrix:
    if X.ndim != 2:
        raise ValueError(f"Sparse {name} has shape {X.shape}. Reshape your data to two axes.")
    precision = precision_of(HOST.dtype_name(X), name)
    X = scipy.sparse.csc_array(X) if X.format == "csc" else scipy.sparse.csr_array(X)
    if X.dtype.kind != "f" and X.dtype.itemsize < 8 and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()  # SciPy adds repeats in their own dtype, where True and True make True.
    reader = SparseReader(X, HOST)
    return SparseMatrix(reader, X.shape, HOST, HOST, precision=precision, home=HOST, name=name)
