"""SciPy sparse matrices: their blocks stay sparse, and their products are dense."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import PRODUCT_ROWS, Array, Backend, HostArray, even_spans
from gpupca.backends.host import HOST, Host

STORED_PER_BLOCK = 2**21
MOST_BLOCKS = 16  # slicing across the compressed axis reads every index, so keep it rare


class Sparse(Host):
    """The backend of one sparse matrix, whose density sizes its blocks."""

    def __init__(self, stored: int) -> None:
        super().__init__()
        self.stored = stored

    @property
    def f64(self) -> Backend:
        return HOST

    def engine(self, products: Products) -> Backend:
        return self

    def narrow_products(self, stored: str) -> list[Products]:
        return []  # sparse products wait on memory, and their sums are long

    def is_contiguous(self, array: Array) -> bool:
        return False

    def put(self, array: Array, dtype: str | None = None) -> Array:
        return array if scipy.sparse.issparse(array) else HOST.put(array, dtype)

    def dense(self, block: Array) -> Array:
        return block.toarray()

    def peak(self, block: Array) -> Array:
        return np.abs(block.data).max(initial=0)

    def non_finite(self, block: Array) -> tuple[HostArray, ...] | None:
        entries = block.tocoo()
        return tuple(axis[~np.isfinite(entries.data)] for axis in entries.coords)

    def spans(self, rows: int, width: int, result_rows: int = 1) -> list[slice]:
        return even_spans(rows, min(MOST_BLOCKS, -(-self.stored // STORED_PER_BLOCK)))

    def offset_for(self, mean: HostArray, deviation: HostArray) -> HostArray:
        # Only a column that is mostly filled already can have a mean this far above its spread.
        return np.where(np.abs(mean) > 2 * deviation, mean, 0)

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        block = block.astype(dtype, copy=False)
        if shift is None or not shift.any():
            return block
        ones = scipy.sparse.csr_array(np.ones((block.shape[0], 1)))
        return block - ones @ scipy.sparse.csr_array(shift[None, :])

    def scale(self, block: Array, factors: Array) -> Array:
        factors = np.atleast_2d(factors)
        # A sparse diagonal holds no zeros, so a factor of 0 erases even NaN.
        diagonal = scipy.sparse.diags_array(factors.ravel(), format="csr")
        diagonal.eliminate_zeros()
        return diagonal @ block if factors.shape == (block.shape[0], 1) else block @ diagonal

    weighted = Backend.weighted

    def column_sums(self, block: Array, factors: Array | None = None) -> Array:
        factors = np.ones(block.shape[0]) if factors is None else factors[:, 0]
        return sum(factors[rows] @ part for rows, part in _short_columns(block))

    def column_squares(self, block: Array) -> Array:
        return self.column_sums(block.multiply(block))

    def symmetric_product(self, block: Array) -> Array:
        products = (part.T @ part for _, part in _short_columns(block))
        total = next(products).toarray()
        for product in products:
            if 8 * product.nnz > total.size:
                total += product.toarray()
            else:
                entries = product.tocoo()
                total[entries.coords] += entries.data
        return total


def _short_columns(block: Array, start: int = 0) -> Iterator[tuple[slice, Array]]:
    """Runs of rows in which no column has many entries, since SciPy adds those one by one."""
    length = block.shape[0]
    longest = _longest_column(block) if min(length, block.nnz) > PRODUCT_ROWS else 0
    if longest <= PRODUCT_ROWS:
        yield slice(start, start + length), block
        return
    # A little room makes it likely that no run has to be cut again.
    block, count = block.tocsr(), -(-longest * 5 // (4 * PRODUCT_ROWS))
    for rows in even_spans(length, count):
        yield from _short_columns(block[rows], start + rows.start)


def _longest_column(block: Array) -> int:
    counts = np.diff(block.indptr) if block.format == "csc" else np.bincount(block.tocsr().indices)
    return int(counts.max())
