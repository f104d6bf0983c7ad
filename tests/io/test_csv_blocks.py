import csv
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpupca
from gpupca.io.csv_writer import write_csv
from gpupca.io.dataset import open_dataset
from gpupca.io.score_schema import ScoreSchema
from gpupca.io.shard import Batch, ReadOptions
from tests.io.files import ROWS, kept_of, read_all


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


@pytest.mark.parametrize("size", [1, 37, 4096])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_rows_and_lines_do_not_depend_on_where_blocks_end(path, monkeypatch, size, ending):
    monkeypatch.setattr("gpupca.io.csv_blocks._BLOCK_SIZE", size)
    written = ['"a\n\nb"', '5" nail', '"""q"",\n"', "né", '""'] * 10
    lines = [f"{text},{x},{y}" for text, (x, y) in zip(written, ROWS[:, :2].tolist(), strict=True)]
    text = ending.join(["t,x,y", *lines[:20], "", "  ", *lines[20:], ""])
    path.write_bytes(text.encode())
    dataset = gpupca.read(path, keep="t")
    assert dataset.n_rows == 50
    assert kept_of(dataset, "t") == ["a\n\nb", '5" nail', '"q",\n', "né", ""] * 10
    assert_array_equal(read_all(path, drop="t"), ROWS[:, :2])
    path.write_bytes(f"{text}z,1,?".encode())
    with pytest.raises(ValueError, match=f"line {len(text.splitlines()) + 1}, column 'y'"):
        read_all(path, drop="t")


def test_numbers_are_correctly_rounded(path):
    bits = np.random.default_rng(0).integers(0, 2**62, 500)
    cells = [f"{value:.25e}" for value in bits.view(float)]
    cells += ["9007199254740993", "2.2250738585072011e-308", "4.9e-324", "+.5", "5.", "1E5"]
    cells += ["1.00000000000000011102230246251565404236316680908203126", "0.5"]
    path.write_text("\n".join(["x", *cells]))
    assert read_all(path)[:, 0].tolist() == list(map(float, cells))


def test_trailing_separators_may_come_and_go(path):
    path.write_text("a,b\n" + "1.5,2\n" * 200 + "3,4,,\n5,6\n")
    assert read_all(path)[-2:].tolist() == [[3, 4], [5, 6]]


def test_text_after_a_closing_quote_is_refused(path):
    path.write_text("t,x\n" + "a,1.5\n" * 200 + '"Big" one,2\n' + "a,1.5\n" * 200)
    with pytest.raises(ValueError, match=r"line 202: .*quotes"):
        read_all(path, keep="t")


def test_a_column_may_be_both_data_and_kept(path):
    path.write_text("a,b\n007,1.5\n8,2\n")
    dataset = gpupca.read(path, column=["a", "b"], keep="a")
    assert kept_of(dataset, "a") == ["007", "8"]
    assert np.concatenate(list(dataset)).tolist() == [[7, 1.5], [8, 2]]


@pytest.mark.parametrize("separator", [",", ";", ", ", " , "])
def test_missing_cells_keep_their_place_when_they_are_to_be_skipped(path, separator):
    text = "a,b\nNA,NA\n1.5,\n\n,\nnull,2\n3,4\n5,NaN\n,\n".replace(",", separator)
    path.write_text(text)
    dataset, nan = open_dataset(path, ReadOptions(skip_missing=True)).in_place(), np.nan
    expected = [[nan, nan], [1.5, nan], [nan, nan], [nan, 2], [3, 4], [5, nan], [nan, nan]]
    assert dataset.n_rows == len(expected)
    assert_array_equal(np.concatenate(list(dataset)), expected)
    for cell in ("inf", "x"):
        path.write_text(f"{text}1{separator}{cell}\n")
        with pytest.raises(ValueError, match=f"line 10, column 'b' holds '{cell}'"):
            list(open_dataset(path, ReadOptions(skip_missing=True)).in_place())


def test_no_break_spaces_stay_in_kept_text(path):
    path.write_text("t,x\na\xa0b,1.5\xa0\nc,2\n", encoding="utf-8")
    assert kept_of(gpupca.read(path, keep="t"), "t") == ["a\xa0b", "c"]


def test_a_last_line_of_spaces_is_one_missing_value(path):
    path.write_bytes(b"x\r1.5\r2.5\r    ")
    dataset = open_dataset(path, ReadOptions(skip_missing=True)).in_place()
    assert_array_equal(np.concatenate(list(dataset)), [[1.5], [2.5], [np.nan]])


def test_memory_does_not_grow_with_the_rows(path, monkeypatch):
    monkeypatch.setattr("gpupca.io.csv_blocks._BLOCK_SIZE", 2**13)
    monkeypatch.setattr("gpupca.io.csv_blocks._MOST_THREADS", 1)
    path.write_text("t,x,y\n" + "abc,1.5,2.25\n" * 60_000)
    dataset = gpupca.read(path, keep="t")
    next(iter(dataset))  # Arrow imports modules on its first call.
    tracemalloc.start()
    try:
        assert sum(map(len, dataset)) == 60_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_codes_are_written_as_integers(path, dtype):
    codes = np.arange(256).astype(dtype).reshape(-1, 2)
    write_csv(path, "\t", ScoreSchema(["p", "q"], codes.dtype, ""), [Batch(codes, {})])
    assert path.read_text().splitlines() == ["p\tq", *(f"{p}\t{q}" for p, q in codes.tolist())]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_scores_are_written_in_the_fewest_digits_that_read_back(path, dtype):
    scores = np.vstack([ROWS[:, :2] * 1e-4, [[0.1, 6e4]]]).astype(dtype)
    labels = np.array([None, b"=1", "\xa0=1", *range(48)], object)
    schema = ScoreSchema(["p", "q"], scores.dtype, "", keep=["id"])
    write_csv(path, ",", schema, [Batch(scores, {"id": labels})])
    with path.open(newline="", encoding="utf-8") as file:
        _, *rows = csv.reader(file)
    assert [row[0] for row in rows[:4]] == ["", "'=1", "'\xa0=1", "0"]
    shortest = [[float(str(value)) for value in row] for row in scores]
    assert [list(map(float, row[1:])) for row in rows] == shortest
