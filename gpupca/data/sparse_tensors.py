"""Sparse torch tensors, in every layout.

On the host they become SciPy's, whose passes keep them sparse. On a GPU, or where a gradient is
wanted, they stay in torch and are made dense a block at a time.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from gpupca.backends import HOST, Array, Backend, backend_of
from gpupca.data.matrix import ALL, Matrix, Reader
from gpupca.data.precision import precision_of
from gpupca.data.sparse import sparse_matrix


@dataclass(frozen=True)
class SparseTensorReader(Reader):
    """A reader of compressed rows. Row i has the entries from `starts[i]` up to `starts[i + 1]`."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    width: int
    dtype: str
    backend: Backend

    def read(self, rows: slice, columns: slice) -> Array:
        start, stop, _ = rows.indices(len(self.starts) - 1)
        return self._dense(torch.arange(start, stop, device=self.values.device), columns)

    def take(self, indices: Array) -> Array:
        return self._dense(self.backend.asarray(indices), ALL)

    def _dense(self, rows: Tensor, columns: slice) -> Tensor:
        firsts = self.starts[rows].long()
        counts = self.starts[rows + 1] - firsts
        owners = torch.repeat_interleave(counts)
        entries = (firsts - counts.cumsum(0) + counts)[owners]
        entries += torch.arange(len(owners), device=owners.device)
        wanted = range(self.width)[columns]
        places = self.columns[entries].long() - wanted.start
        if len(wanted) < self.width:
            kept = (
                (places >= 0) & (places < wanted.stop - wanted.start) & (places % wanted.step == 0)
            )
            owners, entries, places = owners[kept], entries[kept], places[kept] // wanted.step
        block = self.backend.zeros((len(rows), len(wanted)), self.dtype)
        return torch.index_put(block, (owners, places), self.values[entries])


def sparse_tensor_matrix(X: Tensor, differentiable: bool, name: str) -> Matrix:
    output, shape = backend_of(X), tuple(X.shape)
    precision = precision_of(output.dtype_name(X), name)
    X = X if differentiable else X.detach()
    if precision.is_low:  # SciPy has no 16-bit floats, and torch cannot sort 8-bit ones.
        X = X.float()
    starts, columns, values = _compressed_rows(X)
    storage, values = output.view(values, differentiable)
    if storage is HOST:
        parts = values, HOST.asarray(columns), HOST.asarray(starts)
        matrix = sparse_matrix(scipy.sparse.csr_array(parts, (len(starts) - 1, shape[-1])), name)
        return replace(matrix, shape=shape, precision=precision, output_backend=output)
    reader = SparseTensorReader(
        starts, columns, values, shape[-1], output.dtype_name(values), output
    )
    return Matrix(reader, shape, output, output, precision, output, name=name)


def _compressed_rows(X: Tensor) -> tuple[Tensor, Tensor, Any]:
    """Return the parts of X in CSR form, with all its leading axes as rows."""
    if X.layout == torch.sparse_csr and X.ndim == 2:
        return X.crow_indices(), X.col_indices(), X.values()
    X = X.to_sparse(layout=torch.sparse_coo).coalesce()  # This sums repeated entries, and sorts.
    indices, width = X.indices(), X.shape[-1]
    flat: Any = sum(index * prod(X.shape[axis + 1 :]) for axis, index in enumerate(indices))
    # In a hybrid tensor, each index stands for a dense block of the last axes.
    within = torch.arange(prod(X.shape[len(indices) :]), device=X.device)
    flat = (flat[:, None] + within).reshape(-1)
    firsts = torch.arange(prod(X.shape[:-1]) + 1, device=X.device) * width
    return torch.searchsorted(flat, firsts), flat % width, X.values().reshape(-1)
