"""Autocast, TF32 and gradients: the caller's state neither reaches a fit nor is changed by it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpupca import PCA, IncrementalPCA
from tests.support.reference import assert_contract, reference

torch = pytest.importorskip("torch")

X = (np.random.default_rng(0).standard_normal((4096, 64)) * np.geomspace(1, 0.01, 64)).astype("f4")


@pytest.fixture
def tensors(library):
    if not isinstance(library.array(X[:1]), torch.Tensor):
        pytest.skip("a torch setting")
    return library


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_autocast_changes_nothing(tensors, dtype, solver):
    data = tensors.array(X).requires_grad_()
    outside = PCA(8, svd_solver=solver).fit_transform(data)
    with torch.autocast(data.device.type, dtype):
        inside = PCA(8, svd_solver=solver).fit_transform(data)
        assert torch.is_autocast_enabled(data.device.type)
    assert inside.dtype == torch.float32
    assert_array_equal(tensors.host(inside), tensors.host(outside))


@pytest.fixture(params=["library", "global"])
def tf32(request):
    settings = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]
    changed = settings if request.param == "library" else [torch.backends]
    for setting in changed:
        setting.fp32_precision = "tf32"
    yield settings
    for setting in changed:
        setting.fp32_precision = "none"
    assert [setting.fp32_precision for setting in settings] == ["none", "none"]


@pytest.mark.parametrize("strided", [False, True])
def test_tf32_is_off_during_products_and_restored(tensors, tf32, strided):
    data = tensors.array(np.repeat(X, 2, axis=1))[:, ::2] if strided else tensors.array(X)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("matmul", "bmm") and args[0].dtype == torch.float32:
                assert "ieee" in [setting.fp32_precision for setting in tf32]
            return function(*args, **(kwargs or {}))

    with Watch():
        pca = PCA(16).fit(data)
        pca.transform(data)
        with pytest.raises(ValueError, match="NaN"):
            pca.transform(data * np.nan)
    assert_contract(pca, X, host=tensors.host)
    assert [setting.fp32_precision for setting in tf32] == ["tf32", "tf32"]


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
def test_a_fit_leaves_the_graph_and_the_generator_alone(tensors, estimator):
    data, state = torch.nn.Parameter(tensors.array(X)), torch.get_rng_state()
    pca = estimator(4).fit(data)
    assert data.requires_grad
    assert not pca.components_.requires_grad
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("repeats", [1, 20])
def test_gradients_pass_through_transform_and_its_inverse(tensors, repeats):
    pca, expected = PCA(4, whiten=True).fit(X), reference(X)
    encoder = expected.components[:4] / np.sqrt(expected.variances[:4, None])
    data = tensors.array(np.tile(X, (repeats, 1))).requires_grad_()
    pca.transform(data).sum().backward()
    assert_allclose(tensors.host(data.grad)[-1], encoder.sum(axis=0), atol=1e-3)
    scores = tensors.array(X[:, :4]).requires_grad_()
    pca.inverse_transform(scores).sum().backward()
    assert_allclose(
        tensors.host(scores.grad)[0], encoder.sum(axis=1) * expected.variances[:4], atol=1e-3
    )


@pytest.mark.parametrize("method", ["transform", "reconstruction_error", "score_samples", "remove"])
def test_gradcheck(method):
    pca = PCA(3, normalize=True, standardize=True).fit(X[:, :6].astype(np.float64))
    arguments = [[0]] if method == "remove" else []
    data = torch.tensor(X[:6, :6].reshape(2, 3, 6), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: getattr(pca, method)(x, *arguments), data)


def test_a_zero_row_has_a_finite_gradient_when_normalised():
    data = torch.zeros(2, 64, requires_grad=True)
    PCA(3, center=False, normalize=True).fit(X).transform(data).sum().backward()
    assert data.grad.isfinite().all()


def test_a_fit_under_inference_mode_serves_in_training(tensors):
    with torch.inference_mode():
        pca = IncrementalPCA(4).partial_fit(tensors.array(X[:2000]))
    pca.partial_fit(tensors.array(X[2000:]))
    data = tensors.array(X).requires_grad_()
    pca.transform(data).square().sum().backward()
    assert data.grad.abs().max() > 0
    assert_contract(pca, X, host=tensors.host)


def test_jacobians_in_both_modes():
    pca = PCA(3).fit(X)
    for jacobian in [torch.func.jacrev, torch.func.jacfwd]:
        found = jacobian(pca.transform)(torch.from_numpy(X[:1]))
        assert_allclose(found[0, :, 0], reference(X).components[:3], atol=1e-4)


def test_a_tensor_of_weights_beside_rows_that_carry_a_gradient(tensors):
    data, mask = tensors.array(X).requires_grad_(), np.arange(len(X)) % 3 > 0
    pca = PCA(4)
    assert pca.fit_transform(data, sample_weight=torch.from_numpy(mask)).requires_grad
    assert_contract(pca, X, mask, tensors.host)


def test_nested_transforms_leave_nothing_behind_in_the_model():
    pca, row = PCA(3).fit(X), torch.from_numpy(X[:1])
    components = reference(X).components[:3]
    for _ in range(2):
        found = torch.func.hessian(lambda x: pca.transform(x).square().sum())(row)
        assert_allclose(found[0, :, 0], 2 * components.T @ components, atol=1e-3)
