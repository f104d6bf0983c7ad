import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVC

from gpupca import PCA, KernelPCA
from tests.support.pairwise import assert_near, embed, points, rbf
from tests.support.reference import reference, with_deviations

pytestmark = pytest.mark.filterwarnings("error")
SETTINGS = {"gamma": 0.1, "degree": 3, "coef0": 0.5}
KERNELS = ["linear", "poly", "rbf", "sigmoid", "cosine"]


def kernel_of(X, Y, name):
    X, Y = X.astype(np.float64), Y.astype(np.float64)
    return pairwise_kernels(X, Y, name, filter_params=True, **SETTINGS)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("kernel", [*KERNELS, "precomputed"])
def test_every_backend_matches_the_formula(library, kernel, dtype):
    X, new = points(70, dtype) + 1, points(40, dtype, seed=1)
    K, to_new = (kernel_of(rows, X, kernel.replace("precomputed", "rbf")) for rows in (X, new))
    if kernel == "precomputed":
        X, new = K, to_new = K.astype(dtype), to_new.astype(dtype)
    kpca, (values, scores) = KernelPCA(3, kernel=kernel, **SETTINGS), embed(K, 3)
    results = [
        (kpca.fit_transform(library.array(X)), scores),
        (kpca.eigenvalues_, values),
        (kpca.eigenvectors_, scores / np.sqrt(values)),
        (kpca.X_fit_, X),
        (kpca.transform(library.array(new)), embed(K, 3, to_new)[1]),
    ]
    for found, expected in results:
        assert library.owns(found)
        assert library.host(found).dtype == dtype
        assert_near(library.host(found), expected)
    assert_near(kpca.transform(X), scores)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_the_iterative_solver(library, dtype):
    X = points(300, dtype)
    kpca = KernelPCA(5, kernel="rbf", eigen_solver="arpack")
    values, scores = embed(rbf(X, X, 0.25), 5)
    assert_near(library.host(kpca.fit_transform(library.array(X))), scores)
    assert_near(library.host(kpca.eigenvalues_), values)
    assert_near(kpca.transform(X), scores)


@pytest.mark.parametrize(
    "settings",
    [{}, {"eigen_solver": "dense"}, {"eigen_solver": "randomized"}, {"max_iter": 1}],
    ids=str,
)
def test_every_solver_is_exact(settings):
    X = points(600)
    found = KernelPCA(4, kernel="rbf", **settings).fit_transform(X)
    assert_near(found, embed(rbf(X, X, 0.25), 4)[1])


@pytest.mark.usefixtures("small_tiles")
def test_several_threads_give_the_same_result(monkeypatch):
    monkeypatch.setattr("gpupca.backends.host.thread_limit", lambda: 3)
    X = points(200)
    found = KernelPCA(4, kernel="rbf", eigen_solver="arpack").fit_transform(X)
    assert_near(found, embed(rbf(X, X, 0.25), 4)[1])


@pytest.mark.parametrize(
    ("X", "gamma", "k"),
    [
        (np.repeat(points(4), [300, 200, 60, 40], axis=0), 1, 3),
        (np.sign(with_deviations(600, np.ones(6))), 0.1, 4),
        (np.sort(points(600), axis=0), 0.01, 8),
        (points(600) * 1e-25, 1, 2),
    ],
    ids=["sorted repeats", "signs", "steep spectrum", "tiny"],
)
def test_float32_products_are_used_only_within_the_contract(X, gamma, k):
    X = X.astype(np.float32)
    values, scores = embed(np.expm1(-gamma * cdist(X, X, "sqeuclidean")), k)
    found = KernelPCA(k, kernel="rbf", gamma=gamma).fit(X).transform(X)
    roots = np.linalg.norm(found.astype(np.float64), axis=0)
    np.testing.assert_allclose(roots, values**0.5, rtol=5e-5, atol=1e-7 * values[0] ** 0.5)
    assert_near(found, scores)


def test_only_the_caller_loosens_the_result():
    X = with_deviations(600, np.ones(30))
    values = embed(rbf(X, X, 0.1), 2)[0]
    for settings in ({"tol": 0.1}, {"eigen_solver": "randomized", "iterated_power": 2}):
        found = KernelPCA(2, kernel="rbf", gamma=0.1, **settings).fit(X).eigenvalues_
        assert 1e-8 < np.abs(found / values - 1).max() < 0.2


def test_separates_concentric_circles():
    X, y = make_circles(400, factor=0.3, noise=0.05, random_state=0)
    flat, curved = (m.fit_transform(X) for m in (PCA(2), KernelPCA(2, kernel="rbf", gamma=2)))
    assert SVC(kernel="linear").fit(flat, y).score(flat, y) < 0.8
    assert SVC(kernel="linear").fit(curved, y).score(curved, y) == 1


