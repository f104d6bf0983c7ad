"""A column of vectors is rows, in every library that has one."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import ColumnTransformer

import gpupca
from gpupca import PCA, IncrementalPCA
from gpupca.data import containers
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import ALL
from tests.support.memory import peak_bytes
from tests.support.reference import assert_contract, with_deviations

X = (with_deviations(60, 2.0 ** -np.arange(6)) + 3).astype(np.float32)


def arrow(rows):
    array = pa.array(rows.ravel())
    for length in rows.shape[:0:-1]:
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, length, np.int32), array)
    return array


def chunked(rows):
    return pa.chunked_array([arrow(part) for part in (rows[:7], rows[:0], rows[7:9], rows[9:])])


def list_views(rows):
    return pa.chunked_array(
        pa.ListViewArray.from_arrays(c.offsets[:-1], c.value_lengths(), c.values)
        for c in chunked(rows).chunks
    )


def data_set(column, **others):
    return pytest.importorskip("datasets").Dataset(pa.table({"emb": column, **others}))


def shuffled(rows):
    order = np.random.default_rng(0).permutation(len(rows))
    return data_set(chunked(rows[order]), id=order).select(np.argsort(order))["emb"]


COLUMNS = {
    "pandas arrays": lambda X: pd.Series(list(X), index=np.arange(len(X))[::-1]),
    "pandas lists": lambda X: pd.Series(X.tolist()),
    "pandas values": lambda X: pd.Series(list(X)).to_numpy(),
    "pandas from Arrow": lambda X: arrow(X).to_pandas(),
    "pandas in Arrow": lambda X: pd.Series(pd.arrays.ArrowExtensionArray(chunked(X))),
    "pandas table": lambda X: pd.DataFrame({"emb": list(X)}),
    "Polars list": lambda X: pl.from_arrow(chunked(X), rechunk=False),
    "Polars array": lambda X: pl.Series(X),
    "Polars table": lambda X: pl.DataFrame({"emb": X}),
    "Arrow array": arrow,
    "Arrow chunks": chunked,
    "Arrow list views": list_views,
    "Arrow tensor": pa.FixedShapeTensorArray.from_numpy_ndarray,
    "Arrow table": lambda X: pa.table({"emb": chunked(X)}),
    "Arrow batch": lambda X: pa.record_batch({"emb": arrow(X)}),
    "data set": lambda X: data_set(chunked(X)),
    "data set format": lambda X: data_set(arrow(X), id=X.ravel()[: len(X)]).with_format(
        "numpy", "emb"
    ),
    "data set field": lambda X: data_set(pa.StructArray.from_arrays([arrow(X)], "v"))["emb"]["v"],
    "shuffled column": shuffled,
}
every_column = pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)


@every_column
@pytest.mark.parametrize("shape", [(60, 6), (20, 3, 6)])
def test_a_column_is_rows(make, shape):
    rows = X.reshape(shape)
    column = make(rows)
    pca = PCA(3).fit(column)
    expected = assert_contract(pca, rows).scores(rows, 3)
    assert not hasattr(pca, "feature_names_in_")
    assert_allclose(pca.transform(column), expected, atol=1e-5)
    assert_contract(IncrementalPCA(3).partial_fit(column), rows)
    assert_contract(PCA(3).fit([column, make(rows + 1)]), np.r_[rows, rows + 1])
    assert_contract(IncrementalPCA(3).partial_fit([column, column]), np.r_[rows, rows])


@pytest.mark.parametrize("name", ["pandas arrays", "Arrow list views", "shuffled column"])
def test_any_rows_and_columns_can_be_read(name, monkeypatch):
    monkeypatch.setattr(containers, "LARGE_BLOCK", 40)
    reader, indices = (
        as_matrix(COLUMNS[name](X.reshape(20, 3, 6))).reader,
        np.array([59, 4, 4, 31, 0]),
    )
    assert_array_equal(reader.take(indices), X[indices], strict=True)
    for rows in (ALL, slice(4, 5), slice(20, 50), slice(6, 6)):
        for part in (ALL, slice(1, 6, 2)):
            assert_array_equal(reader.read(rows, part), X[rows, part], strict=True)


@pytest.mark.parametrize("name", ["pandas arrays", "Polars table", "shuffled column"])
def test_every_estimator_and_select_take_a_column(name):
    column = COLUMNS[name](X)
    for kind in (gpupca.KernelPCA, gpupca.ClassicalMDS, gpupca.LinearAutoencoder):
        expected = kind(2).fit(X).transform(X)
        assert_allclose(kind(2).fit(column).transform(column), expected, atol=1e-4)
    distances = abs(X[:9, :1] - X[:9, 0])
    line = gpupca.ClassicalMDS(1, metric="precomputed").fit_transform(COLUMNS[name](distances))
    assert_allclose(abs(line - line.T), distances, atol=1e-4)
    whitened = gpupca.Whitening().fit_transform(column)
    assert_allclose(np.cov(whitened.T), np.eye(6), atol=1e-3)
    assert gpupca.select.by_recall(column, 0.7) == gpupca.select.by_recall(X, 0.7)


@pytest.mark.parametrize("name", ["Polars list", "Polars array", "Arrow chunks", "pandas in Arrow"])
def test_a_block_within_a_chunk_is_a_view(name):
    reader = as_matrix(COLUMNS[name](X)).reader
    assert np.shares_memory(reader.read(slice(10, 50), ALL), reader.read(slice(20, 30), ALL))


@pytest.mark.parametrize("shape", [(1000, 64), (1, 64_000)])
def test_many_chunks_are_never_joined(shape):
    rows = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    column = pa.chunked_array([arrow(rows)] * 400 + [arrow(rows + 1)])
    pool, before = pa.proxy_memory_pool(pa.default_memory_pool()), pa.default_memory_pool()
    pa.set_memory_pool(pool)
    try:
        peak = peak_bytes(lambda: as_matrix(column).reader.read(ALL, slice(0, 1)))
        peak = max(peak, peak_bytes(lambda: PCA(1).fit(column)) if len(rows) > 1 else 0)
    finally:
        pa.set_memory_pool(before)
    assert peak + pool.max_memory() < 400 * rows.nbytes / 2


@pytest.mark.parametrize("make", [pd.Series, pl.Series, pa.array, lambda r: data_set(pa.array(r))])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_nulls_and_ragged_rows(make, dtype):
    values = (10 * X).astype(dtype)
    rows, weights = list(values), np.ones(60)
    rows[0] = rows[41] = None
    weights[[0, 41]] = 0
    column = pl.from_arrow(pa.array(rows)) if make is pl.Series else make(rows)
    with pytest.raises(ValueError, match=r"null at row (0|41)"):
        PCA(2).fit(column)
    assert_contract(PCA(2).fit(column, sample_weight=weights), values, weights)
    with pytest.raises(ValueError, match="NaN at row 41"):
        IncrementalPCA(2).partial_fit(column, sample_weight=np.arange(60))
    with pytest.raises(ValueError, match=r"Row 41 of X has .*, but other"):
        PCA(2).fit(make([*values[:41], values[41, :5], *values[42:]]))


def test_rows_that_a_data_set_leaves_out_are_not_read(tmp_path):
    whole = data_set(pa.array([None, X[0, :2], *X]), id=np.arange(-2, 60))
    whole.save_to_disk(tmp_path)
    mapped = pytest.importorskip("datasets").load_from_disk(tmp_path)
    kept = mapped.filter(lambda row: row["id"] >= 0).shuffle(seed=0)
    pca = PCA(2).fit(kept["emb"])
    expected = assert_contract(pca, X).scores(X[list(kept["id"])], 2)
    assert_allclose(pca.transform(kept["emb"]), expected, atol=1e-5)
    with pytest.raises(ValueError, match="null at row 3"):
        pca.transform(mapped.select([9, 8, 7, 0])["emb"])


def test_rows_of_several_dtypes_and_long_integers_lose_nothing():
    mixed = pd.Series([np.zeros(6, int), *X])
    assert_contract(PCA(2).fit(mixed), np.r_[np.zeros((1, 6)), X])
    small = (100 * X).astype(np.int64)
    for make in (arrow, COLUMNS["pandas arrays"]):
        assert_contract(PCA(2).fit(make(small + 2**62)), small)


@pytest.mark.parametrize(
    "make",
    [pd.DataFrame, pl.DataFrame, pa.table, lambda c: data_set(**{"column": arrow(X)}, id=c["id"])],
)
def test_a_table_with_more_columns_is_refused_with_advice_that_works(make):
    table = make({"id": np.arange(60), "emb": list(X)})
    with pytest.raises(ValueError, match=r"beside other columns.*X\['emb'\]"):
        PCA(2).fit(table)
    assert_contract(PCA(2).fit(table["emb"]), X)


@pytest.mark.parametrize(("key", "start"), [("emb", 0), (["emb"], 5)])
def test_a_column_transformer_can_reduce_a_column(key, start):
    # scikit-learn 1.6 gives the output the index of a DataFrame, but not that of a Series.
    frame = pd.DataFrame({"id": np.arange(60), "emb": list(X)}, index=np.arange(60) + start)
    steps = ColumnTransformer([("v", PCA(2), key)], remainder="passthrough")
    result = steps.set_output(transform="pandas").fit_transform(frame)
    assert list(result.columns) == ["v__pca0", "v__pca1", "remainder__id"]
    zca = ColumnTransformer([("v", gpupca.Whitening(), key)]).fit(frame)
    assert list(zca.get_feature_names_out()) == [f"v__x{index}" for index in range(6)]
    assert result.index.equals(frame.index)


def test_a_column_of_lists_is_not_copied_whole():
    column = pd.Series(np.tile(X, 100).tolist() * 10)
    peak = peak_bytes(lambda: as_matrix(column).reader.read(slice(61, 63), ALL))
    assert peak < 600 * 600 * 8 / 3


def test_cells_that_are_not_plain_numbers():
    rows = X.tolist()
    for cell, message in [
        ([*rows[5][:5], None], "NaN at row 5, column 5"),
        (np.ma.masked_equal(X[5], X[5, 2]), "NaN at row 5, column 2"),
        ([*rows[5][:5], "1.5"], "Row 5 of X is a list, but no vector of numbers: it holds text"),
        (3.0, r"Row 5 of X has shape \(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            PCA(2).fit(pd.Series([*rows[:5], cell, *rows[6:]]))
    with pytest.raises(ValueError, match="Column 0 of X holds integers"):
        PCA(1).fit(pd.Series([[2**62 + i, i / 2] for i in range(9)]))


def test_a_column_of_tensors():
    rows = pytest.importorskip("torch").tensor(X, requires_grad=True).bfloat16()
    assert_contract(PCA(2).fit(pd.Series(list(rows))), rows.float().numpy(force=True))


def test_an_empty_column():
    pca = PCA(2).fit(X)
    assert pca.transform(pl.Series(X)[:0]).shape == (0, 2)
    with pytest.raises(ValueError, match="no rows, so its vectors have no length"):
        pca.transform(arrow(X)[:0])
