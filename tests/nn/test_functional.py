import pytest
import torch
from torch.autograd import gradcheck

from gpupca.nn.functional import pca, whiten
from tests.nn.references import (
    assert_near,
    central_differences,
    gradient,
    normal,
    svd_pca,
    weighted_sum,
    with_dead_features,
    with_spreads,
    zca,
)

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# The two kept variances stand clear of each other and of the rest.
DISTINCT = {
    "random": normal(9, 4),
    "dropped ties": with_spreads(8, [3, 2, 1, 1, 1]),
    "fewer rows": normal(4, 6),
    "far fewer rows": normal(4, 9),
    "dead features": with_dead_features(8, 6),
    "rank two": with_spreads(8, [3, 2, 0, 0]),
    "batched": normal(2, 6, 3),
    "batched and wide": normal(2, 4, 8),
}
KEPT_TIES = {
    "rotated": with_spreads(8, [3, 3, 1, 1]),
    "on the axes": torch.cat(
        [s * torch.diag(torch.tensor([3.0, 3, 1, 1])) for s in (1, -1)]
    ).double(),
    "wide": torch.nn.functional.pad(with_spreads(5, [3, 3, 1]), (0, 8)),
}
DEGENERATE = {
    "identity": with_spreads(8, [1, 1, 1, 1]),
    "tie at the cut": with_spreads(8, [3, 2, 2, 1]),
    "constant": torch.full((5, 4), 0.1, dtype=torch.float64),
    "zeros": torch.zeros(5, 4, dtype=torch.float64),
    "wide zeros": torch.zeros(3, 8, dtype=torch.float64),
    "two rows": normal(2, 4),
    "rank one": with_spreads(8, [3, 0, 0, 0]),
}
EVERY = DISTINCT | KEPT_TIES | DEGENERATE


def projector(x, k=2):
    components = pca(x, k).components
    return components.mT @ components


def subspace_loss(x):
    return weighted_sum(projector(x))


