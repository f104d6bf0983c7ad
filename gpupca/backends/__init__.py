"""What the array API cannot say, or says slowly, and the passes over the data."""

import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import array_api_compat as compat
import numpy as np

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import Array, Backend, HostArray
from gpupca.backends.finding import MODULES, find, find_in, why_absent
from gpupca.backends.host import HOST

__all__ = ["HOST", "Array", "Backend", "HostArray", "Products", "backend_of", "backend_on"]


def backend_of(array: Array) -> Backend:
    """The backend that an array lives in."""
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    if compat.is_torch_array(array):
        from gpupca.backends import pytorch

        return pytorch.on_device(array.device)
    if compat.is_cupy_array(array):
        from gpupca.backends import cupy_cuda

        return cupy_cuda.on_device(array.device.id)
    if compat.is_jax_array(array):
        from gpupca.backends import jax_arrays

        return jax_arrays.of_array(array)
    return _generic(compat.array_namespace(array), compat.device(array))


@cache
def _generic(xp: Any, device: Any) -> Backend:
    return Backend(xp, device)


def backend_on(device: Any, data: Backend = HOST) -> Backend:
    """The backend that computes, for the `device` parameter and data that is in `data`."""
    if device is None:
        return data
    name = str(device)
    if not re.fullmatch(r"auto|cpu|(cuda|mps)(:\d+)?", name):
        raise ValueError(
            f"device={name!r} is not known. Use None, 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'."
        )
    if name == "auto":
        return data if data is not HOST else find("cuda") or find("mps") or HOST
    if name in (data.name, data.name.partition(":")[0]):
        return data
    found = HOST if name == "cpu" else find(name)
    if found is None:
        raise ValueError(
            f"device={name!r} is not available: {why_absent(name)}. "
            "Use device='auto' to take a GPU only where there is one that works."
        )
    return found


def restore(namespace: str, name: str) -> Backend:
    """A pickled backend, or the host where its library or device is absent."""
    library = namespace.removeprefix("array_api_compat.")
    if library in MODULES:
        return find_in(library, name) or find_in(library, "cpu") or HOST
    if library == "numpy" or find_spec(library.partition(".")[0]) is None:
        return HOST
    xp = import_module(namespace)
    devices = xp.__array_namespace_info__().devices()
    found = (device for device in devices if device is not None and str(device) == name)
    return next((backend_of(xp.zeros((), device=device)) for device in found), HOST)
