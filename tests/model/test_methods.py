"""What a fitted PCA offers, against scikit-learn, SciPy and the formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn import decomposition
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from gpupca import PCA
from tests.support.reference import reference, with_deviations

X = with_deviations(300, np.linspace(4, 0.5, 9)) * np.arange(1, 10) + 5
NEW = with_deviations(20, np.ones(9), seed=1)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("count", [0, 3, 9, 0.9, "mle"])
def test_agrees_with_scikit_learn(library, count, whiten):
    pca, peer = PCA(count, whiten=whiten).fit(library.array(X)), decomposition.PCA(count).fit(X)
    for name in ["components_", "explained_variance_ratio_", "singular_values_", "mean_"]:
        assert_allclose(library.host(getattr(pca, name)), getattr(peer, name), atol=1e-9)
    assert pca.noise_variance_ == pytest.approx(peer.noise_variance_)
    assert_allclose(library.host(pca.get_covariance()), peer.get_covariance(), atol=1e-9)
    assert_allclose(library.host(pca.get_precision()), peer.get_precision(), atol=1e-9)
    assert_allclose(library.host(pca.score_samples(library.array(NEW))), peer.score_samples(NEW))
    scores = peer.transform(NEW) / (np.sqrt(peer.explained_variance_) if whiten else 1)
    assert_allclose(library.host(pca.transform(library.array(NEW))), scores, atol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_mle_agrees_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    data = with_deviations(60 + 20 * seed, 1 + 3 * rng.random(14) ** 4, seed)
    assert PCA("mle").fit(data).n_components_ == decomposition.PCA("mle").fit(data).n_components_


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_mle_finds_planted_columns_at_any_scale(scale):
    data = np.random.default_rng(0).standard_normal((1000, 20)) * np.r_[10, 10, 10, np.ones(17)]
    assert PCA("mle").fit((data * scale).astype(np.float32)).n_components_ == 3


def test_the_standardised_model_is_a_density_in_the_datas_units():
    pca = PCA(3, standardize=True).fit(X)
    density = multivariate_normal(X.mean(axis=0), pca.get_covariance())
    assert_allclose(pca.score_samples(NEW), density.logpdf(NEW))
    assert_allclose(pca.get_precision() @ pca.get_covariance(), np.eye(9), atol=1e-10)
    assert_allclose(PCA(standardize=True).fit(X).get_covariance(), np.cov(X.T), atol=1e-9)


def test_uncentred():
    data = np.random.default_rng(0).standard_normal((200, 5)) + 10
    pca = PCA(center=False).fit(data)
    assert_allclose(pca.components_, reference(data, center=False).components, atol=1e-9)
    assert_allclose(pca.components_[0], 5**-0.5, atol=0.01)
    assert not pca.transform(np.zeros((1, 5))).any()


@pytest.mark.parametrize("repeats", [1, 600])
def test_normalize(library, repeats):
    rows = np.tile(np.vstack([NEW, 1e-30 * NEW, 1e30 * NEW, 0 * NEW[:1]]), (repeats, 1))
    rows = rows.astype(np.float32)
    pca = PCA(3, center=False, normalize=True).fit(X)
    scores = reference(X, center=False).scores(rows, 3)
    lengths = np.linalg.norm(scores, axis=1, keepdims=True)
    found = library.host(pca.transform(library.array(rows)))
    assert_allclose(found, scores / np.where(lengths, lengths, 1), atol=1e-5)
    with pytest.raises(ValueError, match="lost their lengths"):
        pca.inverse_transform(found)


@pytest.mark.parametrize("standardize", [False, True])
def test_remove_and_the_outlier_distances(library, standardize):
    pca, expected = (
        PCA(4, standardize=standardize, whiten=True).fit(X),
        reference(X, None, True, standardize),
    )
    new, scores = library.array(NEW.astype(np.float32)), expected.scores(NEW, 9)
    removed = NEW - scores[:, [0, 3]] @ expected.components[[0, 3]] * expected.scale
    assert_allclose(library.host(pca.remove(new, [0, -1, 3])), removed, atol=1e-5)
    assert_allclose(pca.remove(X, 0).mean(axis=0), X.mean(axis=0))
    assert_allclose(pca.remove(X, []), X)
    outside, inside = scores[:, 4:] ** 2, scores[:, :4] ** 2 / expected.variances[:4]
    assert_allclose(library.host(pca.reconstruction_error(new)), outside.sum(axis=1), rtol=1e-5)
    assert_allclose(library.host(pca.hotelling_t2(new)), inside.sum(axis=1), rtol=1e-5)


def test_truncate_equals_a_smaller_fit():
    full = PCA(7, whiten=True).fit(X)
    small, direct = full.truncate(3), PCA(3, whiten=True).fit(X)
    assert (full.n_components_, small.n_components_, small.n_components) == (7, 3, 3)
    assert_allclose(small.transform(NEW), direct.transform(NEW))
    assert_allclose(small.score_samples(NEW), direct.score_samples(NEW))
    assert list(small.get_feature_names_out()) == ["pca0", "pca1", "pca2"]


def test_grid_search_in_a_pipeline_agrees_with_scikit_learn():
    digits, labels = load_digits(return_X_y=True)

    def scores(kind):
        pipeline = make_pipeline(kind(svd_solver="full"), RidgeClassifier())
        search = GridSearchCV(pipeline, {"pca__n_components": [2, 20]}, cv=2)
        return search.fit(digits, labels).cv_results_["mean_test_score"]

    assert_allclose(scores(PCA), scores(decomposition.PCA))


def test_the_density_of_small_columns_beside_a_huge_one():
    rng = np.random.default_rng(0)
    data = rng.standard_normal((5000, 5)) * [1e6, 1, 0.02, 0.02, 0.02] + [5e6, 0, 0, 0, 0]
    data = data.astype(np.float32)
    variances = reference(data).variances
    modelled = np.r_[variances[:2], np.full(3, variances[2:].mean())]
    expected = -(np.log(2 * np.pi * modelled).sum() + 5 * 4999 / 5000) / 2
    assert PCA(2).fit(data).score(data) == pytest.approx(expected, 1e-5)


def test_each_entry_of_a_float32_covariance_and_precision_keeps_its_digits():
    rows = (X * np.r_[1e3, np.ones(8)]).astype(np.float32)
    pca, expected = PCA(3).fit(rows), reference(rows)
    variances = np.r_[expected.variances[:3], np.full(6, expected.variances[3:].mean())]
    for found, power in ((pca.get_covariance(), 1), (pca.get_precision(), -1)):
        exact = expected.components.T * variances**power @ expected.components
        roots = np.sqrt(exact.diagonal())
        assert found.dtype == np.float32
        assert np.abs((found - exact) / np.outer(roots, roots)).max() < 1e-5
