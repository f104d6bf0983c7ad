"""The CuPy backend's raw cuBLAS calls, against stand-ins with cuBLAS's documented layouts."""

import ctypes
import sys
from contextlib import nullcontext
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca.backends import Products

DTYPES = {"CUDA_R_16F": np.float16, "CUDA_R_16BF": ml_dtypes.bfloat16, "CUDA_R_32F": np.float32}


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)


def column_major(pointer, dtype, leading, stride, count, rows, columns):
    assert leading >= rows
    size = np.dtype(dtype).itemsize
    length = (count - 1) * stride + (columns - 1) * leading + rows
    flat = np.frombuffer((ctypes.c_char * (length * size)).from_address(pointer), dtype)
    strides = (stride * size, size, leading * size)
    return np.ndarray((count, rows, columns), dtype, flat.view(np.uint8), strides=strides)


def gemm_strided_batched(handle, op_a, op_b, m, n, k, alpha, *rest):
    a, b, beta, c, count = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13]
    assert [ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta)] == [1, 0]

    def operand(description, op, *shape):
        if op == "N":
            return column_major(*description, count, *shape).astype(np.float64)
        return column_major(*description, count, *shape[::-1]).astype(np.float64).mT

    column_major(*c, count, m, n)[...] = operand(a, op_a, m, k) @ operand(b, op_b, k, n)


def syrk(trans, a, out):
    assert (trans, a.flags.c_contiguous, out.flags.c_contiguous) == ("T", True, True)
    out[...] = np.triu(a.T @ a)
    return out


@pytest.fixture
def backend(monkeypatch):
    cupy, runtime, cublas = MagicMock(), SimpleNamespace(**DTYPES), MagicMock()
    cupy.cuda.Device.return_value.compute_capability = "89"
    cupy.cublas.syrk = syrk
    cupy.empty = lambda *arguments: np.empty(*arguments).view(DeviceArray)
    cupy.ascontiguousarray = lambda array: np.ascontiguousarray(array).view(DeviceArray)
    cupy.asarray = lambda array, **_: np.array(array, order="C").view(DeviceArray)
    cublas.configure_mock(
        CUBLAS_OP_N="N", CUBLAS_OP_T="T", gemmStridedBatchedEx=gemm_strided_batched
    )
    xp = SimpleNamespace(**vars(np))
    xp.zeros = lambda shape, dtype, device: np.zeros(shape, dtype).view(DeviceArray)
    xp.triu = lambda *arguments, **options: np.triu(*arguments, **options).view(DeviceArray)
    modules = {
        "cupy": cupy,
        "cupy.cublas": cupy.cublas,
        "cupyx": SimpleNamespace(errstate=lambda linalg: nullcontext()),
        "array_api_compat.cupy": xp,
        "cupy_backends.cuda.api": SimpleNamespace(runtime=runtime),
        "cupy_backends.cuda.libs": SimpleNamespace(cublas=cublas),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("array_api_compat.cupy", xp, raising=False)
    spec = find_spec("gpupca.backends.cupy_cuda")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CuPy(0)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [*DTYPES.values(), np.float64])
def test_the_symmetric_product(backend, dtype, order):
    X = np.random.default_rng(0).standard_normal((1300, 300)).astype(dtype, order=order)
    block = X.view(DeviceArray)[100:1250]
    exact = X[100:1250].astype(np.float64)
    assert_allclose(backend.symmetric_product(block), exact.T @ exact, atol=1e-3)


def test_cupy_tf32_rules_out_float32_products(backend, monkeypatch):
    assert backend.tiers("float16") == [Products.HALF, Products.SINGLE, Products.DOUBLE]
    monkeypatch.setenv("CUPY_TF32", "1")
    assert backend.tiers("float32") == [Products.DOUBLE]
