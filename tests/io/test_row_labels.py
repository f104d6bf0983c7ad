"""A pandas index is not data, whatever library wrote the file last."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save_parquet

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
pytest.importorskip("pyarrow")

ORDER = [7, 3, 9, 1]
FRAME = pd.DataFrame(ROWS.astype(float), columns=list("abcdef")).iloc[ORDER]


def assert_labels_left_out(path):
    with pytest.warns(UserWarning, match="row labels"):
        assert_array_equal(read_all(path).astype("f4"), ROWS[ORDER])


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("levels", [1, 2])
def test_parquet_rewritten_without_its_metadata(tmp_path, suffix, levels):
    FRAME.set_index([ORDER] * levels if levels > 1 else FRAME.index).to_parquet(tmp_path / "a")
    path = tmp_path / f"b.{suffix}"
    getattr(pl.read_parquet(tmp_path / "a"), f"write_{suffix}")(path)
    assert_labels_left_out(path)
    assert read_all(path, column=["__index_level_0__", "a"])[:, 0].tolist() == ORDER


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("trips", [0, 1, 2])
def test_round_trips_through_csv(tmp_path, suffix, levels, trips):
    frame, path = FRAME.set_index([ORDER] * levels if levels > 1 else FRAME.index), tmp_path / "a"
    for _ in range(trips):
        frame.to_csv(path)
        frame = pd.read_csv(path)
    getattr(frame, f"to_{suffix}")(tmp_path / f"b.{suffix}")
    assert_labels_left_out(tmp_path / f"b.{suffix}")


@pytest.mark.parametrize("name", ["", "column0", "column00", "_c0", "...1"])
def test_the_names_that_other_libraries_give_an_unnamed_first_column(tmp_path, name):
    path = save_parquet(tmp_path / "a.parquet", **{name: ORDER}, **FRAME.to_dict("list"))
    assert_labels_left_out(path)
    assert kept_of(gpupca.read(path, keep=[name]), name) == ORDER


@pytest.mark.parametrize(
    "names",
    [["column0", "column1", "y"], ["_c0", "_c1"], ["a", "Unnamed: 1", "c"], ["X", "Y"], ["_c0"]],
)
def test_numbered_columns_of_data_are_read(tmp_path, names):
    path = save_parquet(tmp_path / "a.parquet", **dict(zip(names, ROWS.T, strict=False)))
    assert gpupca.read(path).feature_names == names


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
@pytest.mark.parametrize("keep", ["id", "*"])
@pytest.mark.parametrize("columns", [{"emb": list(ROWS)}, {"a": ROWS[:, 0], "b": ROWS[:, 1]}])
def test_an_index_that_pandas_stores_as_a_range_is_kept(tmp_path, suffix, keep, columns):
    frame = pd.DataFrame(columns, pd.RangeIndex(200, 100, -2, name="id"))
    for number, part in enumerate([frame[:47], frame.iloc[[49, 47, 48]]]):
        getattr(part, f"to_{suffix}")(tmp_path / f"{number}.{suffix}")
    dataset = gpupca.read(tmp_path, keep=keep)
    assert dataset.feature_names in (None, ["a", "b"])
    assert kept_of(dataset, "id") == [*range(200, 106, -2), 102, 106, 104]


def test_a_printed_frame_s_index_is_not_data(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((20, 3)).round(4), columns=list("abc"))
    (path := tmp_path / "printed.csv").write_text(frame.to_string())
    with pytest.warns(UserWarning, match="row labels"):
        assert np.array_equal(np.concatenate(list(gpupca.read(path))), frame)
