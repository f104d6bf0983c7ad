import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


@pytest.mark.parametrize("size", [1, 37, 4096])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_rows_and_lines_do_not_depend_on_where_blocks_end(path, monkeypatch, size, ending):
    monkeypatch.setattr("gpupca.io.csv_file._BLOCK_CHARACTERS", size)
    written = ['"a\n\nb"', '5" nail', '"""q"",\n"', "né", '""'] * 10
    lines = [f"{text},{x},{y}" for text, (x, y) in zip(written, ROWS[:, :2].tolist(), strict=True)]
    text = ending.join(["t,x,y", *lines[:20], "", "  ", *lines[20:], ""])
    path.write_bytes(text.encode())
    dataset = gpupca.read(path, keep="t")
    assert dataset.n_rows == 50
    assert kept_of(dataset, "t") == ["a\n\nb", '5" nail', '"q",\n', "né", ""] * 10
    assert_array_equal(read_all(path, drop="t"), ROWS[:, :2])
    path.write_bytes(f"{text}z,1,?".encode())
    with pytest.raises(ValueError, match=f"line {len(text.splitlines()) + 1}: column 'y'"):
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


@pytest.mark.parametrize("separator", [",", ";", ", ", " , "])
def test_missing_cells_keep_their_place_when_they_are_to_be_skipped(path, separator):
    text = "a,b\nNA,NA\n1.5,\n\n,\nnull,2\n3,4\n5,NaN\n,\n".replace(",", separator)
    path.write_text(text)
    dataset, nan = gpupca.read(path, skip_missing=True).in_place(), np.nan
    expected = [[nan, nan], [1.5, nan], [nan, nan], [nan, 2], [3, 4], [5, nan], [nan, nan]]
    assert dataset.n_rows == len(expected)
    assert_array_equal(np.concatenate(list(dataset)), expected)
    for cell in ("inf", "x"):
        path.write_text(f"{text}1{separator}{cell}\n")
        with pytest.raises(ValueError, match=r"line 10.*column 'b' (is infinite|holds 'x')"):
            list(gpupca.read(path, skip_missing=True).in_place())


def test_no_break_spaces_stay_in_kept_text(path):
    path.write_text("t,x\na\xa0b,1.5\xa0\nc,2\n", encoding="utf-8")
    assert kept_of(gpupca.read(path, keep="t"), "t") == ["a\xa0b", "c"]


def test_a_last_line_of_spaces_is_one_missing_value(path):
    path.write_bytes(b"x\r1.5\r2.5\r    ")
    dataset = gpupca.read(path, skip_missing=True).in_place()
    assert_array_equal(np.concatenate(list(dataset)), [[1.5], [2.5], [np.nan]])


def test_memory_does_not_grow_with_the_rows(path, monkeypatch):
    monkeypatch.setattr("gpupca.io.csv_file._BLOCK_CHARACTERS", 2**13)
    monkeypatch.setattr("gpupca.io.csv_file._MAX_THREADS", 1)
    path.write_text("t,x,y\n" + "abc,1.5,2.25\n" * 60_000)
    dataset = gpupca.read(path, keep="t")
    next(iter(dataset))  # Arrow imports modules on its first call.
    tracemalloc.start()
    try:
        assert sum(map(len, dataset)) == 60_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
