"""The steady basis of `nn.PCA`: the batch's own subspace, in axes that do not turn."""

import copy

import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from torch.autograd import gradcheck
from torch.utils.checkpoint import checkpoint

from gpupca.nn import PCA
from tests.nn.references import assert_near, normal, svd_pca, with_spreads

X = with_spreads(40, [5, 3, 2, 1, 0.5, 0.2])


def test_the_default_is_steady_unless_the_layer_pools_all_rows():
    assert PCA(6, 3).steady
    assert not PCA(6, 3, momentum=None).steady
    assert PCA(6, 3, momentum=None, steady=True).steady


@pytest.mark.parametrize("whiten", [False, True])
def test_scores_are_in_the_basis_nearest_to_the_earlier_one(device, whiten):
    layer, other = PCA(6, 3, whiten=whiten, device=device), X + normal(40, 6, seed=1)
    layer(X.to(device))
    _, axes, variances, scores = svd_pca(other, 3)
    rotation = torch.as_tensor(orthogonal_procrustes(axes.T, svd_pca(X, 3)[1].T)[0])
    expected = (scores / variances.sqrt() if whiten else scores) @ rotation
    assert_near(layer(other.to(device)).cpu(), expected, 1e-10)


@pytest.mark.parametrize("steady", [False, True])
def test_variances_that_cross_swap_the_outputs_only_without_it(steady):
    layer = PCA(3, 2, steady=steady)
    first = layer(with_spreads(20, [3, 2, 1]))
    crossed = first * torch.tensor([2 / 3, 3 / 2], dtype=torch.float64)
    second = layer(with_spreads(20, [2, 3, 1]))
    assert_near(second.abs(), (crossed if steady else crossed.flip(1)).abs(), 1e-10)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("spreads", [[3, 3, 1, 1], [3, 3 + 1e-9, 0, 0], [3, 2, 1, 0.5]])
def test_any_loss_has_an_exact_gradient_where_kept_variances_tie(spreads, whiten):
    layer = PCA(4, 2, whiten=whiten)
    layer(normal(9, 4))
    x = with_spreads(6, spreads).requires_grad_()
    assert gradcheck(lambda x: copy.deepcopy(layer)(x), x, fast_mode=True)


def test_a_batch_with_fewer_rows_than_components_keeps_its_distances():
    layer, x = PCA(6, 5), normal(3, 6).requires_grad_()
    layer(X)
    scores = layer(x)
    assert_near(torch.pdist(scores), torch.pdist(x), 1e-10)
    scores.sin().sum().backward()
    assert x.grad.abs().max() < 10


def test_a_checkpoint_that_reaches_past_the_history_is_refused():
    layer = PCA(6, 3)
    output = checkpoint(layer, X.clone().requires_grad_(), use_reentrant=False)
    for _ in range(128):
        layer(normal(9, 6))
    with pytest.raises(RuntimeError, match="not among the last 128"):
        output.sum().backward()
