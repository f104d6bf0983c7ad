"""Folders of shards as real writers leave them: nested, with gaps, and with differing types."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

import gpupca
from tests.cli.data import ROWS, assert_scores, expected_scores, snapshot
from tests.io.files import save_lines, save_parquet

HOLES = np.arange(240) % 7 == 0
CELLS = [None if hole else row for hole, row in zip(HOLES, ROWS, strict=True)]


def write_partitions():
    table = pa.table({"id": range(240), "emb": list(ROWS), "year": [9, 10, 11] * 80})
    table = table.append_column("code", pa.array(["007", "8"] * 120))
    keys = {"partitioning": ["year", "code"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, "in", format="parquet", **keys)


def files(folder):
    return sorted(path.relative_to(folder) for path in Path(folder).rglob("[!.]*"))


def test_partitions_are_mirrored_or_become_columns(run):
    write_partitions()
    run("reduce in -k 2 --keep * -o out/")
    run("reduce in -k 2 --keep * -o one.parquet")
    assert files("out") == files("in")
    for name in ("out", "one.parquet"):
        result = pq.read_table(name).sort_by("id")
        assert list(map(int, result["year"].to_pylist())) == [9, 10, 11] * 80
        assert_scores(result["emb"].to_pylist(), expected_scores(ROWS, 2))
    assert result["code"].to_pylist() == ["007", "8"] * 120
    assert gpupca.read("out").n_rows == 240


def test_a_nested_folder_resumes_and_holds_one_model(run, refused):
    write_partitions()
    run("fit in -k 2 -o m.safetensors")
    run("transform m.safetensors in -o in/out/")
    before = snapshot()
    assert "6 files, finished" in run("transform m.safetensors in -o in/out/").out
    assert snapshot() == before
    Path("in/year=9").rename("gone")
    assert "--overwrite" in refused("reduce in -k 3 -o in/out/")
    run("reduce in -k 3 -o in/out/ --overwrite")
    assert (gpupca.read("in/out").n_rows, gpupca.read("in/out").width) == (160, 3)


@pytest.mark.parametrize("output", ["out/", "one.parquet", "one.arrow"])
def test_kept_columns_of_differing_types_get_one_schema(run, output):
    def categories(values, codes):
        return pa.array(values).dictionary_encode().cast(pa.dictionary(codes, pa.string()))

    Path("in").mkdir()
    names, rows = [f"c{n}" for n in range(240)], list(ROWS)
    save_parquet("in/0.parquet", note=[], kind=[], emb=[])
    first = {"note": pa.nulls(9), "kind": categories(names[:9], pa.int8()), "n": np.int8(range(9))}
    save_parquet("in/1.parquet", **first, emb=rows[:9])
    second = {"note": pa.nulls(1), "kind": names[9:10], "n": [9]}
    save_parquet("in/2.parquet", **second, emb=rows[9:10])
    third = {"note": names[10:], "kind": categories(names[10:], pa.int16()), "n": range(10, 240)}
    save_parquet("in/3.parquet", **third, new=[True] * 230, emb=rows[10:])
    run(f"reduce in -k 2 --keep * -o {output}")
    result = (feather if output == "one.arrow" else pq).read_table(output).to_pydict()
    assert_scores(result.pop("emb"), expected_scores(ROWS, 2))
    assert result == {
        "note": [None] * 10 + names[10:],
        "kind": names,
        "n": list(range(240)),
        "new": [None] * 10 + [True] * 230,
    }


def test_narrow_category_codes_are_widened_for_one_file(run):
    for part in range(2):
        names = pa.array([f"c{n}" for n in range(120 * part, 120 * part + 120)])
        kind = pa.DictionaryArray.from_arrays(np.int8(range(120)), names)
        save_parquet(f"{part}.parquet", kind=kind, emb=list(ROWS[120 * part :][:120]))
    run("reduce 0.parquet 1.parquet -k 2 --keep kind -o r.parquet")
    kind = pq.read_table("r.parquet")["kind"]
    assert pa.types.is_dictionary(kind.type)
    assert kind.to_pylist() == [f"c{n}" for n in range(240)]


def test_keeping_all_of_a_csv_takes_its_text_columns(run):
    lines = [f"r{n},{a},{b},x" for n, (a, b) in enumerate(ROWS[:, :2].astype(float))]
    Path("a.csv").write_text("\n".join(["id,a,b,junk", *lines]))
    run("reduce a.csv --keep * --drop junk -o r.parquet")
    assert pq.read_schema("r.parquet").names == ["id", "pca0", "pca1"]


def read_scores(path):
    """Return each row's scores, or None where the file has a null or NaN."""
    if path.endswith(".npy"):
        return [None if np.isnan(row).all() else row for row in np.load(path)]
    if path.endswith(".csv"):
        rows = [list(row.values()) for row in pa.csv.read_csv(path).to_pylist()]
        return [None if set(row) == {None} else row for row in rows]
    return (pq if path.endswith(".parquet") else feather).read_table(path)["emb"].to_pylist()


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("output", ["r.npy", "r.csv", "r.parquet", "r.arrow"])
def test_missing_rows_stay_out_of_the_fit_and_keep_their_place(run, output):
    save_parquet("a.parquet", emb=CELLS)
    out = run(f"reduce a.parquet -k 2 --skip-missing -o {output}").out
    assert "35 of 240 rows, for a null or NaN" in out
    assert "sample" not in out
    scores = read_scores(output)
    assert [row is None for row in scores] == HOLES.tolist()
    assert_scores([row for row in scores if row is not None], expected_scores(ROWS[~HOLES], 2))


