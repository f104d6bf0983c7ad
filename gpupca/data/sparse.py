"""SciPy sparse matrices, whose passes keep them sparse. Other code reads dense blocks of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from gpupca.backends import HOST, Array, HostArray, Products
from gpupca.backends.base import PRODUCT_ROWS, even_spans
from gpupca.backends.integers import rounded_off
from gpupca.backends.passes import Passes
from gpupca.backends.rows import ALL, ArrayReader, Rows
from gpupca.data.matrix import Matrix
from gpupca.data.precision import precision_of

ENTRIES_PER_BLOCK = 2**21  # Such a block takes 24 MB in float64.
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
        count = -(-sparse_array(rows).nnz // ENTRIES_PER_BLOCK)
        return even_spans(length, min(MOST_BLOCKS, count) or 1)

    def _projection_spans(self, rows: Rows, width: int) -> list[slice]:
        return self._spans(rows, rows.rows, rows.width, width)

    def _read(self, rows: Rows, span: slice, shift: Array | None, columns: slice = ALL) -> Array:
        return shifted(sparse_array(rows)[span, columns], shift)

    def _scaled(self, block: Array, factors: Array) -> Array:
        # A sparse diagonal holds no zeros, so a factor of 0 erases even NaN.
        diagonal = scipy.sparse.diags_array(factors.ravel(), format="csr")
        diagonal.eliminate_zeros()
        return diagonal @ block if factors.ndim == 2 else block @ diagonal

    def _sums_and_squares(self, block: Array, roots: Array | None, diagonal: bool) -> list[Array]:
        block = block if roots is None else self._scaled(block, roots)
        roots = np.ones(block.shape[0]) if roots is None else roots[:, 0]
        runs = list(_short_columns(block))
        sums = sum(roots[span] @ run for span, run in runs)
        if diagonal:
            return [sums, sum(run.multiply(run).sum(axis=0) for _, run in runs)]
        return [sums, _summed_squares(runs)]

    def _symmetric_product(self, block: Array) -> Array:
        return _summed_squares(list(_short_columns(block)))


def shifted(block: Array, shift: HostArray | None) -> Array:
    """Return a sparse block less `shift`, in float64. Only the shifted columns are filled."""
    result = block.astype(np.float64, copy=False)
    if shift is None or not shift.any():
        return result
    ones = scipy.sparse.csr_array(np.ones((block.shape[0], 1)))
    result, rest = result - ones @ scipy.sparse.csr_array(shift[None, :]), _rounded_off(block)
    return result if rest is None else result + rest


def sparse_array(rows: Rows) -> Array:
    assert isinstance(rows.reader, SparseReader)
    return rows.reader.array


def _rounded_off(block: Array) -> Array | None:
    rest = rounded_off(HOST, block.data)
    return None if rest is None else type(block)((rest, block.indices, block.indptr), block.shape)


def _short_columns(block: Array, start: int = 0) -> Iterator[tuple[slice, Array]]:
    """Yield runs of rows in which no column has many entries, since SciPy adds those one by one."""
    length = longest = min(block.shape[0], block.nnz)
    if length > PRODUCT_ROWS:
        is_csc = block.format == "csc"
        longest = (np.diff(block.indptr) if is_csc else np.bincount(block.indices)).max()
    if longest <= PRODUCT_ROWS:
        yield slice(start, start + block.shape[0]), block
        return
    # A little room makes it likely that no run has to be cut again.
    block, count = block.tocsr(), -(-longest * 5 // (4 * PRODUCT_ROWS))
    for rows in even_spans(block.shape[0], count):
        yield from _short_columns(block[rows], start + rows.start)


def _summed_squares(runs: list[tuple[slice, Array]]) -> Array:
    products = (run.T @ run for _, run in runs)
    total = next(products).toarray()
    for product in products:
        if 8 * product.nnz > total.size:  # Adding by index costs about 8 times as much an entry.
            total += product.toarray()
        else:
            entries = product.tocoo()
            total[entries.coords] += entries.data
    return total


def sparse_matrix(X: Array, name: str) -> Matrix:
    if X.ndim != 2:
        raise ValueError(f"Sparse {name} has shape {X.shape}. Reshape your data to two axes.")
    precision = precision_of(HOST.dtype_name(X), name)
    X = scipy.sparse.csc_array(X) if X.format == "csc" else scipy.sparse.csr_array(X)
    reader = SparseReader(X, HOST)
    return SparseMatrix(reader, X.shape, HOST, HOST, precision=precision, home=HOST, name=name)
