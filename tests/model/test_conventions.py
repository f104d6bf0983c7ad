"""Where results live, their dtypes, weights, whitening and rank."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from gpupca import PCA
from tests.support.reference import assert_contract, reference, with_deviations, with_spectrum

ARRAYS = ["components_", "mean_", "scale_", "singular_values_", "explained_variance_", "loadings_"]


def data(rows=200, width=8, dtype=np.float32):
    return (with_deviations(rows, np.linspace(3, 1, width)) + 1).astype(dtype)


@pytest.mark.parametrize("rows", [100, 40_000])
def test_results_follow_the_input_of_each_call(library, rows):
    X = data(rows, 16)
    pca = PCA(3).fit(library.array(X))
    assert all(library.owns(getattr(pca, name)) for name in ARRAYS)
    assert library.owns(pca.get_covariance())
    methods = ["transform", "score_samples", "reconstruction_error", "hotelling_t2"]
    for method in methods:
        here, there = getattr(pca, method)(X), getattr(PCA(3).fit(X), method)(library.array(X))
        assert type(here) is np.ndarray
        assert library.owns(there)
        assert_allclose(library.host(there), here, atol=2e-4 * np.abs(here).max())
    assert library.owns(pca.inverse_transform(pca.transform(library.array(X))))
    assert library.owns(pickle.loads(pickle.dumps(pca)).components_)


@pytest.mark.parametrize(
    "dtype",
    [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.int64, np.uint8, bool],
)
@pytest.mark.parametrize("rows", [100, 8000])
def test_dtypes(library, dtype, rows):
    X = data(rows, 16, np.float64)
    X = X > 1 if dtype is bool else np.abs(5 * X).astype(dtype)
    pca = PCA(3).fit(library.array(X))
    assert_contract(pca, X, host=library.host)
    narrow = "float" in X.dtype.name and X.itemsize < 8
    expected = np.float32 if narrow or not library.has_float64 else np.float64
    assert library.host(pca.components_).dtype == expected
    assert library.host(pca.transform(library.array(X))).dtype == expected
    removed = library.host(pca.remove(library.array(X), [0]))
    assert removed.dtype == (X.dtype if narrow else expected)


@pytest.mark.parametrize("shape", [(6, 11, 8), (3, 4, 5, 8), (5, 4001, 16), (4, 9, 3000)])
def test_leading_axes_are_rows_even_when_strided(library, shape):
    whole = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    X, view = whole[:, 1:], library.array(whole)[:, 1:, ...]
    pca = PCA(3).fit(view)
    assert_contract(pca, X, host=library.host)
    flat = pca.transform(X.reshape(-1, shape[-1]))
    assert_allclose(library.host(pca.transform(view)), flat.reshape(*X.shape[:-1], 3), atol=1e-3)
    assert pca.score_samples(view).shape == X.shape[:-1]


@pytest.mark.parametrize("route", ["covariance", "gram", "krylov", "qr"])
def test_weights_count_repeats_and_zero_hides_anything(library, route):
    X, weights = data(420, 250), np.random.default_rng(0).integers(0, 4, 420)
    repeated = np.repeat(X, weights, axis=0)
    X[weights == 0] = np.resize([np.nan, np.inf, 1e38], 250)
    pca = PCA(4, svd_solver=route, standardize=True)
    pca.fit(library.array(X), sample_weight=library.array(weights))
    expected = assert_contract(pca, repeated, host=library.host)
    assert_allclose(library.host(pca.scale_), expected.scale, rtol=1e-5)
    assert pca.n_samples_ == len(repeated)
    assert pca.score(library.array(X), sample_weight=weights) == pytest.approx(pca.score(repeated))


def test_an_attention_mask_is_a_weight(library):
    X = data(120).reshape(10, 12, 8)
    mask = np.arange(12) < np.arange(3, 13)[:, None]
    pca = PCA(3).fit(library.array(X), sample_weight=library.array(mask))
    assert_contract(pca, X[mask], host=library.host)


def test_with_ddof_0_the_scale_of_weights_does_not_matter():
    X, weights = data(50, 5, np.float64), np.random.default_rng(0).integers(0, 5, 50)
    counts, shares = (PCA(ddof=0).fit(X, None, w) for w in (weights, weights / weights.sum()))
    for name in ["mean_", "components_", "explained_variance_"]:
        assert_allclose(getattr(shares, name), getattr(counts, name), atol=1e-12)


@pytest.mark.parametrize("width", [10, 40_000])
def test_heavy_rows_allow_as_many_components_as_their_repeats(width):
    X = np.random.default_rng(0).standard_normal((3, width))
    pca = PCA(6).fit(X, sample_weight=[2, 3, 4])
    assert_contract(pca, np.repeat(X, [2, 3, 4], axis=0))
    assert pca.rank_ == 2


@pytest.mark.parametrize(("rows", "width"), [(500, 32), (5000, 32), (30, 5000)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_whitening_past_the_rank_gives_zeros(library, rows, width, dtype):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((rows, 5)) @ rng.standard_normal((5, width)) + 3).astype(dtype)
    pca = PCA(16, whiten=True).fit(library.array(X))
    assert pca.rank_ == 5
    scores = pca.transform(library.array(X))
    assert_allclose(np.cov(library.host(scores)[:, :5].T), np.eye(5), atol=1e-3)
    assert not pca.transform(rng.standard_normal((9, width)))[:, 5:].any()
    assert_allclose(
        library.host(pca.inverse_transform(scores)), X, atol=100 * np.finfo(dtype).eps ** 0.9
    )


@pytest.mark.parametrize("rows", [300, 30_000])
def test_noise_is_judged_along_each_direction(library, rows):
    rng = np.random.default_rng(0)
    jitter = np.float32(1e8) + 8 * rng.integers(0, 2, rows)  # one step of float32
    X = np.column_stack([1e7 * rng.standard_normal(rows), jitter, 1e-3 * rng.standard_normal(rows)])
    X = np.column_stack([X, np.zeros(rows)]).astype(np.float32)
    pca = PCA(whiten=True).fit(library.array(X))
    assert pca.rank_ == 2
    deviations = library.host(pca.transform(library.array(X))).std(axis=0, ddof=1)
    assert_allclose(deviations, [1, 0, 1, 0], atol=1e-3)


@pytest.mark.parametrize("value", [0, 7.3])
@pytest.mark.parametrize("shape", [(10, 4), (9000, 20), (20, 9000)])
def test_constant_data_gives_zeros(library, shape, value):
    X = library.array(np.full(shape, value, np.float32))
    pca = PCA(3, whiten=True, standardize=True).fit(X)
    assert pca.rank_ == 0
    for result in [pca.explained_variance_, pca.explained_variance_ratio_, pca.transform(X)]:
        assert not library.host(result).any()
    components = library.host(pca.components_)
    assert_allclose(components @ components.T, np.eye(3), atol=1e-6)
    assert np.isfinite(pca.score(X))


def test_the_first_of_nearly_tied_entries_is_positive(library):
    t = np.linspace(-1, 1, 30)[:, None]
    X = library.array((t * [0.2, -1, 1.00005]).astype(np.float32))
    assert_array_equal(np.sign(library.host(PCA(1).fit(X).components_)), [[-1, 1, -1]])


@pytest.mark.parametrize("route", ["auto", "randomized"])
def test_fits_repeat_and_leave_the_caller_alone(library, route):
    X = np.random.default_rng(0).standard_normal((300, 400)).astype(np.float32)
    array, state = library.array(X), pickle.dumps(np.random.get_state())
    first, second = (PCA(1, svd_solver=route, copy=False).fit(array) for _ in range(2))
    assert_array_equal(library.host(first.components_), library.host(second.components_))
    assert_array_equal(library.host(array), X)
    assert pickle.dumps(np.random.get_state()) == state
    assert_contract(first, X, host=library.host)


def test_transforming_leaves_the_model_alone(library):
    X = library.array(data())
    pca = PCA(4, whiten=True).fit(X)
    first = pca.transform(X)
    components = library.host(pca.components_).copy()
    for _ in range(20):
        pca.inverse_transform(pca.transform(X))
    assert_array_equal(library.host(pca.transform(X)), library.host(first))
    assert_array_equal(library.host(pca.components_), components)


@pytest.mark.parametrize(("share", "count"), [(0.79, 2), (0.9, 3), (0.01, 1), (0.999999, 4)])
def test_a_share_of_the_variance(library, share, count):
    X = with_spectrum(200, 4, np.sqrt([50, 30, 15, 5])).astype(np.float32)
    assert PCA(share).fit(library.array(X)).n_components_ == count


@pytest.mark.parametrize("route", ["covariance", "gram", "krylov", "qr"])
def test_a_share_from_every_solver(route):
    X = with_deviations(450, np.arange(1, 301) ** -0.5).astype(np.float32)
    variances = reference(X).variances
    pca = PCA(0.8, svd_solver=route).fit(X)
    assert pca.n_components_ == np.argmax(np.cumsum(variances) > 0.8 * variances.sum()) + 1
    assert_contract(pca, X)


def test_concurrent_fits_leave_the_thread_limit_as_it_was():
    X = data(20_000, 32)
    with threadpool_limits(2):
        with ThreadPoolExecutor(4) as pool:
            models = list(pool.map(lambda _: PCA(3).fit(X), range(4)))
        assert {p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"} == {2}
    for pca in models:
        assert_contract(pca, X)


def test_a_limit_of_one_thread_starts_no_threads(monkeypatch):
    monkeypatch.setattr("threading.Thread.start", lambda _: pytest.fail("a thread was started"))
    X = data(60_000, 32)
    with threadpool_limits(1):
        assert PCA(3).fit_transform(X).shape == (60_000, 3)


def test_importing_loads_no_array_library():
    code = "import gpupca, sys; print({'numpy', 'sklearn', 'torch', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("steps", [2, 6])
def test_standardising_a_coarsely_stored_column_does_not_let_it_dominate(steps):
    X = np.random.default_rng(0).standard_normal((5000, 5))
    X[:, 0] = 1.7e9 + 128 * (np.arange(5000) % steps)  # 128 is one step of float32 there
    pca = PCA(standardize=True).fit(X.astype(np.float32))
    assert_allclose(pca.explained_variance_, [1, 1, 1, 1, steps > 2], atol=0.1)


@pytest.mark.parametrize("rows", [2, 10])
def test_repeated_wide_rows_add_no_rank(rows):
    X = np.tile(np.random.default_rng(0).random((rows, 24_000)) < 0.3, (2, 1))
    assert PCA(whiten=True).fit(X).rank_ == rows - 1


@pytest.mark.parametrize("rows", [40, 9000])
def test_fit_transform_passes_over_padding_that_is_not_finite(library, rows):
    X, weights = data(rows, 16), np.arange(rows) >= 4
    X[0], X[1, 3], X[2] = np.nan, np.inf, 3e38
    pca = PCA(3)
    scores = library.host(pca.fit_transform(library.array(X), sample_weight=weights))
    assert not scores[:2].any()
    assert_allclose(scores[3:], pca.transform(X[3:]), atol=1e-4)
