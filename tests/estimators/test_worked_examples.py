"""Textbook results, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

from gpupca import PCA, IncrementalPCA
from gpupca.select import TiedVariancesWarning
from tests.support.reference import with_spectrum


def fitted(library, X, *args, **options):
    return PCA(*args, **options).fit(library.array(np.asarray(X, np.float32)))


def with_covariance(covariance, rows=50):
    size = len(covariance)
    white = with_spectrum(rows, size, np.full(size, np.sqrt(rows - 1)))
    return white @ np.linalg.cholesky(covariance).T


def test_five_points(library):
    X = np.array([[2, 3], [3, 4], [4, 5], [5, 6], [6, 5]], np.float32)
    pca, host = fitted(library, X), library.host
    assert_allclose(host(pca.mean_), [4, 4.6], atol=1e-6)
    assert_allclose(host(pca.get_covariance()), [[2.5, 1.5], [1.5, 1.3]], atol=1e-6)
    assert_allclose(host(pca.explained_variance_), [3.516, 0.284], atol=5e-4)
    assert_allclose(host(pca.explained_variance_ratio_), [0.925, 0.075], atol=5e-4)
    assert_allclose(host(pca.components_)[0], [0.828, 0.561], atol=5e-4)
    scores = host(pca.transform(library.array(X)))
    assert_allclose(scores[:, 0], [-2.553, -1.164, 0.224, 1.613, 1.880], atol=5e-4)


@pytest.mark.parametrize(
    ("covariance", "standardize", "variances", "first"),
    [
        ([[250, 32.5], [32.5, 4.3]], False, [254.226, 0.074], [0.992, 0.129]),
        ([[250, 32.5], [32.5, 4.3]], True, [1.991, 0.009], [0.707, 0.707]),
        ([[5, 2], [2, 5]], False, [7, 3], [0.707, 0.707]),
    ],
)
def test_given_covariance(library, covariance, standardize, variances, first):
    pca = fitted(library, with_covariance(covariance), standardize=standardize)
    assert_allclose(library.host(pca.explained_variance_), variances, atol=5e-4)
    assert_allclose(library.host(pca.components_)[0], first, atol=5e-4)
    assert_allclose(library.host(pca.get_covariance()), covariance, rtol=1e-5)


def test_cumulative_shares(library):
    X = with_covariance(np.diag([8.2, 3.1, 1.4, 0.9, 0.4]))
    pca = fitted(library, X, 0.95)
    reached = np.cumsum(library.host(pca.explained_variance_ratio_))
    assert_allclose(reached, [0.586, 0.807, 0.907, 0.971], atol=5e-4)
    assert pca.summary().splitlines()[-1].split() == ["3", "0.9487", "0.9", "6.43%", "97.14%"]


def test_centimetres_and_inches(library):
    lengths = np.random.default_rng(0).normal(170, 10, 200)
    assert fitted(library, np.column_stack([lengths, lengths / 2.54])).rank_ == 1


def test_circle(library):
    angles = np.arange(24) * np.pi / 12
    pca = fitted(library, np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]), 2)
    assert_allclose(library.host(pca.explained_variance_), [12 / 23] * 2, rtol=1e-6)
    assert_allclose(library.host(pca.components_)[:, 2], 0, atol=1e-6)
    with pytest.warns(TiedVariancesWarning, match="not unique"):
        pca.truncate(1)
    for kind in [PCA, IncrementalPCA]:
        with pytest.warns(TiedVariancesWarning, match="k=1 .* not unique"):
            kind(1).fit(np.column_stack([np.cos(angles), np.sin(angles)]))


def test_iris(library):
    X, species = load_iris(return_X_y=True)
    pca = fitted(library, X, standardize=True)
    assert library.host(pca.explained_variance_)[0] == pytest.approx(2.918, abs=5e-4)
    assert library.host(pca.components_)[0, 0] == pytest.approx(0.521, abs=5e-4)
    assert library.host(pca.loadings_)[0, 0] == pytest.approx(0.890, abs=5e-4)
    first = pca.transform(X)[:, 0]
    assert first[species == 0].max() < first[species != 0].min()
