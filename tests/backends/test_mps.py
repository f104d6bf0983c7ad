"""Apple's GPUs, whose backend is run here on CPU tensors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA, IncrementalPCA
from gpupca.backends import HOST
from gpupca.backends.checks import SELF_TESTS
from tests.support.reference import assert_contract, with_deviations

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from gpupca.backends.pytorch import TorchMps  # noqa: E402

X = (with_deviations(6000, np.arange(1, 49) ** -0.5) + 0.1).astype(np.float32)


class Mac(TorchMps):
    has_float64, name = False, "mps:0"


class MatmulPrecision(TorchDispatchMode):
    """Records the inner size of each of torch's products."""

    def __init__(self):
        super().__init__()
        self.inner = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.inner.append(args[0].shape[-1])
        return function(*args, **(kwargs or {}))


@pytest.fixture
def mac(monkeypatch):
    backend = Mac(torch.device("cpu"))
    monkeypatch.setattr(SELF_TESTS, "_verdicts", {})
    monkeypatch.setattr("gpupca.backends.lookup._find", lambda *_: backend)
    monkeypatch.setattr("gpupca.backends.pytorch.on_device", lambda _: backend)
    return backend


@pytest.mark.parametrize("device", ["mps", "auto"])
def test_numpy_multiplies_a_stream(mac, device):
    with MatmulPrecision() as products:
        models = [
            IncrementalPCA(3, device=device).partial_fit(X),
            IncrementalPCA(3, device=device).fit(X),
            PCA(3, device=device).fit(iter(np.split(X, 3))),
        ]
        for model in models:
            assert_contract(model, X)
            assert model.device_ == "cpu"
    assert products.inner == []


def test_no_inner_size_reaches_32767(mac):
    wide = np.random.default_rng(0).normal(size=(200, 40_000)) / np.sqrt(np.arange(1, 201))[:, None]
    wide = wide.astype(np.float32)
    with MatmulPrecision() as products:
        pca = PCA(2, device="mps", svd_solver="krylov").fit(wide)
    assert pca.attempts_[0].arithmetic == "float32"
    assert 10_000 < max(products.inner) < 32_767
    assert_contract(pca, wide)


def test_wrong_products_are_found_before_they_are_used(mac):
    mac.stacked_product = lambda stack: (stack.mT @ stack).sum(0) * 1.001
    pca = PCA(3, device="mps").fit(X)
    assert "MPS's float32 product is not used" in pca.explain()
    assert_contract(pca, X)


def test_float64_work_stays_in_torch_only_for_a_gradient(mac, monkeypatch):
    monkeypatch.undo()
    rows = torch.ones(2, 2, requires_grad=True)
    assert mac.f64 is HOST
    backend = mac.view(rows, differentiable=True)[0]
    backend.f64.asarray(rows, "float64").sum().backward()
    assert_allclose(rows.grad, 1)
