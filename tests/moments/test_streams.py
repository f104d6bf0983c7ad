"""Streams and merges give the answer of one full fit."""

import pickle
from functools import reduce

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from gpupca import PCA, IncrementalPCA, load
from gpupca.backends import Backend
from gpupca.solvers import stream as streamed
from tests.support.hard_inputs import HARD_INPUTS, seconds_since_1970
from tests.support.reference import assert_contract, with_deviations

NARROW_ENOUGH = [case for case in HARD_INPUTS if not case.__name__.startswith("wide")]


def ragged(X, seed=0, pieces=30):
    """Batches of any sizes, with an empty one and single rows among them."""
    cuts = np.random.default_rng(seed).integers(0, len(X), pieces)
    return np.split(X, np.sort(np.r_[0, 1, 2, cuts]))


@pytest.mark.parametrize("case", NARROW_ENOUGH)
def test_hard_inputs_in_batches_and_in_a_tree_of_merges(case):
    X, k = case()
    assert_contract(PCA(k).fit(iter(ragged(X))), X)
    rng = np.random.default_rng(1)
    models = [IncrementalPCA(k).partial_fit(batch) for batch in ragged(X, pieces=8)]
    while len(models) > 1:
        first, second = (models.pop(rng.integers(len(models))) for _ in range(2))
        models.append(first.merge(second))
    assert_contract(models[0], X)
    assert models[0].n_samples_seen_ == len(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"center": False}, {"standardize": True, "ddof": 0}])
def test_weighted_batches_on_every_backend(library, dtype, options):
    X = (with_deviations(5000, np.linspace(3, 1, 12)) + 200).astype(dtype)
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    spoilt = np.where(weights[:, None] > 0, X, np.nan)
    pca = IncrementalPCA(5, **options)
    for batch, weight in zip(ragged(spoilt, pieces=6), ragged(weights, pieces=6), strict=True):
        pca.partial_fit(library.array(batch), sample_weight=weight)
    assert_contract(pca, X, weights, library.host)
    assert library.owns(pca.components_)
    assert_allclose(library.host(pca.var_), np.repeat(X, weights, 0).var(0, "f8"), rtol=1e-6)
    assert_contract(pickle.loads(pickle.dumps(pca)), X, weights, library.host)


def test_one_row_at_a_time_from_a_reused_buffer():
    X = seconds_since_1970()[0][:2500]
    pca, buffer = IncrementalPCA(), np.empty((1, X.shape[1]))
    for row in X:
        buffer[:] = row
        pca.partial_fit(buffer)
    assert_contract(pca, X)


def test_one_far_row_first_does_not_spoil_the_rest():
    X = with_deviations(200_000, [1, 0.5, 1e-3]).astype(np.float32)
    X[0] = 1e7
    models = (IncrementalPCA().partial_fit(batch) for batch in [X[:1], *np.array_split(X[1:], 50)])
    assert_contract(reduce(IncrementalPCA.merge, models), X)


def test_a_last_batch_with_fewer_rows_than_components():
    X = np.random.default_rng(0).standard_normal((101, 4))
    pca = IncrementalPCA(2).fit(np.split(X, range(10, 101, 10)))
    assert pca.n_samples_seen_ == 101
    assert_contract(pca, X)


def test_batches_of_mixed_dtypes_and_containers():
    X = with_deviations(6000, np.linspace(3, 1, 12)).astype(np.float32)
    a, b, c, d = np.split(X, [2000, 4000, 4010])
    batches = [a.astype(np.float64), scipy.sparse.csr_array(b), c.reshape(2, 5, 12), (d, "labels")]
    assert_contract(PCA(4).fit(batches), X)


def test_few_wide_rows_in_batches_take_the_gram_solver():
    X = (np.random.default_rng(0).standard_normal((60, 4000)) + 300).astype(np.float32)
    for pca in [PCA(5).fit(iter(np.split(X, 6))), IncrementalPCA(5).fit(X)]:
        assert pca.solver_ == "gram"
        assert_contract(pca, X)
        assert len(pickle.dumps(pca)) < 4 * X.nbytes


def test_a_collinear_column_is_noise_in_a_long_stream():
    X = with_deviations(300_000, [3, 2, 1]) + 10
    X = np.column_stack([X, X.sum(axis=1)])
    assert PCA().fit(iter(np.array_split(X, 280))).rank_ == 3


