"""SciPy sparse matrices: their blocks stay sparse, and their products are dense."""

import numpy as np
import scipy.sparse

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import Array, Backend, HostArray, even_spans
from gpupca.backends.host import HOST, Host

STORED_PER_BLOCK = 2**21
MOST_BLOCKS = 16  # slicing across the compressed axis reads every index, so keep it rare


class Sparse(Host):
    """The backend of one sparse matrix, whose density sizes its blocks."""

    def __init__(self, stored: int) -> None:
        super().__init__()
        self.stored = stored

    @property
    def wide(self) -> Backend:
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
        return block.sum(axis=0) if factors is None else factors[:, 0] @ block

    def column_squares(self, block: Array) -> Array:
        return block.multiply(block).sum(axis=0)

    def symmetric_product(self, block: Array) -> Array:
        return (block.T @ block).toarray()