@pytest.mark.parametrize("offset", [1e3, 1e5, 1e6])
def test_float32_far_from_the_origin(offset):
    X = (points(200) + offset).astype(np.float32)
    unit = X / np.linalg.norm(X.astype(np.float64), axis=1, keepdims=True)
    expected = {
        "rbf": embed(rbf(X, X, 0.25), 3)[1],
        "linear": reference(X).scores(X, 3),
        "cosine": reference(unit).scores(unit, 3),
    }
    for kernel, scores in expected.items():
        kpca = KernelPCA(3, kernel=kernel)
        assert_near(abs(kpca.fit_transform(X)), abs(scores))
        assert_near(abs(kpca.transform(X[:50])), abs(scores[:50]))


def test_a_polynomial_far_from_the_origin_matches_exact_arithmetic():
    X = (10 * points(25) + 1e7).astype(np.float32)
    exact = np.vectorize(Fraction)(X.astype(float))
    K = (exact @ exact.T / 4 + 1) ** 3
    K = (K - K[:1] - K[:, :1] + K[0, 0]).astype(float)
    assert_near(KernelPCA(2, kernel="poly").fit_transform(X), embed(K, 2)[1])


def test_clusters_far_from_each_other(library):
    X = points(90) + np.repeat([0, 1e9, -3e7], [20, 40, 30])[:, None]
    found = KernelPCA(5, kernel="rbf").fit_transform(library.array(X))
    assert_near(library.host(found), embed(rbf(X, X, 0.25), 5)[1])


def test_a_very_wide_rbf_kernel_is_pca():
    X = points()
    kpca = KernelPCA(kernel="rbf", gamma=1e-20).fit(X)
    assert_near(kpca.eigenvalues_, 2e-20 * reference(X).singular_values ** 2)


@pytest.mark.parametrize("rows", [20, 600])
@pytest.mark.parametrize(
    ("dtype", "offset"),
    [("float64", 0), ("float64", 1e4), ("float32", 0), ("float32", 1e3), ("float16", 0)],
)
def test_rounding_noise_is_not_a_component(rows, dtype, offset):
    plane = points(rows)[:, :2] @ np.random.default_rng(1).standard_normal((2, 6))
    X = (plane + offset).astype(dtype)
    assert KernelPCA().fit(X).eigenvalues_.shape == (2,)
    assert KernelPCA(kernel="poly", degree=1).fit(X).rank_ == 2
    repeats = np.resize(X[:4], X.shape)
    repeats[::3] = np.nextafter(repeats[::3], repeats.dtype.type(np.inf))
    padded = KernelPCA(6, kernel="rbf", gamma=0.1).fit(repeats)
    assert padded.rank_ == 3
    values = embed(rbf(repeats, repeats, 0.1), 6)[0]
    np.testing.assert_allclose(padded.eigenvalues_, values, rtol=1e-4, atol=1e-14 * values[0])
    if not offset:
        assert KernelPCA(kernel="poly", degree=2).fit(X).rank_ == 5
        assert KernelPCA(kernel="cosine").fit(X).rank_ == 2
        assert KernelPCA(kernel="precomputed").fit(X @ X.T).rank_ == 2


def test_small_real_components_are_kept():
    X = points(300, np.float32)[:, :2]
    values = embed(rbf(X, X, 0.05), 40)[0]
    assert values[-1] < 1e-7 * values[0]
    found = KernelPCA(40, kernel="rbf", gamma=0.05).fit(X).eigenvalues_
    assert found.all()
    np.testing.assert_allclose(found**0.5, values**0.5, rtol=5e-5, atol=1e-7 * values[0] ** 0.5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_equal_rows_have_no_components(library, kernel):
    X = library.array(np.full((7, 3), 0.1, np.float32))
    kpca = KernelPCA(kernel=kernel)
    assert kpca.fit_transform(X).shape == kpca.transform(X).shape == (7, 0)


def test_a_kernel_that_does_not_fit_is_computed_in_blocks(free_memory, small_tiles, monkeypatch):
    monkeypatch.setattr("gpupca.backends.host.Host.tile_side", 128)
    X = points(1500)[:, :2]
    settings = {"kernel": "rbf", "gamma": 0.05, "fit_inverse_transform": True, "alpha": 10}
    whole = sklearn.decomposition.KernelPCA(2, **settings).fit(X)
    free_memory(4 * len(X) ** 2 + 10**6)
    tracemalloc.start()
    kpca = KernelPCA(2, **settings).fit(X)
    scores = kpca.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(X) ** 2
    assert_near(scores, whole.transform(X))
    assert_near(kpca.inverse_transform(scores), whole.inverse_transform(scores), 1e-8)
    with pytest.raises(ValueError, match=r"1,500 components of 1,500 rows needs.*n_components"):
        KernelPCA(kernel="rbf").fit(X)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "cosine"])
