"""CuPy arrays."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from typing import Any

import array_api_compat.cupy as xp
import cupy
import cupy.cublas
import cupyx
import cupyx.scipy.linalg
import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas

from gpupca.backends.base import Array, Backend, HostArray
from gpupca.backends.cuda import LARGE_UPLOAD, Cuda
from gpupca.backends.host import HOST

CUDA_TYPES = {
    "float16": runtime.CUDA_R_16F,
    "bfloat16": runtime.CUDA_R_16BF,
    "float32": runtime.CUDA_R_32F,
}


class CuPy(Cuda):
    def __init__(self, index: int) -> None:
        super().__init__(xp, cupy.cuda.Device(index))

    @property
    def name(self) -> str:
        return f"cuda:{self.device.id}"

    @cached_property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.device.compute_capability), 10)

    @cached_property
    def processors(self) -> int:
        return int(self.device.attributes["MultiProcessorCount"])

    def as_tensor(self, array: Array) -> Any:
        import torch
        from torch.utils.dlpack import from_dlpack

        if min(array.strides, default=0) < 0:  # torch aborts the process on a negative stride.
            array = array.copy()
        if array.dtype.name == "bfloat16":  # CuPy does not export this dtype.
            return from_dlpack(array.view(np.int16)).view(torch.bfloat16)
        return from_dlpack(array)

    def from_tensor(self, tensor: Any) -> Array:
        return cupy.from_dlpack(tensor)

    def launching(self) -> AbstractContextManager[Any]:
        # On one stream, neither library can reuse memory that the other has yet to read.
        import torch

        index, pointer = self.device.id, cupy.cuda.get_current_stream(self.device.id).ptr
        if pointer:
            return torch.cuda.stream(torch.cuda.ExternalStream(pointer, index))  # type: ignore[no-untyped-call]
        return torch.cuda.stream(torch.cuda.default_stream(index))

    def release_cached_memory(self) -> bool:
        cupy.get_default_memory_pool().free_all_blocks()
        sys.modules["torch"].cuda.empty_cache()
        return True

    def multiplies_well(self, dtype: str) -> bool:
        # CUPY_TF32 reaches every float32 `@`, and cannot be switched off once read.
        if dtype == "float32" and int(os.environ.get("CUPY_TF32") or 0) > 0:
            return False
        return super().multiplies_well(dtype)

    def _current(self) -> Any:
        return cupy.cuda.Device(self.device.id)  # A Device holds a stack, so threads share none.

    @contextmanager
    def scope(self) -> Iterator[None]:
        # By default CuPy returns whatever a failed cuSOLVER call left behind.
        with super().scope(), self._current(), cupyx.errstate(linalg="raise"):
            yield

    def free_memory(self) -> int:
        if "gpupca.passes.kernels.passes" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()  # CuPy cannot use the kernels' old workspace.
        with self._current():
            return int(self.device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    def dtype(self, name: str) -> Any:
        return HOST.dtype(name)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    @cached_property
    def _copies(self) -> tuple[Any, deque[tuple[Any, Array]]]:
        return cupy.cuda.Stream(non_blocking=True), deque()

    def from_host(self, array: HostArray) -> Array:
        """Copy on a stream of its own, so that the last block's arithmetic goes on meanwhile."""
        with self._current():
            if array.nbytes < LARGE_UPLOAD:
                return cupy.asarray(array.copy())  # The caller may reuse a pinned buffer at once.
            copying, queued = self._copies
            computing = cupy.cuda.get_current_stream()
            with copying:
                staged = cupy.asarray(array, order="C", blocking=True)  # Only this stream waits.
            # Freed memory returns to its own stream at once, so hold the staged copy until read.
            uploaded = staged.copy()
            queued.append((computing.record(), staged))
            if len(queued) > 1:
                queued[0][0].synchronize()
                queued.popleft()
            return uploaded

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        with self._current():
            return super().asarray(array, dtype)

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        if shift is not None and block.dtype == np.float32:
            return block - shift  # One kernel converts and subtracts.
        return super().subtract(block, shift, dtype)

    def symmetric_product(self, block: Array) -> Array:
        block = cupy.ascontiguousarray(block)
        if block.dtype != np.float64:
            return super().symmetric_product(block)
        # syrk is silently wrong on some layouts, and right when both arrays are in C order.
        upper = self.zeros((block.shape[1],) * 2)
        return self.mirrored(cupy.cublas.syrk("T", block, out=upper))

    def panel_product(self, stack: Array, start: int, stop: int) -> Array:
        """Call cuBLAS itself, as CuPy's `@` copies panels and rounds the result to their dtype."""
        count, rows, width = stack.shape
        height, length = stop - start, width - start
        result = cupy.empty((count, height, length), np.float32)
        one, zero = np.ones((), np.float32), np.zeros((), np.float32)
        # To cuBLAS, which is column-major, a slice is width x rows and the result is transposed.
        address = stack.data.ptr + start * stack.itemsize
        operand = address, CUDA_TYPES[stack.dtype.name], width, rows * width
        cublas.gemmStridedBatchedEx(
            cupy.cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T,
            length, height, rows,
            one.ctypes.data, *operand, *operand,
            zero.ctypes.data, result.data.ptr, runtime.CUDA_R_32F, length, height * length,
            count, cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
        return result

    def sliding_windows(self, vector: Array, length: int) -> Array:
        shape = len(vector) - length + 1, length
        return cupy.lib.stride_tricks.as_strided(vector, shape, vector.strides * 2)

    def int8_product(self, left: Array, right: Array) -> Array:
        result = cupy.empty((len(left), len(right)), np.int32)
        one, zero = np.ones((), np.int32), np.zeros((), np.int32)
        # Column-major, the operands are (inner, rows) and the result is `right @ left.T`.
        a, b = ((x.data.ptr, runtime.CUDA_R_8I, x.strides[0]) for x in (right, left))
        cublas.gemmEx(
            cupy.cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N,
            len(right), len(left), left.shape[1], one.ctypes.data, *a, *b,
            zero.ctypes.data, result.data.ptr, runtime.CUDA_R_32I, len(right),
            cublas.CUBLAS_COMPUTE_32I, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
        return result

    def cholesky(self, matrix: Array) -> Array:
        # To raise, CuPy would wait for the GPU. A failed factor shows in its diagonal instead.
        with cupyx.errstate(linalg="ignore"):
            upper = cupy.linalg.cholesky(matrix).T
        error = abs((upper * upper).sum(axis=0) - matrix.diagonal())
        is_factor = ((upper.diagonal() > 0) & (error <= 1e-10 * matrix.diagonal())).all()
        return cupy.where(is_factor, upper, np.nan)

    def inverse_of_upper(self, upper: Array) -> Array:
        return cupyx.scipy.linalg.solve_triangular(upper, cupy.eye(len(upper)))

    def r_factor(self, matrix: Array) -> Array:
        return cupy.linalg.qr(matrix, mode="r")


on_device = cache(CuPy)


def of_array(array: Array) -> Backend:
    return on_device(array.device.id)


def named(name: str) -> Backend | None:
    """Return the backend of "cuda" or "cuda:1", or None if CuPy has no such device."""
    kind, _, number = name.partition(":")
    try:
        count = runtime.getDeviceCount() if kind == "cuda" else 0
    except runtime.CUDARuntimeError:  # There is no driver, or no GPU.
        return None
    if int(number or 0) >= count:
        return None
    return on_device(int(number) if number else runtime.getDevice())
