"""The array libraries and devices that tests run on."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from array_api_compat import device

from gpupca.backends.costs import Costs


@dataclass
class Library:
    name: str
    convert: Callable
    host: Callable  # one of its arrays as a NumPy array
    has_float64: bool = True
    has_16_bits: bool = True
    is_mutable: bool = True

    def array(self, values):
        """A copy of a NumPy array in this library. The test is skipped if it lacks the dtype."""
        values = np.array(values)
        if values.dtype == np.float64 and not self.has_float64:
            pytest.skip(f"{self.name} has no float64")
        if values.dtype.name in ("float16", "bfloat16") and not self.has_16_bits:
            pytest.skip(f"{self.name} has no 16-bit floats")
        return self.convert(values)

    def owns(self, result):
        own = self.convert(np.zeros(1, np.float32))
        return type(result) is type(own) and device(result) == device(own)


def strict(name, device_name):
    xp = pytest.importorskip("array_api_strict")
    place = xp.Device(device_name)
    return Library(
        name,
        lambda values: xp.asarray(values, device=place),
        np.from_dlpack,
        has_float64=device_name != "no_float64",
        has_16_bits=False,
    )


def pytorch(name, place):
    torch = pytest.importorskip("torch")
    if place != "cpu" and not getattr(torch, place).is_available():
        pytest.skip(f"torch has no {place} device")

    def convert(values):
        if values.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(place)
        return torch.from_numpy(values).to(place)

    def host(tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
        return tensor.numpy(force=True)

    return Library(name, convert, host, has_float64=place != "mps")


def cupy(name):
    cp = pytest.importorskip("cupy", reason="CuPy is not installed")
    if not cp.cuda.is_available():
        pytest.skip("CuPy has no GPU")
    return Library(name, cp.asarray, lambda array: array.get())


def jax(name, x64):
    jax = pytest.importorskip("jax")
    place = jax.devices("cpu")[0]
    jax.config.update("jax_enable_x64", x64)
    return Library(
        name, lambda values: jax.device_put(values, place), np.asarray, x64, is_mutable=False
    )


def simulated(name, capability, monkeypatch, has_triton=False):
    """CPU tensors, sent down the path that a CUDA card of that capability takes."""
    library = pytorch(name, "cpu")
    from tests.support.simulated_card import install

    install(capability, monkeypatch, has_triton)
    return library


def on_gpu(library, monkeypatch):
    ignore_launches(monkeypatch)
    monkeypatch.setenv("GPUPCA_KERNELS", "always")
    return library


def with_digits(library, monkeypatch):
    """Take int8 digits in place of every float64 product that they can replace, at any size."""
    monkeypatch.setattr("gpupca.backends.digits._is_faster", lambda *_: True)
    monkeypatch.setenv("GPUPCA_KERNELS", "never")
    return library


def ignore_launches(monkeypatch):
    """Price small input as large input is priced, so that it takes the same narrow passes."""
    monkeypatch.setattr(Costs, "overhead", lambda costs, launches, waits: 0.0)


LIBRARIES = {
    "numpy": lambda name, _: Library(name, np.asarray, np.asarray),
    "torch": lambda name, _: pytorch(name, "cpu"),
    "strict-device1": lambda name, _: strict(name, "device1"),
    "strict-no_float64": lambda name, _: strict(name, "no_float64"),
    "jax": lambda name, _: jax(name, x64=False),
    "jax-x64": lambda name, _: jax(name, x64=True),
    "simulated-h100": lambda name, patch: simulated(name, (9, 0), patch, has_triton=True),
    "simulated-geforce": lambda name, patch: simulated(name, (8, 9), patch),
    "simulated-int8": lambda name, patch: with_digits(simulated(name, (7, 5), patch), patch),
    "gpu-torch": lambda name, patch: on_gpu(pytorch(name, "cuda"), patch),
    "gpu-cupy": lambda name, patch: on_gpu(cupy(name), patch),
    "gpu-torch-int8": lambda name, patch: with_digits(pytorch(name, "cuda"), patch),
    "gpu-cupy-int8": lambda name, patch: with_digits(cupy(name), patch),
    "gpu-mps": lambda name, _: pytorch(name, "mps"),
}