def test_preimages_match_scikit_learn(library, kernel):
    X = points(50, np.float32)
    settings = {"kernel": kernel, "fit_inverse_transform": True, "alpha": 0.1, **SETTINGS}
    theirs = sklearn.decomposition.KernelPCA(3, **settings).fit(X.astype(np.float64))
    kpca = KernelPCA(3, **settings)
    rows = kpca.inverse_transform(kpca.fit_transform(library.array(X)))
    assert library.owns(rows)
    assert_near(library.host(rows), theirs.inverse_transform(theirs.X_transformed_fit_))
    assert_near(library.host(kpca.dual_coef_), theirs.dual_coef_)
    assert_near(library.host(kpca.X_transformed_fit_), theirs.X_transformed_fit_)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(("kernel", "width"), [*((name, 12) for name in KERNELS), ("linear", 80)])
def test_sparse_rows_give_the_dense_result(library, kernel, width):
    X = np.maximum(with_deviations(50, np.ones(width)) - 0.5, 0).astype(np.float32)
    X[:, 0] += 2
    X[7], X[9] = 0, X[8]
    sparse, scores = scipy.sparse.csc_matrix(X), embed(kernel_of(X, X, kernel), 3)[1]
    for fitted in (sparse, library.array(X)):
        kpca = KernelPCA(3, kernel=kernel, **SETTINGS).fit(fitted)
        assert_near(kpca.transform(sparse), scores)
        assert_near(library.host(kpca.transform(library.array(X))), scores)


@pytest.mark.usefixtures("small_tiles")
def test_a_callable_gets_its_parameters(library):
    def gaussian(a, b, width):
        return np.exp(-np.sum((a - b) ** 2) / width)

    X = points(40, np.float32)
    kpca = KernelPCA(2, kernel=gaussian, kernel_params={"width": 5}).fit(library.array(X))
    assert_near(library.host(kpca.transform(library.array(X))), embed(rbf(X, X, 0.2), 2)[1])


@pytest.mark.parametrize("kernel", KERNELS)
def test_leading_axes_are_rows(library, kernel):
    X = points(60, np.float32)
    kpca, given = KernelPCA(2, kernel=kernel, **SETTINGS), library.array(X.reshape(3, 20, 4))
    expected = embed(kernel_of(X, X, kernel), 2)[1].reshape(3, 20, 2)
    assert_near(library.host(kpca.fit_transform(given)), expected)
    assert_near(library.host(kpca.transform(given)), expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_gradients_pass_through_transform_even_at_a_fitted_row(kernel):
    torch = pytest.importorskip("torch")
    X = torch.tensor(points(12), requires_grad=True)
    kpca = KernelPCA(2, kernel=kernel)
    assert kpca.fit_transform(X).requires_grad
    assert torch.autograd.gradcheck(kpca.transform, X[:2].detach().requires_grad_())


def test_copy_x_decides_whether_rows_are_shared(library):
    X = library.array(points(dtype=np.float32))
    kpca = KernelPCA(2, kernel="rbf").fit(X)
    if library.is_mutable:
        X[0, 0] = 99
    np.testing.assert_array_equal(library.host(kpca.X_fit_), points(dtype=np.float32))
    rows = points()
    assert np.shares_memory(KernelPCA(2, kernel="rbf", copy_X=False).fit(rows).X_fit_, rows)


def test_refusals_leave_the_model_as_it_was():
    X = points()
    kpca = KernelPCA(2, kernel="rbf").fit(X)
    before, lopsided, infinite = kpca.transform(X), rbf(X, X, 0.1), X.copy()
    lopsided[4, 9] += 0.1
    infinite[3, 1] = np.inf
    with pytest.raises(ValueError, match="infinity at row 3, column 1"):
        kpca.transform(infinite)
    for settings, given, message in [
        ({}, infinite, "infinity at row 3, column 1"),
        ({"kernel": "precomputed"}, lopsided, "symmetric.* row 4, column 9"),
        ({"kernel": "precomputed"}, X, "square"),
        ({"kernel": "poly", "degree": 0.5, "gamma": 5}, X, "fractional degree"),
        ({"kernel": "poly", "degree": 3}, X * 1e80, "overflows float64"),
        ({"kernel": "linear", "fit_inverse_transform": True, "alpha": 0}, X, "larger alpha"),
    ]:
        with pytest.raises(ValueError, match=message):
            kpca.set_params(**settings).fit(given)
        np.testing.assert_array_equal(kpca.transform(X), before)


def test_rows_too_large_to_copy_cannot_change_unnoticed(monkeypatch):
    monkeypatch.setattr("gpupca.pairwise.pairs.fits", lambda *_: False)
    X = points()
    kpca = KernelPCA(2, kernel="rbf").fit(X)
    assert_near(kpca.transform(X), embed(rbf(X, X, 0.25), 2)[1])
    X[[3, 4]] = X[[4, 3]]
    with pytest.raises(ValueError, match="changed since"):
        kpca.transform(X)


def test_preimages_of_a_precomputed_kernel_are_refused_before_the_data_is_read():
    with pytest.raises(ValueError, match="Cannot fit_inverse_transform"):
        KernelPCA(kernel="precomputed", fit_inverse_transform=True).fit(np.ones((12, 3)))
