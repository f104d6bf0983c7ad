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
import scipy.linalg
from numpy.testing import assert_allclose

from gpupca.backends import MatmulPrecision, digits
from gpupca.backends.checks import SELF_TESTS
from gpupca.data.matrix import Matrix
from gpupca.data.precision import PRECISIONS
from gpupca.passes.blocks import Affine
from gpupca.passes.dispatch import load_kernels, low_precision_passes
from tests.support import tensor_cores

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


def gemm(handle, op_a, op_b, m, n, k, alpha, *rest):
    """The int8 product, which only "TN" with aligned operands has on every card."""
    a, b, beta, c = rest[:3], rest[3:6], rest[6], rest[7:10]
    assert (op_a, op_b, a[1], b[1], c[1], rest[10]) == ("T", "N", np.int8, np.int8, np.int32, "32I")
    assert [ctypes.c_int32.from_address(scalar).value for scalar in (alpha, beta)] == [1, 0]
    assert all(size % 16 == 0 for size in (m, n, k, a[2], b[2]))
    left, right = column_major(*a, 0, 1, k, m), column_major(*b, 0, 1, k, n)
    column_major(*c, 0, 1, m, n)[...] = left.mT.astype(np.float64) @ right


def syrk(trans, a, out):
    assert (trans, a.flags.c_contiguous, out.flags.c_contiguous) == ("T", True, True)
    out[...] = np.triu(a.T @ a)
    return out


def unchecked_cholesky(matrix):
    """Like cuSOLVER's, it leaves what it had computed when it fails, and raises nothing."""
    return np.tril(scipy.linalg.lapack.dpotrf(matrix, lower=True, clean=False)[0])


@pytest.fixture
def backend(monkeypatch):
    cupy, runtime, cublas = MagicMock(), SimpleNamespace(**DTYPES), MagicMock()
    runtime.CUDA_R_8I, runtime.CUDA_R_32I = np.int8, np.int32
    cublas.configure_mock(gemmEx=gemm, CUBLAS_COMPUTE_32I="32I")
    cupy.lib.stride_tricks.as_strided = np.lib.stride_tricks.as_strided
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
    xp.empty = lambda shape, dtype, device: np.empty(shape, dtype).view(DeviceArray)
    xp.stack = lambda arrays: np.stack(arrays).view(DeviceArray)
    xp.arange = lambda stop, device: np.arange(stop)
    xp.triu = lambda *arguments, **options: np.triu(*arguments, **options).view(DeviceArray)
    cupy.from_dlpack = lambda tensor: np.from_dlpack(tensor).view(DeviceArray)
    cupy.linalg.cholesky, cupy.where, cupy.eye = unchecked_cholesky, np.where, np.eye
    cupy.cuda.Device.return_value.attributes = {"MultiProcessorCount": 4}
    cupyx = SimpleNamespace(errstate=lambda linalg: nullcontext(), scipy=scipy)
    modules = {
        "cupy": cupy,
        "cupy.cublas": cupy.cublas,
        "cupyx": cupyx,
        "cupyx.scipy": cupyx.scipy,
        "cupyx.scipy.linalg": scipy.linalg,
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
    monkeypatch.setattr(SELF_TESTS, "_verdicts", {})
    return module.CuPy(0)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [*DTYPES.values(), np.float64])
def test_the_symmetric_product(backend, dtype, order):
    X = np.random.default_rng(0).standard_normal((1300, 300)).astype(dtype, order=order)
    block = X.view(DeviceArray)[100:1250]
    exact = X[100:1250].astype(np.float64)
    assert_allclose(backend.symmetric_product(block), exact.T @ exact, atol=1e-3)


def test_products_from_int8_digits(backend):
    X = np.random.default_rng(0).standard_normal((300, 41))
    array = X.view(DeviceArray)
    assert_allclose(digits.gram(backend, array.T), X.T @ X, atol=1e-6)
    assert_allclose(digits._matmul(backend, array, array[:7], 6), X @ X[:7].T, atol=1e-10)


def test_cupy_tf32_rules_out_float32_products(backend, monkeypatch):
    assert backend.low_precisions("float16") == [MatmulPrecision.STORED, MatmulPrecision.FLOAT32]
    monkeypatch.setenv("CUPY_TF32", "1")
    assert backend.low_precisions("float32") == []


def test_a_failed_cholesky_shows_without_an_error(backend):
    columns = np.random.default_rng(0).standard_normal((40, 6))
    gram = columns.T @ columns
    basis = columns @ backend.inverse_of_upper(backend.cholesky(gram))
    assert_allclose(basis.T @ basis, np.eye(6), atol=1e-12)
    assert np.isnan(backend.cholesky(gram - 30 * np.eye(6)).diagonal()).all()


def rows_of(backend, X):
    return Matrix.of(X.view(DeviceArray), backend, PRECISIONS[X.dtype.name])


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_arrays_reach_the_kernels_through_dlpack(backend, monkeypatch, dtype):
    pytest.importorskip("torch")
    from tests.support.simulated_card import interpret_kernels

    interpret_kernels(monkeypatch, tensor_cores.ONLY_THE_SUM_CUT)
    monkeypatch.setattr(type(backend), "name", "cpu")
    monkeypatch.setattr(type(backend), "launching", lambda _: nullcontext())
    X = np.random.default_rng(0).standard_normal((700, 20)).astype(dtype)[::-1]
    rows, exact, split = (
        rows_of(backend, X),
        X.astype(np.float64) - 0.25,
        load_kernels(backend).split,
    )
    found = split.moments(rows, np.full(20, 0.25), np.full(20, 4.0))
    assert isinstance(found.products, DeviceArray)
    assert_allclose(found.products, exact.T @ exact, atol=2e-3)
    prepared = split.prepare(Affine(np.eye(3, 20), np.full(20, 0.25), np.zeros(20)))
    scores, _ = split.project(rows, prepared, False, "float32")
    assert isinstance(scores, DeviceArray)
    assert_allclose(scores, exact[:, :3], atol=1e-5)


def test_cublas_serves_where_torch_cannot_reach_the_gpu(backend, monkeypatch):
    monkeypatch.setenv("GPUPCA_KERNELS", "always")
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        pytest.skip("torch has CUDA here")
    rows = np.ones((64, 32), np.float16).view(DeviceArray)
    offered = low_precision_passes(Matrix.of(rows, backend, PRECISIONS["float16"]))
    assert [passes.matmul for passes in offered] == [
        MatmulPrecision.STORED,
        MatmulPrecision.FLOAT32,
    ]
    assert load_kernels(backend) is None
