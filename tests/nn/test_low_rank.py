"""`low_rank`, against the truncated SVD of the layer's outputs (Eckart and Young)."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import gpupca
from gpupca.nn import collect, low_rank
from tests.nn.references import assert_near, normal, with_dead_features

X = normal(60, 12) * torch.logspace(1, -2, 12) + 2


def linear(outputs=9, bias=True):
    layer = nn.Linear(12, outputs, bias, dtype=torch.float64)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data = normal(*parameter.shape, seed=seed + 1)
    return layer


def best(layer, x, rank):
    layer, x = layer.cpu().double().requires_grad_(False), x.double()
    bias = layer(0 * x)
    left, values, right = np.linalg.svd((layer(x) - bias).numpy(), full_matrices=False)
    return torch.from_numpy(left[:, :rank] * values[:rank] @ right[:rank]) + bias


@pytest.mark.parametrize("x", [X, X[:7], with_dead_features(60, 12), X[:, :2].repeat(1, 6)])
@pytest.mark.parametrize("outputs", [5, 30])
@pytest.mark.parametrize(
    "fit",
    [
        gpupca.PCA(center=False),
        gpupca.PCA(ddof=0),
        gpupca.PCA(standardize=True, whiten=True),
        gpupca.IncrementalPCA(),
    ],
)
def test_the_outputs_have_the_least_error(fit, outputs, x):
    layer = linear(outputs)
    assert_near(low_rank(layer, fit.fit(x.numpy()), 3)(x), best(layer, x, 3), 1e-9)


def test_weights_count_repeats():
    layer, counts = linear(bias=False), torch.arange(60) % 4
    x = X.repeat_interleave(counts, 0)
    small = low_rank(layer, gpupca.PCA().fit(X, sample_weight=counts), 2)
    assert small[1].bias is None
    assert_near(small(x), best(layer, x, 2), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_result_is_like_the_layer_and_shares_nothing(device, dtype):
    layer, x = linear().to(device, dtype).eval(), X.to(device, dtype)
    layer.weight.requires_grad_(False)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device):
        small = low_rank(layer, gpupca.PCA().fit(x), 4)
    assert torch.equal(state, torch.get_rng_state())
    assert not small.training
    found = [(p.shape, p.dtype, p.device.type, p.requires_grad) for p in small.parameters()]
    shapes = [(4, 12), (9, 4), (9,)]
    assert found == [(shape, dtype, device, shape == (9,)) for shape in shapes]
    small(x).sum().backward()
    assert small[1].bias.data_ptr() != layer.bias.data_ptr()
    assert_near(small(x).cpu(), best(layer, x.cpu(), 4), 20 * torch.finfo(dtype).eps)


def test_gpt2s_conv1d_from_collect():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(12, 12).double()
    fit = collect(layer, "", X.split(20), inputs=True)[""]
    assert_near(low_rank(layer, fit, 3)(X), best(layer, X, 3), 1e-9)


@pytest.mark.parametrize(
    ("layer", "fit", "rank", "error", "message"),
    [
        (linear(), gpupca.PCA(11).fit(X), 3, ValueError, "only 11 of its 12 components"),
        (linear(), gpupca.PCA().fit(X[:3]), 4, ValueError, "only 3 rows"),
        (linear(), gpupca.PCA().fit(X[:, :9]), 3, ValueError, "inputs=True"),
        (linear(), gpupca.PCA(), 3, ValueError, "not fitted"),
        (linear(), [gpupca.PCA().fit(X)], 3, TypeError, "not list"),
        (linear(), gpupca.PCA().fit(X), 10, ValueError, "smaller side, 9"),
        (linear(), gpupca.PCA().fit(X), 0.5, TypeError, "integer"),
        (nn.Conv1d(12, 9, 1), gpupca.PCA().fit(X), 3, TypeError, "not Conv1d"),
    ],
)
def test_bad_arguments_are_refused(layer, fit, rank, error, message):
    with pytest.raises(error, match=message):
        low_rank(layer, fit, rank)


def test_a_subclass_with_its_own_forward_is_refused():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) / 4

    with pytest.raises(TypeError, match=r"plain torch\.nn\.Linear"):
        low_rank(Scaled(12, 9), gpupca.PCA().fit(X), 3)


@pytest.mark.parametrize("training", [False, True])
def test_a_parent_that_reads_its_layers_weights_still_runs(training):
    model = nn.TransformerEncoderLayer(12, 2, 12, 0, batch_first=True, dtype=torch.float64)
    x, fit = X.view(6, 10, 12), gpupca.PCA().fit(X)
    with torch.set_grad_enabled(training):
        expected = model.train(training)(x)
        for name in "linear1", "linear2", "self_attn.out_proj":
            model.set_submodule(name, low_rank(model.get_submodule(name), fit, 12))
        assert_near(pickle.loads(pickle.dumps(model))(x), expected, 1e-9)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_can_be_scripted():
    layer = low_rank(linear(), gpupca.PCA().fit(X), 3)
    assert torch.equal(torch.jit.script(layer)(X), layer(X))
