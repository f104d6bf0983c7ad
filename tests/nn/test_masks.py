"""The functions with a mask and leading axes, and `pca` without centring."""

import pytest
import torch
from torch.autograd import gradcheck

from gpupca.nn import Whitening
from gpupca.nn.functional import pca, whiten
from tests.nn.references import assert_near, gradient, normal, svd_pca, zca
from tests.support.reference import reference

WIDTHS = [4, 9, 20]  # With 7 rows, these take each of the routes.
COUNTS = torch.tensor([[1, 0, 2, 1, 3, 0, 1], [0, 1, 1, 1, 1, 1, 0]])
FUNCTIONS = {
    "pca": lambda x, mask: pca(x, 2, mask=mask),
    "uncentred": lambda x, mask: pca(x, 2, mask=mask, center=False),
    "whiten": lambda x, mask: (whiten(x, 1e-2, mask=mask),),
}


@pytest.mark.parametrize("p", WIDTHS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_mask_counts_repeats_in_each_head(p, dtype):
    x = (normal(2, 3, 7, p) + 3).to(dtype)
    x[(COUNTS == 0)[:, None].expand(2, 3, 7)] = torch.nan
    fit, white = pca(x, 2, mask=COUNTS[:, None]), whiten(x, mask=COUNTS[:, None])
    for index in [(0, 0), (0, 2), (1, 1)]:
        counts = COUNTS[index[0]]
        rows = x[index].repeat_interleave(counts, 0)
        found = [part[index] for part in (*fit, white)]
        assert not any(part[counts == 0].any() for part in found[3:])
        found[3:] = [part.repeat_interleave(counts, 0) for part in found[3:]]
        for actual, expected in zip(found, [*svd_pca(rows, 2), zca(rows)], strict=True):
            assert actual.dtype == dtype
            assert_near(actual, expected, max(torch.finfo(dtype).eps, 1e-8))


@pytest.mark.parametrize("p", WIDTHS)
@pytest.mark.parametrize("mask", [None, COUNTS[0]])
def test_without_centring(p, mask):
    x = normal(7, p) + 3
    fit, expected = pca(x, 2, mask=mask, center=False), reference(x.numpy(), mask, center=False)
    assert not fit.mean.any()
    assert_near(fit.components, torch.tensor(expected.components[:2]), 1e-11)
    assert_near(fit.variances, torch.tensor(expected.variances[:2]), 1e-11)
    assert_near(fit.scores[2:5], torch.tensor(expected.scores(x.numpy(), 2))[2:5], 1e-11)


@pytest.mark.parametrize("p", WIDTHS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_under_fractional_weights(name, p):
    x = normal(2, 7, p).requires_grad_()
    assert gradcheck(lambda x: tuple(FUNCTIONS[name](x, 0.7 * COUNTS)), x, fast_mode=True)


@pytest.mark.parametrize("p", WIDTHS)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_too_few_rows_and_ignored_rows_spoil_nothing(name, p, dtype):
    def loss(x, mask):
        return sum(part.double().sin().sum() for part in FUNCTIONS[name](x, mask))

    mask = torch.arange(7) < torch.tensor([[0], [1], [5]])
    x = normal(3, 7, p, dtype=dtype).masked_fill(~mask[..., None], torch.inf)
    grad = gradient(lambda x: loss(x, mask), x)
    assert loss(x, mask).isfinite()
    assert grad.isfinite().all()
    assert not grad[~mask].any()
    expected = gradient(lambda x: loss(x, None), x[2, :5])
    assert_near(grad[2, :5], expected, max(torch.finfo(dtype).eps, 1e-9))


@pytest.mark.filterwarnings("ignore:.*group_size")
@pytest.mark.parametrize("total", [1e-6, 0.01, 1])
def test_weights_that_total_at_most_one_give_the_weighted_mean_of_the_squares(total):
    x, mask = normal(50, 4), torch.full((50,), total / 50, dtype=torch.float64)
    for white in (whiten(x, 0, mask=mask), Whitening(4, eps=0)(x, mask)):
        assert_near(white.T.cov(correction=0), torch.eye(4), 1e-10)
    assert_near(pca(x, 2, mask=mask).variances, svd_pca(x, 2)[2] * 49 / 50, 1e-10)


def test_a_wide_row_of_tiny_weight_is_whitened_by_the_others():
    x, mask = normal(7, 20), torch.tensor([1e-40, 1, 1, 1, 1, 1, 1], dtype=torch.float64)
    assert_near(whiten(x, mask=mask), zca(x, fitted_on=x[1:]), 1e-6)


def test_masked_whitening_under_compile_vmap_and_on_meta():
    def loss(x, mask=COUNTS):
        return whiten(x, 1e-2, mask=mask).sin().sum()

    x = normal(2, 7, 20)
    expected = gradient(loss, x)
    assert_near(torch.func.vmap(torch.func.grad(loss))(x, COUNTS), expected, 1e-9)
    assert gradient(loss, x.to("meta")).shape == x.shape
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_near(gradient(compiled, x), expected, 1e-9)


def test_uncentred_rows_whose_squares_vanish_are_refused():
    with pytest.raises(ValueError, match="Scale x up"):
        pca(torch.full((5, 3), 1e-200, dtype=torch.float64), 1, center=False)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (COUNTS, ValueError, r"must broadcast.*mask\[:, None\]"),
        (torch.ones(3, 7), ValueError, "all of their axes"),
        (torch.ones(2, 2, 7), ValueError, "must broadcast"),
        (torch.ones(2, 3, 7, 1), ValueError, "must broadcast"),
        (-torch.ones(7), ValueError, "at least 0"),
        (torch.full((7,), torch.nan), ValueError, "finite"),
        ([1] * 7, TypeError, "torch.Tensor"),
    ],
)
def test_a_bad_mask_is_refused(mask, error, message):
    with pytest.raises(error, match=message):
        whiten(normal(2, 3, 7, 4), mask=mask)
