import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.covariance import shrunk_covariance

from gpupca import Whitening
from gpupca.passes.blocks import Passes
from tests.support.pairwise import assert_near, points
from tests.support.reference import reference, with_deviations

pytestmark = pytest.mark.filterwarnings("error")


def target(X, standardize=False, shrinkage=0.0):
    """The mean, the scale, and the matrix that is to be whitened."""
    X = X.astype(np.float64)
    scale = X.std(axis=0, ddof=1) if standardize else np.ones(X.shape[1])
    return X.mean(axis=0), scale, shrunk_covariance(np.cov((X / scale).T), shrinkage)


def inverse_root(covariance, rank=None):
    values, vectors = np.linalg.eigh(covariance)
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    return vectors / np.sqrt(values) @ vectors.T


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("standardize", "shrinkage"), [(False, 0), (True, 0.3)])
@pytest.mark.parametrize("method", ["zca", "pca"])
def test_every_backend_matches_the_formula(library, method, standardize, shrinkage, dtype):
    X, new = ((points(n, seed=n) * [1, 5, 1, 0.2] + 1e3).astype(dtype) for n in (60, 9))
    mean, scale, covariance = target(X, standardize, shrinkage)
    matrix = inverse_root(covariance) / scale
    if method == "pca":
        matrix = reference(X, standardize=standardize).components @ matrix
    model = Whitening(method, standardize=standardize, shrinkage=shrinkage).fit(library.array(X))
    white = model.transform(library.array(new))
    results = [
        (white, (new - mean) @ matrix.T),
        (model.inverse_transform(white), new),
        (model.whitening_matrix(), matrix),
        (model.coloring_matrix(), np.linalg.inv(matrix)),
        (model.mean_, mean),
        (model.scale_, scale),
    ]
    for found, expected in results:
        assert library.owns(found)
        assert library.host(found).dtype == dtype
        assert_near(library.host(found), expected)


@pytest.mark.parametrize("method", ["zca", "pca"])
def test_ill_conditioned_float32_becomes_white(method):
    X = (with_deviations(5000, np.geomspace(1e3, 0.1, 32)) + 100).astype(np.float32)
    white = Whitening(method).fit_transform(X).astype(np.float64)
    assert_near(np.cov(white.T), np.eye(32), 1e-4)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("shape", [(200, 12), (6, 12), (6, 90)])
def test_directions_without_variance_whiten_to_zero(library, shape, dtype):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((shape[0], 5)) @ rng.standard_normal((5, shape[1]))).astype(dtype)
    new = rng.standard_normal((7, shape[1])).astype(dtype)
    mean, _, covariance = target(X)
    axes, white = reference(X).components[:5], (new - mean) @ inverse_root(covariance, 5)
    rotated = np.pad(white @ axes.T, ((0, 0), (0, shape[1] - 5)))
    for method, expected in [("zca", white), ("pca", rotated)]:
        model = Whitening(method).fit(library.array(X))
        found = model.transform(library.array(new))
        assert model.rank_ == 5
        assert_near(library.host(found), expected)
        back = library.host(model.inverse_transform(found))
        assert_near(back, (new - mean) @ axes.T @ axes + mean)


@pytest.mark.parametrize("method", ["zca", "pca"])
@pytest.mark.parametrize("shape", [(200, 12), (6, 12), (6, 90)])
@pytest.mark.parametrize("shrinkage", [0.01, 1])
def test_shrinkage_whitens_directions_that_the_fit_never_saw(library, method, shape, shrinkage):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((shape[0], 5)) @ rng.standard_normal((5, shape[1]))
    X[:, 0] = 3
    X, new = X.astype(np.float32), rng.standard_normal((100, shape[1])).astype(np.float32)
    mean, _, covariance = target(X, shrinkage=shrinkage)
    model = Whitening(method, shrinkage=shrinkage).fit(library.array(X))
    found = model.transform(library.array(new))
    white, expected = library.host(found), (new - mean) @ inverse_root(covariance)
    assert_near(white @ white.T, expected @ expected.T)
    if method == "pca":
        assert_near(white[:, :5], expected @ reference(X).components[:5].T)
    else:
        assert_near(white, expected)
    assert_near(library.host(model.inverse_transform(found)), new)
    for inverse, given, result in [(False, new, white), (True, white, new)]:
        affine = model.affine_map(inverse)
        assert_near(result, (given - affine.centre) @ affine.linear.T + affine.bias)


