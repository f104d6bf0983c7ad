"""Which arithmetic a fit takes, that it wastes no pass, and what the model says of that."""

import pickle
from importlib.resources import files

import numpy as np
import pytest

import gpupca
from gpupca import PCA, ClassicalMDS, IncrementalPCA, KernelPCA, Whitening
from gpupca.passes.blocks import Passes
from tests.support.libraries import ignore_launches
from tests.support.reference import assert_contract, with_deviations

X = (with_deviations(6000, np.arange(1, 97) ** -0.5) + 0.1).astype(np.float32)
STATES = X.copy()
STATES[::24, 17] += 2500


@pytest.fixture(autouse=True)
def priced_as_large_input(monkeypatch):
    ignore_launches(monkeypatch)


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_heavy_rows_go_apart_and_the_rest_stay_in_low_precision(library, solver, is_masked):
    values = STATES.reshape(250, 24, 96).copy()
    mask = np.arange(24) < np.arange(250)[:, None] % 12 + 12 if is_masked else None
    if is_masked:
        values[~mask] = np.nan
    weights = None if mask is None else library.array(mask)
    pca = PCA(16, svd_solver=solver).fit(library.array(values), sample_weight=weights)
    assert_contract(pca, values, mask, library.host)
    (attempt,) = pca.attempts_
    assert attempt.route == solver
    assert attempt.arithmetic != "float64"
    assert 250 <= attempt.heavy_rows < 1000


def test_heavy_rows_of_a_table_and_of_a_strided_array():
    pandas = pytest.importorskip("pandas")
    strided = np.concatenate([STATES.reshape(250, 24, 96)] * 2, axis=1)[:, :24]
    for data in (pandas.DataFrame(STATES), strided):
        pca = PCA(16).fit(data)
        assert pca.attempts_[0].heavy_rows
        assert_contract(pca, STATES)


def test_a_heavy_row_that_the_sample_missed_is_found_by_the_estimate(library):
    values = X.copy()
    values[3001] += 3000
    pca = PCA(16).fit(library.array(values))
    assert_contract(pca, values, host=library.host)
    assert [bool(attempt.failure) for attempt in pca.attempts_] == [True, False]
    assert pca.arithmetic_ in ("float64", "int8 digits")
    assert pca.n_passes_ == 2
    assert "Fell back: " in pca.explain().splitlines()[0]


def test_columns_whose_squares_vanish_do_not_cost_real_embeddings_a_pass():
    embeddings = np.load(next(files("gpupca").rglob("*.npy"))).astype(np.float32)
    embeddings[:, [127, 223]] = 1e-32 * embeddings[:, :2]  # as all-MiniLM-L6-v2 gives them
    pca = PCA(128).fit(embeddings)
    assert pca.explain() == "covariance, float32, 1 pass"
    assert_contract(pca, embeddings)


def test_a_vanishing_column_that_is_kept_is_not_erased():
    values = np.zeros((8000, 20), np.float32)
    values[:, :3] = with_deviations(8000, [3, 2, 1])
    values[:, 3] = 1e-30 * np.random.default_rng(1).standard_normal(8000)
    assert PCA(4).fit(values).singular_values_[3] > 0


@pytest.mark.parametrize(
    ("deviations", "k"),
    [
        (np.r_[1e4, np.ones(39)], 8),
        (np.geomspace(1, 1e-6, 40), 20),
        (np.r_[np.ones(39), 1e-4], None),
    ],
)
def test_no_low_precision_pass_is_spent_where_the_sample_shows_that_it_would_fail(deviations, k):
    values = with_deviations(6000, deviations).astype(np.float32)
    pca = PCA(k).fit(values)
    assert pca.explain() == "covariance, float64, 1 pass"
    assert_contract(pca, values)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_bad_weights_on_a_device_are_refused_by_their_place(library, bad):
    weights = np.ones(6000, np.float32)
    weights[4321] = bad
    for fit in (PCA(2).fit, IncrementalPCA(2).partial_fit, PCA(2).fit(X).score):
        with pytest.raises(ValueError, match=f"sample_weight is {bad} at row 4321"):
            fit(library.array(X), sample_weight=library.array(weights))
    with pytest.raises(ValueError, match="every sample weight is zero"):
        PCA(2).fit(library.array(X), sample_weight=library.array(np.zeros(6000, np.float32)))


def test_a_stream_keeps_its_own_copy_of_the_weights(library):
    weights = library.array(np.ones(50, np.float32))
    pca = IncrementalPCA(2).partial_fit(library.array(X[:50]), sample_weight=weights)
    if library.is_mutable:
        weights[:25] = 0
    assert_contract(pickle.loads(pickle.dumps(pca)), X[:50], host=library.host)


@pytest.mark.parametrize(
    ("model", "data", "told"),
    [
        (PCA(4), X.T, "gram, float32, 3 passes"),
        (PCA(4, svd_solver="qr"), X, "qr, float64, 1 pass"),
        (IncrementalPCA(4), X, "covariance, float64, 1 pass"),
        (Whitening(), X[:200], "covariance, float64, 1 pass"),
        (ClassicalMDS(2), X, "covariance, float32, 1 pass"),
        (ClassicalMDS(2, metric="cityblock"), X[:50], "dense, float64, 1 pass"),
        (KernelPCA(2, kernel="rbf"), X[:50], "dense, float64, 1 pass"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not Euclidean")
def test_each_model_explains_itself_also_when_saved(model, data, told, tmp_path):
    model.fit(data).save(tmp_path / "model.safetensors")
    assert model.explain() == gpupca.load(tmp_path / "model.safetensors").explain() == told


def test_the_krylov_solver_counts_its_passes(monkeypatch):
    calls, product = [], Passes.scatter_product
    monkeypatch.setattr(Passes, "scatter_product", lambda *a: calls.append(1) or product(*a))
    assert PCA(4, svd_solver="krylov").fit(X).n_passes_ == 1 + len(calls) > 3


@pytest.mark.parametrize(
    ("deviations", "cause"),
    [(np.geomspace(1, 1e-7, 96), "estimated rounding error.*fewer"), ([1e170] * 96, "toward 1")],
)
def test_a_fit_that_needs_qr_without_its_memory_names_the_cause(monkeypatch, deviations, cause):
    monkeypatch.setattr("gpupca.solvers.plan.solver_fits", lambda _, solver, *__: solver != "qr")
    with pytest.raises(ValueError, match=cause):
        PCA(90).fit(with_deviations(2000, np.asarray(deviations)))
