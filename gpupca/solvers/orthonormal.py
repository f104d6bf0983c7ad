"""Orthonormal columns, each a combination of itself and those before it."""

import numpy as np

from gpupca.backends import Array, Backend


def random_columns(backend: Backend, size: int, count: int, seed: int) -> Array:
    """Drawn on the host, so that every backend starts alike and no global state moves."""
    return backend.put(np.random.default_rng(seed).standard_normal((size, count)) / np.sqrt(size))


def unit_columns(backend: Backend, columns: Array) -> Array:
    """Columns of length 1, or 0, whatever their scale."""
    xp = backend.xp
    largest = xp.max(xp.abs(columns), axis=0)
    columns = columns / xp.where(largest > 0, largest, 1.0)
    return columns / xp.where(largest > 0, xp.linalg.vector_norm(columns, axis=0), 1.0)


def orthonormalise(backend: Backend, columns: Array) -> Array:
    """The Q of a QR decomposition: by Cholesky, which is much faster, where that is accurate."""
    for _ in range(2):
        gram = backend.to_host(columns.T @ columns)
        lengths = np.sqrt(gram.diagonal())
        if not lengths.all():
            break
        gram = gram / np.outer(lengths, lengths)
        try:
            inverse = np.linalg.inv(np.linalg.cholesky(gram))
        except np.linalg.LinAlgError:
            break
        # One round leaves an error of the condition number squared, which a second removes.
        growth = np.abs(inverse).sum(axis=1).max()
        if not growth < 1e3:
            break
        columns = columns @ backend.put(np.tril(inverse).T / lengths[:, None])
        if growth < 2:
            return columns
    return backend.xp.linalg.qr(columns)[0]
