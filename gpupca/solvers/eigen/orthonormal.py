"""Random columns, and making columns orthonormal in order."""

from functools import lru_cache

import numpy as np

from gpupca.backends import Array, Backend

MOST_KEPT_ENTRIES = 2**20  # The two blocks that are kept take at most 16 MB.
# A round of Cholesky errs by eps times the square of its growth. Under the first figure that is
# negligible, and under the second another round removes it.
HARMLESS_GROWTH, MOST_GROWTH = 2, 1e3


def random_columns(backend: Backend, size: int, count: int, seed: int) -> Array:
    """Draw columns on the host, so that every backend starts alike. Never write into them.

    Drawing takes longer than a GPU's whole eigensolve, so the last few small blocks are kept.
    """
    draw = _kept_columns if size * count <= MOST_KEPT_ENTRIES else _drawn_columns
    return backend.put(draw(size, count, seed))


def _drawn_columns(size: int, count: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal((size, count)) / np.sqrt(size)


_kept_columns = lru_cache(maxsize=2)(_drawn_columns)


def orthonormalise(backend: Backend, columns: Array) -> Array:
    """Return the Q of a QR decomposition. Cholesky is much faster, and is used where accurate."""
    xp = backend.xp
    for _ in range(2):
        gram = columns.T @ columns
        inverse = backend.inverse_of_upper(backend.cholesky(gram))
        growth = backend.number(xp.max(xp.sqrt(xp.linalg.diagonal(gram)) @ xp.abs(inverse)))
        if not growth < MOST_GROWTH:
            break
        columns = columns @ inverse
        if growth < HARMLESS_GROWTH:
            return columns
    return xp.linalg.qr(columns)[0]
