"""Euclidean lengths that neither overflow nor vanish, in any array library."""

from math import inf, sqrt
from typing import Any

import numpy as np

from gpupca.backends.base import Array
from gpupca.backends.lookup import backend_of

SAFE_NORM = 1e-140  # Above this, no square that matters has vanished in float64.
_SAFE_NORMS = {np.float64: SAFE_NORM, np.float32: 1e-12}


def unit_vectors(xp: Any, array: Array, axis: int) -> tuple[Array, Array]:
    """Return the vectors along `axis` at length 1, and their lengths. A zero vector stays zero."""
    if type(array) is np.ndarray and array.dtype.type in _SAFE_NORMS:
        # On the host a check of the plain lengths waits for nothing, and saves three passes.
        with np.errstate(all="ignore"):
            plain = np.sqrt(np.einsum("...i,...i", *[np.moveaxis(array, axis, -1)] * 2))
        if np.all((plain > _SAFE_NORMS[array.dtype.type]) & (plain < inf)):
            return array / np.expand_dims(plain, axis), plain
    largest = xp.max(xp.abs(array), axis=axis, keepdims=True)
    is_zero = largest == 0
    scaled = array / xp.where(is_zero, 1.0, largest)
    relative = xp.where(is_zero, 1.0, xp.linalg.vector_norm(scaled, axis=axis, keepdims=True))
    return scaled / relative, xp.squeeze(largest * relative, axis=axis)


def column_norms(array: Array) -> Any:
    """Return the length of each column, on the host."""
    backend = backend_of(array)
    return backend.to_host(unit_vectors(backend.xp, array, 0)[1])


def norm(array: Array) -> float:
    """Return the root of the summed squares of a float64 array."""
    backend = backend_of(array)
    flat = backend.xp.reshape(array, (-1,))
    with np.errstate(all="ignore"):
        plain = sqrt(float(flat @ flat))
        if SAFE_NORM < plain < inf or flat.shape[0] == 0:
            return plain
        return float(unit_vectors(backend.xp, flat, 0)[1])
