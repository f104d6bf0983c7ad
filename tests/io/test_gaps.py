"""Rows that lack a value, and rows that a mask weighs."""

import numpy as np
import pyarrow as pa
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import gpupca
from tests.io.files import ROWS, SUFFIXES, kept_of, read_all, save, save_lines, save_parquet

GAPS = [0, 1, 17, 49]
WHOLE = np.delete(np.arange(50), GAPS)
WEIGHTS = np.arange(50) % 4


def gaps_of(dataset):
    marks = [batch.used for batch in dataset.in_place().batches()]
    return np.flatnonzero(~np.concatenate(marks)).tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rows_with_nan_are_left_out_but_infinity_is_refused(tmp_path, suffix):
    rows = ROWS.copy()
    rows[GAPS, 2] = np.nan
    dataset = gpupca.read(save(tmp_path / f"a{suffix}", rows), skip_missing=True)
    assert (dataset.n_rows, dataset.in_place().n_rows, gaps_of(dataset)) == (46, 50, GAPS)
    assert_array_equal(np.concatenate(list(dataset)), ROWS[WHOLE])
    assert len(np.concatenate(list(dataset.sample(40)))) == 40
    assert [row for batch in dataset.batches() for row in batch.rows] == WHOLE.tolist()
    rows[30, 1] = np.inf
    with pytest.raises(ValueError, match=r"(row 30|line 31).*inf"):
        read_all(save(tmp_path / f"a{suffix}", rows), skip_missing=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("form", ["lists", "table", "wide table"])
def test_nulls_are_left_out_and_the_dtype_stays(tmp_path, monkeypatch, dtype, form):
    rows = (10 * ROWS).astype(dtype)
    holes = np.isin(np.arange(50), GAPS)
    if form == "lists":
        cells = [None if hole else row for hole, row in zip(holes, rows.tolist(), strict=True)]
        cells[17] = [None, *rows[17, 1:].tolist()]
        columns = {"emb": pa.array(cells, pa.list_(pa.from_numpy_dtype(dtype)))}
    else:
        columns = dict(zip("abcdef", rows.T, strict=True)) | {"c": pa.array(rows[:, 2], mask=holes)}
    if form == "wide table":
        monkeypatch.setattr("gpupca.io.arrow_files._MAX_OPEN_COLUMNS", 2)
        monkeypatch.setattr("gpupca.io.arrow_files._MAX_GROUP_BYTES", 0)
    path = save_parquet(tmp_path / "a.parquet", n=range(50), **columns)
    with pytest.raises(ValueError, match=r"row 0.*skip_missing=True"):
        read_all(path, keep="n")
    assert_array_equal(read_all(path, keep="n", skip_missing=True), rows[WHOLE], strict=True)
    assert kept_of(gpupca.read(path, keep="n", skip_missing=True), "n") == WHOLE.tolist()


@pytest.mark.parametrize("kind", [pa.null(), pa.list_(pa.float32()), pa.float64(), pa.string()])
def test_a_shard_whose_vectors_are_all_null(tmp_path, kind):
    save_parquet(tmp_path / "0.parquet", n=[0, 1], emb=pa.nulls(2, kind))
    save_parquet(tmp_path / "1.parquet", n=range(50), emb=list(ROWS))
    assert_array_equal(read_all(tmp_path, skip_missing=True), ROWS, strict=True)
    assert gaps_of(gpupca.read(tmp_path, skip_missing=True)) == [0, 1]
    with pytest.raises(ValueError, match=r"0\.parquet.*'emb'.*skip_missing=True"):
        read_all(tmp_path)


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
@pytest.mark.parametrize("keep", ["*", "id"])
@pytest.mark.parametrize("cut", [0, 2])
def test_ids_are_not_taken_for_the_data_where_vectors_are_missing(tmp_path, suffix, keep, cut):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"id": range(200), "n": 7, "emb": [None] * 150 + ROWS.tolist()})
    for number, part in enumerate([frame[:cut], frame[cut:]]):
        path = tmp_path / f"{number}{suffix}"
        if suffix == ".jsonl":
            part.to_json(path, orient="records", lines=True, double_precision=15)
        else:
            getattr(part, f"to_{suffix[1:]}")(path, index=False)
    dataset = gpupca.read(tmp_path, keep=keep, skip_missing=True)
    assert_array_equal(np.concatenate(list(dataset)).astype("f4"), ROWS)
    assert list(map(str, kept_of(dataset.in_place(), "id"))) == list(map(str, range(200)))


def test_a_shard_with_text_for_vectors_is_refused(tmp_path):
    save_parquet(tmp_path / "0.parquet", emb=[None, "[1, 2]"])
    save_parquet(tmp_path / "1.parquet", emb=list(ROWS))
    with pytest.raises(ValueError, match=r"0\.parquet has string where others"):
        read_all(tmp_path, skip_missing=True)


