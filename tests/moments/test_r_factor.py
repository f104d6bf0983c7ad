"""A triangle comes from the rows' products only where those are as good as QR."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from gpupca import PCA, IncrementalPCA, Whitening
from gpupca.backends import HOST
from gpupca.data.inputs import as_matrix
from gpupca.moments.r_factor import RFactor
from gpupca.passes.stream import exact_moments
from tests.support.reference import assert_contract, with_deviations


def from_products(X):
    matrix = as_matrix(X)
    with matrix.scope():
        return RFactor.of_moments(exact_moments(matrix), matrix)


def streamed(X, k=None, **options):
    return IncrementalPCA(k, **options).fit(np.array_split(X, 3))


@pytest.mark.parametrize("least", [1e-1, 1e-2, 1e-3, 1e-5, 1e-9])
def test_nearly_dependent_columns_go_to_qr(least):
    X = np.tile(with_deviations(400, np.geomspace(1, least, 30)), (10, 1)) + 50
    assert (from_products(X) is not None) == (least >= 1e-2)
    assert PCA().fit(X).solver_ == ("covariance" if least >= 1e-2 else "qr")
    for model in (PCA().fit(X), streamed(X), streamed(X, 15), streamed(X, center=False)):
        assert_contract(model, X)


def test_columns_in_different_units_take_one_pass(library):
    X = with_deviations(3600, np.linspace(2, 1, 30)) * np.geomspace(1e4, 1e-4, 30)
    X[:, 7] = 3.3
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    pca = PCA().fit(library.array(X), sample_weight=weights)
    assert_contract(pca, X, weights, library.host)
    if library.host(pca.mean_).dtype == np.float64:
        assert (pca.solver_, pca.n_passes_, pca.rank_) == ("covariance", 1, 29)
    white = Whitening().fit(np.array_split(X, 3)).transform(X)
    assert_allclose(np.cov(white.T), np.diag(np.arange(30) != 7), atol=1e-9)


def test_a_column_too_small_to_square_is_not_taken_for_a_constant():
    X = with_deviations(3600, [3, 2, 1])
    tiny = X * [1, 1, 1e-170]
    assert from_products(tiny) is None
    expected = np.linalg.eigvalsh(np.corrcoef(X.T))[::-1]
    assert_allclose(streamed(tiny, standardize=True).explained_variance_, expected, rtol=1e-9)


@pytest.mark.parametrize("rows", [(1, 1), (90, 150), (150, 150)])
def test_the_joint_r_factor_has_the_products_of_both(rows):
    first, second = (with_deviations(count, np.linspace(1, 9, 100), seed=count) for count in rows)
    joint = HOST.joint_r_factor(HOST.r_factor(first), HOST.r_factor(second))
    assert not np.tril(joint, -1).any()
    assert_allclose(joint.T @ joint, first.T @ first + second.T @ second, atol=1e-9)


@pytest.mark.parametrize("solver", ["qr", "krylov"])
@pytest.mark.parametrize("seed", range(4))
def test_two_rows_repeated_have_one_component(library, solver, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((2, 2 + seed))[rng.integers(2, size=80_000)]
    values = library.host(PCA(svd_solver=solver).fit(library.array(X)).singular_values_)
    assert values[1] <= 1e-13 * values[0]


@pytest.mark.parametrize("layout", [scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_two_sparse_rows_repeated_have_one_component(layout):
    X = np.array([[0, 0.7], [1, -1.3]]).repeat([200_000, 300_000], axis=0)
    values = PCA(svd_solver="krylov").fit(layout(X)).singular_values_
    assert values[1] <= 1e-13 * values[0]
