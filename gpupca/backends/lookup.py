"""The backend of an array, or of a device's name such as "cuda:1" or "auto".

A library's backend module is imported on first use, as the library may be absent or slow to load.
"""

import ctypes
import os
import re
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np

from gpupca.backends.base import Array, Backend
from gpupca.backends.checks import is_out_of_memory
from gpupca.backends.host import HOST

GPU_LIBRARIES = {"torch": "pytorch", "cupy": "cupy_cuda"}  # Each module has a function `named`.
_MODULES = {
    "pytorch": compat.is_torch_array,
    "cupy_cuda": compat.is_cupy_array,
    "jax_arrays": compat.is_jax_array,
}


class _AnyLibrary(Backend):
    """A library with no module of its own, used through the array API alone."""

    @property
    def f64(self) -> Backend:
        return self if self.has_float64 else HOST


_any_library = cache(_AnyLibrary)


def backend_of(array: Array) -> Backend:
    """Return the backend that holds an array."""
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    name = next((name for name, owns in _MODULES.items() if owns(array)), None)
    if name is None:
        return _any_library(compat.array_namespace(array), compat.device(array))
    backend: Backend = _module(name).of_array(array)
    return backend


@cache
def _module(name: str) -> ModuleType:
    return import_module(f"gpupca.backends.{name}")


def backend_on(device: Any, storage: Backend | None = None) -> Backend:
    """Return the backend that the `device` parameter names, for rows that are in `storage`."""
    storage = storage or HOST
    if device is None:
        return storage
    name = str(device)
    if not re.fullmatch(r"auto|cpu|(cuda|mps)(:\d+)?", name):
        raise ValueError(
            f"device={name!r} is not known. Use None, 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'."
        )
    if name == "auto":
        return storage if storage is not HOST else _any_gpu() or HOST
    if name in (storage.name, storage.name.partition(":")[0]):
        return storage
    if found := HOST if name == "cpu" else _find(name):
        return found
    causes = ", and ".join(f"{library} {_look_up(library, name)}" for library in GPU_LIBRARIES)
    raise ValueError(
        f"device={name!r} is not available: {causes}. "
        "Use device='auto' to take a GPU only where there is one that works."
    )


def restore(namespace: str, name: str) -> Backend:
    """Return a pickled backend, or the host where its library or device is absent."""
    library = namespace.removeprefix("array_api_compat.")
    if library in GPU_LIBRARIES:
        return _find(name, [library]) or _find("cpu", [library]) or HOST
    if library == "numpy" or find_spec(library.partition(".")[0]) is None:
        return HOST
    xp = import_module(namespace)
    devices = (d for d in xp.__array_namespace_info__().devices() if str(d) == name)
    return next((backend_of(xp.zeros((), device=device)) for device in devices), HOST)


def _any_gpu() -> Backend | None:
    """Return a GPU that works. A library takes seconds to load, so none is loaded in vain."""
    loaded = [library for library in GPU_LIBRARIES if library in sys.modules]
    found = (_find(kind, None if _may_have(kind) else loaded) for kind in ("cuda", "mps"))
    return next(filter(None, found), None)


@cache
def _may_have(kind: str) -> bool:
    """Return False if the machine plainly has no such device."""
    if kind == "mps" or sys.platform != "linux":
        return (kind == "mps") == (sys.platform == "darwin")
    try:
        ctypes.CDLL("libcuda.so.1")  # NVIDIA's driver, which every CUDA library opens.
    except OSError:
        # torch calls AMD's GPUs "cuda" too. They are reached through these, the second in WSL.
        return os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg")
    return True


def _find(name: str, libraries: list[str] | None = None) -> Backend | None:
    if libraries is None:  # A library that is already loaded starts sooner.
        libraries = sorted(GPU_LIBRARIES, key=lambda library: library not in sys.modules)
    results = (_look_up(library, name) for library in libraries)
    return next((result for result in results if not isinstance(result, str)), None)


def _look_up(library: str, name: str) -> Backend | str:
    """Return the backend of that device in `library`, or say why there is none."""
    module = _load(library)
    if isinstance(module, str):
        return module
    try:
        backend: Backend | None = module.named(name)
        if backend is None:
            return "has no such device"
        return (_start_failure(backend) if backend.is_gpu else None) or backend
    except Exception as error:  # Each library has its own errors for a driver that fails.
        return _failure(error)


@cache
def _load(library: str) -> ModuleType | str:
    try:
        return _module(GPU_LIBRARIES[library]) if find_spec(library) else "is not installed"
    except Exception as error:  # A CUDA library that does not load raises one of several types.
        return _failure(error)


@cache
def _start_failure(gpu: Backend) -> str | None:
    """Say why the GPU cannot compute. cuBLAS and cuSOLVER load only when they are first used."""
    try:
        with gpu.scope():
            matrix = gpu.from_host(np.eye(2))
            gpu.number(gpu.xp.linalg.eigh(matrix @ matrix + 1)[0][0])
    except Exception as error:
        if is_out_of_memory(error):
            raise  # The GPU may have room later, so this verdict is not kept.
        return _failure(error)
    return None


def _failure(error: Exception) -> str:
    return f"fails with {type(error).__name__} ({' '.join(str(error).split())})"
