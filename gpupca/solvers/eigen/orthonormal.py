"""Orthonormal columns, each a combination of itself and those before it."""

from functools import lru_cache

import numpy as np

from gpupca.backends import Array, Backend

MOST_KEPT_ENTRIES = 2**20


def random_columns(backend: Backend, size: int, count: int, seed: int) -> Array:
    """Drawn on the host, so that every backend starts alike. Never write into them.

    Drawing takes longer than a GPU's whole eigensolve, so the last few small blocks are kept.
    """
    draw = _kept_columns if size * count <= MOST_KEPT_ENTRIES else _drawn_columns
    return backend.put(draw(size, count, seed))


def _drawn_columns(size: int, count: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal((size, count)) / np.sqrt(size)


_kept_columns = lru_cache(maxsize=2)(_drawn_columns)


def orthonormalise(backend: Backend, columns: Array) -> Array:
    """The Q of a QR decomposition: by Cholesky, which is much faster, where that is accurate."""
    xp = backend.xp
    for _ in range(2):
        gram = columns.T @ columns
        inverse = backend.inverse_of_upper(backend.cholesky(gram))
        # One round leaves an error of the condition number squared, which a second removes.
        growth = backend.number(xp.max(xp.sqrt(xp.linalg.diagonal(gram)) @ xp.abs(inverse)))
        if not growth < 1e3:
            break
        columns = columns @ inverse
        if growth < 2:
            return columns
    return xp.linalg.qr(columns)[0]
