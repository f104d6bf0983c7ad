"""h5py, zarr and other stores are read a block at a time."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpupca import PCA, IncrementalPCA
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import ALL
from tests.support.memory import peak_bytes
from tests.support.reference import assert_contract, with_deviations

X = (with_deviations(6000, np.arange(1.0, 33) ** -1) + 9).astype(np.float32)


class Store:
    """It gives nothing but slices, and counts the entries that it gave."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.sizes = []

    def __getitem__(self, key):
        assert all(isinstance(part, slice) for part in key)
        piece = self.array[key].copy()
        self.sizes.append(piece.size)
        return piece


@pytest.fixture(params=["h5py", "h5py in chunks", "zarr"])
def stored(request, tmp_path):
    if request.param == "zarr":
        zarr = pytest.importorskip("zarr")
        yield lambda array: zarr.create_array(tmp_path / "a.zarr", data=array)
        return
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        chunks = request.param.endswith("chunks") or None
        yield lambda array: file.create_dataset("a", data=array, chunks=chunks)


@pytest.mark.parametrize("shape", [(6000, 32), (3, 2000, 32), (60, 3200)])
def test_real_stores(stored, shape):
    rows = X.reshape(shape).astype(">f4")
    store = stored(rows)
    pca = PCA(3).fit(store)
    expected = assert_contract(pca, rows).scores(rows, 3)
    assert_allclose(pca.transform(store), expected, atol=1e-5 * abs(expected).max())
    if shape[-1] == 32:
        assert_contract(IncrementalPCA(3).partial_fit(store), rows)


@pytest.mark.parametrize("chunks", [None, (2, 2, 2, 2)])
def test_any_rows_and_columns_can_be_read(chunks):
    rows, indices = X[:60], np.array([59, 4, 4, 31, 0])
    reader = as_matrix(Store(rows.reshape(3, 4, 5, 32), chunks)).reader
    assert_array_equal(reader.take(indices), rows[indices], strict=True)
    for start in range(0, 60, 3):
        for stop in range(start, 61, 4):
            for part in (ALL, slice(1, 30, 2)):
                assert_array_equal(reader.read(slice(start, stop), part), rows[start:stop, part])


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((600_000, 32), None), ((600_000, 32), (30_000, 8)), ((2, 300_000, 32), None)],
)
def test_a_store_is_neither_loaded_whole_nor_read_many_times(shape, chunks):
    store, pca = Store(np.tile(X, (100, 1)).reshape(shape), chunks), PCA(1)
    assert peak_bytes(lambda: pca.fit(store)) < store.array.nbytes / 4
    assert_contract(pca, X, np.full(len(X), 100))
    store.sizes.clear()
    assert peak_bytes(lambda: pca.transform(store)) < store.array.nbytes / 4
    assert len(store.sizes) <= (25 if chunks else 100)
    assert sum(store.sizes) < 1.1 * store.array.size


def test_long_integers_and_masked_entries():
    small = (100 * X[:50]).astype(np.int64)
    assert_contract(PCA(2).fit(Store(small + 2**62)), small)
    with pytest.raises(ValueError, match="null at row 17"):
        PCA(2).fit(Store(np.ma.masked_equal(X[:50], X[17, 3])))


def test_a_store_whose_slices_are_sparse_as_backed_anndata_s_are():
    store = Store(scipy.sparse.csr_array(X * (X > 9)))
    assert_contract(PCA(2).fit(store), X * (X > 9))
