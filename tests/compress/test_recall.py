"""`recall_` is what a search in plain NumPy finds among all the fitted rows, or else None."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from gpupca import Compressor
from gpupca.compress import choice
from gpupca.select import by_recall, recall_curve
from tests.support.search import (
    clustered,
    decaying,
    embeddings,
    neighbours,
    neighbours_by_codes,
    recall,
    recall_of,
)

X, QUERIES = decaying(1500, 40), decaying(500, 40, seed=1)
MANY, ASKING = clustered(30_000, 48), clustered(400, 48, seed=1)


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("gpupca.estimators.sample.MOST_ROWS", 2000)


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
@pytest.mark.parametrize("dtype", ["float16", "int8", "int4", "int2", "binary"])
@pytest.mark.parametrize("rescore", [None, 25])
def test_the_reported_recall_is_that_of_the_codes(metric, dtype, rescore):
    compressor = Compressor(16, dtype=dtype, metric=metric, rescore=rescore)
    compressor.fit(X, queries=QUERIES)
    allowed = 0.02 if dtype == "binary" else 0.003  # Searches break ties between bits differently.
    assert compressor.recall_ == pytest.approx(recall_of(compressor, QUERIES, X), abs=allowed)


@pytest.mark.parametrize("dtype", ["int8", "int2"])
def test_every_library_searches_all_the_rows_that_carry_weight(library, dtype, monkeypatch):
    monkeypatch.setattr("gpupca.estimators.sample.MOST_ROWS", 300)
    rows, weights = np.vstack([X[:900], X[:50] * np.nan]), np.arange(950) < 900
    compressor = Compressor(12, dtype=dtype)
    compressor.fit(library.array(rows), sample_weight=weights, queries=QUERIES[:100])
    assert compressor.recall_ == pytest.approx(
        recall_of(compressor, QUERIES[:100], X[:900]), abs=0.004
    )


@pytest.mark.usefixtures("small_sample")
def test_a_budget_is_spent_on_the_codes_that_are_best_among_all_the_rows():
    chosen, bits = (Compressor(dtype=dtype, max_bytes=6).fit(MANY) for dtype in (None, "binary"))
    found, by_bits = (recall_of(each, ASKING, MANY) for each in (chosen, bits))
    assert (chosen.dtype_, found > by_bits + 0.05) == ("int8", True)
    assert (chosen.recall_, bits.recall_) == pytest.approx((found, by_bits), abs=0.03)
    assert Compressor(dtype="binary").fit(MANY[:2000]).recall_ > by_bits + 0.2


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize(("target", "metric"), [(0.5, "cosine"), (0.8, "euclidean"), (0.8, "dot")])
def test_a_target_holds_among_far_more_rows_than_the_sample(target, metric):
    compressor = Compressor(recall=target, metric=metric).fit(np.split(MANY, 3))
    found = recall_of(compressor, ASKING, MANY)
    assert target <= found < target + 0.08
    assert compressor.recall_ == pytest.approx(found, abs=0.03)


def test_select_checks_its_choice_against_all_the_rows():
    k = by_recall(MANY, 0.8, center=False, max_rows=2000)
    found = recall_of(Compressor(k).fit(MANY), ASKING, MANY)
    assert 0.79 < found < 0.84
    curve = recall_curve(MANY, [k], center=False, max_rows=2000)
    assert curve.values[0] == pytest.approx(found, abs=0.03)


class ReadOnce:
    """It is no iterator, but gives its batches only once."""

    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        yield from self.batches


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("once", [iter, ReadOnce])
def test_rows_that_cannot_be_read_again_give_no_figure_and_meet_no_target(once):
    batches = np.split(MANY[:6000], 3)
    assert Compressor(max_bytes=12).fit(once(batches)).recall_ is None
    for call in Compressor(recall=0.8).fit, lambda rows: by_recall(rows, 0.5, max_rows=2000):
        with pytest.raises(ValueError, match=r"all 6,000 rows.*can be read again"):
            call(once(batches))
    assert Compressor(recall=0.8).fit(once(batches[:1])).recall_ >= 0.8  # The sample has them all.


@pytest.mark.parametrize("jitter", [0, 5e-7])
def test_copies_of_a_query_are_not_its_neighbours(jitter):
    distinct, random = decaying(600, 24), np.random.default_rng(0)
    rows = np.repeat(distinct, 12, axis=0) * (1 + jitter * random.normal(size=(7200, 24)))
    rows, queries = rows.astype(np.float32), decaying(1000, 24, seed=1)
    true = neighbours(queries, distinct, count=1)  # All 10 neighbours are copies of this row.
    compressor = Compressor(recall=0.9).fit(rows)
    assert recall(neighbours_by_codes(compressor, queries, distinct, 1), true) > 0.88
    reduced = Compressor(by_recall(rows, 0.9, center=False)).fit(rows)
    assert recall(neighbours_by_codes(reduced, queries, distinct, 1), true) > 0.83


@pytest.mark.parametrize(
    ("sampled", "metric"), [(3000, "cosine"), (3000, "euclidean"), (2800, "cosine")]
)
def test_queries_that_the_pca_saw_do_not_flatter_a_flat_spectrum(sampled, metric, monkeypatch):
    monkeypatch.setattr("gpupca.estimators.sample.MOST_ROWS", sampled)
    rows, queries = np.split(np.random.default_rng(0).normal(size=(3600, 256)), [3000])
    compressor = Compressor(128, metric=metric).fit(rows)
    assert compressor.recall_ == pytest.approx(recall_of(compressor, queries, rows), abs=0.03)


def test_a_fit_of_few_rows_gives_no_figure():
    rows = embeddings()[0]
    for count, size in (150, 16), (300, 128):
        assert Compressor(size, dtype="int8").fit(rows[:count]).recall_ is None
        with pytest.raises(ValueError, match=r"too few to measure|measure up to k=60"):
            Compressor(recall=0.9).fit(rows[:count])
        with pytest.raises(ValueError, match="too few to measure"):
            recall_curve(rows[:count], [size])


@pytest.mark.parametrize("dtype", ["float32", "int8", "int4", "int2", "binary"])
def test_zero_rows_are_never_neighbours(dtype):
    rows, queries = embeddings()
    compressor = Compressor(96, dtype=dtype).fit(padded := np.vstack([rows[:10] * 0, rows]))
    assert np.mean(neighbours_by_codes(compressor, queries, padded) < 10) < 0.002


@pytest.mark.parametrize(
    ("metric", "change"),
    [
        ("cosine", lambda rows: rows + np.float32(1000)),
        ("euclidean", lambda rows: rows + np.float32(1e4)),
        ("euclidean", lambda rows: rows + np.float32(1000) * np.sign(rows[:, :1])),
        ("euclidean", lambda rows: rows * np.float32(1e-25)),
        ("dot", lambda rows: rows.astype(float) * 1e120),
    ],
)
def test_the_figure_holds_where_float32_products_would_blur_the_distances(metric, change):
    rows, queries = change(X), change(QUERIES)
    compressor = Compressor(20, dtype="int8", metric=metric).fit(rows)
    assert compressor.recall_ == pytest.approx(recall_of(compressor, queries, rows), abs=0.03)


def test_wide_rows_need_no_square_matrix():
    random = np.random.default_rng(0)
    rows = clustered(400, 30) @ random.normal(size=(30, 60_000)).astype(np.float32)
    compressor = Compressor(12, dtype="int8").fit(rows[:300])
    true = neighbours(*np.split(rows / np.linalg.norm(rows, axis=1)[:, None], [300])[::-1], "dot")
    found = recall(neighbours_by_codes(compressor, rows[300:], rows[:300]), true)
    assert compressor.recall_ == pytest.approx(found, abs=0.03)


def test_wide_sparse_rows_stay_sparse(monkeypatch):
    monkeypatch.setattr("gpupca.estimators.sample.MOST_ENTRIES", 2**20)
    dense = np.maximum(clustered(3200, 60), 0)
    spread = scipy.sparse.eye_array(60, 30_000, dtype=np.float32)
    rows, queries = (scipy.sparse.csr_array(part) @ spread for part in np.split(dense, [3100]))
    tracemalloc.start()
    compressor = Compressor(20, dtype="int8").fit(rows, queries=queries)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3100 * 30_000 * 4 / 2
    true = neighbours(dense[3100:], dense[:3100])
    found = recall(neighbours_by_codes(compressor, queries, rows), true)
    assert compressor.recall_ == pytest.approx(found, abs=0.005)


def test_wide_batches_that_take_several_passes_are_all_sampled_and_fitted(monkeypatch):
    monkeypatch.setattr("gpupca.solvers.plan.one_pass_refusal", lambda *_: ValueError())
    found = Compressor(8, dtype="int8").fit(np.split(X, 3), queries=QUERIES)
    assert (found.pca_.solver_, found.pca_.n_samples_) == ("krylov", len(X))
    assert found.recall_ == pytest.approx(recall_of(found, QUERIES, X), abs=0.003)


def test_a_target_takes_a_few_times_the_memory_of_the_sample():
    rows = np.random.default_rng(0).normal(size=(6000, 512)).astype(np.float32)
    rows *= np.arange(1, 513) ** -0.7
    tracemalloc.start()
    Compressor(recall=0.9).fit(rows, queries=rows[:200] + rows[200:400])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * rows.nbytes


def test_itq_takes_fewer_steps_for_many_bits(monkeypatch):
    taken, itq = [], choice.itq
    monkeypatch.setattr(choice, "_FULL_ITQ_BITS", 20)
    monkeypatch.setattr(choice, "itq", lambda *a, steps: taken.append(steps) or itq(*a, 0, steps))
    Compressor(40, dtype="binary").fit(X)
    assert sum(taken) == 3  # an eighth of 25