def test_a_null_column_that_is_not_the_data_costs_no_rows_unnoticed(tmp_path):
    save_parquet(tmp_path / "0.parquet", a=[1.5], note=[None])
    save_parquet(tmp_path / "1.parquet", a=[2.5])
    with pytest.raises(ValueError, match="'note' holds no values"):
        gpupca.read(tmp_path, skip_missing=True)
    assert_array_equal(read_all(tmp_path, skip_missing=True, keep="*"), [[1.5], [2.5]])


def test_leaving_out_every_row_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Every row of .*a\.npy' is left out"):
        gpupca.PCA().fit(gpupca.read(save(tmp_path / "a.npy", ROWS * np.nan), skip_missing=True))


def save_weighted(path, rows, weights):
    match path.suffix:
        case ".npz":
            np.savez(path, emb=np.asfortranarray(rows), w=weights)
        case ".parquet":
            save_parquet(path, emb=rows.tolist(), w=weights.tolist())
        case ".jsonl":
            pairs = zip(rows.tolist(), weights.tolist(), strict=True)
            save_lines(path, [{"emb": row, "w": weight} for row, weight in pairs])
        case ".csv":
            np.savetxt(path, np.c_[rows, weights], delimiter=",", header="a,b,c,d,e,f,w")
    return path


@pytest.mark.parametrize("estimator", ["PCA", "IncrementalPCA"])
@pytest.mark.parametrize(
    ("suffix", "shape"),
    [(".csv", (50,))]
    + [(suffix, shape) for suffix in (".npz", ".parquet", ".jsonl") for shape in [(50,), (2, 25)]],
)
def test_a_mask_counts_repeats_and_excuses_what_it_hides(tmp_path, estimator, suffix, shape):
    rows = ROWS.astype(float)
    rows[4], rows[8] = np.nan, np.inf
    path = save_weighted(tmp_path / f"a{suffix}", rows.reshape(*shape, 6), WEIGHTS.reshape(shape))
    model = getattr(gpupca, estimator)().fit(gpupca.read(path, mask="w"))
    repeated = rows.repeat(WEIGHTS, axis=0)
    assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(repeated.T))[::-1], 1e-9)
    assert_array_equal(read_all(path, mask="w"), rows[WEIGHTS > 0])


@pytest.mark.parametrize("suffix", [".npz", ".parquet", ".csv"])
def test_bad_weights_and_unmasked_gaps_are_placed(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    for bad in (-1, np.inf, np.nan):
        save_weighted(path, ROWS, np.where(np.arange(50) == 37, bad, 1))
        with pytest.raises(ValueError, match=r"(row 37|line 39).*the mask 'w' is"):
            read_all(path, mask="w")
    assert gaps_of(gpupca.read(path, mask="w", skip_missing=True)) == [37]
    save_weighted(path, np.where(np.arange(50)[:, None] == 37, np.nan, ROWS), WEIGHTS)
    with pytest.raises(ValueError, match=r"(row 37|line 39).* has no value"):
        read_all(path, mask="w")


def test_a_mask_must_be_numbers_of_the_rows_shape(tmp_path):
    np.savez(tmp_path / "a.npz", emb=ROWS, short=WEIGHTS[:9], text=WEIGHTS.astype(str))
    with pytest.raises(ValueError, match=r"must have shape \(50,\)"):
        gpupca.read(tmp_path, mask="short")
    with pytest.raises(ValueError, match="must hold numbers"):
        read_all(tmp_path, mask="text")


def test_a_column_that_is_all_nan_is_named_with_advice_that_works(tmp_path):
    path = save_parquet(tmp_path / "a.parquet", a=ROWS[:, 0], b=np.full(50, np.nan))
    with pytest.raises(ValueError, match=r"column 'b', like the rows after it.*drop='b'"):
        read_all(path)
    assert_array_equal(read_all(path, drop="b"), ROWS[:, :1])


@pytest.mark.parametrize("dtype", ["float16", "bool"])
def test_a_table_of_small_types_with_a_null(tmp_path, dtype):
    rows = np.maximum(ROWS[:, :2], 0).astype(dtype)
    columns = {"a": pa.array(rows[:, 0], mask=np.isin(range(50), GAPS)), "b": rows[:, 1]}
    path = save_parquet(tmp_path / "a.parquet", **columns)
    assert_array_equal(read_all(path, skip_missing=True), rows[WHOLE], strict=True)


def test_bfloat16_words_with_a_null(tmp_path):
    rows = ROWS.astype(bfloat16)
    path = save_parquet(tmp_path / "a.parquet", emb=[None, *rows.view(np.uint16)])
    assert_array_equal(read_all(path, skip_missing=True, input_dtype="bfloat16"), rows, strict=True)
