from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save_parquet


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.parquet"


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 6)]
)
def test_the_one_list_column_is_the_data(path, kind):
    text = [f"t{i}" for i in range(50)]
    save_parquet(path, id=range(50), text=text, emb=pa.array(ROWS.tolist(), kind))
    assert_array_equal(read_all(path), ROWS, strict=True)
    dataset = gpupca.read(path, keep="text")
    assert (dataset.feature_names, dataset.notes) == (None, ["not used: 'id'"])
    assert kept_of(dataset, "text") == text


def test_numeric_columns_of_mixed_types(path):
    prices = [Decimal("1.25"), Decimal("2.50")]
    save_parquet(path, a=[1, 2], b=np.float32([0.5, 1.5]), c=[True, False], d=prices, e=["x", "y"])
    with pytest.raises(ValueError, match=r"column 'e' holds 'x'.*drop='e'"):
        gpupca.read(path)
    assert_array_equal(read_all(path, drop="e"), [[1, 0.5, 1, 1.25], [2, 1.5, 0, 2.5]])
    assert gpupca.read(path, column=["b", "a"]).feature_names == ["b", "a"]
    assert_array_equal(read_all(path, column=["b", "a"]), [[0.5, 1], [1.5, 2]])


def test_a_pandas_index_is_not_data(path):
    pd = pytest.importorskip("pandas")
    pd.DataFrame(ROWS, columns=list("abcdef")).iloc[[7, 3, 9, 1]].to_parquet(path)
    with pytest.warns(UserWarning, match="row labels"):
        assert_array_equal(read_all(path), ROWS[[7, 3, 9, 1]])


def test_two_list_columns_need_a_choice(path):
    save_parquet(path, a=list(ROWS), b=list(2 * ROWS))
    with pytest.raises(ValueError, match="column="):
        gpupca.read(path)
    assert_array_equal(read_all(path, column="b"), 2 * ROWS)


@pytest.mark.parametrize("stored", [np.int16, np.uint16])
@pytest.mark.parametrize("meant", [bfloat16, np.float16, np.int16])
def test_16_bit_integer_lists_are_refused_until_named(path, stored, meant):
    rows = (10 * ROWS).astype(meant)
    save_parquet(path, emb=list(rows.view(stored)))
    with pytest.raises(ValueError, match="input_dtype="):
        gpupca.read(path)
    assert_array_equal(read_all(path, input_dtype=np.dtype(meant).name), rows, strict=True)


@pytest.mark.parametrize(
    ("row", "message"), [(None, "no value"), ([1.0] * 5 + [None], "no value"), ([1.0], "length 1")]
)
def test_a_bad_list_is_placed(path, row, message):
    rows = ROWS.tolist()
    rows[37] = row
    with pytest.raises(ValueError, match=rf"a.parquet, row 37 .*'emb' has .*{message}"):
        read_all(save_parquet(path, emb=rows))


def test_a_wide_table_is_unpacked_column_by_column(path, monkeypatch):
    monkeypatch.setattr("gpupca.io.arrow_files._MAX_OPEN_COLUMNS", 2)
    monkeypatch.setattr("gpupca.io.arrow_files._MAX_GROUP_BYTES", 0)
    columns = dict(zip("abcdef", ROWS.T, strict=True))
    save_parquet(path, id=range(50), **columns)
    assert_array_equal(read_all(path, keep="id"), ROWS, strict=True)
    assert kept_of(gpupca.read(path, keep="id"), "id") == list(range(50))
    with pytest.raises(ValueError, match=r"row 49 .*'g' has no value"):
        read_all(save_parquet(path, **columns, g=[*range(49), None]))


def test_a_null_cell_is_placed(path):
    with pytest.raises(ValueError, match=r"row 1 .*'b' has no value"):
        read_all(save_parquet(path, a=[1, 2], b=[3, None]))


def test_a_shard_of_no_rows_adds_nothing(tmp_path):
    save_parquet(tmp_path / "0.parquet", emb=pa.array([], pa.list_(pa.float32())))
    save_parquet(tmp_path / "1.parquet", emb=list(ROWS))
    assert_array_equal(read_all(tmp_path), ROWS)


def test_a_dotted_path_reaches_spark_s_dense_vectors_and_refuses_its_sparse_ones(path):
    dense = [{"type": 1, "size": None, "indices": None, "values": r} for r in ROWS.tolist()]
    save_parquet(path, id=range(50), features=dense)
    assert_array_equal(read_all(path, column="features.values"), ROWS)
    sparse = [{"type": 0, "size": 9, "indices": [n % 9], "values": [1.0]} for n in range(50)]
    with pytest.raises(ValueError, match="sparse vectors"):
        read_all(save_parquet(path, features=sparse), column="features.values")


@pytest.mark.parametrize(
    "spell",
    [str, lambda r: " ".join(map(str, r)), lambda r: np.float32(r).tobytes(), lambda r: {"v": r}],
)
def test_ids_are_not_fitted_beside_vectors_that_are_not_lists(path, spell):
    labels = {"day": ["2020-01-02 10:00"] * 50, "title": ["A (2001) film, 2"] * 50}
    save_parquet(path, id=range(50), n=range(50), **labels, emb=list(map(spell, ROWS.tolist())))
    with pytest.raises(ValueError, match=r"'emb' holds .* may be the data"):
        gpupca.read(path, keep="*")
    assert gpupca.read(path, keep=["*", "emb"]).feature_names == ["id", "n"]


def test_a_name_with_dots_is_a_column_before_it_is_a_path(path):
    save_parquet(path, **{"a": ROWS[:, 0], "a.b": ROWS[:, 1], "a.b.0": ROWS[:, 2]})
    assert_array_equal(read_all(path), ROWS[:, :3])
    assert_array_equal(read_all(path, column=["a.b", "a"]), ROWS[:, [1, 0]])