@pytest.mark.parametrize("method", ["zca", "pca"])
def test_wide_data_forms_no_square_matrix(method):
    X = np.random.default_rng(0).standard_normal((10, 12_000))
    tracemalloc.start()
    model = Whitening(method, shrinkage=0.1)
    back = model.inverse_transform(model.fit_transform(X))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_near(back, X)
    assert peak < 40 * X.nbytes


@pytest.mark.parametrize("shrinkage", [0, 0.5])
@pytest.mark.parametrize("method", ["zca", "pca"])
def test_constant_data_whitens_to_zero(method, shrinkage):
    model = Whitening(method, standardize=True, shrinkage=shrinkage).fit(np.full((9, 4), 0.1))
    assert not model.transform(points()).any()
    assert_near(model.inverse_transform(points()), np.full((60, 4), 0.1))


def test_weights_count_repeats(library):
    X = points(60, np.float32)
    weights = np.arange(60) % 4
    mean, _, covariance = target(np.repeat(X, weights, axis=0), shrinkage=0.2)
    given = np.where(weights[:, None] > 0, X, np.nan).reshape(3, 20, 4)
    model = Whitening(shrinkage=0.2).fit(library.array(given), sample_weight=weights.reshape(3, 20))
    assert_near(model.transform(X), (X - mean) @ inverse_root(covariance))


def test_sparse_matrices_and_batches():
    X = np.maximum(points(), 0)
    mean, _, covariance = target(X)
    for given in (scipy.sparse.csr_array(X), np.split(X, 3)):
        white = Whitening().fit(given).transform(scipy.sparse.csr_array(X))
        assert_near(white, (X - mean) @ inverse_root(covariance))


def test_dask_arrays_stay_lazy():
    dask_array = pytest.importorskip("dask.array")
    X, model = points(), Whitening()
    mean, _, covariance = target(X)
    white = model.fit_transform(dask_array.from_array(X, chunks=(25, 4)))
    assert_near(white.compute(), (X - mean) @ inverse_root(covariance))
    assert_near(model.inverse_transform(white).compute(), X)


def test_zca_keeps_column_names():
    frame = pytest.importorskip("pandas").DataFrame(points(), columns=list("abcd"))
    assert list(Whitening().fit(frame).get_feature_names_out()) == list("abcd")
    assert Whitening("pca").fit(frame).get_feature_names_out()[0] == "whitening0"


def test_heavy_wide_rows_need_no_more_components_than_rows():
    X = np.random.default_rng(0).standard_normal((50, 4000))
    model = Whitening().fit(X, sample_weight=np.full(50, 100))
    assert model.components_.shape == (50, 4000)
    assert_near(model.explained_variance_, reference(X, np.full(50, 100)).variances)


def test_dask_padding_that_is_not_finite_gets_zeros():
    dask_array = pytest.importorskip("dask.array")
    X, weights = points(), np.arange(60) % 3
    X[weights == 0] = np.nan
    white = Whitening().fit_transform(dask_array.from_array(X, (25, 4)), sample_weight=weights)
    mean, _, covariance = target(np.repeat(X, weights, axis=0))
    assert_near(white.compute(), np.nan_to_num((X - mean) @ inverse_root(covariance)))


@pytest.mark.parametrize(("least", "expected"), [(0.5, ["float32"]), (0.002, ["float64"])])
def test_no_float32_pass_is_spent_where_whitening_would_spoil_it(monkeypatch, least, expected):
    X = (with_deviations(4000, np.geomspace(1, least, 32)) + 0.5).astype(np.float32)
    model, tried, project = Whitening().fit(X), [], Passes.project

    def recorded(passes, *arguments):
        tried.append(passes.matmul.value)
        return project(passes, *arguments)

    monkeypatch.setattr(Passes, "project", recorded)
    mean, _, covariance = target(X)
    exact = (X - mean) @ inverse_root(covariance)
    assert np.abs(model.transform(X) - exact).max() <= 1e-5 * np.abs(exact).max()
    assert tried == expected
