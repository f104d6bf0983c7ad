"""The data that a model keeps: on its own device until the model is saved or pickled."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from gpupca.backends import HOST, Array, Backend, backend_of
from gpupca.backends.rows import ALL
from gpupca.core.inputs import as_matrix
from gpupca.core.matrix import Matrix
from gpupca.core.memory import fits
from gpupca.core.precision import PRECISIONS, Precision

_SPARSE_PARTS = ("data", "indices", "indptr")


@dataclass(frozen=True)
class KeptRows:
    array: Array  # n x p, dense or CSR
    precision: Precision

    @classmethod
    def of(cls, matrix: Matrix, copy: bool = True) -> "KeptRows":
        """Where a copy would not fit in memory, the rows are kept by reference."""
        array, storage = matrix.reader.read(slice(0, matrix.rows), ALL), matrix.storage
        if scipy.sparse.issparse(array):
            array = scipy.sparse.csr_array(array, copy=copy)
        elif copy and fits(storage, 2 * matrix.rows * matrix.width):
            with matrix.scope():
                array = storage.xp.asarray(array, copy=True)
        return cls(array, matrix.precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRows, (self.on_host(), self.precision)

    @property
    def count(self) -> int:
        return int(self.array.shape[0])

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.array))

    def matrix(self, device: Any = None, name: str = "X") -> Matrix:
        return replace(as_matrix(self.array, device=device, name=name), precision=self.precision)

    def block(self, backend: Backend, rows: slice, columns: slice = ALL) -> Array:
        """Dense and in float64. Never write into it."""
        block = self.array[rows, columns]
        block = backend.put(block.toarray() if self.is_sparse else block)
        return backend.subtract(block, None, "float64")

    def on_host(self) -> Array:
        return self.array if self.is_sparse else backend_of(self.array).to_host(self.array)

    def exposed(self, home: Backend) -> Array:
        """The rows for a caller, who must not be able to change the model through them."""
        if self.is_sparse:
            return self.array.copy()
        if home is not HOST:
            with home.scope():
                return home.xp.asarray(home.put(self.array), copy=True)
        view = self.on_host().view()
        view.flags.writeable = False
        return view

    def stored(self, name: str) -> dict[str, Any]:
        array = self.on_host()
        if array.dtype.kind not in "biu":
            array = array.astype(self.precision.result, copy=False)
        if not self.is_sparse:
            return {name: array}
        parts = {f"{name}_{part}": getattr(array, part) for part in _SPARSE_PARTS}
        return {**parts, f"{name}_shape": list(array.shape)}

    @classmethod
    def restored(cls, stored: dict[str, Any], name: str) -> "KeptRows":
        precision = PRECISIONS[stored["precision"]]
        if name in stored:
            return cls(np.asarray(stored[name]), precision)
        parts = tuple(stored[f"{name}_{part}"] for part in _SPARSE_PARTS)
        return cls(scipy.sparse.csr_array(parts, tuple(stored[f"{name}_shape"])), precision)
