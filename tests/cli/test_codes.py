"""Codes, rotations, updates and comparisons from the command line."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca import PCA, Compressor, IncrementalPCA
from tests.cli.data import X
from tests.support.reference import assert_contract
from tests.support.search import decaying, recall_of

QUERIES = decaying(200, 24, seed=1)


@pytest.mark.parametrize("dtype", ["int8", "binary"])
def test_reduce_writes_the_codes_of_its_model(run, shards, either_way, dtype):
    out = run(f"reduce old new -k 12 --dtype {dtype} -o codes.npy --model m").out
    model, codes = gpupca.load("m"), np.load("codes.npy")
    assert codes.dtype == {"int8": np.int8, "binary": np.uint8}[dtype]
    assert np.mean(codes != model.transform(X)) < 0.002
    assert f"in {codes[0].nbytes} bytes a row" in out
    assert f"recall@10 of {model.recall_:.3f}" in out
    assert_contract(model.pca_._copy_with(model.pca_._unrotated()), unit(X))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "parquet", "csv"])
def test_every_format_holds_codes(run, shards, suffix):
    run("fit old --dtype binary -k 16 -o m")
    run(f"transform m new -o codes.{suffix}")
    [codes] = [np.concatenate(list(gpupca.read(f"codes.{suffix}")))]
    assert np.mean(codes != gpupca.load("m").transform(X[400:])) < 0.005


def test_a_recall_or_a_budget_chooses_the_codes(run, refused, shards):
    run("reduce old new --recall 0.9 -o a/ --model a.model")
    model = gpupca.load("a.model")
    assert recall_of(model, QUERIES, X) > 0.89
    assert np.load("a/400.npy")[0].nbytes == model.bytes_per_row_ < 24
    run("reduce old new --max-bytes 6 --metric euclidean -o b.npy")
    assert np.load("b.npy")[0].nbytes <= 6
    assert "The best is 0." in refused("reduce old new --recall 0.99 --max-bytes 6 -o c.npy")


def test_rows_without_a_value_get_null_codes_beside_their_ids(run):
    vectors = [None if row == 3 else vector for row, vector in enumerate(X)]
    pq.write_table(pa.table({"id": range(600), "v": vectors}), "in.parquet")
    run("reduce in.parquet --keep id --skip-missing -k 8 --dtype int8 -o out.parquet")
    table = pq.read_table("out.parquet")
    assert table["v"].type.value_type == pa.int8()
    assert table.filter(table["v"].is_null())["id"].to_pylist() == [3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--dtype int8 --whiten", "--whiten does not go with codes"),
        ("--recall 0.9 -k 0.95", "a count as -k"),
        ("--recall 0.9 --dtype float64", "cannot be float64"),
        ("--cosine --metric dot", "contradicts"),
    ],
)
def test_options_that_do_not_suit_codes_are_refused(refused, shards, options, cause):
    assert cause in refused(f"reduce old {options} -o out.npy")


def test_transform_cuts_to_k_and_refuses_what_a_model_cannot_give(run, refused, shards):
    run("fit old -o plain")
    run("transform plain new -k 3 -o three.npy")
    assert np.allclose(np.load("three.npy"), PCA(3).fit(X[:400]).transform(X[400:]), atol=1e-4)
    run("fit old -k 8 --dtype int8 -o codes")
    run("fit old -k 8 --rotate varimax -o rotated")
    assert "Fit it with --dtype int8" in refused("transform plain new --dtype int8 -o x.npy")
    assert "gives int8 codes" in refused("transform codes new --dtype float32 -o x.npy")
    assert "cannot be cut" in refused("transform codes new -k 3 -o x.npy")
    assert "rotated model" in refused("transform rotated new -k 3 -o x.npy")
    assert "no dtype of its own" in refused("fit old --dtype float16 -o x")


@pytest.mark.parametrize("method", ["random", "itq", "varimax"])
def test_rotate_is_the_library_s(run, shards, either_way, method):
    run(f"reduce old new -k 4 --rotate {method} -o out.npy")
    assert np.allclose(np.load("out.npy"), PCA(4).fit(X).rotate(method, X).transform(X), atol=1e-2)


@pytest.mark.parametrize("command", ["fit new --update m", "fit old new --align m"])
@pytest.mark.parametrize("options", ["--dtype int8", "--cosine --rotate random"])
def test_a_rotated_refit_matches_the_old_scores(run, shards, command, options):
    run(f"fit old -k 12 {options} -o m")
    assert "aligned" in run(f"{command} -o refit").out
    old, refit = gpupca.load("m"), gpupca.load("refit")
    kind = (
        Compressor(12, dtype="int8") if "int8" in options else PCA(12, center=False, normalize=True)
    )
    scores, expected = refit.transform(QUERIES), kind.fit(X).align(old).transform(QUERIES)
    step = 1 if "int8" in options else 1e-3
    assert np.abs(scores.astype(float) - expected).max() <= step
    before = old.transform(QUERIES).astype(float)
    assert np.linalg.norm(scores - before) < 0.1 * np.linalg.norm(before)


def test_compare_prints_the_overlap_and_the_angles(run, refused, shards):
    run("fit old -k 4 -o a")
    run("fit new -k 6 -o b")
    found, out = gpupca.compare(gpupca.load("a"), gpupca.load("b")), run("compare a b").out
    assert f"{found.overlap:.2%} of the first's" in out
    assert f"largest {np.degrees(found.angles[-1]):.3g} degrees" in out
    PCA(2).fit(X[:, :5]).save("narrow")
    assert "narrow has 5" in refused("compare a narrow")


def test_what_cannot_be_aligned_is_refused_before_the_rows_are_read(run, refused, shards):
    run("fit old -k 4 --rotate random -o turned")
    run("fit old -k 4 --dtype int8 -o codes")
    np.save("bad.npy", X * np.nan)
    for options, cause in [
        ("--update turned -k 3", "Leave out -k"),
        ("--align turned -k 0.5", "Leave out -k"),
        ("--update codes --align turned", "gives no codes"),
        ("--update codes --recall 0.5", "Leave out --recall"),
    ]:
        assert cause in refused(f"fit bad.npy {options} -o m")


def test_the_summary_says_what_it_cannot_vouch_for(run, shards):
    assert "among the sample's rows" in run("fit old --sample 50 --recall 0.9 -o m").out
    IncrementalPCA(4).fit(X[:400]).save("m")
    assert "count twice" in run("fit new --update m -o m").out


def test_models_of_columns_in_another_order_are_not_compared(run, refused):
    for names in "a,b", "b,a":
        np.savetxt("rows.csv", X[:, :2], delimiter=",", header=names, comments="")
        run(f"fit rows.csv -o {names[0]}")
    assert "names or order" in refused("compare a b")
