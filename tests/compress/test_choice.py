"""The recall that a compressor reports and chooses by, against a search in plain NumPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpupca import Compressor
from gpupca.compress import trials
from gpupca.data.inputs import as_matrix
from gpupca.estimators.sample import Sample
from gpupca.select import by_recall, recall_curve
from gpupca.select.rivals import RIVALS, rivals
from tests.support.search import decaying, embeddings, neighbours, neighbours_by_codes, recall_of

X, QUERIES = decaying(1500, 40), decaying(500, 40, seed=1)


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
@pytest.mark.parametrize("dtype", ["float16", "int8", "binary"])
def test_the_reported_recall_is_that_of_the_codes(metric, dtype):
    compressor = Compressor(16, dtype=dtype, metric=metric).fit(X, queries=QUERIES)
    allowed = 0.02 if dtype == "binary" else 0.003  # Searches break ties between bits differently.
    assert compressor.recall_ == pytest.approx(recall_of(compressor, QUERIES, X), abs=allowed)


def test_rows_that_itq_has_fitted_do_not_flatter_a_large_index(monkeypatch):
    rows, queries = embeddings()
    monkeypatch.setattr(trials, "LEARNED_ROWS", 500)
    apart = Compressor(128, dtype="binary").fit(rows, queries=queries).recall_
    monkeypatch.setattr(trials, "LEARNED_ROWS", 1000)
    assert apart < Compressor(128, dtype="binary").fit(rows[:500], queries=queries).recall_ - 0.02


@pytest.mark.parametrize("target", [0.3, 0.9, 0.995])
def test_a_target_holds_for_new_queries_in_few_bytes(target):
    compressor = Compressor(recall=target).fit(X)
    assert compressor.recall_ >= target
    assert recall_of(compressor, QUERIES, X) >= target - 0.005
    assert Compressor(max_bytes=compressor.bytes_per_row_ * 2 // 3).fit(X).recall_ < target


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
def test_a_target_holds_among_far_more_rows_than_the_sample(metric, monkeypatch):
    monkeypatch.setattr("gpupca.data.reservoir.MOST_ROWS", 400)
    rows = decaying(20_000, 40)
    compressor = Compressor(recall=0.8, dtype="float32", metric=metric).fit(rows)
    assert 0.79 < recall_of(compressor, QUERIES[:300], rows) < compressor.recall_ + 0.04
    once = Compressor(recall=0.8, dtype="float32", metric=metric).fit(iter([rows]))
    assert once.n_components_ < compressor.n_components_


def test_many_copies_of_each_row_do_not_hide_the_other_rivals(monkeypatch):
    monkeypatch.setattr("gpupca.data.reservoir.MOST_ROWS", 1000)
    rows, queries = decaying(1000, 24), decaying(500, 24, seed=1)
    compressor = Compressor(recall=0.85, dtype="float32").fit(np.tile(rows, (60, 1)))
    # A query's 10 neighbours are all copies of its nearest row.
    true = neighbours(queries, rows)[:, 0]
    assert np.mean(neighbours_by_codes(compressor, queries, rows)[:, 0] == true) > 0.8


def test_a_source_that_gives_its_rows_once_is_measured_as_a_generator_is(monkeypatch):
    monkeypatch.setattr("gpupca.data.reservoir.MOST_ROWS", 400)
    batches = iter(np.split(X, 3))

    class Loader:
        def __iter__(self):
            yield from batches

    found = Compressor(recall=0.8, dtype="float32").fit(Loader())
    expected = Compressor(recall=0.8, dtype="float32").fit(iter(np.split(X, 3)))
    assert (found.n_components_, found.recall_) == (expected.n_components_, expected.recall_)


def test_rivals_are_each_query_s_nearest_rows_that_count(library):
    rows, weights = np.vstack([X, X[:5], X[:5] * np.nan]), np.arange(1510) < 1505
    queries = Sample.of(library.array(X[:5]))
    parts = (as_matrix(library.array(rows[s]), weights[s]) for s in np.split(np.arange(1510), 10))
    found = rivals(parts, "euclidean", queries, neighbors=10, drops_copies=True).rows
    nearest = np.argsort(cdist(X[:5], X[5:]), axis=1)[:, :RIVALS]
    assert np.array_equal(queries.backend.to_host(found), X[5:][np.unique(nearest)])


def test_real_embeddings_reach_their_recall_in_a_tenth_of_the_bytes():
    rows, queries = embeddings()
    compressor = Compressor(recall=0.9).fit(rows)
    assert compressor.dtype_ == "int8"
    assert compressor.bytes_per_row_ <= 176
    assert recall_of(compressor, queries, rows) >= 0.89


def test_a_budget_takes_the_best_codes_within_it():
    rows, queries = embeddings()
    chosen = Compressor(max_bytes=16).fit(rows)
    assert (chosen.dtype_, chosen.n_components_) == ("binary", 128)
    other = Compressor(dtype="int8", max_bytes=16).fit(rows)
    assert other.n_components_ == 16
    assert recall_of(chosen, queries, rows) > recall_of(other, queries, rows)


def test_what_is_given_is_kept():
    assert Compressor(30, recall=0.9).fit(X).n_components_ == 30
    assert Compressor(dtype="float16", recall=0.9).fit(X).dtype_ == "float16"
    assert Compressor(20, max_bytes=39).fit(X).dtype_ == "int8"
    plain = Compressor().fit(X)
    assert (plain.n_components_, plain.dtype_, plain.recall_) == (40, "float32", 1)


def test_a_target_out_of_reach_is_refused_with_the_best_that_can_be():
    best = Compressor(max_bytes=8).fit(X)
    with pytest.raises(ValueError, match=f"best is {best.recall_:.3f}, from 8 int8 .* 8 bytes"):
        Compressor(max_bytes=8, recall=0.9).fit(X)
    assert Compressor(max_bytes=8, recall=best.recall_).fit(X).bytes_per_row_ == 8


def test_an_impossible_size_is_refused_before_the_rows_are_read():
    batches = iter([X, X])
    with pytest.raises(ValueError, match="8 int8 components take 8 bytes"):
        Compressor(8, dtype="int8", max_bytes=7).fit(batches)
    assert len(list(batches)) == 1


def test_queries_unlike_the_rows_need_more_components():
    spread = np.random.default_rng(0).normal(size=(200, 40)) / 4 + QUERIES[:200]
    assert by_recall(X, 0.8, queries=spread, center=False) > by_recall(X, 0.8, center=False)
    assert recall_curve(X, [40], queries=spread, center=False).values == [1]
    assert recall_of(Compressor(recall=0.8).fit(X, queries=spread), spread, X) >= 0.8
    for bad, cause in (QUERIES[:, 1:], "queries has 39 features"), (QUERIES * np.nan, "queries"):
        with pytest.raises(ValueError, match=cause):
            Compressor(4).fit(X, queries=bad)


def test_copies_of_the_queries_do_not_flatter_the_recall():
    repeated = np.repeat(X[:300], 12, axis=0)
    assert Compressor(8, dtype="binary").fit(repeated).recall_ < 0.5
    assert recall_curve(repeated, [3], center=False).values[0] < 0.5
