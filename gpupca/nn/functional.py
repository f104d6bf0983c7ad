"""PCA and whitening that differentiate through the fit.

Both take (..., n, p), one independent problem for each leading index, solve in float64 and
return the input's dtype. A problem that holds NaN or inf gives NaN, and leaves the others alone.
"""

from typing import NamedTuple

from torch import Tensor

from gpupca.nn.inputs import check_count, check_enough_rows, check_eps, check_rows
from gpupca.nn.moments import CentredBatch, centre
from gpupca.nn.principal import Project, signed, solve_axes, solve_wide_axes
from gpupca.nn.runtime import range_guard, whitening_guard
from gpupca.nn.zca import Whiten, solve_zca

__all__ = ["PCAResult", "pca", "whiten"]


class PCAResult(NamedTuple):
    """The mean (..., p), components (..., k, p), variances (..., k) and scores (..., n, k)."""

    mean: Tensor
    components: Tensor
    variances: Tensor
    scores: Tensor


def pca(x: Tensor, k: int) -> PCAResult:
    """Return the first `k` principal components of `x`, differentiable in all four results.

    Variances divide by n - 1, and signs follow the estimators' convention. Gradients are exact
    with ties among the dropped variances, and with ties among the kept ones if the loss depends
    only on the subspace. Where a tie leaves no derivative, the gradient is that of the tied
    components not turning into each other, and so stays finite.

    >>> import torch
    >>> x = torch.tensor([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    >>> pca(x, 1).variances
    tensor([2.6667])
    """
    batch = _centred(x)
    n, p = x.shape[-2:]
    k = check_count("k", k, p)
    if 2 * max(n, k) <= p:
        axes = solve_wide_axes(batch, k)
    else:
        axes = solve_axes(batch.statistics(), k, batch.rounding())
    guard = range_guard(axes.values[..., :1].to(x.dtype), x.detach())
    return PCAResult(*Project.run(batch, signed(axes, guard)))


def whiten(x: Tensor, eps: float = 1e-5) -> Tensor:
    """Return the ZCA whitening `(x - mean) @ (covariance + eps * I) ** -0.5`, with ddof 1.

    With `eps > 0` the gradient is exact for every input, ties and singular covariances included.
    With `eps=0` a direction whose spread is only rounding whitens to 0, and the gradient is that
    of the rank staying as it is. Features too far apart in scale for the solver are refused.

    >>> import torch
    >>> x = torch.tensor([[-2.0], [0.0], [2.0]])
    >>> whiten(x, eps=0).flatten()
    tensor([-1.,  0.,  1.])
    """
    eps = check_eps(eps)
    batch = _centred(x)
    if x.shape[-2] < x.shape[-1] and eps > 0:  # Wide rows solve the smaller n x n matrix.
        stats = batch._replace(centred=batch.centred.mT).statistics()
        variances = batch.centred.square().sum(-2) / batch.freedom
    else:
        stats = batch.statistics()
        variances = stats.variances()
    root = solve_zca(stats, eps, batch.rounding())
    guard = whitening_guard(root.values, batch.mean, variances, x.detach(), eps)
    root.matrix.add_(guard.unsqueeze(-1))
    return Whiten.run(batch, root)  # type: ignore[no-any-return]


def _centred(x: Tensor) -> CentredBatch:
    check_rows(x)
    check_enough_rows(x.shape[-2])
    return centre(x)