@pytest.mark.parametrize("shape", [(50, 6), (5, 7), (5, 40)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_match_the_references(shape, dtype):
    x = (normal(*shape) + 3).to(dtype)
    tolerance = max(torch.finfo(dtype).eps, 1e-9)
    results = [*pca(x, 3), whiten(x)]
    for actual, expected in zip(results, [*svd_pca(x, 3), zca(x)], strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected, tolerance)


def test_a_large_mean_and_autocast_cost_no_accuracy():
    x = (with_spreads(500, [2, 1, 0.5]) + 1e4).float()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        scores, white = pca(x, 2).scores, whiten(x)
    assert_near(scores, svd_pca(x, 2)[3], 1e-6)
    assert_near(white, zca(x), 1e-6)


@pytest.mark.parametrize("function", [lambda x: pca(x, 2).scores, whiten])
@pytest.mark.parametrize("p", [4, 20])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_problems_in_a_batch_are_independent_even_if_one_is_not_finite(function, p, bad):
    x = normal(2, 3, 8, p)
    x[1, 1, 2, 3] = bad
    result = function(x)
    assert result[1, 1].isnan().all()
    for index in [(0, 0), (0, 1), (1, 2)]:
        assert_near(result[index], function(x[index]), 1e-10)


@pytest.mark.parametrize("shape", [(8, 4), (2, 8, 4), (2, 4, 9)])
def test_results_can_be_overwritten_and_the_input_is_not(shape):
    def loss(x, relu):
        return sum(relu(y).sum() for y in [*pca(x, 2), whiten(x)])

    x = normal(*shape)
    grad = gradient(lambda x: loss(x, torch.relu_), x)
    assert torch.equal(grad, gradient(lambda x: loss(x, torch.relu), x))
    loss(x, torch.relu_)
    assert torch.equal(x, normal(*shape))


def test_more_components_than_rows_are_orthonormal():
    result = pca(normal(3, 20), 6)
    assert_near(result.components @ result.components.T, torch.eye(6), 1e-12)
    assert result.variances[2:].abs().max() < 1e-12


@pytest.mark.parametrize("name", DISTINCT)
def test_every_result_of_pca_has_the_right_gradient(name):
    assert gradcheck(lambda x: tuple(pca(x, 2)), DISTINCT[name].clone().requires_grad_())


@pytest.mark.parametrize("name", KEPT_TIES)
def test_the_subspace_has_the_right_gradient_at_kept_ties(name):
    def invariants(x):
        _, components, variances, scores = pca(x, 2)
        return components.mT @ components, scores @ components, variances.sum()

    assert gradcheck(invariants, KEPT_TIES[name].clone().requires_grad_())


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-10, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nearly_tied_kept_variances_do_not_magnify_rounding(gap, dtype):
    x = with_spreads(12, [3 + gap, 3, 1, 1, 0.5]).to(dtype)
    expected = central_differences(subspace_loss, x)
    assert_near(gradient(subspace_loss, x), expected, max(1e-7, 10 * torch.finfo(dtype).eps))


def test_the_whole_space_has_a_gradient_at_the_identity_covariance():
    def loss(x):
        _, components, variances, scores = pca(x, 4)
        return weighted_sum(scores @ components) + variances.log().sum()

    x = DEGENERATE["identity"]
    assert_near(gradient(loss, x), central_differences(loss, x), 1e-7)


@pytest.mark.parametrize("name", EVERY)
def test_whitening_has_the_right_gradient_everywhere(name):
    x = EVERY[name]
    assert gradcheck(lambda x: whiten(x, 1e-2), x.clone().requires_grad_())

    def loss(x):
        return weighted_sum(whiten(x))

    assert_near(gradient(loss, x), central_differences(loss, x), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_without_eps_rounding_whitens_to_zero(dtype):
    white = whiten(with_spreads(40, [3, 2, 0, 0]).to(dtype), eps=0).double()
    assert_near(torch.linalg.eigvalsh(white.T.cov()), torch.tensor([0, 0, 1, 1]), 1e-2)


@pytest.mark.parametrize("n", [7, 1000, 100_000])
def test_without_eps_constant_features_whiten_to_zero(n):
    assert not whiten((normal(1, 20) * 1e3).expand(n, 20), eps=0).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [12, 400])
def test_without_eps_the_rank_of_a_rounded_product_is_found(dtype, n):
    x = normal(n, 5, dtype=dtype) @ normal(5, 200, seed=1, dtype=dtype)
    assert whiten(x, eps=0).double().var(0).sum().item() == pytest.approx(5, abs=0.05)


def test_without_eps_the_gradient_is_right_while_the_rank_stays():
    factors = normal(8, 2).requires_grad_(), normal(2, 5, seed=1).requires_grad_()
    assert gradcheck(lambda left, right: whiten(left @ right, eps=0), factors)
    assert gradcheck(lambda x: whiten(x, eps=0), DEGENERATE["identity"].clone().requires_grad_())


@pytest.mark.parametrize("name", DEGENERATE)
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_stay_moderate_where_no_derivative_exists(name, dtype):
    def loss(x):
        return sum(weighted_sum(y) for y in [*pca(x, 3), whiten(x), whiten(x, eps=0)])

    assert gradient(loss, DEGENERATE[name].to(dtype)).abs().max() < 1e4


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_large_identity_covariance_is_one_tie(dtype):
    x = with_spreads(256, [1] * 128).to(dtype)
    assert gradient(lambda x: weighted_sum(pca(x, 16).scores), x).abs().max() < 10


def test_dropped_directions_of_mere_rounding_keep_their_true_gaps():
    def loss(x):
        return weighted_sum(pca(x, 1).components)

    x = (with_spreads(40, [1, 0.3, 0.2]) + 100).bfloat16()
    assert_near(gradient(loss, x), central_differences(loss, x), 1e-2)


@pytest.mark.parametrize("function", [lambda x: pca(x, 2).scores, whiten])
def test_vmap_of_grad_equals_a_batch(function):
    def loss(x):
        return function(x).sin().sum()

    x = normal(3, 8, 4)
    assert_near(torch.func.vmap(torch.func.grad(loss))(x), gradient(loss, x), 1e-12)


def test_a_thousand_rank_deficient_batches_give_finite_gradients():
    x = (normal(1000, 12, 3) @ normal(1000, 3, 16, seed=1)).float().relu()
    grad = gradient(lambda x: weighted_sum(pca(x, 6).scores) + weighted_sum(whiten(x)), x)
    assert grad.isfinite().all()


@pytest.mark.parametrize("function", [lambda x: pca(x, 2).variances, whiten])
def test_a_second_derivative_is_refused(function):
    x = normal(8, 4).requires_grad_()
    (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.square().sum().backward()


@pytest.mark.parametrize("scale", [1e-22, 1e18])
def test_extreme_float32_scales(scale):
    x = (normal(30, 4) * scale).float()
    assert_near(pca(x, 2).scores, svd_pca(x, 2)[3], 1e-6)
    assert_near(whiten(x, eps=0), zca(x.double() / scale, eps=0), 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pca(normal(5), 1), ValueError, "Reshape your data"),
        (lambda: pca(normal(5, 3), 4), ValueError, "at most the number of features, 3"),
        (lambda: pca(normal(5, 3), 0), ValueError, "1 or more"),
        (lambda: pca(normal(5, 3), 0.9), TypeError, "integer"),
        (lambda: whiten(normal(1, 3)), ValueError, "at least 2 rows"),
        (lambda: whiten(normal(5, 3), -1), ValueError, "eps"),
        (lambda: whiten(normal(5, 3).long()), TypeError, "floating-point"),
        (lambda: whiten(normal(5, 3).numpy()), TypeError, "torch.as_tensor"),
        (lambda: pca(1000 * normal(5, 3).half(), 1), ValueError, "overflows torch.float16"),
        (lambda: pca(1e200 * normal(5, 3), 1), ValueError, "Scale x down"),
        (lambda: whiten(1e200 * normal(5, 3)), ValueError, "Scale x down"),
        (lambda: pca(1e-200 * normal(5, 3), 1), ValueError, "Scale x up"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_nested_tensor_is_refused_with_a_remedy():
    x = torch.nested.nested_tensor([normal(3, 4), normal(5, 4)], layout=torch.jagged)
    with pytest.raises(TypeError, match=r"nested tensor\. Pad"):
        whiten(x)
