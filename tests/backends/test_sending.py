"""Host data sent to a device block by block, with `device=`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA, IncrementalPCA, backends, load
from tests.support.reference import assert_contract, with_deviations

X = (with_deviations(30_000, np.linspace(3, 1, 20)) + 50).astype(np.float32)


@pytest.fixture
def device(library, monkeypatch):
    """The name of the library's device, which for those that are no GPU stands in for one."""
    backend = backends.backend_of(library.array(X[:1]))
    if library.name in ("numpy", "torch"):
        pytest.skip("the host")
    monkeypatch.setattr("gpupca.backends.lookup._find", lambda *_: backend)
    return backend.name


@pytest.mark.parametrize("solver", ["covariance", "krylov", "qr"])
def test_results_stay_in_the_library_of_the_data(device, solver):
    data = np.broadcast_to(X[6000::-1], (6001, 20))  # read-only, with a negative stride
    pca = PCA(4, device="cuda", svd_solver=solver).fit(data)
    assert pca.device_ == device
    assert type(pca.components_) is np.ndarray
    scores = assert_contract(pca, data).scores(data, 4)
    assert_allclose(pca.transform(data), scores, atol=1e-3)


def test_batches(library, device):
    batches = np.array_split(X, [5, 10, 4000, 4100, 20_000])
    assert_contract(PCA(4, device="auto").fit(iter(batches)), X)
    assert IncrementalPCA(4, device="auto").partial_fit(batches[0]).device_ == (
        device if library.has_float64 and not library.name.startswith("jax") else "cpu"
    )


def test_a_model_fitted_on_a_gpu_serves_without_one(device, tmp_path, monkeypatch):
    pca = PCA(4, device="cuda").fit(X)
    scores, pickled = pca.transform(X), pickle.dumps(pca)
    pca.save(tmp_path / "model.safetensors")
    monkeypatch.setattr("gpupca.backends.lookup._find", lambda *_: None)
    for restored in [load(tmp_path / "model.safetensors"), pickle.loads(pickled)]:
        assert_allclose(restored.transform(X), scores, atol=1e-4)


def test_rows_past_two_billion_entries(library):
    if not library.name.startswith("gpu-") or not library.has_float64:
        pytest.skip("8.6 GB on a CUDA card")
    backend = backends.backend_of(library.array(X[:1]))
    if backend.free_memory() < 12e9:
        pytest.skip("the card has too little memory")
    tile = with_deviations(1000, np.arange(1, 513) ** -0.5).astype(np.float32)
    data = backend.xp.tile(library.array(tile), (4200, 1))
    data[-1000:, 0] += 100
    distinct = np.vstack([tile, library.host(data[-1000:])])
    pca = PCA(4).fit(data)
    expected = assert_contract(pca, distinct, np.repeat([4199, 1], 1000), library.host)
    last = library.host(pca.transform(data)[-1000:])
    assert_allclose(last, expected.scores(distinct[1000:], 4), atol=1e-2)
