"""Sparse passes that are cut into panels, runs and threads' shares, against dense products."""

import numpy as np
import pytest
import scipy.sparse
from threadpoolctl import threadpool_limits

from gpupca import PCA
from gpupca.data.inputs import as_matrix
from gpupca.passes import sparse
from gpupca.passes.stream import exact_moments
from tests.support.reference import assert_contract


def words(rows, width, skew=1.0, dtype=np.float32):
    """Rows of 20 entries each, unsorted and with repeats, in columns that follow Zipf's law."""
    rng, chances = np.random.default_rng(0), np.arange(1.0, width + 1) ** -skew
    columns = rng.permutation(width)[rng.choice(width, 20 * rows, p=chances / chances.sum())]
    parts = rng.random(20 * rows).astype(dtype), columns, 20 * np.arange(rows + 1)
    return scipy.sparse.csr_array(parts, (rows, width))


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize(("rows", "width"), [(12_000, 500), (30, 900), (700, 5), (0, 4)])
def test_the_symmetric_product_is_the_dense_one(form, rows, width):
    block = words(rows, width, dtype=np.float64).asformat(form)
    dense = block.toarray()
    found = sparse.symmetric_product(block)
    assert np.allclose(found, dense.T @ dense, rtol=1e-13, atol=0)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_threads_share_a_fit_and_leave_the_matrix_as_it_was(solver, dtype, monkeypatch):
    monkeypatch.setattr(sparse, "ENTRIES_PER_THREAD", 100)
    X, weights = words(600, 300, dtype=dtype), np.arange(600) % 3
    before = [part.copy() for part in (X.data, X.indices, X.indptr)]
    with threadpool_limits(2):
        pca = PCA(20, svd_solver=solver).fit(X, sample_weight=weights)
        scores = pca.transform(X)
    assert all(map(np.array_equal, before, (X.data, X.indices, X.indptr)))
    assert X.data.flags.writeable
    dense = X.astype(np.float64).toarray()
    assert pca.solver_ == solver
    assert_contract(pca, dense.astype(dtype), weights)
    assert np.allclose(scores, (dense - pca.mean_) @ pca.components_.T, atol=1e-4)


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_repeated_entries_are_added_as_scipy_adds_them(form, dtype):
    X = words(300, 40).asformat(form)
    X.data = (200 * X.data).astype(dtype)
    before, dense = X.data.copy(), X.toarray()
    pca = PCA(5).fit(X)
    assert_contract(pca, dense)
    assert np.allclose(pca.transform(X), (dense - pca.mean_) @ pca.components_.T)
    assert np.array_equal(X.data, before)


def test_words_are_told_from_entries_in_random_places():
    for skew, is_even in (0.0, True), (1.0, False):
        matrix = sparse.sparse_matrix(words(2000, 500, skew), "X")
        assert sparse.has_even_columns(matrix, 20) == is_even


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_long_column_of_equal_entries_is_summed_within_the_stated_bound(diagonal):
    entries, rows = 50_000, 1_000_000
    places = np.arange(entries) * (rows // entries), np.zeros(entries, int)
    X = scipy.sparse.csr_array((np.full(entries, 0.1), places), (rows, 2))
    moments = exact_moments(as_matrix(X), diagonal)
    allowed = moments.bound.column_factor * moments.bound.unit
    assert moments.diagonal[0] == pytest.approx(entries * 0.1**2, rel=allowed, abs=0)
