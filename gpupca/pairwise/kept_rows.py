"""The rows that a model keeps. They stay on their device until the model is saved or pickled."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from gpupca.backends import HOST, Array, Backend, HostArray, Products, backend_of
from gpupca.backends.rows import ALL
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits
from gpupca.data.precision import PRECISIONS, Precision
from gpupca.data.sparse import sparse_array

_SPARSE_PARTS = ("data", "indices", "indptr")


def _checksum(matrix: Matrix) -> HostArray:
    """Return a sum for each column that changes when an entry changes its size, sign or row."""
    f64 = matrix.backend.f64
    with matrix.scope():
        total = f64.zeros((matrix.width,))
        for rows in f64.spans(matrix.rows, matrix.width):
            block = matrix.block(rows, Products.DOUBLE)
            total += f64.put(np.arange(rows.start, rows.stop) + 1.0) @ (abs(block) + block / 2)
        return f64.to_host(total)


@dataclass(frozen=True)
class KeptRows:
    array: Array  # (n, p), dense or CSR
    precision: Precision
    checksum: HostArray | None = None  # Only rows that were too large to copy have one.

    @classmethod
    def of(cls, matrix: Matrix, copy: bool = True) -> "KeptRows":
        """Keep a copy of the rows, or a reference and a checksum if a copy would not fit."""
        if matrix.is_sparse:
            return cls(scipy.sparse.csr_array(sparse_array(matrix), copy=copy), matrix.precision)
        array, storage = matrix.reader.read(slice(0, matrix.rows), ALL), matrix.storage
        if copy and fits(storage, 2 * matrix.rows * matrix.width):
            with matrix.scope():
                array = storage.xp.asarray(array, copy=True)
        elif copy:
            return cls(array, matrix.precision, _checksum(matrix))
        return cls(array, matrix.precision)

    def checked(self) -> "KeptRows":
        """Return these rows, and refuse if the caller has written into them since the fit."""
        if self.checksum is not None:
            found = _checksum(as_matrix(self.array))
            if not np.allclose(found, self.checksum, rtol=1e-12, atol=0):
                raise ValueError(
                    "The fitted rows were too large to copy, and they have been changed since. "
                    "Fit again, and leave the array as it is."
                )
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRows, (self.checked().on_host(), self.precision)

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
        matrix = as_matrix(self.checked().array, device=device, name=name)
        return replace(matrix, precision=self.precision)

    def block(self, backend: Backend, rows: slice, columns: slice = ALL) -> Array:
        """Return a dense float64 block. It may be a view, so never write into it."""
        block = self.array[rows, columns]
        block = backend.put(block.toarray() if self.is_sparse else block)
        return backend.subtract(block, None, "float64")

    def on_host(self) -> Array:
        return self.array if self.is_sparse else backend_of(self.array).to_host(self.array)

    def exposed(self, home: Backend) -> Array:
        """Return the rows in a form through which the caller cannot change the model."""
        if self.checked().is_sparse:
            return self.array.copy()
        if home is not HOST:
            with home.scope():
                return home.xp.asarray(home.put(self.array), copy=True)
        view = self.on_host().view()
        view.flags.writeable = False
        return view

    def stored(self, name: str) -> dict[str, Any]:
        array = self.checked().on_host()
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
