"""PCA, whitening and a truncated SVD that differentiate through the fit.

All take (..., n, p), one independent problem for each leading index, solve in float64 and
return the input's dtype. A problem that holds NaN or inf gives NaN, and leaves the others alone.
"""

from typing import NamedTuple

import torch
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.model.fitted import sign_flips
from gpupca.nn.inputs import (
    check_count,
    check_enough_rows,
    check_eps,
    check_rows,
    float64_device,
    problem_weights,
    to_float64,
    to_input_dtype,
)
from gpupca.nn.leading import is_few
from gpupca.nn.moments import CentredBatch, centre, uncentred
from gpupca.nn.principal import Project, signed, solve_axes, solve_leading_axes, solve_wide_axes
from gpupca.nn.runtime import checked_weights, range_guard, whitening_guard
from gpupca.nn.singular import Factorise, resolved, truncated_svd
from gpupca.nn.zca import Whiten, solve_zca

__all__ = ["PCAResult", "SVDResult", "pca", "svd", "whiten"]

# Whitening wide rows divides by the root of each weight. Raising a weight to this share of the
# largest changes the covariance by less than its rounding, and keeps that division accurate.
_LEAST_WEIGHT = 1e-16


class PCAResult(NamedTuple):
    """The mean (..., p), components (..., k, p), variances (..., k) and scores (..., n, k)."""

    mean: Tensor
    components: Tensor
    variances: Tensor
    scores: Tensor


class SVDResult(NamedTuple):
    """Left vectors U (..., n, k), singular values S (..., k) and right vectors Vh (..., k, p)."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def pca(x: Tensor, k: int, *, mask: Tensor | None = None, center: bool = True) -> PCAResult:
    """Return the first `k` principal components of `x`, differentiable in all four results.

    The results meet the accuracy contract before they are rounded to the dtype of `x`. Variances
    divide by n - 1, and signs follow the estimators' convention. Gradients are exact with ties
    among the dropped variances, and with ties among the kept ones if the loss depends only on the
    subspace. Where a tie leaves no derivative, the gradient is that of the tied components not
    turning into each other, and so stays finite.

    Args:
        mask: Weights that count repeats. They broadcast to `x.shape[:-1]`, and have all of those
            axes or only the last. A row of weight 0 is ignored whatever it holds, scores 0 and
            gets no gradient. Variances then divide by a problem's total weight less 1, or by 1
            if that is larger.
        center: If false, the mean is taken as 0.

    >>> import torch
    >>> x = torch.tensor([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    >>> pca(x, 1).variances
    tensor([2.6667])
    """
    batch = _batch(x, mask, center)
    n, p = x.shape[-2:]
    k = check_count("k", k, p)
    if is_few(k, min(n, p)):
        axes = solve_leading_axes(batch, k)
    elif 2 * max(n, k) <= p:
        axes = solve_wide_axes(batch, k)
    else:
        axes = solve_axes(batch.statistics(), k, batch.rounding())
    axes = resolved(axes, batch)
    guard = range_guard(axes.values[..., :1].to(x.dtype), _guarded_rows(batch))
    mean, components, variances, scores = Project.run(batch, signed(axes, guard))
    return PCAResult(mean, components, variances, _masked(scores, batch.weights))


def whiten(x: Tensor, eps: float = 1e-5, *, mask: Tensor | None = None) -> Tensor:
    """Return the ZCA whitening `(x - mean) @ (covariance + eps * I) ** -0.5`, with ddof 1.

    With `eps > 0` the gradient is exact for every input, ties and singular covariances included.
    With `eps=0` a direction whose spread is only rounding whitens to 0, and the gradient is that
    of the rank staying as it is. Features too far apart in scale for the solver are refused.
    `mask` is as for `pca`, and rows of weight 0 come out as 0.

    >>> import torch
    >>> x = torch.tensor([[-2.0], [0.0], [2.0]])
    >>> whiten(x, eps=0).flatten()
    tensor([-1.,  0.,  1.])
    """
    eps = check_eps(eps)
    batch = solved = _batch(x, mask, center=True)
    roots = None
    if x.shape[-2] < x.shape[-1] and eps > 0:  # Wide rows solve the smaller n x n matrix.
        if batch.weights is not None:
            solved, roots = _with_weights_in_rows(batch, batch.weights)
        stats = solved._replace(centred=solved.centred.mT).statistics()
        variances = (solved.centred.square().sum(-2, keepdim=True) / batch.freedom).squeeze(-2)
    else:
        stats = batch.statistics()
        variances = stats.variances()
    root = solve_zca(stats, eps, batch.rounding())
    guard = whitening_guard(root.values, batch.mean, variances, _guarded_rows(batch), eps)
    root.matrix.add_(guard.unsqueeze(-1))
    white = Whiten.run(solved, root)
    return _masked(white if roots is None else to_input_dtype(white / roots, x), batch.weights)


def svd(A: Tensor, k: int) -> SVDResult:
    """Return the `k` largest singular values of `A` and their vectors, all differentiable.

    The results meet the accuracy contract before they are rounded to the dtype of `A`. U and Vh
    are orthonormal at any rank, and the rows of Vh have the estimators' signs. Gradients at ties
    are as for `pca`.

    >>> import torch
    >>> svd(torch.tensor([[0.0, 3.0], [2.0, 0.0], [0.0, 4.0]]), 1).S
    tensor([5.])
    """
    check_rows(A, "A")
    n, p = A.shape[-2:]
    k = check_count("k", k)
    if k > min(n, p):
        raise ValueError(f"k must be at most {min(n, p)}, as A is {n} x {p}, not {k}.")
    tall = A.mT if n < p else A
    u, s, vh = truncated_svd(tall.detach().to(float64_device(A.device)), k)
    flips = sign_flips(xp, u.mT if n < p else vh)
    u, s, vh = Factorise.apply(tall, u * flips.mT, s, vh * flips)  # type: ignore[no-untyped-call]
    return SVDResult(vh.mT, s, u.mT) if n < p else SVDResult(u, s, vh)


def _batch(x: Tensor, mask: Tensor | None, center: bool) -> CentredBatch:
    check_rows(x)
    check_enough_rows(x.shape[-2])
    weights = None if mask is None else checked_weights(to_float64(problem_weights(mask, x)))
    return (centre if center else uncentred)(_masked(x, weights), weights)


def _masked(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else torch.where((weights != 0).to(rows.device), rows, 0)


def _guarded_rows(batch: CentredBatch) -> Tensor:
    """Return the rows for a guard, to which unequal float64 rows of variance 0 are underflow."""
    rows, weights = batch.rows.detach(), batch.weights
    if rows.dtype != torch.float64:
        return rows
    if not batch.has_mean:
        return torch.nn.functional.pad(rows, (0, 0, 0, 1))
    if weights is None:
        return rows
    return torch.where(weights != 0, rows, rows.take_along_dim(weights.argmax(-2, True), -2))


def _with_weights_in_rows(batch: CentredBatch, weights: Tensor) -> tuple[CentredBatch, Tensor]:
    """Return the centred rows times the roots of their weights, as a batch, and those roots."""
    least = _LEAST_WEIGHT * weights.amax(-2, keepdim=True)
    roots = torch.where(weights != 0, weights.maximum(least).sqrt(), 1)
    rows = to_float64(batch.rows) - batch.mean.unsqueeze(-2)
    # The rows' mean is now 0 but for rounding. Subtracting it again gives the mean its gradient.
    rows = _masked(roots * (rows - batch.through_mean(rows).sum(-2, keepdim=True)), weights)
    return batch._replace(rows=rows, centred=rows.detach(), weights=None, has_mean=False), roots
