import os

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save, save_lines, save_parquet

TABLE = pa.table(
    {"id": range(50), "emb": list(ROWS), "lang": ["a/b", None, "007", "c d", "é"] * 10}
)


def save_below(folder, name, rows):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return save(folder / name, rows)


def test_subfolders_are_read_in_natural_order_but_for_hidden_ones(tmp_path):
    for number, name in enumerate(["a/2/x.npy", "a/10/x.npy", "b.npy", "c.npy/x.npy"]):
        save_below(tmp_path, name, ROWS[number : number + 1])
    for name in (".cache/x.npy", "_temporary/0/x.npy"):
        save_below(tmp_path, name, ROWS)
    dataset = gpupca.read(tmp_path)
    assert_array_equal(np.concatenate(list(dataset)), ROWS[:4])
    assert "'_temporary'" in dataset.notes[0]


def test_links_lead_to_a_folder_once_and_never_upwards(tmp_path):
    save_below(tmp_path, "outside.npy", ROWS)
    save_below(tmp_path, "in/a/x.npy", ROWS[:9])
    save_below(tmp_path, "disk/x.npy", ROWS[9:])
    for name, target in {"b": "../disk", "latest": "a", "here": ".", "up": ".."}.items():
        os.symlink(target, tmp_path / "in" / name)
    assert_array_equal(read_all(tmp_path / "in"), ROWS)


def test_a_shard_behind_a_broken_link_is_not_passed_over(tmp_path):
    save(tmp_path / "a.npy", ROWS)
    os.symlink("gone.npy", tmp_path / "b.npy")
    with pytest.raises(FileNotFoundError, match=r"b\.npy"):
        gpupca.read(tmp_path)


@pytest.mark.parametrize("writer", ["pyarrow", "pandas", "polars"])
def test_hive_partitions_are_columns_to_keep(tmp_path, writer):
    library = pytest.importorskip(writer)
    if writer == "pyarrow":
        keys = {"partitioning": ["lang"], "partitioning_flavor": "hive"}
        ds.write_dataset(TABLE, tmp_path, format="parquet", **keys)
    elif writer == "pandas":
        TABLE.to_pandas().to_parquet(tmp_path, partition_cols=["lang"])
    else:
        library.from_arrow(TABLE).write_parquet(tmp_path, partition_by="lang")
    dataset = gpupca.read(tmp_path, keep="*")
    ids = kept_of(dataset, "id")
    assert (dataset.keep, sorted(ids)) == (["id", "lang"], list(range(50)))
    assert kept_of(dataset, "lang") == TABLE["lang"].take(ids).to_pylist()
    assert_array_equal(read_all(tmp_path, drop="lang"), ROWS[ids])


def test_a_partition_key_is_not_data_even_if_the_file_repeats_it(tmp_path):
    (tmp_path / "year=2024").mkdir()
    save_parquet(tmp_path / "year=2024/0.parquet", a=[1.5], year=[2024])
    assert gpupca.read(tmp_path).feature_names == ["a"]
    assert_array_equal(read_all(tmp_path, column=["a", "year"]), [[1.5, 2024]])


