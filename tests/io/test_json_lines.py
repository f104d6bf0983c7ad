import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save_lines


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("gpupca.io.json_lines._FIRST_CHARACTERS", 1)
    monkeypatch.setattr("gpupca.io.json_lines._BLOCK_CHARACTERS", 500)
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_as_libraries_write_it(path, writer):
    frame = pytest.importorskip(writer).DataFrame({"text": ["é\n\u2028"] * 50, "e": ROWS.tolist()})
    if writer == "pandas":
        frame.to_json(path, orient="records", lines=True, force_ascii=False)
    else:
        frame.write_ndjson(path)
    assert_allclose(read_all(path), ROWS, atol=1e-9)
    assert kept_of(gpupca.read(path, keep="*"), "text") == ["é\n\u2028"] * 50


def test_kept_values_are_as_written_wherever_they_first_appear(path):
    columns = {
        "day": ["2020-01-02"] * 3,
        "hash": [1, 2**64 - 1, 2**63 + 1],
        "late": [None, None, "x"],
        "tokens": [[], [1, 2], [2**60 + 1]],
        "meta": [None, {"page": 1}, {"page": 2}],
    }
    rows = [{n: c[i] for n, c in columns.items() if c[i] is not None} for i in range(3)]
    save_lines(
        path, [row | {"e": e} for row, e in zip(rows, [[1, 0], [0.5, 2], [3, 4]], strict=True)]
    )
    dataset = gpupca.read(path, column="e", keep="*")
    assert {name: kept_of(dataset, name) for name in dataset.keep} == columns
    assert_array_equal(np.concatenate(list(dataset)), [[1, 0], [0.5, 2], [3, 4]])


def test_a_field_of_several_types_matters_only_if_it_is_kept(path):
    save_lines(path, [{"id": 1, "e": [1, 2]}, {"id": "b", "e": [3, 4]}])
    assert_array_equal(read_all(path), [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="'id' holds values of several types"):
        gpupca.read(path, keep="*")
    assert gpupca.read(path, keep="*", drop="id").keep == []


def test_fields_of_numbers_are_a_table(path):
    save_lines(path, [{"a": 1, "b": True, "name": "x"}, {"name": "y", "b": False, "a": 2.5}])
    assert gpupca.read(path, drop="name").feature_names == ["a", "b"]
    assert_array_equal(read_all(path, drop="name"), [[1, 1], [2.5, 0]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bare_lists_with_blank_lines_and_windows_line_ends(path, encoding):
    path.write_text("null\r\n[1, 2]\r\n\r\n [3.5, 4]", encoding, newline="")
    assert_array_equal(read_all(path, encoding=encoding, skip_missing=True), [[1, 2], [3.5, 4]])


@pytest.mark.parametrize(
    "line", ['{"e": [1,', '{"e": [1, "2"]}', '{"e": [1, 2]} {"e": [1, 2]}', "7"]
)
def test_a_bad_line_is_placed(path, line):
    path.write_text(f'{line}\n{{"e": [1, 2]}}\n'.replace("[1,", "[1.5,"))
    with pytest.raises(ValueError, match="line 1 cannot be read"):
        read_all(path)
    path.write_text('{"e": [1, 2]}\n' * 60 + f'\n{line}\n{{"e": [1, 2]}}\n')
    with pytest.raises(ValueError, match=r"a\.jsonl, line 62 cannot be read"):
        read_all(path)