def test_it_solves_only_when_a_result_is_read(monkeypatch):
    solves, solve = [], streamed.solve_r_factor
    monkeypatch.setattr(streamed, "solve_r_factor", lambda *a: solves.append(a) or solve(*a))
    X, pca = with_deviations(4000, [3, 2, 1]), IncrementalPCA(2)
    for batch in np.split(X, 4):
        pca.partial_fit(batch).merge(IncrementalPCA())
    assert (len(solves), pca.n_samples_seen_) == (0, 4000)
    assert_contract(pca, X)
    assert len(solves) == 1


class TestTooWideForOnePass:
    X = (np.random.default_rng(0).standard_normal((600, 1500)) / np.arange(1, 1501) + 9).astype(
        "f4"
    )

    @pytest.fixture(autouse=True)
    def little_memory(self, monkeypatch):
        monkeypatch.setattr(Backend, "free_memory", lambda _: 2**26)

    @pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
    def test_batches_that_can_be_read_again_take_the_krylov_solver(self, container):
        pca = PCA(3).fit([container(batch) for batch in ragged(self.X, pieces=3)])
        assert pca.solver_ == "krylov"
        assert_contract(pca, self.X)

    def test_few_rows_are_held(self):
        few = self.X[:100]
        for pca in [PCA(0.9).fit(np.split(few, 2)), IncrementalPCA(3).fit(few)]:
            assert pca.solver_ == "gram"
            assert_contract(pca, few)

    def test_a_generator_is_refused_at_its_first_batch(self):
        batches = iter(np.split(self.X, 6))
        with pytest.raises(ValueError, match=r"GB .* read again"):
            PCA(3).fit(batches)
        assert len(list(batches)) == 5

    def test_batches_that_change_between_passes_are_refused(self):
        batches = iter(np.split(self.X, 6))

        class Once:
            def __iter__(self):
                yield from batches

        with pytest.raises(ValueError, match="stay the same"):
            PCA(3).fit(Once())


@pytest.mark.parametrize(
    "container", [list, tuple, iter, lambda batches: [(batch, "labels") for batch in batches]]
)
def test_partial_fit_takes_an_iterable_of_batches(container):
    X = with_deviations(4000, [3, 2, 1])
    pca = IncrementalPCA(2).partial_fit(container(ragged(X[:1500])))
    assert_contract(pca.partial_fit(container(ragged(X[1500:]))), X)
    assert pca.n_samples_seen_ == len(X)


def test_partial_fit_adds_all_of_its_batches_or_none():
    X = with_deviations(4000, [3, 2, 1])
    pca = IncrementalPCA(2).partial_fit(X)
    for given, message in [
        ([X, X, X * np.nan], "batch 2 contains NaN"),
        (iter([X[:, :2]]), "has 2 features"),
        (iter([]), "no batches"),
        ((X, X + 1), r"two batches, or data and its targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            pca.partial_fit(given)
    assert pca.n_samples_seen_ == len(X)
    assert_contract(pca, X)


def test_to_pca_keeps_the_fit_and_drops_the_stream(library, tmp_path):
    X = (with_deviations(1500, np.geomspace(3, 0.1, 200)) + 9).astype(np.float32)
    stream = IncrementalPCA(4, whiten=True, ddof=0).partial_fit(library.array(X))
    pca, scores = stream.to_pca(), library.host(stream.transform(library.array(X)))
    stream.partial_fit(library.array(X[:9] * 5))
    assert type(pca) is PCA
    assert pca.get_params() == PCA(4, whiten=True, ddof=0).get_params()
    assert library.owns(pca.components_)
    assert_contract(pca, X, None, library.host)
    pca.save(path := tmp_path / "pca.safetensors")
    assert_allclose(load(path).transform(X), scores, atol=1e-5 * np.abs(scores).max())
    assert max(path.stat().st_size, len(pickle.dumps(pca))) < 200 * 200 * 8 / 10


def test_to_pca_keeps_the_names_and_the_kind_of_output():
    table = pd.DataFrame(with_deviations(50, [3, 2, 1]), columns=list("abc"))
    stream = IncrementalPCA(2).set_output(transform="pandas")
    with pytest.raises(NotFittedError):
        stream.to_pca()
    pca = stream.partial_fit(table).to_pca()
    assert list(pca.feature_names_in_) == list("abc")
    assert list(pca.transform(table).columns) == ["pca0", "pca1"]


def test_a_parameter_that_changes_between_batches_is_checked_again():
    X = with_deviations(40, [3, 2, 1])
    pca = IncrementalPCA(1).partial_fit(X[:20])
    with pytest.raises(TypeError, match="not a count"):
        pca.set_params(n_components=True).partial_fit(X[20:])
    assert_contract(pca.set_params(n_components=2, standardize=True).partial_fit(X[20:]), X)
    assert pca.n_components_ == 2
