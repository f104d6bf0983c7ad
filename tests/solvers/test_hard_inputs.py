"""The accuracy contract, on every backend and from every solver."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

from gpupca import PCA
from tests.support.hard_inputs import HARD_INPUTS
from tests.support.reference import (
    assert_contract,
    excess,
    reference,
    with_deviations,
    with_spectrum,
)

ROUTES = ["covariance", "gram", "krylov", "qr"]


@cache
def solved(case):
    X, k = case()
    return X, k, reference(X)


def assert_case(case, pca, host):
    X, k, expected = solved(case)
    assert pca.n_components_ == k
    assert excess(expected, host(pca.singular_values_), host(pca.components_), X.itemsize < 8) <= 1


@pytest.mark.parametrize("case", HARD_INPUTS)
def test_hard_input(library, case):
    X, k, _ = solved(case)
    assert_case(case, PCA(k).fit(library.array(X)), library.host)


@pytest.mark.parametrize("solver", ["krylov", "qr"])
@pytest.mark.parametrize("case", HARD_INPUTS)
def test_hard_input_from_a_named_solver(case, solver):
    X, k, _ = solved(case)
    assert_case(case, PCA(k, svd_solver=solver).fit(X), np.asarray)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("solver", ROUTES)
def test_every_solver_gives_the_same_components_and_signs(library, solver, dtype):
    X = (with_deviations(420, np.arange(1, 301) ** -0.5) + 0.3).astype(dtype)
    pca = PCA(6, svd_solver=solver).fit(library.array(X))
    expected = assert_contract(pca, X, host=library.host)
    assert pca.solver_ == solver
    np.testing.assert_allclose(library.host(pca.components_), expected.components[:6], atol=1e-3)
    np.testing.assert_allclose(pca.noise_variance_, expected.variances[6:].mean(), rtol=1e-4)


def random_problem(seed):
    rng = np.random.default_rng(seed)
    rows, width = [(30, 7), (9, 40), (4000, 30), (40, 3000), (450, 260), (240, 500)][seed % 6]
    rank = min(rows, width) if rng.random() < 0.7 else int(rng.integers(1, 7))
    deviations = np.geomspace(1, 10.0 ** -rng.choice([0.3, 1, 3, 8]), rank)
    X = (rng.standard_normal((rows, rank)) * deviations) @ rng.standard_normal((rank, width))
    X = X * 10.0 ** rng.uniform(-1, 1, width) + rng.choice([0, 1, 300]) * rng.standard_normal(width)
    X = X.astype(rng.choice([np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]))
    weights = rng.integers(0, 4, rows) * rng.choice([1, 0.7]) + 0.0 if rng.random() < 0.4 else None
    if weights is not None:
        weights[:5] = 1.5
    options = {
        "n_components": int(rng.integers(1, min(rows // 2, width, 25) + 1)),
        "center": rng.random() < 0.8,
        "standardize": X.itemsize == 8 and rng.random() < 0.5,
        "ddof": int(rng.integers(2)),
        "svd_solver": rng.choice(["auto", "auto", "krylov", "qr"]),
    }
    return X, weights, options


def check_random_problem(seed, convert, host):
    X, weights, options = random_problem(seed)
    pca = PCA(**options).fit(convert(X), sample_weight=weights)
    expected = assert_contract(pca, X, weights, host)
    components = host(pca.components_).astype(np.float64)
    scores = (X.astype(np.float64) - expected.mean) / expected.scale @ components.T
    np.testing.assert_allclose(
        host(pca.transform(convert(X))), scores, rtol=0, atol=1e-5 * np.abs(scores).max()
    )


@pytest.mark.parametrize("seed", range(18))
def test_random_problems_on_every_backend(library, seed):
    check_random_problem(seed, library.array, library.host)


@pytest.mark.parametrize("seed", range(100, 220))
def test_more_random_problems(seed):
    check_random_problem(seed, np.asarray, np.asarray)


def test_a_sampled_guess_does_not_hide_a_rare_column():
    X = with_deviations(70_000, np.r_[30, 20, np.full(38, 1e-3)]).astype(np.float32)
    X = np.column_stack([X, np.zeros(len(X), np.float32)])
    X[31_337, -1] = 21 * np.sqrt(len(X))
    pca = PCA(2, svd_solver="krylov").fit(X)
    assert_contract(pca, X)
    assert pca.solver_ == "krylov"
    assert pca.components_[1, -1] > 0.99


def test_an_inaccurate_solver_moves_to_a_safer_one():
    X = with_deviations(9000, np.logspace(0, -6, 16))
    assert PCA(3, svd_solver="covariance_eigh").fit(X).solver_ == "covariance"
    assert PCA(16, svd_solver="covariance_eigh").fit(X).solver_ == "qr"


def test_tol_and_iterated_power_loosen_the_krylov_solver():
    X = with_deviations(900, np.arange(1, 401) ** -0.25)
    variances = reference(X).variances[:10]

    def error(**options):
        found = PCA(10, svd_solver="randomized", **options).fit(X).explained_variance_
        return np.abs(found / variances - 1).max()

    assert error() < 1e-9 < error(tol=0.05) < 0.05 < error(iterated_power=0)


def test_a_tiny_noise_variance_is_not_lost_beside_large_components(library):
    X = with_deviations(6000, np.r_[3, 2, 1, np.full(29, 1e-4)]).astype(np.float32)
    found = PCA(3).fit(library.array(X)).noise_variance_
    assert found == pytest.approx(reference(X).variances[3:].mean(), rel=1e-3)


@pytest.mark.parametrize("rows", [50, 9000])
def test_scores_under_a_large_mean(library, rows):
    X = (with_deviations(rows, np.linspace(2, 1, 20)) + 1e5).astype(np.float32)
    scores = library.host(PCA(4).fit_transform(library.array(X)))
    expected = reference(X).scores(X, 4)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_scores_of_rows_that_lie_far_outside_the_subspace(library):
    X = with_deviations(9000, np.linspace(2, 1, 20))
    pca = PCA(4).fit(X)
    expected = reference(X)
    far = (X + 1e5 * expected.components[-1]).astype(np.float32)
    scores, wanted = library.host(pca.transform(library.array(far))), expected.scores(far, 4)
    np.testing.assert_allclose(scores, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("dtype", "tail", "mean"),
    [(np.float32, [], 0.04), (np.float64, np.geomspace(2e-3, 1e-3, 99), 0)],
)
def test_krylov_converges_on_components_near_the_rounding_of_the_largest(dtype, tail, mean):
    X = (with_spectrum(120, 2300, np.r_[1, 0.5, 0.1, tail]) + mean).astype(dtype)
    pca = PCA(8, svd_solver="krylov").fit(scipy.sparse.csr_array(X))
    assert pca.solver_ == "krylov"
    assert_contract(pca, X)


def test_the_dropped_variance_of_uncentred_krylov_beside_a_large_mean():
    X = (with_deviations(8000, np.linspace(2, 1, 40)) + 1000).astype(np.float32)
    pca = PCA(1, center=False, svd_solver="krylov").fit(X)
    expected = reference(X, center=False).variances[1:].mean()
    assert pca.noise_variance_ == pytest.approx(expected, rel=1e-4)


def test_scores_that_sum_very_many_equal_terms(library):
    X = np.outer([0.9, -0.7, 0.53], np.ones(300_000)).astype(np.float32)
    if library.name == "simulated-h100":
        X = X[:, :20_000]  # the interpreter is slow
    pca = PCA(1, center=False).fit(X)
    exact = X[:, 0].astype(np.float64) * np.sqrt(X.shape[1])
    for rows in (1, 3):
        scores = library.host(pca.transform(library.array(X[:rows])))[:, 0]
        np.testing.assert_allclose(scores, exact[:rows], rtol=0, atol=1e-5 * exact[0])


def test_the_dropped_variance_of_krylov_where_heavy_rows_move_the_mean():
    X = np.random.default_rng(0).standard_normal((20_000, 128), dtype=np.float32)
    X[::50, 3] += 3e5
    pca = PCA(1, svd_solver="krylov").fit(X)
    assert pca.noise_variance_ == pytest.approx(reference(X).variances[1:].mean(), rel=1e-4)


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_the_scale_of_one_column_with_a_large_mean_among_many(solver):
    X = np.random.default_rng(0).standard_normal((200, 3000), dtype=np.float32)
    X[:, 0] += 100
    pca = PCA(4, standardize=True, svd_solver=solver).fit(X)
    np.testing.assert_allclose(pca.scale_, X.std(axis=0, ddof=1, dtype=np.float64), rtol=1e-5)
