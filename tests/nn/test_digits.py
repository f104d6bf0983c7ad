"""The layers and functions on int8 digits, against the same input in float64, which takes none."""

import copy
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from gpupca.backends import digits
from gpupca.backends.checks import SELF_TESTS
from gpupca.nn import PCA, Whitening, operators
from gpupca.nn.functional import pca, svd, whiten
from tests.nn.references import assert_near, gradient, normal, with_dead_features, with_spreads
from tests.support import simulated_card
from tests.support.libraries import LIBRARIES
from tests.support.reference import excess, reference

pytestmark = pytest.mark.filterwarnings("ignore:.*group_size")

X = with_spreads(200, np.geomspace(5, 0.2, 24)).float()
INPUTS = {
    "plain": X,
    "large mean": X + 1e5,
    "scales from 1e3 to 1e-2": normal(200, 24) * torch.logspace(3, -2, 24),
    "rank 4": normal(200, 4) @ normal(4, 24, seed=1),
    "copied features": 30 * normal(200, 12).repeat(1, 2),
    "few large rows": 30 * normal(8, 24),
    "dead features": with_dead_features(200, 24),
    "one huge row": X * torch.where(torch.arange(200) == 7, 1e3, 1)[:, None],
}


def iterating(x):
    layer = Whitening(24, device=x.device)
    layer._iterates = lambda: True
    return layer(x)


FUNCTIONS = {
    "whiten": whiten,
    "masked": lambda x: whiten(x, mask=torch.arange(len(x)) % 3),
    "grouped": lambda x: Whitening(24, group_size=12, device=x.device)(x),
    "iterated": iterating,
    "pca": lambda x: pca(x, 3).scores,
    "steady": lambda x: PCA(24, 3, whiten=True, device=x.device)(x),
    "svd": lambda x: svd(x - x[:1], 3).U,
}


@pytest.fixture(params=["simulated-int8", "gpu-torch-int8"])
def device(request, monkeypatch):
    LIBRARIES[request.param](request.param, monkeypatch)
    monkeypatch.setattr(operators, "LEAST_WORK", 0)
    monkeypatch.setattr(digits, "_split", Mock(wraps=digits._split))
    yield "cuda" if request.param.startswith("gpu") else "cpu"
    assert SELF_TESTS.failures() == []


def with_gradient(function, x):
    output = function(x := x.detach().requires_grad_())
    grad = normal(*output.shape, seed=7).float().to(output)
    return output.cpu(), torch.autograd.grad(output, x, grad)[0].cpu()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("case", INPUTS)
def test_values_and_gradients_are_those_of_float64(device, name, case):
    x = INPUTS[case].float().to(device)
    Whitening(1, device=device)  # This runs the self-test.
    digits._split.reset_mock()
    expected = with_gradient(FUNCTIONS[name], x.double())
    assert not digits._split.called
    for found, wanted in zip(with_gradient(FUNCTIONS[name], x), expected, strict=True):
        assert_near(found, wanted, 1e-6)
    assert digits._split.called


@pytest.mark.parametrize("case", INPUTS)
def test_the_contract_for_all_components(device, case):
    x = INPUTS[case].float()
    fit = pca(x.to(device), min(x.shape))
    singular = (fit.variances.cpu().double() * (len(x) - 1)).sqrt()
    assert excess(reference(x.numpy()), singular, fit.components.cpu(), True) <= 1


def test_a_small_feature_keeps_its_digits_beside_large_ones(device):
    x = (normal(200, 24) * torch.logspace(4, -2, 24)).float().to(device)
    for found, wanted in zip(*(with_gradient(iterating, y) for y in (x, x.double())), strict=True):
        assert_near(found, wanted, 2e-7)


def test_a_loss_of_the_subspace_has_its_gradient_at_a_tie(device):
    def projector(x):
        components = pca(x, 2).components
        return components.mT @ components

    x = with_spreads(60, [3, 3, 1, 1]).float().to(device)
    assert_near(with_gradient(projector, x)[1], with_gradient(projector, x.double())[1], 1e-6)


def test_compile_vmap_autocast_and_nan(device):
    def loss(x):
        return whiten(x).sin().sum()

    x = torch.stack([X, X.flip(0) * 2, X * torch.nan]).to(device)
    expected = gradient(loss, x[:2].double()).cpu()
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with torch.autocast(device):
        grads = torch.func.vmap(torch.func.grad(loss))(x), gradient(compiled, x)
    for grad in grads:
        assert_near(grad[:2].cpu(), expected, 1e-6)
        assert grad[2].isnan().all()


def test_eval_takes_digits_unless_it_is_differentiated_or_exported(device):
    layer, x = Whitening(24, momentum=None, device=device), X.to(device)
    expected = layer(x.double())
    layer.eval()
    digits._split.reset_mock()
    slope = layer(2 * x) - layer(x)
    with torch.no_grad():
        tangent = torch.func.jvp(torch.func.vmap(layer), (x[None],), (x[None],))[1][0]
        assert "ops.gpupca" not in str(torch.export.export(layer, (x,)).graph)
        assert not digits._split.called
        assert_near(layer(x).cpu(), expected.cpu(), 1e-6)
    assert digits._split.called
    assert_near(tangent.cpu(), slope.cpu(), 1e-6)


def assigned(layer):
    loaded = Whitening(4, device="meta")
    loaded.load_state_dict(layer.state_dict(), assign=True)


@pytest.mark.parametrize(
    "place",
    [
        lambda layer: Whitening(4),
        lambda layer: layer.to("cpu"),
        lambda layer: pickle.loads(pickle.dumps(layer)),
        copy.deepcopy,
        assigned,
    ],
)
def test_placing_a_layer_runs_the_self_test_so_that_no_step_waits_for_it(place, monkeypatch):
    layer = Whitening(4)
    monkeypatch.setattr(digits, "_self_test", self_test := Mock())
    simulated_card.install(simulated_card.GEFORCE, monkeypatch, fresh=True)
    place(layer)
    self_test.assert_called_once()


@pytest.mark.parametrize("device", ["gpu-torch-int8"], indirect=True)
def test_a_capture_never_runs_the_self_test(device, monkeypatch):
    layer, x = Whitening(24, device=device), X.to(device)
    monkeypatch.setattr(operators, "_self_tested", set())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(digits, "serves", Mock(side_effect=AssertionError))
    assert_near(layer(x).cpu(), layer(x.double()).cpu(), 1e-6)
