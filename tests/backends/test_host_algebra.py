"""The host's own products and eigensolver, against NumPy's plain ones."""

import numpy as np
import pytest

from gpupca.backends import HOST, host


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(389, 768), (130, 4100), (40, 9001), (3000, 70), (5, 3)])
def test_thin_products_of_any_layout(shape, dtype):
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(shape[0], shape[1] + 3)).astype(dtype)
    vectors, scores = (rng.normal(size=(size, 16)).astype(dtype) for size in shape[::-1])
    allowed = 3000 * np.finfo(dtype).eps
    for block in whole[:, 3:], whole[:, 3:].copy(), np.asfortranarray(whole[:, 3:]):
        exact = block.astype(np.float64)
        assert np.abs(HOST.product(block, vectors) - exact @ vectors).max() < allowed
        assert np.abs(HOST.product(block.T, scores) - exact.T @ scores).max() < allowed


def test_a_long_sum_of_equal_terms_is_not_biased():
    block = np.full((100_000, 3), 0.1)
    assert np.abs(HOST.product(block.T, np.ones_like(block)) / 1e4 - 1).max() < 3e-14


@pytest.mark.parametrize("is_distrusted", [False, True])
@pytest.mark.parametrize(
    "values", [1 / np.arange(1, 101), 0.5 ** np.arange(100), np.repeat([3.0, 1], [12, 88])]
)
def test_a_few_eigenpairs(values, is_distrusted, monkeypatch):
    if is_distrusted:
        monkeypatch.setattr(host.lapack, "dstein", lambda d, _, w, *__: (np.eye(len(d), len(w)), 0))
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(100, 100)))[0]
    matrix = axes * values @ axes.T
    found, vectors = HOST.eigh(matrix, 16)
    assert np.allclose(found, values[:16], rtol=0, atol=1e-14)
    assert np.abs(matrix @ vectors - vectors * found).max() < 1e-14
    assert np.abs(vectors.T @ vectors - np.eye(16)).max() < 1e-13
