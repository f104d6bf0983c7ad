"""Every kind of container, read without copying it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from gpupca import PCA
from gpupca.data.inputs import as_matrix
from tests.support.memory import peak_bytes
from tests.support.reference import assert_contract, with_deviations

CONTAINERS = {
    "fortran": np.asfortranarray,
    "reversed": lambda X: np.ascontiguousarray(X[::-1, ::-1])[::-1, ::-1],
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "big-endian": lambda X: X.astype(">f4"),
    "read-only": lambda X: np.broadcast_to(X, X.shape),
    "unmasked": np.ma.masked_invalid,
    "list": np.ndarray.tolist,
    "list of rows": list,
    "objects": lambda X: X.astype(object),
    "pandas": pd.DataFrame,
    "nullable pandas": lambda X: pd.DataFrame(X).astype("Float64"),
    "polars": lambda X: pl.DataFrame(X, orient="row"),
    "csr": scipy.sparse.csr_matrix,
    "csc": scipy.sparse.csc_array,
    "coo": scipy.sparse.coo_array,
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("shape", [(50, 6), (6000, 20), (40, 2600)])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(container, shape):
    X = (np.random.default_rng(0).standard_normal(shape) + 40).astype(np.float32)
    data = CONTAINERS[container](X)
    pca = PCA(3).fit(data)
    assert_contract(pca, X)
    scores = pca.transform(data)
    assert type(scores) is np.ndarray
    assert_allclose(scores, pca.transform(X), atol=1e-4)


@pytest.mark.parametrize("route", ["covariance", "gram"])
@pytest.mark.parametrize("container", ["pandas", "nullable pandas", "polars"])
def test_a_large_frame_is_read_in_blocks(monkeypatch, container, route):
    monkeypatch.setattr("gpupca.data.containers.CONVERTED_AT_ONCE", 1000)
    X = with_deviations(400, np.geomspace(3, 1, 260)) + 40
    frame = CONTAINERS[container](X)
    pca = PCA(3, svd_solver=route)
    scores = pca.fit_transform(frame)
    assert_allclose(scores, assert_contract(pca, X).scores(X, 3), atol=1e-6)


def test_mixed_column_types_and_pandas_output():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": rng.random(30), "b": rng.integers(0, 9, 30), "c": rng.random(30) > 0.5},
        index=np.arange(30) + 100,
    )
    pca = PCA(2).set_output(transform="pandas")
    scores = pca.fit_transform(frame)
    assert_contract(pca, frame.to_numpy(float))
    assert list(pca.feature_names_in_) == ["a", "b", "c"]
    assert list(scores.columns) == ["pca0", "pca1"]
    assert scores.index.equals(frame.index)


@pytest.mark.parametrize("route", ["covariance", "krylov", "qr"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_memmap_is_never_copied_whole(tmp_path, route, dtype):
    X = (with_deviations(20_000, np.arange(1.0, 33) ** -1) + 9).astype(dtype)
    np.save(tmp_path / "X.npy", np.asfortranarray(np.tile(X, (40, 1))))
    mapped, pca = np.load(tmp_path / "X.npy", mmap_mode="r"), PCA(2, svd_solver=route)
    assert peak_bytes(lambda: pca.fit(mapped)) < mapped.nbytes / 4
    assert_contract(pca, X, np.full(len(X), 40))


@pytest.mark.parametrize("route", ["auto", "covariance", "gram", "krylov", "qr"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sparse_with_weights_and_a_full_column_far_from_zero(route, dtype):
    rng = np.random.default_rng(0)
    X = (rng.random((500, 300)) < 0.02) * rng.uniform(1, 2, (500, 300))
    X[:, 7] = 1e5 + rng.standard_normal(500)
    X, weights = X.astype(dtype), rng.integers(0, 3, 500)
    spoilt = np.where((weights == 0)[:, None] & (X > 0), np.nan, X)
    pca = PCA(5, svd_solver=route, standardize=True)
    pca.fit(scipy.sparse.csr_array(spoilt), sample_weight=weights)
    assert_contract(pca, X, weights)
    sparse = scipy.sparse.csr_array(X)
    assert_allclose(pca.transform(sparse), pca.transform(X), atol=1e-4)
    assert_allclose(pca.score_samples(sparse), pca.score_samples(X), rtol=1e-6)


def test_a_large_sparse_matrix_is_not_made_dense():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((60_000, 8000), density=5e-4, random_state=rng, format="csr")
    X = X @ scipy.sparse.diags_array(np.arange(1, 8001) ** -1.0)
    pca = PCA(4)
    assert peak_bytes(lambda: pca.fit_transform(X)) < 60e6
    assert pca.solver_ == "krylov"
    expected = scipy.sparse.linalg.LinearOperator(
        (8000, 8000), lambda v: X.T @ (X @ v - (X @ v).mean()), dtype=float
    )
    values = scipy.sparse.linalg.eigsh(expected, 4, v0=np.ones(8000))[0][::-1]
    assert_allclose(pca.singular_values_**2, values, rtol=1e-9)


def test_wide_ill_conditioned_sparse_data_with_a_mean():
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((40, 40)) * np.logspace(0, -8, 40)) @ rng.standard_normal((40, 3000))
    X += rng.standard_normal(3000) * X.std()
    assert_contract(PCA(36).fit(scipy.sparse.csr_array(X)), X)


@pytest.mark.parametrize("route", ["auto", "krylov"])
def test_sparse_counts_beside_unscaled_columns_need_no_dense_solver(route):
    rng = np.random.default_rng(0)
    X = rng.poisson(1 / np.arange(1, 401), (1500, 400)).astype(float)
    X[:, :2] = rng.normal([5e4, 0], [1e4, 1e5], (1500, 2))
    pca = PCA(10, svd_solver=route).fit(scipy.sparse.csr_array(X))
    assert_contract(pca, X)
    assert pca.solver_ == "krylov" or route == "auto"


def test_a_narrow_krylov_block_misses_no_copy_of_a_repeated_variance():
    X = scipy.sparse.diags_array(np.r_[np.full(30, 9.0), np.geomspace(5, 1e-9, 2970)])
    pca = PCA(32, center=False, svd_solver="krylov").fit(X)
    assert pca.solver_ == "krylov"
    assert_allclose(pca.singular_values_, X.diagonal()[:32], rtol=1e-9)


def test_categories_of_numbers_and_sparse_columns():
    X = np.random.default_rng(0).integers(0, 4, (50, 4)).astype(float)
    frame = pd.DataFrame(X).astype({0: "category", 1: "Sparse[float]", 2: object})
    assert_contract(PCA(2).fit(frame), X)


def test_a_frame_of_sparse_columns_is_its_sparse_matrix():
    X = scipy.sparse.random_array((300, 40), density=0.1, random_state=np.random.default_rng(0))
    frame = pd.DataFrame({f"x{j}": c for j, c in enumerate(X.toarray().T)})
    frame = frame.astype(pd.SparseDtype(float, 0.0)).assign(dense=np.arange(300) / 300)
    assert as_matrix(frame).is_sparse
    pca = PCA(3).fit(frame)
    assert_contract(pca, np.c_[X.toarray(), frame["dense"]])
    assert list(pca.feature_names_in_) == list(frame)


@pytest.mark.parametrize("kind", [pa.Table, pa.RecordBatch])
@pytest.mark.parametrize("name", [None, "id"])
def test_the_index_in_an_arrow_table_is_not_a_feature(kind, name):
    X = with_deviations(200, [3, 2, 1])
    frame = pd.DataFrame(X, columns=list("abc")).rename_axis(name).sample(frac=1, random_state=0)
    pca = PCA(2).fit(kind.from_pandas(frame))
    scores = assert_contract(pca, X).scores(frame.to_numpy(), 2)
    assert_allclose(pca.transform(kind.from_pandas(frame)), scores, atol=1e-9)
    assert list(pca.feature_names_in_) == list("abc")


@pytest.mark.parametrize("labels", [list("abc"), [400.5, 410.0, 420.5]])
def test_a_labelled_array_must_keep_the_order_of_its_features(labels):
    X = with_deviations(50, [3, 2, 1])
    array = pytest.importorskip("xarray").DataArray(X, {"band": labels}, ["row", "band"])
    pca = PCA(2).fit(array)
    assert_allclose(pca.transform(array), assert_contract(pca, X).scores(X, 2), atol=1e-9)
    with pytest.raises(ValueError, match="same order"):
        pca.transform(array[:, ::-1])


def test_dask_partitions_are_read_by_their_own_dtypes():
    frames = pytest.importorskip("dask.dataframe")
    X = np.random.default_rng(0).integers(0, 3, (90, 3))
    X[:30] += 1  # The first partition has no zero, and stays int64.
    lazy = frames.from_pandas(pd.DataFrame(X), 3)
    lazy = lazy.map_partitions(lambda part: part.where(part > 0, 0.5), meta=lazy._meta)
    pca, expected = PCA(2).fit(lazy), np.where(X, X, 0.5)
    scores = assert_contract(pca, expected).scores(expected, 2)
    assert_allclose(pca.transform(lazy).compute(), scores, atol=1e-9)


def test_a_dask_series_of_vectors():
    frames, X = pytest.importorskip("dask.dataframe"), with_deviations(60, [3, 2, 1])
    with pytest.importorskip("dask").config.set({"dataframe.convert-string": False}):
        series = frames.from_pandas(pd.Series(list(X)), 3)
    pca = PCA(2).fit(series)
    assert_allclose(pca.transform(series).compute(), assert_contract(pca, X).scores(X, 2), 0, 1e-9)
    with pytest.raises(TypeError, match="convert-string"):
        pca.fit(frames.from_pandas(pd.Series(list(X)), 3))
