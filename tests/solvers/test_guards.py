"""Inputs on which one particular guard is all that keeps a fit within the contract."""

import numpy as np
import pytest
import scipy.sparse

from gpupca import PCA
from gpupca.backends.host import Host
from tests.support.libraries import ignore_launches
from tests.support.reference import assert_contract, with_deviations


def test_krylov_notices_products_that_are_coarser_than_they_state(monkeypatch):
    """A BLAS might multiply float32 with a 10-bit mantissa, as TF32 does."""
    ignore_launches(monkeypatch)

    def coarse_product(_, block, vectors):
        return block @ (vectors.astype(np.float16) if vectors.dtype == np.float32 else vectors)

    monkeypatch.setattr(Host, "product", coarse_product)
    X = with_deviations(3000, np.arange(1, 201) ** -1.0).astype(np.float32)
    pca = PCA(4, svd_solver="krylov").fit(X)
    assert_contract(pca, X)
    assert [attempt.arithmetic for attempt in pca.attempts_] == ["float32", "float64"]


@pytest.mark.parametrize("size", [1.5e-7, 3e-7])
def test_a_variance_near_its_error_is_solved_again_before_it_is_whitened(size):
    X = with_deviations(2000, np.linspace(1, 0.5, 60))
    X[:, ::2] *= size
    white = PCA(whiten=True).fit_transform(X.astype(np.float32))
    np.testing.assert_allclose(np.cov(white.T), np.eye(60), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tied")
def test_a_narrow_krylov_block_misses_no_copy_of_an_eigenvalue():
    values = np.r_[np.full(60, 1.0), np.full(10, 0.98), 0.9 * 0.9 ** np.arange(2430)]
    X = scipy.sparse.diags_array(values.astype(np.float32), format="csr")
    pca = PCA(56, center=False, svd_solver="krylov").fit(X)
    np.testing.assert_allclose(pca.singular_values_, 1, rtol=5e-5)
