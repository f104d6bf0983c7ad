"""Batches and Dask chunks take the same plan and the same fallbacks as an array."""

import numpy as np
import pytest
import scipy.sparse

from gpupca import PCA
from gpupca.io.shard import Batch
from gpupca.solvers import stream
from tests.support.libraries import ignore_launches
from tests.support.reference import assert_contract, with_deviations

X = (with_deviations(12_000, np.arange(1, 97) ** -0.5) + 0.1).astype(np.float32)


@pytest.fixture(autouse=True)
def priced_as_large_input(monkeypatch):
    ignore_launches(monkeypatch)


@pytest.fixture(params=["list", "dask"])
def in_parts(request):
    if request.param == "list":
        return lambda values: np.split(values, 4)
    return lambda values: pytest.importorskip("dask.array").from_array(values, (3000, -1))


@pytest.mark.parametrize("options", [{}, {"center": False}, {"standardize": True}])
@pytest.mark.parametrize("drift", [0, 1])
def test_stored_parts_are_multiplied_in_float32(in_parts, options, drift):
    values = X + np.float32(drift) * np.repeat(np.arange(4, dtype=np.float32) / 8, 3000)[:, None]
    pca = PCA(16, **options).fit(in_parts(values))
    assert pca.explain() == "covariance, float32, 1 pass"
    assert_contract(pca, values)


def test_what_the_samples_missed_costs_a_second_pass(in_parts):
    values = X.copy()
    values[7001] += 3000
    pca = PCA(16).fit(in_parts(values))
    assert [attempt.arithmetic for attempt in pca.attempts_] == ["float32", "float64"]
    assert_contract(pca, values)


def test_a_part_whose_squares_overflow_is_multiplied_in_float64(in_parts):
    values = X * np.float32(1e18)
    pca = PCA(16).fit(in_parts(values))
    assert pca.explain() == "covariance, float64, 1 pass"
    assert_contract(pca, values)


def test_a_source_that_may_compute_its_batches_is_read_once():
    class Loader:
        readings = 0

        def __iter__(self):
            self.readings += 1
            return iter(np.split(X, 4))

    pca = PCA(16).fit(loader := Loader())
    assert (pca.arithmetic_, loader.readings) == ("float64", 1)


def test_batches_are_computed_under_the_callers_autocast():
    torch = pytest.importorskip("torch")

    def batches():
        for batch in torch.from_numpy(X).split(3000):
            assert torch.is_autocast_enabled("cpu")
            yield batch

    with torch.autocast("cpu"):
        assert_contract(PCA(4).fit(batches()), X)


@pytest.mark.parametrize("options", [{}, {"center": False}, {"standardize": True}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_sparse_rows_iterate_on_their_shorter_side(options, dtype):
    rng = np.random.default_rng(0)
    dense = rng.random((400, 3000)) * (rng.random((400, 3000)) < 3 / np.arange(1, 3001) ** 0.8)
    dense[:, 5] += 50
    dense, weights = dense.astype(dtype), rng.integers(0, 3, 400)
    pca = PCA(12, svd_solver="krylov", **options)
    pca.fit(scipy.sparse.csr_array(dense), sample_weight=weights)
    assert pca.solver_ == "krylov"
    assert_contract(pca, dense, weights)


def test_buffered_batches_are_planned_by_their_largest_weight(monkeypatch):
    largest, steps = [], stream.steps_by_solver

    def watched(matrix, options):
        largest.append(matrix.checked_weights().most)
        return steps(matrix, options)

    class Weighted(list):
        is_weighted = True

        def batches(self):
            return (Batch(values, {}, np.full(len(values), 4.0)) for values in self)

    monkeypatch.setattr(stream, "steps_by_solver", watched)
    assert_contract(PCA(16).fit(Weighted(np.split(X, 24))), X, np.full(len(X), 4.0))
    assert set(largest) == {4.0}
