"""The host's eigensolver, when it is asked for a few of the pairs."""

import numpy as np
import pytest

from gpupca.backends import backend_of

INDEX = np.arange(200.0)
SPECTRA = {
    "decaying": 1 / (1 + INDEX),
    "steep": 0.5**INDEX,
    "all equal": INDEX**0,
    "nearly equal": 1 - 1e-14 * INDEX,
    "tied across the cut": 0.5 ** (INDEX // 15),
    "rank two": 1.0 * (INDEX < 2),
}


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("count", [1, 20, 50])
@pytest.mark.parametrize("is_diagonal", [False, True])
def test_the_largest_pairs_are_exact(name, count, is_diagonal):
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((200, 200)))[0]
    matrix = np.diag(SPECTRA[name]) if is_diagonal else turn * SPECTRA[name] @ turn.T
    values, vectors = backend_of(matrix).eigh(matrix, count)
    values, vectors = values[:count], vectors[:, :count]
    np.testing.assert_allclose(values, SPECTRA[name][:count], rtol=0, atol=2e-14)
    np.testing.assert_allclose(matrix @ vectors, vectors * values, rtol=0, atol=2e-14)
    # In older SciPy, the default driver keeps vectors orthogonal only to some `size` roundings.
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(count), rtol=0, atol=1e-12)
