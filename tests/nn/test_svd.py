"""The truncated SVD, and the route on which it and `pca` find only the leading pairs."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

from gpupca.nn.functional import pca, svd
from tests.nn.references import assert_near, central_differences, gradient, normal, weighted_sum
from tests.support.hard_inputs import HARD_INPUTS
from tests.support.reference import excess, reference

SPECTRA = {
    "flat": lambda i: 2 - i / len(i),
    "decaying": lambda i: 1 / (1 + i),
    "steep": lambda i: 0.02**i,
    "tied": lambda i: 0.5 ** (i // 3),
    "all equal": lambda i: i**0,
    "rank two": lambda i: 1.0 * (i < 2) / (1 + i),
    "one huge": lambda i: 1 / (1 + i) + 1e6 * (i == 0),
}
# The last two are on the top-k route.
SHAPES = [(12, 8), (8, 12), (60, 24), (130, 100), (100, 130)]


@pytest.fixture(autouse=True)
def _small_matrices_take_the_top_k_route(monkeypatch):
    monkeypatch.setattr("gpupca.nn.spectrum.LEAST_SIZE", 96)


def with_values(shape, spectrum):
    size = min(shape)
    u, v = (torch.linalg.qr(normal(each, size, seed=each)).Q for each in shape)
    return u * spectrum(torch.arange(size, dtype=torch.float64)) @ v.T


def assert_contract(A, k):
    U, S, Vh = svd(A, k)
    narrow, exact = A.dtype != torch.float64, A.double().numpy()
    assert excess(reference(exact, center=False), S, Vh, narrow) <= 1
    assert excess(reference(exact.T, center=False), S, U.T, narrow) <= 1
    assert_near(A.double() @ Vh.double().T, U * S, 1e-6 if narrow else 1e-9)
    assert (Vh.gather(1, Vh.abs().argmax(1, keepdim=True)) > 0).all()


def plain_svd(A, k):
    U, S, Vh = torch.linalg.svd(A, full_matrices=False)
    signs = Vh[:k].gather(1, Vh[:k].abs().argmax(1, keepdim=True)).sign()
    return U[:, :k] * signs.T, S[:k], Vh[:k] * signs


def plain_pca(x, k, weights):
    mean = weights @ x / weights.sum()
    _, S, Vh = plain_svd((x - mean) * weights.sqrt()[:, None], k)
    return mean, Vh, S**2 / (weights.sum() - 1), (x - mean) @ Vh.T


def total(parts):
    return sum(weighted_sum(part) for part in parts)


def assert_slope(loss, A, tolerance):
    """The gradient agrees with a float64 difference quotient along one random direction."""
    step = 1e-7 * normal(*A.shape, seed=3)
    expected = (loss(A.double() + step) - loss(A.double() - step)) / 2
    grad = gradient(loss, A).double()
    assert abs((grad * step).sum() - expected) <= tolerance * 1e-7 * grad.norm().clamp(max=1e3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_contract(shape, name, dtype):
    assert_contract(with_values(shape, SPECTRA[name]).to(dtype), 6)


@pytest.mark.parametrize("shape", [*SHAPES, (8, 40), (4, 40)])
@pytest.mark.parametrize("name", ["steep", "one huge", "rank two"])
def test_pca_meets_the_float64_contract(shape, name):
    x = torch.stack([with_values(shape, SPECTRA[each]) + 1 for each in (name, "flat")])
    mask, k = (torch.arange(shape[0]) + 1) % 3, min(shape[0] // 2, 6)
    found = pca(x, 6, mask=mask)
    for rows, variances, components in zip(x, found.variances, found.components, strict=True):
        expected = reference(rows.repeat_interleave(mask, 0).numpy())
        singular = (variances * (mask.sum() - 1)).sqrt()
        assert excess(expected, singular[:k], components[:k], False) <= 1
        assert_near(components @ components.T, torch.eye(6), 1e-12)


@pytest.mark.parametrize("make", HARD_INPUTS)
def test_the_contract_on_hard_inputs(make):
    X, k = make()
    X = X[:3000].astype(np.float64 if X.itemsize == 8 else np.float32)
    _, S, Vh = svd(torch.from_numpy(X), k)
    assert excess(reference(X, center=False), S, Vh, X.itemsize == 4) <= 1
    if X.itemsize == 8 and X.std() > 1e-100:  # A smaller spread is refused.
        _, components, variances, _ = pca(torch.from_numpy(X), k)
        assert excess(reference(X), (variances * (len(X) - 1)).sqrt(), components, False) <= 1


@pytest.mark.parametrize("name", ["flat", "decaying", "all equal"])
def test_the_contract_where_the_solver_iterates(name):
    assert_contract(with_values((520, 512), SPECTRA[name]), 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_results_are_the_exact_ones_rounded(dtype):
    A = normal(60, 24, dtype=dtype)
    with torch.autocast("cpu"):
        found = svd(A, 3)
    for actual, expected in zip(found, plain_svd(A.double(), 3), strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected, torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("shape", SHAPES[1:4])
@pytest.mark.parametrize("scale", [1e-250, 1e-160, 1e200])
def test_extreme_scales(shape, scale):
    A = normal(*shape)
    U, S, Vh = svd(A * scale, 3)
    for actual, expected in zip((U, S / scale, Vh), plain_svd(A, 3), strict=True):
        assert_near(actual, expected, 1e-11)
    grad = gradient(lambda A: total(svd(A, 3)[::2]), A * scale)
    assert_near(grad * scale, gradient(lambda A: total(plain_svd(A, 3)[::2]), A), 1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("function", [svd, pca])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_problems_are_independent(shape, function, dtype):
    A = normal(2, 2, *shape, dtype=dtype)
    A[0, 0, 1, 2], A[0, 1, 0, 0], A[1, 0] = torch.nan, torch.inf, 0
    found, grad = function(A, 3), gradient(lambda A: sum(y.sum() for y in function(A, 3)), A)
    assert all(part[0].isnan().all() for part in found[1:])
    assert grad[0].isnan().all()
    assert grad[1].isfinite().all()
    vectors = found[2 if function is svd else 1][1, 0]
    assert_near(vectors @ vectors.T, torch.eye(3), 1e-6)
    for actual, expected in zip(found, function(A[1, 1], 3), strict=True):
        assert_near(actual[1, 1], expected, 1e-6)
    assert function(A[:0], 3)[1].shape[:2] == (0, 2)


@pytest.mark.parametrize(("shape", "k"), [((2, 5, 3), 2), ((3, 5), 3), ((4, 4), 4), ((4, 1), 1)])
def test_every_result_has_the_right_gradient(shape, k):
    assert gradcheck(lambda A: tuple(svd(A, k)), normal(*shape).requires_grad_())


@pytest.mark.parametrize("shape", SHAPES[2:])
@pytest.mark.parametrize("name", ["flat", "decaying", "steep", "one huge"])
def test_gradients_match_autograd_through_a_full_svd(shape, name):
    # torch's own gradient is NaN unless the dropped values differ too.
    A = with_values(shape, lambda i: SPECTRA[name](i) + 1e-9 / (1 + i))
    expected = gradient(lambda A: total(plain_svd(A, 5)), A)
    assert_near(gradient(lambda A: total(svd(A, 5)), A), expected, 1e-8)


@pytest.mark.parametrize("shape", SHAPES[3:])
@pytest.mark.parametrize("name", ["flat", "decaying"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-6)])
def test_pca_on_the_top_k_route(shape, name, dtype, tolerance):
    x = (with_values(shape, SPECTRA[name]) + 1).to(dtype)
    weights = normal(shape[0]).abs()
    expected = plain_pca(x.double(), 5, weights)
    for actual, wanted in zip(pca(x, 5, mask=weights), expected, strict=True):
        assert_near(actual, wanted, tolerance)
    expected = gradient(lambda x: total(plain_pca(x, 5, weights)), x.double())
    assert_near(gradient(lambda x: total(pca(x, 5, mask=weights)), x), expected, tolerance)


@pytest.mark.parametrize("shape", [*SHAPES, (8, 40)])
@pytest.mark.parametrize("last", [1e-4, 1e-7, 1e-9])
@pytest.mark.parametrize("part", range(1, 4))
def test_pca_has_the_gradient_of_a_full_svd_on_a_steep_spectrum(shape, last, part):
    x = with_values(shape, lambda i: last ** (i.clamp(max=4) / 4) / (i - 3).clamp(min=1))
    weights = normal(shape[0]).abs()
    expected = gradient(lambda x: weighted_sum(plain_pca(x, 5, weights)[part]), x)
    actual = gradient(lambda x: weighted_sum(pca(x, 5, mask=weights)[part]), x)
    assert_near(actual, expected, 1e-13 / last)  # Rounding x moves the gradient by eps / last.


@pytest.mark.parametrize("function", [svd, pca])
def test_few_components_need_no_full_eigensolve(function, monkeypatch):
    sizes = []
    for module in (torch.linalg, np.linalg):
        eigh = module.eigh
        monkeypatch.setattr(module, "eigh", lambda m, *a, f=eigh: sizes.append(len(m)) or f(m, *a))
    gradient(lambda A: total(function(A, 4)), with_values((520, 512), SPECTRA["decaying"]).float())
    assert 0 < max(sizes) < 100


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_losses_of_the_subspaces_have_exact_gradients_at_ties(shape, dtype, tolerance):
    def loss(A):
        U, S, Vh = svd(A, 3)
        return total([U @ U.T, Vh.T @ Vh, U @ Vh, A @ Vh.T @ Vh]) + S.double().square().sum()

    assert_slope(loss, with_values(shape, SPECTRA["tied"]).to(dtype), tolerance)


def test_a_reconstruction_has_an_exact_gradient_at_dropped_ties():
    def loss(A):
        U, S, Vh = svd(A, 2)
        return weighted_sum(U * S @ Vh)

    A = with_values((7, 5), SPECTRA["rank two"])
    assert_near(gradient(loss, A), central_differences(loss, A), 1e-7)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["tied", "all equal", "rank two"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_gradients_stay_moderate_where_no_derivative_exists(shape, name, dtype):
    A = with_values(shape, SPECTRA[name]).to(dtype)
    assert gradient(lambda A: total(svd(A, 4)), A).abs().max() < 100
    assert gradient(lambda A: total(pca(torch.cat([A, -A]), 4)), A).abs().max() < 100


@pytest.mark.parametrize("function", [svd, partial(pca, mask=torch.arange(100) % 3)])
def test_compile_vmap_and_meta(function):
    def loss(A):
        return sum(part.sin().sum() for part in function(A, 3))

    A = normal(2, 100, 130)
    expected = gradient(loss, A)
    assert_near(torch.func.vmap(torch.func.grad(loss))(A), expected, 1e-9)
    assert gradient(loss, A.to("meta")).shape == A.shape
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_near(gradient(compiled, A), expected, 1e-9)


def test_a_second_derivative_is_refused():
    A = normal(8, 4).requires_grad_()
    (first,) = torch.autograd.grad(svd(A, 2).U.square()[0].sum(), A, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.square().sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: svd(normal(5), 1), ValueError, "A has shape"),
        (lambda: svd(normal(3, 5), 4), ValueError, "at most 3, as A is 3 x 5"),
        (lambda: svd(normal(3, 5), 0), ValueError, "1 or more"),
        (lambda: svd(normal(3, 5).long(), 1), TypeError, r"A.float\(\)"),
        (lambda: svd(torch.full((9, 9), 6e4).half(), 1), ValueError, "overflows torch.float16"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