def test_saved_data_sets_are_read_without_their_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_dict({"id": range(50), "emb": ROWS.reshape(50, 2, 3)})
    whole = whole.cast_column("emb", datasets.Array2D((2, 3), "float32"))
    splits = datasets.DatasetDict(a=whole.select(range(30)), b=whole.select(range(30, 50)))
    splits.save_to_disk(tmp_path, num_shards={"a": 2, "b": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: {"id": -row["id"]})
    assert list(tmp_path.glob("a/cache-*.arrow"))
    assert_array_equal(read_all(tmp_path), ROWS.reshape(100, 3), strict=True)
    assert kept_of(gpupca.read(tmp_path, keep="id"), "id") == np.arange(50).repeat(2).tolist()


def test_the_folder_of_load_dataset_is_read_without_its_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    source = save_parquet(tmp_path / "a.parquet", id=range(50), emb=list(ROWS))
    loaded = datasets.Dataset.from_parquet(str(source), cache_dir=str(tmp_path / "cache"))
    loaded.map(lambda row: {"id": -row["id"]})
    assert list(tmp_path.rglob("cache-*.arrow"))
    assert_array_equal(read_all(tmp_path / "cache"), ROWS)


def test_a_file_in_another_subfolder_does_not_hide_json_lines(tmp_path):
    save_below(tmp_path, "a/0.jsonl", ROWS[:9])
    save_below(tmp_path, "b/0.npy", ROWS[9:])
    assert_array_equal(read_all(tmp_path).astype("f4"), ROWS)


def test_the_texts_beside_an_array_are_not_read(tmp_path):
    save(tmp_path / "vectors.npy", ROWS)
    save_lines(tmp_path / "texts.jsonl", [{"text": "a"}])
    assert_array_equal(read_all(tmp_path), ROWS)
    assert "'texts.jsonl'" in gpupca.read(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("0.npy", lambda path: np.save(path, np.array([]))),
        ("0.npy", lambda path: np.save(path, np.empty((0, 6)))),
        ("0.parquet", lambda path: save_parquet(path)),
        ("0.parquet", lambda path: save_parquet(path, id=[], emb=[])),
        ("0.parquet", lambda path: save_parquet(path, id=np.array([]), emb=np.array([]))),
        ("0.csv", lambda path: path.write_text("id,emb\n")),
        ("0.csv", lambda path: path.touch()),
        ("0.csv", lambda path: path.write_text('""\n')),
        ("0.fvecs", lambda path: path.touch()),
    ],
)
def test_an_empty_shard_changes_nothing(tmp_path, name, write):
    write(tmp_path / name)
    save_parquet(tmp_path / "1.parquet", id=range(50), emb=list(ROWS))
    named = {"keep": "id", "column": "emb"} if name.endswith(("parquet", "csv")) else {}
    for options in ({}, {"keep": "*"}, named):
        assert gpupca.read(tmp_path, **options).dtype == np.float32
        assert_array_equal(read_all(tmp_path, **options), ROWS, strict=True)


def test_a_column_that_only_some_shards_have_can_be_dropped_or_kept(tmp_path):
    save_parquet(tmp_path / "0.parquet", a=[1.5])
    save_parquet(tmp_path / "1.parquet", a=[2.5], extra=[3.5])
    assert_array_equal(read_all(tmp_path, drop="extra"), [[1.5], [2.5]])
    assert kept_of(gpupca.read(tmp_path, keep="extra"), "extra") == [None, 3.5]
    for options in ({"drop": "extar"}, {"keep": "extar"}):
        with pytest.raises(ValueError, match=r"0\.parquet has nothing named 'ext"):
            gpupca.read(tmp_path, **options)


def test_a_kept_field_that_spark_omits_from_a_whole_shard_is_null(tmp_path):
    save_lines(tmp_path / "0.jsonl", [{"emb": [1, 2]}])
    save_lines(tmp_path / "1.jsonl", [{"emb": [3, 4], "tag": "a"}])
    assert kept_of(gpupca.read(tmp_path, keep="tag"), "tag") == [None, "a"]


@pytest.mark.parametrize("marker", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/x"])
@pytest.mark.parametrize("named", [".", "table", "table/data/year=1"])
def test_a_table_that_keeps_its_old_rows_is_refused_at_any_level(tmp_path, marker, named):
    path = save_below(tmp_path, "table/data/year=1/0.parquet", ROWS)
    (tmp_path / "table" / marker).parent.mkdir()
    (tmp_path / "table" / marker).touch()
    with pytest.raises(ValueError, match="deleted and replaced rows"):
        gpupca.read(tmp_path / named)
    assert_array_equal(read_all(path), ROWS)


def test_the_old_shards_of_a_data_set_that_was_saved_again_are_not_read(tmp_path):
    whole = pytest.importorskip("datasets").Dataset.from_dict({"emb": ROWS})
    for shards in (1, 2):
        whole.save_to_disk(tmp_path, num_shards=shards)
    assert_array_equal(read_all(tmp_path), ROWS)
