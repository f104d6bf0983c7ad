"""NumPy on the CPU."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import scipy.linalg

from gpupca.backends import threads
from gpupca.backends.base import SUM_ROWS, Array, Backend, HostArray, even_spans

WORKSPACE_PER_THREAD = 2**26
LARGEST_SERIAL_EIGH = 1024


class Host(Backend):
    has_float64 = True

    def __init__(self) -> None:
        super().__init__(np, "cpu")

    def dtype(self, name: str) -> Any:
        return ml_dtypes.bfloat16 if name == "bfloat16" else np.dtype(name)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype.type.__name__ if array.dtype.kind == "f" else array.dtype.name)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def can_assign(self, array: Array) -> bool:
        return True

    def to_host(self, array: Array) -> HostArray:
        return np.asarray(array)

    def from_host(self, array: HostArray) -> Array:
        return array

    def put(self, array: Array, dtype: str | None = None) -> Array:
        if dtype is None and type(array) is np.ndarray:  # every block comes this way
            return array
        return super().put(array, dtype)

    def take_rows(self, array: Array, indices: HostArray) -> Array:
        return array[indices]  # np.take would first copy all of an array in another order

    def peak(self, block: Array) -> Array:
        # NumPy compares 16-bit floats several times more slowly than it converts them.
        return super().peak(block.astype(np.float32) if block.itemsize == 2 else block)

    def spans(self, rows: int, width: int, result_rows: int = 1) -> list[slice]:
        count = -(-rows // self.block_rows(rows, width, result_rows))
        if count > 1:
            count += -count % min(count, threads.thread_limit())
        return even_spans(rows, count)

    def share_out(
        self, work: Callable[[Iterable[slice]], Any], spans: Sequence[slice], workspace: int
    ) -> list[Any]:
        # Products with large results keep the BLAS's threads busy, and need only one workspace.
        if len(spans) > 1 and workspace <= WORKSPACE_PER_THREAD:
            limit = threads.thread_limit()
            if limit > 1 and 2 * len(spans) > limit:
                return threads.run_shared(work, spans, min(limit, len(spans)))
        return [work(spans)]

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        if shift is not None and block.dtype == dtype:
            return block - shift
        converted = block.astype(dtype, copy=False)
        if shift is not None:
            converted -= shift
        # NumPy multiplies without the BLAS unless one axis is contiguous.
        if converted.itemsize not in converted.strides or min(converted.strides) <= 0:
            return np.ascontiguousarray(converted)
        return converted

    def scale(self, block: Array, factors: Array) -> Array:
        scaled = block * factors
        if not factors.all():
            np.copyto(scaled, 0, where=factors == 0)
        return scaled

    def column_sums(self, block: Array) -> Array:
        rows, width = block.shape
        if block.dtype == np.float64:
            return np.ones(rows) @ block
        whole = rows - rows % SUM_ROWS
        ones = np.ones(SUM_ROWS, np.float32)
        partial = ones @ block[:whole].reshape(-1, SUM_ROWS, width)
        return partial.sum(axis=0, dtype=np.float64) + ones[: rows - whole] @ block[whole:]

    def column_squares(self, block: Array) -> Array:
        rows, width = block.shape
        whole = rows - rows % SUM_ROWS
        stack, rest = block[:whole].reshape(-1, SUM_ROWS, width), block[whole:]
        partial = np.einsum("sij,sij->sj", stack, stack)
        return partial.sum(axis=0, dtype=np.float64) + np.einsum("ij,ij->j", rest, rest)

    def row_norms(self, block: Array) -> Array:
        return np.sqrt(np.einsum("ij,ij->i", block, block))

    def symmetric_product(self, block: Array) -> Array:
        # Operands that share a buffer make this a syrk, and OpenBLAS keeps its accumulators short.
        if threads.blas_is_openblas():
            return block.T @ block
        return super().symmetric_product(block)

    def eigh(self, matrix: Array, count: int | None = None) -> tuple[HostArray, Array]:
        size = matrix.shape[0]
        if count is None or 4 * count > size or size > LARGEST_SERIAL_EIGH:
            return super().eigh(matrix)
        # SciPy has a BLAS of its own, whose threads would fight NumPy's.
        with threads.single_threaded_blas():
            wanted = (size - count, size - 1)
            values, vectors = scipy.linalg.eigh(matrix, subset_by_index=wanted, check_finite=False)
        if len(values) < count:  # bisection can lose eigenvalues that tie at the cut
            return super().eigh(matrix)
        return values[::-1], np.ascontiguousarray(vectors[:, ::-1])

    def triangle(self, matrix: Array) -> Array:
        return np.linalg.qr(matrix, mode="r")


HOST = Host()
