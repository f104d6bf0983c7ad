"""What a compressor chooses for a target or a budget, against a search in plain NumPy."""

import numpy as np
import pytest

import gpupca
from gpupca import Compressor
from gpupca.select import by_recall, recall_curve
from tests.support.search import decaying, embeddings, nearly_parallel, recall_of

X, QUERIES = decaying(1500, 40), decaying(500, 40, seed=1)
EVERY = ["binary", "int2", "int4", "int8", "float16", "float32"]


@pytest.mark.parametrize("target", [0.3, 0.9, 0.995])
def test_a_target_holds_for_new_queries_in_few_bytes(target):
    compressor = Compressor(recall=target).fit(X)
    assert compressor.recall_ >= target
    assert recall_of(compressor, QUERIES, X) >= target - 0.005
    assert Compressor(max_bytes=compressor.bytes_per_row_ * 2 // 3).fit(X).recall_ < target


def test_real_embeddings_reach_their_recall_in_a_tenth_of_the_bytes():
    rows, queries = embeddings()
    compressor = Compressor(recall=0.9).fit(rows)
    assert compressor.dtype_ == "int8"
    assert compressor.bytes_per_row_ <= 176
    assert recall_of(compressor, queries, rows) >= 0.89


@pytest.mark.parametrize(
    ("size", "dtype", "least"), [(32, "int2", 0.79), (48, "int2", 0.84), (96, "int4", 0.92)]
)
def test_few_bits_keep_more_in_the_same_bytes(size, dtype, least):
    rows, queries = embeddings()
    chosen = Compressor(dtype=EVERY[1:], max_bytes=size).fit(rows)
    assert (chosen.dtype_, chosen.bytes_per_row_) == (dtype, size)
    assert recall_of(chosen, queries, rows) >= least - 0.015


def test_few_bits_reach_a_target_in_fewer_bytes_only_where_they_are_allowed():
    rows, queries = embeddings()
    chosen = Compressor(dtype=EVERY, recall=0.9).fit(rows)
    assert (chosen.dtype_, chosen.bytes_per_row_ <= 96) == ("int4", True)
    assert recall_of(chosen, queries, rows) >= 0.9
    assert Compressor(max_bytes=6).fit(X).dtype_ in ("binary", "int8")


def test_rescoring_lets_bits_reach_a_target():
    rows, queries = embeddings()
    chosen = Compressor(recall=0.9, rescore=40).fit(rows)
    assert (chosen.dtype_, chosen.bytes_per_row_ <= 32) == ("binary", True)
    assert recall_of(chosen, queries, rows) >= 0.9


def test_nearly_parallel_rows_take_the_better_distance():
    rows, queries = np.split(nearly_parallel(2500, 96), [2000])
    by_dot = Compressor(32, dtype="int8", metric="dot").fit(rows)
    longer = rows * np.random.default_rng(0).uniform(0.1, 10, (2000, 1)).astype(np.float32)
    chosen = Compressor(32, dtype="int8").fit(longer)
    assert chosen.distance_ == "dot"
    assert recall_of(chosen, queries, longer) > recall_of(by_dot, queries, rows) - 0.01
    assert Compressor(32, dtype="int8").fit(X).distance_ == "euclidean"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": ["int4", "int3"], "max_bytes": 8}, "one or more of binary, int2"),
        ({"dtype": [], "max_bytes": 8}, "one or more of"),
        ({"dtype": ["int4", "int8"]}, "needs recall or max_bytes"),
        ({"rescore": 9}, "'rescore' parameter"),
    ],
)
def test_parameters_that_settle_nothing_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Compressor(**options).fit(X)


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


def test_the_summary_gives_the_rescoring_that_was_measured(tmp_path):
    rows = np.random.default_rng(0).standard_normal((400, 16))
    compressor = Compressor(8, dtype="int8", rescore=20).fit(rows).set_params(rescore=100)
    compressor.save(tmp_path / "m.safetensors")
    for each in compressor, gpupca.load(tmp_path / "m.safetensors"):
        assert each.summary().endswith("after rescoring 20")
