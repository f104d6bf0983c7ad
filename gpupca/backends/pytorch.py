"""PyTorch tensors, on the CPU, CUDA, MPS and other devices."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, cached_property
from math import floor, log2
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch

from gpupca.backends.arithmetic import MatmulPrecision
from gpupca.backends.base import FOREIGN_FLOATS, Array, Backend, HostArray, even_slices
from gpupca.backends.checks import multiplies_well
from gpupca.backends.cuda import LARGE_UPLOAD, Cuda
from gpupca.backends.host import HOST, SharedSwitch


@contextmanager
def _ieee(setting: Any) -> Iterator[None]:
    # Only `fp32_precision` can be read whichever of torch's settings the caller used.
    before = setting.fp32_precision
    if before in ("none", "ieee"):
        yield
        return
    setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        setting.fp32_precision = "none"  # The old value may have been inherited, so try that first.
        if setting.fp32_precision != before:
            setting.fp32_precision = before


_IEEE_CUDA = SharedSwitch(lambda: _ieee(torch.backends.cuda.matmul))
_IEEE_MKLDNN = SharedSwitch(lambda: _ieee(torch.backends.mkldnn.matmul))  # type: ignore[attr-defined]


def _carries_derivative(tensor: torch.Tensor) -> bool:
    backward = tensor.requires_grad and torch.is_grad_enabled()
    forward = torch.autograd.forward_ad.unpack_dual(tensor)  # type: ignore[no-untyped-call]
    return backward or forward.tangent is not None


def _without_saturation(tensor: torch.Tensor, float8: torch.dtype) -> torch.Tensor:
    """Put NaN for the values that overflow `float8`, which a cast may clip to its largest."""
    limits = torch.finfo(float8)
    half_step = 2.0 ** floor(log2(limits.max)) * limits.eps / 2
    return torch.where(tensor.abs() < limits.max + half_step, tensor, torch.nan)


def _widened(block: torch.Tensor) -> torch.Tensor:
    return block.float() if block.itemsize == 1 else block  # torch cannot compare 8-bit floats.


class Torch(Backend):
    ieee = _IEEE_MKLDNN

    def __init__(self, device: torch.device, is_differentiable: bool = False) -> None:
        super().__init__(xp, device)
        self.is_host, self.is_differentiable = device.type == "cpu", is_differentiable

    @property
    def f64(self) -> Backend:
        """NumPy does a device's float64 work faster than torch, unless a gradient must pass."""
        if self.has_float64:
            return self
        return on_device(torch.device("cpu")) if self.is_differentiable else HOST

    def dtype(self, name: str) -> Any:
        return getattr(torch, name) if name.startswith("float8") else super().dtype(name)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with ExitStack() as scopes:
            scopes.enter_context(super().scope())
            scopes.enter_context(self.ieee())
            if torch.amp.is_autocast_available(self.device.type):
                scopes.enter_context(torch.autocast(self.device.type, enabled=False))
            yield

    def view(self, array: Array, differentiable: bool) -> tuple[Backend, Array]:
        if differentiable and _carries_derivative(array):
            return self if self.has_float64 else _differentiable(self), array
        if self.is_host:  # NumPy's symmetric product was 2 to 3.7 times as fast.
            return HOST, self.to_host(array)
        return self, array.detach()

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.is_contiguous())

    def can_assign(self, array: Array) -> bool:
        return not _carries_derivative(array)  # Each assignment would copy a whole gradient.

    @contextmanager
    def cacheable(self) -> Iterator[bool]:
        with torch.inference_mode(False):  # A graph cannot save a tensor from inference mode.
            probe = torch.empty(0)
            yield torch.func.debug_unwrap(probe) is probe  # torch.func's tensors do not outlive it.

    def number(self, scalar: Array) -> float:
        return float(scalar.detach())  # Unlike a NumPy view, this works under torch.func.

    def from_host(self, array: HostArray) -> Array:
        # torch takes no negative strides, foreign byte order or read-only memory.
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        if min(array.strides, default=0) < 0:
            array = array.copy()
        if array.itemsize <= 2 and (name := array.dtype.name).startswith(FOREIGN_FLOATS):
            bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
            return self.upload(bits).view(getattr(torch, name))
        return self.upload(torch.from_numpy(array))

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        if not isinstance(array, torch.Tensor):
            return super().asarray(array, dtype)
        # Staying in torch keeps the gradient. Convert on whichever side has float64.
        target = self.dtype(dtype or self.dtype_name(array))
        if target.itemsize == 1 and target.is_floating_point and array.dtype != target:
            array = _without_saturation(array, target)
        if self.has_float64:
            return array.to(self.device).to(target)
        return array.to(target).to(self.device)

    def differ(self, first: Array, second: Array) -> bool:
        # A module that holds the tensor as a parameter may have moved or converted it.
        is_as_given = (first.device, first.dtype) == (second.device, second.dtype)
        return is_as_given and not torch.equal(first, second)

    def absmax(self, block: Array) -> Array:
        return super().absmax(_widened(block))

    def smallest(self, block: Array, count: int) -> Array:
        # array-api-extra's partition makes its indices on the CPU, whatever the tensor's device.
        return torch.topk(block, count, dim=1, largest=False, sorted=False).indices

    def take_rows(self, array: Array, indices: Array) -> Array:
        return torch.index_select(array, 0, self.asarray(indices))  # xp.take is four operations.

    def add_scaled(self, total: Array, term: Array, factor: float) -> Array:
        return total.add_(term, alpha=factor)

    def cholesky(self, matrix: Array) -> Array:
        factor, failure = torch.linalg.cholesky_ex(matrix, upper=True)  # It does not wait.
        return factor.masked_fill_(failure != 0, torch.nan)

    def inverse_of_upper(self, upper: Array) -> Array:
        identity = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
        return torch.linalg.solve_triangular(upper, identity, upper=True)

    def r_factor(self, matrix: Array) -> Array:
        return torch.linalg.qr(matrix, mode="r").R


