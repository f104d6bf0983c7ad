"""The functions, the layers and `collect` on each torch device, against the CPU's references."""

import pytest
import torch

from gpupca import nn
from gpupca.nn import layers
from tests.nn.references import (
    assert_near,
    central_differences,
    gradient,
    normal,
    svd_pca,
    with_spreads,
    zca,
)

X = with_spreads(40, [5, 3, 2, 1, 0.5, 0.2])


def scores(x):
    return nn.functional.pca(x, 3).scores


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_values(device, dtype, tolerance, autocast):
    x = X.to(device, dtype)
    with torch.autocast(device, enabled=autocast):
        found = scores(x), nn.functional.whiten(x)
    assert [(y.device.type, y.dtype) for y in found] == [(device, dtype)] * 2
    assert_near(found[0].cpu(), svd_pca(x.cpu(), 3)[3], tolerance)
    assert_near(found[1].cpu(), zca(x.cpu()), tolerance)


@pytest.mark.parametrize(
    ("function", "reference"), [(scores, lambda x: svd_pca(x, 3)[3]), (nn.functional.whiten, zca)]
)
def test_gradients(device, function, reference):
    x = X.to(device, copy=True).requires_grad_()
    weights = normal(*reference(X).shape, seed=7)
    (function(x) * weights.to(device)).sum().backward()
    expected = central_differences(lambda x: (reference(x) * weights).sum(), X)
    assert_near(x.grad.cpu(), expected, 1e-6)


@pytest.mark.parametrize("shape", [(40, 6), (20, 40), (600, 512)])
def test_svd_and_masked_pca_agree_with_autograd_through_a_full_svd(device, shape):
    x = normal(*shape) / torch.arange(1, shape[1] + 1)
    mask, weights = torch.arange(len(x)) >= 5, normal(shape[1], shape[1], seed=7)

    def of_svd(A):
        Vh = torch.linalg.svd(A, full_matrices=False).Vh
        return (Vh[:3].T @ Vh[:3] * weights).sum()

    def loss(x):
        axes = nn.functional.svd(x, 3).Vh, nn.functional.pca(x, 3, mask=mask).components
        return sum((each.T @ each * weights.to(device)).sum() for each in axes)

    expected = gradient(lambda x: of_svd(x) + of_svd(x[5:] - x[5:].mean(0)), x)
    assert_near(gradient(loss, x.to(device)).cpu(), expected, 1e-8)


def test_a_layer_trains_skips_a_bad_batch_and_evaluates(device):
    layer, new = nn.Whitening(6, momentum=None).to(device), normal(5, 6)
    assert_near(layer(X.to(device)).cpu(), zca(X), 1e-10)
    layer(X.to(device) * torch.nan)
    assert_near(layer.eval()(new.to(device)).cpu(), zca(new, fitted_on=X), 1e-10)


def test_a_pca_layer_evaluates_as_it_was_trained(device):
    layer = nn.PCA(6, 3, momentum=None).to(device)
    for mode in (layer.train, layer.eval):
        assert_near(mode()(X.to(device)).cpu(), svd_pca(X, 3)[3], 1e-10)


def test_collect_fits_where_the_model_is(device):
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh()).to(device)
    batches = X.float().view(4, 2, 5, 6)
    fit = nn.collect(model, "1", batches, mask=lambda b: b[..., 0] > 0, n_components=2)["1"]
    assert fit.components_.device.type == device
    outputs = model(X.float().to(device)).cpu()[X[:, 0] > 0]
    assert_near(fit.explained_variance_.cpu(), svd_pca(outputs, 2)[2], 1e-4)


def test_a_default_device_moves_nothing(monkeypatch):
    monkeypatch.setattr(layers, "should_iterate", lambda device, size, eps: eps > 0)
    functions = scores, nn.PCA(6, 3, momentum=None), nn.Whitening(6), nn.Whitening(6, eps=0)
    mask = X[:, 0] > 0
    with torch.device("meta"):
        found = [function(X) for function in functions]
        fit = nn.collect(torch.nn.Sequential(torch.nn.Identity()), "0", [X], mask=lambda _: mask)
    for actual, expected in zip(found, [svd_pca(X, 3)[3]] * 2 + [zca(X), zca(X, 0)], strict=True):
        assert_near(actual, expected, 1e-10)
    assert_near(fit["0"].explained_variance_, svd_pca(X[mask], 6)[2], 1e-10)


@pytest.mark.parametrize("make", [lambda: nn.Whitening(6), lambda: nn.PCA(6, 3)])
def test_a_mask_on_the_cpu_moves_to_the_rows(device, make):
    mask = torch.arange(40) % 4 > 0
    assert_near(make().to(device)(X.to(device), mask).cpu()[mask], make()(X[mask]), 1e-10)


@pytest.mark.parametrize("make", [lambda: nn.Whitening(6), lambda: nn.PCA(6, 3)])
def test_training_and_loading_keep_the_memory_that_a_cuda_graph_reads(device, make):
    layer, x = make().to(device), X.to(device)
    layer(x)
    captured = {name: buffer.detach() for name, buffer in layer.eval().named_buffers()}
    layer.train()(2 * x)
    layer.eval().load_state_dict(layer.state_dict())
    for name, buffer in layer.named_buffers():
        assert buffer.data_ptr() == captured[name].data_ptr()
    assert_near((x - captured["running_mean"]) @ captured["_eval_matrix"], layer(x), 1e-12)
