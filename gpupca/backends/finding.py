"""Finding a named device in torch or CuPy, either of which may be installed but broken."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from gpupca.backends.base import Backend

MODULES = {"torch": "gpupca.backends.pytorch", "cupy": "gpupca.backends.cupy_cuda"}


def find(name: str) -> Backend | None:
    """The backend of that device in the first library that can compute there."""
    # A library that is already loaded starts sooner.
    libraries = sorted(MODULES, key=lambda library: library not in sys.modules)
    return next(filter(None, (find_in(library, name) for library in libraries)), None)


def find_in(library: str, name: str) -> Backend | None:
    """The backend of that device in `library`, or None if it is absent or does not work."""
    found = _look_up(library, name)
    return None if isinstance(found, str) else found


def why_absent(name: str) -> str:
    """What each library lacks, for a device that `find` did not find."""
    return ", and ".join(f"{library} {_look_up(library, name)}" for library in MODULES)


def _look_up(library: str, name: str) -> Backend | str:
    """The backend, or why there is none."""
    module = _load(library)
    if isinstance(module, str):
        return module
    try:
        backend: Backend | None = module.named(name)
        if backend is None:
            return "has no such device"
        return (_trial_failure(backend) if backend.is_card else None) or backend
    except Exception as error:  # Each library has its own errors for a driver that fails.
        return _failure(error)


@cache
def _load(library: str) -> ModuleType | str:
    """The module of that library's backends, or why there is none."""
    try:
        return import_module(MODULES[library]) if find_spec(library) else "is not installed"
    except Exception as error:  # A CUDA library that does not load raises one of several types.
        return _failure(error)


@cache
def _trial_failure(card: Backend) -> str | None:
    """Why the card cannot compute. cuBLAS, cuSOLVER and the kernels load only when first used."""
    try:
        with card.scope():
            matrix = card.from_host(np.eye(2))
            card.number(card.xp.linalg.eigh(matrix @ matrix + 1)[0][0])
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise  # The card may have room later, so this verdict is not kept.
        return _failure(error)
    return None


def _failure(error: Exception) -> str:
    return f"fails with {type(error).__name__} ({' '.join(str(error).split())})"
