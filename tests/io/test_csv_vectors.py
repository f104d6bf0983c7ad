import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all

# PostgreSQL's COPY wrote these with pgvector 0.8.1, as CSV and in its own text format.
COPY_CSV = '''id,body,e,a
1,"a, ""b""","[0.1,-2,1e-07]","{0.1,-2,1e-07}"
2,"two
lines","[4,5.5,6]","{4,5.5,6}"
3,,"[7,8,1e+20]","{7,8,1e+20}"
'''
COPY_TEXT = '1\ta, "b"\t[0.1,-2,1e-07]\n2\ttwo\\nlines\t[4,5.5,6]\n3\t\\N\t[7,8,1e+20]\n'
VALUES = [[0.1, -2, 1e-7], [4, 5.5, 6], [7, 8, 1e20]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


@pytest.mark.parametrize("column", ["e", "a"])
def test_postgres_vectors_and_arrays(path, column):
    path.write_text(COPY_CSV)
    with pytest.raises(ValueError, match=r"'e', 'a'\. Pick one list column"):
        gpupca.read(path)
    dataset = gpupca.read(path, column=column, keep="body")
    assert_array_equal(np.concatenate(list(dataset)), VALUES)
    assert kept_of(dataset, "body") == ['a, "b"', "two\nlines", ""]
    assert (dataset.shards[0].list_column, dataset.feature_names) == (column, None)
    assert "not used: 'id'" in dataset.notes[0]


@pytest.mark.parametrize(
    "text", [COPY_TEXT, "".join(line.split("\t")[2] for line in COPY_TEXT.splitlines(True))]
)
def test_postgres_text_format_has_no_header_and_no_quotes(path, text):
    path.write_text(text)
    assert_array_equal(read_all(path), VALUES)


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("form", [np.ndarray.tolist, list, np.asarray])
def test_pandas_columns_of_lists_and_arrays(path, separator, header, form):
    rows = np.tile(ROWS, 4).astype(float).round(6)
    frame = pytest.importorskip("pandas").DataFrame({"text": "a b", "emb": list(map(form, rows))})
    frame.to_csv(path, sep=separator, header=header, index=False)
    assert gpupca.read(path).n_rows == len(rows)
    assert_array_equal(read_all(path), rows)


def test_a_vector_may_be_long(path):
    rows = np.random.default_rng(0).standard_normal((2, 8192))
    path.write_text("e\n" + "".join(f'"{row}"\n' for row in rows.tolist()))
    assert_array_equal(read_all(path), rows)


def test_arrays_that_numpy_shortened_are_refused(path):
    pytest.importorskip("pandas").DataFrame({"id": [1, 2], "e": list(np.ones((2, 1536)))}).to_csv(
        path
    )
    with pytest.raises(ValueError, match=r"line 2: column 'e' .*NumPy shortened.*tolist"):
        read_all(path, drop="column_1")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "has no value"),
        ("[1,2]", "length 2, but others have length 3"),
        ("[1,2,34", "not in brackets"),
        ("[1,x,3]", "'x'"),
        ("[1,,3]", "not a vector"),
        ("[[1,2,3]]", "not a vector"),
        ("{1,NULL,3}", "has no value"),
        ("[1,inf,3]", "is infinite"),
    ],
)
def test_a_bad_vector_is_placed(path, cell, message):
    path.write_text("id,e\n" + '1,"[1,2,3]"\n' * 120 + f'2,"{cell}"\n')
    with pytest.raises(ValueError, match=rf"t\.csv, line 122.*'e' .*{message}"):
        read_all(path)


@pytest.mark.parametrize("header", ["", "id,e\n"])
def test_missing_vectors_keep_their_place_when_they_are_to_be_skipped(path, header):
    path.write_text(header + 'a,\nb,"{1,NULL}"\nc,"[2,3]"\nd,\\N\n')
    dataset = gpupca.read(path, header=bool(header), skip_missing=True).in_place()
    nan = np.nan
    assert_array_equal(np.concatenate(list(dataset)), [[nan, nan], [1, nan], [2, 3], [nan, nan]])