class TorchCuda(Cuda, Torch):
    ieee = _IEEE_CUDA

    @cached_property
    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.device)

    @cached_property
    def processors(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    def is_plain(self, array: Array) -> bool:
        if type(array) is not torch.Tensor or array.is_neg() or _carries_derivative(array):
            return False
        try:
            array.data_ptr()
        except RuntimeError:  # Inside a torch.func transform, a tensor has no memory of its own.
            return False
        return True

    def absmax(self, block: Array) -> Array:
        return torch.linalg.vector_norm(_widened(block), torch.inf)  # one launch

    def row_absmax(self, block: Array) -> Array:
        return torch.linalg.vector_norm(block, torch.inf, dim=1)

    def multiply_add(self, block: Array, factors: Array, addend: Array, out: Array) -> None:
        torch.addcmul(addend, block, factors, out=out)

    def sliding_windows(self, vector: Array, length: int) -> Array:
        return vector.unfold(0, length, 1)

    def int8_product(self, left: Array, right: Array) -> Array:
        return torch._int_mm(left, right.T)  # Other layouts fail on some GPUs (pytorch#169961).

    def launching(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    @cached_property
    def _copies(self) -> tuple[Any, deque[Any]]:
        return torch.cuda.Stream(self.device), deque()  # type: ignore[no-untyped-call]

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy on a stream of its own, so that the last block's arithmetic goes on meanwhile."""
        copying, queued = self._copies
        computing = torch.cuda.current_stream(self.device)
        if tensor.nbytes >= LARGE_UPLOAD:
            queued.append(computing.record_event())
            if len(queued) > 1:  # Run no more than one block ahead of the arithmetic.
                queued.popleft().synchronize()
        with torch.cuda.stream(copying):
            uploaded = tensor.pin_memory().to(self.device, non_blocking=True)
        if tensor.is_pinned():  # The copy reads the caller's own buffer, which may be reused.
            copying.synchronize()
        computing.wait_stream(copying)
        uploaded.record_stream(computing)
        return uploaded

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        if shift is not None and block.is_floating_point():
            return (block - shift).to(shift.dtype)  # One kernel converts and subtracts.
        return super().subtract(block, shift, dtype)

    def panel_product(self, stack: Array, start: int, stop: int) -> Array:
        left, right = stack[:, :, start:stop].mT, stack[:, :, start:]
        if stack.itemsize == 2:
            return torch.bmm(left, right, out_dtype=torch.float32)
        return torch.bmm(left, right)

    def svd(self, matrix: Array) -> tuple[HostArray, Array]:
        driver = "gesvd" if matrix.is_cuda else None  # The default, Jacobi, is less accurate.
        _, values, rows = torch.linalg.svd(matrix, full_matrices=False, driver=driver)
        return self.to_host(values), rows.T


class TorchMps(Torch):
    def low_precisions(self, stored: str) -> list[MatmulPrecision]:
        return [MatmulPrecision.FLOAT32] if multiplies_well(self, "MPS", "float32", 2048) else []

    def product(self, block: Array, vectors: Array) -> Array:
        """Split the inner axis: from 32,767, M1 and M2 sum past the operands (pytorch#195163)."""
        slices = even_slices(len(vectors), -(-len(vectors) // 2**14))
        first, *others = (block[:, part] @ vectors[part] for part in slices)
        return sum(others, first)


@cache
def _differentiable(backend: Torch) -> Backend:
    return type(backend)(backend.device, is_differentiable=True)


@cache
def on_device(device: torch.device) -> Backend:
    return {"cuda": TorchCuda, "mps": TorchMps}.get(device.type, Torch)(device)


def of_array(array: Array) -> Backend:
    return on_device(array.device)


def named(name: str) -> Backend | None:
    """Return the backend of "cuda:1", "mps" or the like, or None if torch has no such device."""
    device = torch.device(name)
    if device.type == "cuda" and torch.cuda.is_available():
        index = torch.cuda.current_device() if device.index is None else device.index
        return on_device(torch.device("cuda", index)) if index < torch.cuda.device_count() else None
    if device.type == "mps" and not device.index and torch.backends.mps.is_available():
        return on_device(torch.device("mps", 0))
    return on_device(torch.device("cpu")) if device.type == "cpu" else None
