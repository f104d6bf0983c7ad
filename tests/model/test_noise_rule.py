"""The noise rule keeps no noise, erases no signal, and changes no variance."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpupca import PCA, ClassicalMDS, IncrementalPCA, KernelPCA, Whitening, load
from tests.support.pairwise import embed, products_of
from tests.support.reference import reference

BFLOAT16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_white(scores, rank=None):
    covariance = np.cov(np.asarray(scores, np.float64).T)
    expected = np.arange(len(covariance))[::-1] < (rank or len(covariance))
    assert_allclose(np.linalg.eigvalsh(covariance), expected, atol=2e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("size", [0, 1e-4])
def test_rows_near_the_origin_leave_the_cosine_kernel_its_components(dtype, size):
    X = np.random.default_rng(0).random((300, 50))
    X[200:] *= size
    X = X.astype(dtype)
    theirs = sklearn.decomposition.KernelPCA(3, kernel="cosine", eigen_solver="dense")
    ours = KernelPCA(3, kernel="cosine").fit(X)
    assert_allclose(ours.eigenvalues_, theirs.fit(X.astype(float)).eigenvalues_, rtol=1e-4)
    assert ours.rank_ == 3


@pytest.mark.parametrize(
    "model", [ClassicalMDS(3), KernelPCA(3), KernelPCA(3, kernel="poly", degree=1, gamma=1)]
)
def test_a_coarse_column_keeps_its_component(model):
    X = (normal(500, 3) * [5, 1, 0.5] + [0, 500, 0]).astype(BFLOAT16)
    expected, scores = reference(X), model.fit_transform(X)
    assert_allclose(model.eigenvalues_**0.5, expected.singular_values, rtol=5e-5)
    assert_allclose(abs(scores), abs(expected.scores(X, 3)), atol=2e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_noise_has_its_true_eigenvalues_and_no_rank(dtype):
    plane = normal(200, 2) @ normal(2, 5, seed=1) + 20
    distances, points = cdist(plane, plane).astype(dtype), plane.astype(dtype)
    given = ClassicalMDS(4, metric="precomputed").fit(distances)
    assert_allclose(given.eigenvalues_, embed(products_of(distances), 4)[0], rtol=1e-4)
    for model in (ClassicalMDS(4).fit(points), KernelPCA(4).fit(points)):
        expected = reference(points).singular_values
        assert_allclose(model.eigenvalues_**0.5, expected[:4], rtol=5e-5, atol=1e-7 * expected[0])
        assert model.rank_ == given.rank_ == PCA(4).fit(points).rank_ == 2


@pytest.mark.parametrize("metric", ["manhattan", "cosine"])
def test_distances_of_coarse_points_are_not_coarse(metric):
    X = (normal(200, 4) * [5, 1, 0.1, 0.02]).astype(BFLOAT16)
    A = X.astype(float)
    distances = cdist(A, A, "cityblock" if metric == "manhattan" else metric)
    with pytest.warns(UserWarning, match="not Euclidean"):
        mds = ClassicalMDS(4, metric=metric).fit(X)
    assert_allclose(mds.eigenvalues_, embed(products_of(distances), 4)[0], rtol=1e-4)
    assert mds.embedding_.any(axis=0).all()


@pytest.mark.parametrize("shape", [(20_000, 64), (200, 300), (150_000, 4), (30, 6000)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_repeated_rows_add_no_rank(shape, dtype):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 10, (3, shape[1])).astype(dtype)[rng.integers(0, 3, shape[0])]
    for pca in (PCA(whiten=True).fit(X), PCA(whiten=True).fit(np.array_split(X, 3))):
        assert pca.rank_ == 2
        assert_white(pca.transform(X), rank=2)
        assert np.abs(pca.transform(X[:1] + 1)).max() < 100


@pytest.mark.parametrize("method", ["zca", "pca"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("rows", [500, 60_000])
def test_a_timestamp_does_not_erase_the_columns_beside_it(library, method, dtype, rows):
    X = normal(rows, 3) @ normal(3, 3, seed=1)
    X[:, 1] = 1.7e18 + 3e16 * X[:, 1]
    X = X.astype(dtype)
    for data in (library.array(X), [library.array(part) for part in np.split(X, 4)]):
        model = Whitening(method).fit(data)
        assert model.rank_ == 3
        assert_white(model.transform(X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("width", [100, 5000])
def test_a_huge_column_does_not_erase_wide_rows(dtype, width):
    X = normal(30, width)
    X[:, 7] = 1.7e18 + 3e16 * X[:, 7]
    X[:, 9] *= 1e8
    pca = PCA(29, whiten=True)
    assert_white(pca.fit_transform(X.astype(dtype)))


def test_whitening_is_refused_where_no_solver_that_fits_resolves_a_column(monkeypatch, tmp_path):
    X = normal(2000, 60)
    X[:, 0] *= 1e16
    X = scipy.sparse.csr_array(X)
    monkeypatch.setattr("gpupca.solvers.plan.solver_fits", lambda _, route, *a: route == "krylov")
    with pytest.raises(ValueError, match="standardize=True"):
        PCA(3, whiten=True).fit(X)
    PCA(3).fit(X).save(tmp_path / "model")
    with pytest.raises(ValueError, match="standardize=True"):
        load(tmp_path / "model").set_params(whiten=True).transform(X)


def test_a_small_column_is_not_lost_among_the_noise_of_large_ones():
    X = normal(3000, 2) @ normal(2, 40, seed=1)
    X[:, 0] = 3e-4 * normal(3000, seed=2)
    X = X.astype(np.float16)
    model = Whitening().fit(X)
    lost = model.inverse_transform(model.transform(X))[:, 0] - X[:, 0]
    assert lost.var() < 0.05 * X[:, 0].astype(float).var()


COARSE = [(np.float16, 2019, 3), (BFLOAT16, 250, 3), (np.float32, 16e6, 3)]


@pytest.mark.parametrize(("dtype", "first", "values"), COARSE)
def test_a_column_of_a_few_steps_is_standardised(dtype, first, values, tmp_path):
    X = normal(600, 3)
    X[:, 0] = first + np.arange(600) % values
    X = X.astype(dtype)
    expected = reference(X, standardize=True)
    for pca in (PCA(standardize=True).fit(X), IncrementalPCA(standardize=True).fit(X)):
        assert_allclose(pca.scale_, expected.scale, rtol=1e-6)
        assert_allclose(pca.explained_variance_, expected.variances, rtol=1e-4)
        pca.save(tmp_path / "model")
        assert_allclose(load(tmp_path / "model").transform(X), pca.transform(X), atol=1e-5)
    if dtype is not np.float32:
        assert_white(Whitening(standardize=True).fit_transform(X))


def test_a_sum_of_shares_is_a_constant():
    shares = np.random.default_rng(0).dirichlet(np.ones(30), 1000)
    X = np.column_stack([normal(1000, 2), shares.sum(axis=1)])
    assert np.ptp(X[:, 2]) > 0
    assert Whitening().fit(X).rank_ == 2


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(("dtype", "mean"), [(BFLOAT16, 300), (BFLOAT16, 511), (np.float16, 3000)])
def test_coarse_rounding_under_a_large_mean_adds_no_rank(dtype, mean, standardize):
    X = (3 * normal(1000, 3) @ normal(3, 20, seed=1) + mean).astype(dtype)
    assert PCA(standardize=standardize).fit(X).rank_ == 3


@pytest.mark.parametrize("values", [(0, 6e-8), (0.9995, 1)])
def test_a_float16_column_that_differs_in_its_last_bit_is_noise(values):
    X = np.column_stack([normal(900, 2), np.resize([*values, values[1]], 900)]).astype(np.float16)
    assert Whitening().fit(X).rank_ == Whitening(standardize=True).fit(X).rank_ == 2


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mean", [0, 3, 500])
@pytest.mark.parametrize("shape", [(400, 12), (12, 200)])
def test_nn_and_the_estimators_agree(dtype, mean, shape):
    torch = pytest.importorskip("torch")
    from gpupca.nn.functional import whiten

    X = normal(shape[0], 4) @ normal(4, shape[1], seed=1)
    X[:, 0] += mean
    x = torch.from_numpy(X).to(getattr(torch, dtype))
    model = Whitening().fit(x)
    assert_array_equal(round(whiten(x, eps=0).double().var(0).sum().item()), model.rank_)
    assert model.rank_ == 4 or (mean, dtype) == (500, "bfloat16")
