import csv
from datetime import date
from pathlib import Path

import numpy as np
import pytest

import gpupca
from tests.cli.data import ROWS, assert_scores, expected_scores
from tests.io.files import kept_of, save_lines

NAMES = list("abcdefgh")


def write_csv(path, rows=ROWS, names=NAMES, **others):
    with open(path, "w", newline="", encoding="utf-8") as file:
        lines = zip(*others.values(), *rows.astype(float).T.tolist(), strict=True)
        csv.writer(file).writerows([[*others, *names], *lines])


def read_csv(path, delimiter=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize(("output", "delimiter"), [("r.csv", ","), ("r.tsv", "\t")])
def test_kept_text_stays_text_in_csv(run, output, delimiter):
    formulas = ["=1+1", "@SUM(A1)", "+A1", "-2+3", "\t=1"]
    plain = ["-5", "007", 'a "b",\nc', "", "né"]
    write_csv("a.csv", **{"=id": (formulas + plain) * 24, "junk": ["x"] * 240})
    run(f"reduce a.csv -k 2 --keep =id --drop junk -o {output}")
    header, *rows = read_csv(output, delimiter)
    assert header == ["'=id", "pca0", "pca1"]
    assert [row[0] for row in rows] == ([f"'{text}" for text in formulas] + plain) * 24
    assert_scores([row[1:] for row in rows], expected_scores(ROWS, 2), 1e-9)


def test_kept_parquet_columns_keep_their_types_and_a_list_stays_a_list(run):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    kept = {
        "id": pa.array([None, *range(2**63, 2**63 + 239)], pa.uint64()),
        "day": pa.array([date(2020, 1, 2)] * 240),
        "label": pa.array(["x", "y"] * 120).dictionary_encode(),
    }
    pq.write_table(pa.table({**kept, "emb": list(ROWS), "text": ["t"] * 240}), "a.parquet")
    out = run("reduce a.parquet -k 2 --keep id --keep day --keep label -o r.parquet").out
    assert "not used: 'text'" in out
    result = pq.read_table("r.parquet")
    assert result.column_names == [*kept, "emb"]
    for name, column in kept.items():
        assert (result[name].type, result[name].to_pylist()) == (column.type, column.to_pylist())
    assert_scores(result["emb"].to_pylist(), expected_scores(ROWS, 2))


def test_csv_ids_stay_text_in_parquet(run):
    pq = pytest.importorskip("pyarrow.parquet")
    codes = [*map(str, range(239)), "007"]
    write_csv("1.csv", ROWS[:100], id=range(100), code=codes[:100])
    write_csv("2.csv", ROWS[100:], id=range(100, 240), code=codes[100:])
    run("reduce 1.csv 2.csv -k 2 --keep id --keep code -o r.parquet")
    result = pq.read_table("r.parquet").to_pydict()
    assert (result["id"], result["code"]) == (list(map(str, range(240))), codes)
    assert_scores(np.c_[result["pca0"], result["pca1"]], expected_scores(ROWS, 2), 1e-9)


def test_kept_columns_of_two_types_are_not_converted(run):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"id": [1, 2], "emb": list(ROWS[:2])}), "1.parquet")
    pq.write_table(pa.table({"id": ["03", "04"], "emb": list(ROWS[2:4])}), "2.parquet")
    assert "'id' is int64" in run("reduce 1.parquet 2.parquet --keep id -o r.parquet", 1).err
    assert not Path("r.parquet").exists()


def test_the_summary_lists_columns_and_points_out_a_counter(run):
    write_csv("a.csv", n=range(1, 241))
    out = run("fit a.csv -k 2 -o m.safetensors").out
    assert "'n', 'a', 'b'" in out
    assert "'n' only counts rows" in out
    assert "counts rows" not in run("fit a.csv -k 2 --drop n -o n.safetensors").out


@pytest.mark.usefixtures("either_way")
def test_transform_matches_columns_to_the_models_names(run):
    write_csv("a.csv")
    run("fit a.csv -k 2 -o m.safetensors")
    assert list(gpupca.load("m.safetensors").feature_names_in_) == NAMES
    write_csv("reversed.csv", ROWS[:, ::-1], NAMES[::-1])
    run("transform m.safetensors reversed.csv -o r.npy")
    assert_scores(np.load("r.npy"), expected_scores(ROWS, 2), 1e-9)
    write_csv("renamed.csv", names=[*NAMES[:7], "z"])
    assert "lacks the columns 'h'" in run("transform m.safetensors renamed.csv -o x.npy", 1).err
    write_csv("extra.csv", n=range(240))
    assert "--drop" in run("transform m.safetensors extra.csv -o x.npy", 1).err


def test_a_kept_column_may_not_hide_a_score(run):
    write_csv("a.csv", pca0=range(240))
    assert "Cannot keep 'pca0'" in run("reduce a.csv --keep pca0 -o r.csv", 1).err


@pytest.mark.usefixtures("either_way")
def test_a_table_of_only_long_integers_gives_exact_scores(run):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    small = (ROWS[:, :2] * 100).astype(np.int64)
    pq.write_table(pa.table({"t": small[:, 0] + 17 * 10**17, "n": small[:, 1]}), "a.parquet")
    run("reduce a.parquet -o r.npy")
    assert_scores(np.load("r.npy"), expected_scores(small, 2), 1e-9)


def test_an_empty_json_object_is_kept_as_text(run):
    save_lines(Path("a.jsonl"), [{"e": row, "metadata": {}} for row in ROWS.tolist()])
    run("reduce a.jsonl -k 2 --keep * -o r.parquet")
    assert kept_of(gpupca.read("r.parquet", keep="*"), "metadata") == ["{}"] * 240


def test_errors_name_flags_here_and_arguments_in_python(run):
    write_csv("a.csv", name=["x"] * 240)
    assert "--keep name to carry" in run("fit a.csv -o m", 1).err
    with pytest.raises(ValueError, match="keep='name' to carry"):
        gpupca.read("a.csv")


def test_the_summary_lists_the_folders_that_were_read(run):
    for name in "train", "queries":
        Path("in", name).mkdir(parents=True)
        np.save(f"in/{name}/a.npy", ROWS)
    assert "'in/queries: 1 file', 'in/train: 1 file'" in run("fit in -o m").out


@pytest.mark.parametrize("output", ["r.parquet", "r.arrow"])
def test_scores_of_several_row_groups_keep_their_order(run, monkeypatch, output):
    monkeypatch.setattr("gpupca.io.table_writer._ROW_GROUP_BYTES", 2000)
    write_csv("a.csv", id=range(len(ROWS)))
    run(f"reduce a.csv -k 3 --keep id -o {output}")
    written = gpupca.read(output, keep="id")
    assert_scores(np.concatenate(list(written)), expected_scores(ROWS, 3))
    ids = [each for batch in written.batches() for each in batch.kept["id"].tolist()]
    assert ids == list(map(str, range(len(ROWS))))
