import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save_lines


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("gpupca.io.text._FIRST_CHARACTERS", 1)
    monkeypatch.setattr("gpupca.io.text._BLOCK_CHARACTERS", 500)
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
    with pytest.raises(ValueError, match="line 2: no one type holds the values of 'id'"):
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
    with pytest.raises(ValueError, match="line 1: "):
        read_all(path)
    path.write_text('{"e": [1, 2]}\n' * 60 + f'\n{line}\n{{"e": [1, 2]}}\n')
    with pytest.raises(ValueError, match=r"a\.jsonl, line 62: it cannot be read"):
        read_all(path)


@pytest.mark.parametrize("options", [{}, {"keep": "*"}])
def test_a_field_that_first_appears_late_is_not_dropped(path, options):
    save_lines(path, [{"a": 1.5, "b": 2}] * 5000 + [{"a": 1, "b": 3, "late": 4}])
    with pytest.raises(ValueError, match="line 1, column 'late'"):
        read_all(path, **options)
    assert_array_equal(read_all(path, skip_missing=True, **options), [[1, 3, 4]])


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_long_integers_in_a_vector_are_exact(path, suffix):
    rows = 2**60 + np.random.default_rng(0).integers(0, 1000, (20, 2))
    path = path.with_suffix(suffix)
    path.write_text("".join(f"{row}\n" for row in rows.tolist()))
    assert_array_equal(read_all(path), rows, strict=True)
    path.write_text(f"[{2**60 + 1}, 0.5]\n" * 3)
    with pytest.raises(ValueError, match="line 1"):
        read_all(path)


def test_half_an_emoji_in_an_unused_field(path):
    save_lines(path, [{"id": n, "e": [n, 0.5], "text": "cut \ud83d"} for n in range(40)])
    assert read_all(path)[:, 0].tolist() == kept_of(gpupca.read(path, keep="id"), "id")


def test_a_dotted_path_reaches_the_vectors_of_a_batch_api(path):
    bodies = [{"data": [{"index": 0, "embedding": row}]} for row in ROWS.tolist()]
    bodies[3], bodies[4] = {"error": "too long"}, {"data": []}
    save_lines(path, [{"id": n, "response": {"body": body}} for n, body in enumerate(bodies)])
    column = "response.body.data.0.embedding"
    dataset = gpupca.read(path, column=column, keep="*", skip_missing=True)
    assert_array_equal(np.concatenate(list(dataset)), ROWS[kept_of(dataset, "id")])
    assert (dataset.n_rows, dataset.keep) == (48, ["id"])
    for options, message in [({}, "dotted path"), ({"column": "response.x.0"}, "nothing named")]:
        with pytest.raises(ValueError, match=message):
            gpupca.read(path, **options)


def test_many_fields_beside_a_kept_one(path):
    rows = np.random.default_rng(0).standard_normal((3, 3000))
    save_lines(path, [{"id": "x", **dict(enumerate(row.tolist()))} for row in rows])
    assert_array_equal(read_all(path, keep="id"), rows)
