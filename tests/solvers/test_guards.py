"""Inputs on which one particular guard is all that keeps a fit within the contract."""

import numpy as np
import pytest
import scipy.sparse

from gpupca import PCA
from gpupca.backends import HOST
from gpupca.backends.host import Host
from gpupca.solvers.eigen.krylov import krylov_eigenpairs
from gpupca.solvers.eigen.subspace import orthonormalise
from tests.support.libraries import ignore_launches, pytorch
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
def test_a_block_of_16_finds_40_copies_of_an_eigenvalue():
    values = np.r_[np.full(40, 4.0), 2 / np.sqrt(np.arange(1, 2961))]
    pairs = krylov_eigenpairs(
        HOST, lambda vectors: values[:, None] * vectors, 3000, 48, lambda v: 5e-5 * abs(v), block=16
    )
    np.testing.assert_allclose(pairs.values[:48], values[:48], rtol=1e-4)


def test_a_narrow_krylov_block_misses_no_copy_of_an_eigenvalue():
    values = np.r_[np.full(60, 1.0), np.full(10, 0.98), 0.9 * 0.9 ** np.arange(2430)]
    X = scipy.sparse.diags_array(values.astype(np.float32), format="csr")
    pca = PCA(56, center=False, svd_solver="krylov").fit(X)
    np.testing.assert_allclose(pca.singular_values_, 1, rtol=5e-5)


def test_random_rounding_that_would_blur_a_small_component_is_refused(monkeypatch):
    pytest.importorskip("triton")
    from tests.support import simulated_card

    simulated_card.install(simulated_card.H100, monkeypatch, has_triton=True)
    monkeypatch.setattr("gpupca.solvers.sample._is_enough", lambda *_: True)
    X = with_deviations(2200, np.geomspace(1, 0.15, 48)).astype(np.float32)
    pca = PCA().fit(pytorch("", "cpu").array(X))
    assert_contract(pca, X)
    assert "random rounding" in pca.attempts_[0].failure


def test_an_exact_guess_hides_no_larger_eigenvalue():
    values = np.r_[1.05, 1.0, np.full(3000, 0.1)]
    pairs = krylov_eigenpairs(
        HOST, lambda vectors: values[:, None] * vectors, len(values), 1,
        lambda found: 1e-6 * found, guess=np.eye(len(values))[:, 1:2],
    )  # fmt: skip
    assert pairs.values[0] == pytest.approx(1.05)


@pytest.mark.parametrize("condition", [3e2, 1e7])
def test_nearly_dependent_columns_keep_their_span_as_they_become_orthonormal(condition):
    rotation = np.linalg.qr(with_deviations(200, np.ones(40)))[0]
    kahan = rotation @ (np.eye(40) - 0.5 * np.tri(40, k=-1).T)
    for columns in (with_deviations(500, np.geomspace(1, 1 / condition, 24)), kahan):
        basis = orthonormalise(HOST, columns)
        np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-14)
        assert np.abs(np.tril(basis.T @ columns, -1)).max() < 1e-14 * np.abs(columns).max()


def one_by_one(block):
    """The product of a BLAS that adds up all the rows of each slice in one float32 accumulator."""
    return np.cumsum(block[..., None] * block[..., None, :], axis=-3)[..., -1, :, :]


@pytest.mark.parametrize("width", [4, 16])
def test_a_blas_with_long_float32_sums_stays_within_the_contract(width, monkeypatch):
    ignore_launches(monkeypatch)
    if width < 16:  # On few columns, even OpenBLAS may take an unblocked kernel.
        monkeypatch.setattr(Host, "symmetric_product", lambda _, block: one_by_one(block))
    else:
        monkeypatch.setattr("gpupca.backends.HOST.has_short_sums", False)
        monkeypatch.setattr(Host, "stacked_product", lambda _, stack: one_by_one(stack).sum(axis=0))
    X = (np.sign(with_deviations(60_000, np.linspace(1, 0.5, width))) * 0.177).astype(np.float32)
    pca = PCA(2, svd_solver="covariance").fit(X)
    assert_contract(pca, X)
    assert pca.arithmetic_ == ("float64" if width < 16 else "float32")


@pytest.mark.filterwarnings("ignore:.*tied")
@pytest.mark.parametrize("solver", ["auto", "krylov", "covariance"])
@pytest.mark.parametrize("top", [1.00006, 1.00015, 1.001])
def test_a_value_just_above_a_plateau_is_found(solver, top):
    values = np.ones(2000, np.float32)
    values[777] = top
    pca = PCA(1, center=False, svd_solver=solver).fit(scipy.sparse.diags_array(values).tocsr())
    np.testing.assert_allclose(pca.singular_values_, values[777], rtol=5e-5)
