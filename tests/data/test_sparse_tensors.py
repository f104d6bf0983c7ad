"""Sparse torch tensors, on the host and down a card's path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpupca import PCA, ClassicalMDS, IncrementalPCA, KernelPCA
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import ALL
from tests.support.libraries import simulated
from tests.support.memory import peak_bytes
from tests.support.reference import assert_contract

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse (.* tensor support|invariant checks)")

RNG = np.random.default_rng(0)
X = (RNG.integers(1, 8, (80, 12)) * (RNG.random((80, 12)) < 0.3)).astype(np.float32)
X[[0, 40, 79]] = 0


def repeated(dense):
    half = (dense / 2).to_sparse()
    parts = half.indices().flip(1).repeat(1, 2), half.values().flip(0).repeat(2)
    return torch.sparse_coo_tensor(*parts, dense.shape)


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "repeated entries": repeated,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 3)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 3)),
    "hybrid": lambda dense: dense.to_sparse(1),
    "three axes": lambda dense: dense.reshape(4, 20, 12).to_sparse(),
    "batched csr": lambda dense: dense[None].to_sparse_csr(),
}


def host(tensor):
    return tensor.numpy(force=True)


@pytest.fixture(params=["cpu", "simulated", "gpu"])
def dense(request, monkeypatch):
    if request.param == "simulated":
        simulated("simulated", (8, 9), monkeypatch)
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("torch has no cuda device")
    return torch.tensor(X, device="cuda" if request.param == "gpu" else "cpu")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout(dense, layout):
    sparse = layout(dense)
    pca = PCA(3).fit(sparse)
    expected = assert_contract(pca, X, host=host).scores(X, 3)
    scores = pca.transform(sparse)
    assert (scores.device, scores.shape) == (dense.device, (*sparse.shape[:-1], 3))
    assert_allclose(host(scores).reshape(80, 3), expected, atol=1e-4)
    assert_contract(IncrementalPCA(3).partial_fit(sparse), X, host=host)
    reader = as_matrix(sparse).reader
    assert_array_equal(reader.read(slice(9, 41), slice(2, 11, 3)).tolist(), X[9:41, 2:11:3])
    assert_array_equal(reader.read(ALL, ALL).tolist(), X)
    assert_array_equal(reader.take(np.array([7, 0, 7])).tolist(), X[[7, 0, 7]])


@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "int64", "bool"]
)
def test_every_dtype(dense, dtype):
    sparse = dense.to_sparse().to(getattr(torch, dtype))
    values = X != 0 if dtype == "bool" else X
    weights = np.arange(80) % 3
    pca = PCA(3).fit(sparse, sample_weight=weights)
    is_low_precision = dtype not in ("float64", "int64", "bool")
    assert_contract(pca, values.astype("f4" if is_low_precision else "f8"), weights, host)
    assert pca.components_.dtype == (torch.float32 if is_low_precision else torch.float64)


def test_other_estimators_and_errors(dense):
    sparse = dense.to_sparse_csr()
    expected = KernelPCA(2, kernel="rbf", gamma=0.01).fit_transform(X)
    found = KernelPCA(2, kernel="rbf", gamma=0.01).fit(sparse).transform(sparse)
    assert_allclose(host(found), expected, atol=1e-4)
    with pytest.raises(TypeError, match=r"(?i)sparse"):
        ClassicalMDS(2, metric="precomputed").fit(torch.cdist(dense, dense).to_sparse())
    dense[5, 3] = torch.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 3"):
        PCA(2).fit(dense.to_sparse())


def test_scores_are_differentiable(dense):
    pca = PCA(1).fit(dense)
    pca.transform(dense.requires_grad_().to_sparse()).sum().backward()
    assert_allclose(host(dense.grad), (X != 0) * host(pca.components_), atol=1e-6)


def test_a_large_tensor_on_the_host_is_not_made_dense():
    diagonal = torch.arange(1, 20_001) ** -1.0
    sparse = torch.sparse_coo_tensor(torch.arange(20_000).repeat(2, 1), diagonal)
    pca = PCA(2, center=False)
    assert peak_bytes(lambda: pca.fit(sparse)) < 60e6
    assert_allclose(pca.singular_values_, [1, 0.5], rtol=5e-5)


def test_layers_refuse_a_sparse_tensor_with_advice():
    from gpupca import nn

    for call in (nn.PCA(12, 2), nn.Whitening(12), nn.functional.whiten):
        with pytest.raises(TypeError, match=r"sparse_csr: use x.to_dense\(\)"):
            call(torch.tensor(X).to_sparse_csr())