@pytest.mark.parametrize("dtype", ["int8", "binary"])
def test_a_missing_row_of_codes_is_null_or_refused(run, refused, dtype):
    save_parquet("a.parquet", emb=CELLS)
    model = gpupca.Compressor(8, dtype=dtype).fit(ROWS)
    model.save("m.safetensors")
    codes = iter(model.transform(ROWS[~HOLES]).tolist())
    expected = [None if hole else next(codes) for hole in HOLES]
    for output in ("r.csv", "r.parquet", "r.arrow"):
        run(f"transform m.safetensors a.parquet --skip-missing -o {output}")
        assert read_scores(output) == expected
    assert "cannot mark" in refused("transform m.safetensors a.parquet --skip-missing -o r.npy")


@pytest.mark.usefixtures("either_way")
def test_a_mask_weighs_tokens_and_matrices_stay_matrices(run):
    weights, rows = np.arange(240) % 3, ROWS.copy()
    rows[0] = np.nan
    shaped = {"emb": rows.reshape(60, 4, 8).tolist(), "w": weights.reshape(60, 4).tolist()}
    save_parquet("a.parquet", id=range(60), **shaped)
    out = run("reduce a.parquet -k 2 --mask w --keep id -o r.parquet").out
    assert "80 of 240 rows, for weight 0" in out
    assert "sample" not in out
    result = pq.read_table("r.parquet").to_pydict()
    assert result["id"] == list(range(60))
    gap, *scores = [row for matrix in result["emb"] for row in matrix]
    assert gap is None
    assert_scores(np.repeat(scores, weights[1:], 0), expected_scores(ROWS.repeat(weights, 0), 2))


def test_a_report_places_outliers_among_all_the_rows(run):
    pytest.importorskip("matplotlib.figure")
    rows = np.where(HOLES[:, None], np.nan, ROWS)
    rows[222] += 50
    np.save("a.npy", rows)
    run("report a.npy --skip-missing -o r.html")
    assert ">222<" in Path("r.html").read_text("utf-8")


def test_bytes_give_float32_and_json_lines_give_parquet(run):
    rows = (20 * ROWS).clip(max=127).astype(np.int8)
    np.save("a.npy", rows)
    run("reduce a.npy -k 2 -o r.npy")
    assert np.load("r.npy").dtype == np.float32
    assert_scores(np.load("r.npy"), expected_scores(rows, 2))
    save_lines(Path("a.jsonl"), [{"id": n, "e": row} for n, row in enumerate(ROWS.tolist())])
    run("reduce a.jsonl -k 2 --keep id -o out/")
    assert pq.read_table("out/a.parquet")["id"].to_pylist() == list(range(240))


def test_hashes_that_only_some_shards_store_as_unsigned_are_kept(run):
    for part, ids in enumerate([np.int64([1, 2]), np.uint64([3, 2**63])]):
        save_parquet(f"{part}.parquet", id=ids, emb=list(ROWS[2 * part :][:2]))
    run("reduce 0.parquet 1.parquet -k 2 --keep id -o r.parquet")
    assert pq.read_table("r.parquet")["id"].to_pylist() == [1, 2, 3, 2**63]


def test_a_run_into_one_subfolder_is_refused(run, refused):
    write_partitions()
    run("reduce in -k 2 -o out/ --model m.safetensors")
    assert "one model's scores" in refused("reduce in/year=9 -k 2 -o out/year=9/ --overwrite")
    assert gpupca.read("out").n_rows == 240


def test_a_shard_with_no_row_to_fit_does_not_stop_the_fit(run):
    save_parquet("0.parquet", emb=pa.nulls(2, pa.list_(pa.float32())))
    save_parquet("1.parquet", emb=list(ROWS))
    run("fit 0.parquet 1.parquet -k 2 --skip-missing -o m.safetensors")
    assert gpupca.load("m.safetensors").n_samples_ == 240
