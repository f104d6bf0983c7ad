"""SciPy sparse matrices. Their passes keep them sparse, and other code reads dense blocks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse

from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.backends.integers import rounded_off
from gpupca.data.matrix import ArrayReader, Matrix
from gpupca.data.precision import precision_of


class SparseReader(ArrayReader):
    """A reader of a CSR or CSC array."""

    def __init__(self, array: Array, backend: Backend) -> None:
        super().__init__(array, backend)
        self.whole = None

    def read(self, rows: slice, columns: slice) -> Array:
        return self.array[rows, columns].toarray()

    def take(self, indices: Array) -> Array:
        return self.array[indices].toarray()


class SparseMatrix(Matrix):
    is_sparse = True

    def rows_at(self, indices: Array) -> "SparseMatrix":
        return replace(self, reader=SparseReader(sparse_array(self)[indices], HOST))

    def absmax(self) -> float:
        return float(np.abs(sparse_array(self).data).max(initial=0))

    def is_exact_as_floats(self) -> bool:
        return sparse_rounded_off(sparse_array(self)) is None

    def _non_finite(self) -> Iterator[tuple[HostArray, HostArray]]:
        if not np.isfinite(sparse_array(self).data).all():
            entries = sparse_array(self).tocsr().tocoo()
            is_bad = ~np.isfinite(entries.data)
            yield entries.row[is_bad], entries.col[is_bad]


def dense(block: Array) -> Array:
    return block.toarray() if scipy.sparse.issparse(block) else block


def sparse_array(rows: Matrix) -> Array:
    assert isinstance(rows.reader, SparseReader)
    return rows.reader.array


def sparse_rounded_off(block: Array) -> Array | None:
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
    return SparseMatrix(reader, X.shape, HOST, HOST, precision, HOST, name=name)
