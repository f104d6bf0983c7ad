"""Tests of what docs/migrating.md says about other libraries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, decomposition, preprocessing

from gpupca import PCA

X = datasets.load_digits().data


def test_truncated_svd_has_the_same_scores_and_other_shares():
    theirs = decomposition.TruncatedSVD(5, algorithm="arpack", random_state=0).fit(X)
    ours = PCA(5, center=False).fit(X)
    assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-8)
    assert_allclose(ours.explained_variance_ratio_, theirs.singular_values_**2 / (X**2).sum())
    shares = ours.transform(X).var(axis=0) / X.var(axis=0).sum()
    assert_allclose(shares, theirs.explained_variance_ratio_)


@pytest.mark.parametrize("whiten", [False, True])
def test_a_standard_scaler_before_pca(whiten):
    scaler, factor = preprocessing.StandardScaler().fit(X), len(X) / (len(X) - 1)
    theirs = decomposition.PCA(5, whiten=whiten, svd_solver="full").fit(scaler.transform(X))
    ours = PCA(5, whiten=whiten, standardize=True, ddof=0).fit(X)
    assert_allclose(ours.explained_variance_ * factor, theirs.explained_variance_)
    expected = theirs.transform(scaler.transform(X)) * np.sqrt(factor if whiten else 1)
    assert_allclose(ours.transform(X), expected, atol=1e-8)


def test_faiss_whitens_to_unit_sums_of_squares():
    theirs = pytest.importorskip("faiss").PCAMatrix(64, 5, -0.5)
    theirs.train(X)
    expected = np.abs(theirs.apply(X)) * np.sqrt(len(X) - 1)
    assert_allclose(np.abs(PCA(5, whiten=True).fit_transform(X)), expected, atol=1e-3)
