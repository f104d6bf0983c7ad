"""PCA and whitening that differentiate through the fit.

Both take (..., n, p), one independent problem for each leading index, solve in float64 and
return the input's dtype. A problem that holds NaN or inf gives NaN, and leaves the others alone.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpupca.nn import eigh, maps
from gpupca.nn.inputs import check_count, check_enough_rows, check_eps, check_rows, narrow, widen
from gpupca.nn.moments import centre, outer_products
from gpupca.nn.runtime import range_guard

__all__ = ["PCAResult", "pca", "whiten"]


class PCAResult(NamedTuple):
    """Mean (..., p), components (..., k, p), variances (..., k) and scores (..., n, k)."""

    mean: Tensor
    components: Tensor
    variances: Tensor
    scores: Tensor


def pca(x: Tensor, k: int) -> PCAResult:
    """The first `k` principal components of `x`, differentiable in all four results.

    Variances divide by n - 1, and signs follow the estimators' convention. Gradients are exact
    with ties among the dropped variances, and with ties among the kept ones if the loss depends
    only on the subspace. Where a tie leaves no derivative, the gradient is that of the tied
    components not turning into each other, and so stays finite.

    >>> x = torch.tensor([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    >>> pca(x, 1).variances
    tensor([2.6667])
    """
    mean, centred = _centred(x)
    n, p = x.shape[-2:]
    k = check_count("k", k, p)
    resolution = torch.finfo(x.dtype).eps
    fit = _axes_in_row_space if 2 * max(n, k) <= p else _axes
    variances, components = fit(mean, centred, k, resolution)
    components = maps.with_standard_signs(components)
    scores = centred @ components.mT
    variances = narrow(variances, x)
    variances = variances + range_guard(variances.detach()[..., :1], x.detach())
    return PCAResult(narrow(mean, x), narrow(components, x), variances, narrow(scores, x))


def whiten(x: Tensor, eps: float = 1e-5) -> Tensor:
    """ZCA whitening: `(x - mean) @ (covariance + eps * I) ** -0.5`, dividing by n - 1.

    With `eps > 0` the gradient is exact for every input, ties and singular covariances included.
    With `eps=0` a direction whose spread is only rounding whitens to 0, and the gradient is that
    of the rank staying as it is.

    >>> x = torch.tensor([[-2.0], [0.0], [2.0]])
    >>> whiten(x, eps=0).flatten()
    tensor([-1.,  0.,  1.])
    """
    eps = check_eps(eps)
    mean, centred = _centred(x)
    n, p = x.shape[-2:]
    # X f(X'X) equals f(XX') X, so wide data needs only an n x n solve.
    by_rows = n < p and eps > 0
    covariance = outer_products(centred.mT if by_rows else centred) / (n - 1)
    trace = covariance.detach().diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    matrix = maps.zca(mean, covariance, eps, torch.finfo(x.dtype).eps)
    matrix = matrix + range_guard(trace + eps, x.detach()).unsqueeze(-1)
    return narrow(matrix @ centred if by_rows else centred @ matrix, x)


def _centred(x: Tensor) -> tuple[Tensor, Tensor]:
    check_rows(x)
    check_enough_rows(x.shape[-2])
    _, mean, centred = centre(widen(x))
    return mean, centred


def _axes(mean: Tensor, centred: Tensor, k: int, resolution: float) -> tuple[Tensor, Tensor]:
    covariance = outer_products(centred) / (centred.shape[-2] - 1)
    rounding = eigh.rounding_variance(mean, covariance.diagonal(dim1=-2, dim2=-1), resolution)
    variances, components, _ = maps.principal_axes(covariance, rounding, k, resolution)
    return variances, components


def _axes_in_row_space(
    mean: Tensor, centred: Tensor, k: int, resolution: float
) -> tuple[Tensor, Tensor]:
    """As `_axes`, in a fixed basis that spans the rows, so that nothing p x p is formed."""
    n, fixed = centred.shape[-2], centred.detach()
    basis = torch.linalg.qr(torch.nn.functional.pad(fixed.mT, (0, max(k - n, 0)))).Q
    inside = centred @ basis
    rounding = eigh.rounding_variance(mean, fixed.square().sum(-2) / (n - 1), resolution)
    variances, axes, noise = maps.principal_axes(
        outer_products(inside) / (n - 1),
        (basis.square() * rounding.unsqueeze(-1)).sum(-2),
        k,
        resolution,
    )
    # A change of the rows outside the basis turns each component towards it, by least squares.
    # The term is 0, and is there for its gradient.
    gains = eigh.reciprocal_or_zero(torch.where(noise, 0, variances.detach() * (n - 1)))
    change = (gains.unsqueeze(-1) * (axes @ inside.mT).detach()) @ (centred - fixed)
    return variances, change + (axes - change @ basis) @ basis.mT
