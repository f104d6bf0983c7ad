"""What the layers share with torch's own: device, dtype, affine, an inverse, and exports."""

import numpy as np
import pytest
import torch

from gpupca import export
from gpupca.nn import PCA, Whitening
from tests.nn.references import assert_near, normal, svd_pca, with_spreads, zca

X = with_spreads(40, [5, 3, 2, 1, 0.5, 0.2])
LAYERS = {
    "pca": lambda **options: PCA(6, 3, steady=False, **options),
    "steady white pca": lambda **options: PCA(6, 3, whiten=True, **options),
    "zca": lambda **options: Whitening(6, **options),
    "grouped affine zca": lambda **options: Whitening(6, group_size=3, affine=True, **options),
}


@pytest.fixture(params=LAYERS)
def make(request):
    return LAYERS[request.param]


def trained(layer):
    for seed, parameter in enumerate(layer.parameters()):
        parameter.detach().copy_(normal(6, seed=seed))
    for seed in range(3):
        layer((X + normal(40, 6, seed=seed)).to(layer.running_mean.device))
    return layer


def test_device_and_dtype_place_parameters_and_leave_the_statistics_float64(make):
    layer = make(device="meta", dtype=torch.bfloat16)
    assert all(tensor.is_meta for tensor in (*layer.parameters(), *layer.buffers()))
    assert all(parameter.dtype == torch.bfloat16 for parameter in layer.parameters())
    assert layer.running_covariance.dtype == torch.float64
    layer.to_empty(device="cpu").float().reset_parameters()
    torch.testing.assert_close(layer.state_dict(), make().state_dict())


def test_an_integer_dtype_is_refused(make):
    with pytest.raises(TypeError, match="floating-point"):
        make(dtype=torch.int64)


def test_a_layer_built_by_skip_init_loads_a_state():
    layer = trained(Whitening(6, affine=True)).eval()
    loaded = torch.nn.utils.skip_init(Whitening, 6, affine=True)
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded.eval()(X), layer(X))


def test_affine_trains_as_that_of_batchnorm(device):
    options = {"affine": True, "momentum": 1, "device": device, "dtype": torch.float64}
    # BatchNorm divides by n in training, and this layer by n - 1.
    layers = Whitening(6, group_size=1, **options), torch.nn.BatchNorm1d(6, **options)
    x, results = X.to(device), []
    for layer in layers:
        assert layer.weight.eq(1).all()
        assert not layer.bias.any()
        output = trained(layer).eval()(x)
        results.append([output, *torch.autograd.grad(output.sin().sum(), list(layer.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_affine_keeps_the_input_dtype_and_zeros_in_masked_rows(dtype):
    layer, kept, x = trained(Whitening(6, affine=True)), torch.arange(40) < 30, X.to(dtype)
    output = layer(x, kept)
    assert output.dtype == dtype
    assert_near(output[kept], zca(x[kept]) * layer.weight + layer.bias, 2 * torch.finfo(dtype).eps)
    assert not output[~kept].any()
    output.sum().backward()
    assert layer.bias.grad.eq(30).all()


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("steady", [False, True])
def test_components_and_inverse(device, whiten, steady):
    options = {"whiten": whiten, "steady": steady, "device": device, "dtype": torch.float64}
    layer, x = PCA(6, 3, momentum=None, **options), X.to(device)
    layer(x[:15])
    layer(x[15:])
    mean, axes, _, scores = svd_pca(X, 3)
    components = layer.eval().components.cpu()
    assert_near(components.T @ components, axes.T @ axes, 1e-10)
    if not steady:
        assert_near(components.abs(), axes.abs(), 1e-10)
    projected = (X - mean) @ components.T
    assert_near(layer(x).cpu(), zca(projected, 0) if whiten else projected, 1e-10)
    rebuilt = layer.inverse(layer(x.view(4, 10, 6)))
    assert_near(rebuilt.cpu(), (scores @ axes + mean).view(4, 10, 6), 1e-10)


def test_components_are_a_copy_in_the_dtype_of_the_layer():
    layer = trained(PCA(6, 3)).eval()
    before = layer(X)
    assert layer.components.dtype == torch.float32
    assert layer.half().components.dtype == layer.inverse(before.half()).dtype == torch.float16
    layer.double().components.zero_()
    assert torch.equal(layer(X), before)


def test_inverse_refuses_training_mode_and_a_wrong_width():
    layer = trained(PCA(6, 3))
    with pytest.raises(ValueError, match=r"Call eval\(\) first"):
        layer.inverse(normal(5, 3))
    with pytest.raises(ValueError, match="3 components"):
        layer.eval().inverse(X)


def test_exports_are_the_map_of_eval(make, device):
    layer, x = trained(make(device=device, dtype=torch.float64)), X.to(device)
    (A, b), linear = export.to_affine(layer), export.to_torch(layer)
    transformer, undo = export.to_sklearn(layer), export.to_torch(layer, inverse=True)
    assert layer.training
    expected = layer.eval()(x).detach()
    rebuilt = layer.inverse(expected) if isinstance(layer, PCA) else x
    assert_near(linear(x), expected, 1e-10)
    assert_near(undo(expected), rebuilt, 1e-10)
    scores = expected.cpu().numpy()
    np.testing.assert_allclose(X.numpy() @ A.T + b, scores, atol=1e-10)
    np.testing.assert_allclose(transformer.transform(X.numpy()), scores, atol=1e-10)
    np.testing.assert_allclose(transformer.inverse_transform(scores), rebuilt.cpu(), atol=1e-10)


def test_a_layer_exports_to_faiss(make):
    pytest.importorskip("faiss")
    layer, x = trained(make()).eval(), X.float()
    assert_near(torch.from_numpy(export.to_faiss(layer).apply(x.numpy())), layer(x), 1e-5)


def test_a_narrow_layer_exports_in_float32(make):
    assert export.to_torch(trained(make()).bfloat16()).weight.dtype == torch.float32


def test_an_untrained_layer_is_not_exported(make):
    with pytest.raises(ValueError, match="seen no batch"):
        export.to_affine(make())


def released_state(**extra):
    """The keys and shapes that a layer without `steady` or `affine` saves, after fitting X."""
    return {
        "running_mean": X.mean(0),
        "running_covariance": X.T.cov(),
        "num_batches_tracked": torch.tensor(1),
        "num_rows_tracked": torch.tensor(40.0, dtype=torch.float64),
        "input_rounding": torch.zeros(3, dtype=torch.float64),
        **extra,
    }


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize("whiten", [False, True])
def test_a_state_with_only_signs_keeps_its_map_in_a_steady_layer(whiten, on_meta):
    _, axes, variances, scores = svd_pca(X, 3)
    signs = torch.tensor([1, -1, -1])
    state = released_state(sign_reference=signs[:, None] * axes + 0.1 * normal(3, 6))
    model = torch.nn.Sequential(PCA(6, 3, whiten=whiten, device="meta" if on_meta else None))
    model.load_state_dict({f"0.{key}": value for key, value in state.items()}, assign=on_meta)
    for training in (False, True):
        expected = signs * scores / (variances.sqrt() if whiten else 1)
        assert_near(model.train(training)(X), expected, 1e-10)


def test_the_state_of_whitening_needs_no_new_key():
    layer = Whitening(6)
    layer.load_state_dict(released_state())
    assert_near(layer.eval()(X), zca(X), 1e-10)
