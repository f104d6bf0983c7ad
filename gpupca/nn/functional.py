"""PCA, whitening and a truncated SVD that differentiate through the fit.

All take (..., n, p), one independent problem for each leading index, solve in float64 and
return the input's dtype. A problem that holds NaN or inf gives NaN, and leaves the others alone.
"""

from typing import NamedTuple

import torch
from array_api_compat import torch as xp
from torch import Tensor
from torch.nn.functional import pad

from gpupca.model.fitted import sign_flips
from gpupca.nn.moments import (
    Batch,
    as_batch,
    check_count,
    check_rows,
    check_tensor,
    checked_weights,
)
from gpupca.nn.operators import float64_device, gram_matrix, operator, to_float64, to_input_dtype
from gpupca.nn.principal import Axes, Project
from gpupca.nn.singular import SMALLEST_SQUARE, Factorise, SVDResult, refine_by_svd, truncated_svd
from gpupca.nn.spectrum import INPUT_NOISE, eigh_errors, is_truncated, leading_pairs, solve
from gpupca.nn.zca import Whiten, check_eps, check_whitening, solve_zca

__all__ = ["PCAResult", "SVDResult", "pca", "svd", "whiten"]


class PCAResult(NamedTuple):
    """The mean (..., p), components (..., k, p), variances (..., k) and scores (..., n, k)."""

    mean: Tensor
    components: Tensor
    variances: Tensor
    scores: Tensor


def pca(x: Tensor, k: int, *, mask: Tensor | None = None, center: bool = True) -> PCAResult:
    """Return the first `k` principal components of `x`, differentiable in all four results.

    The results meet the accuracy contract before they are rounded to the dtype of `x`, and have
    the estimators' signs. Gradients are exact with ties among the dropped variances, and with ties
    among the kept ones if the loss depends only on the subspace. At any other tie they stay finite.

    Parameters
    ----------
    x : Tensor of shape (..., n, p)
    k : int
    mask : Tensor, optional
        Weights that count repeats. They broadcast to `x.shape[:-1]`, and have all of those axes or
        only the last. A row of weight 0 is ignored whatever it holds, scores 0 and gets no
        gradient. Variances divide by `max(w - 1, min(w, 1))` for a total weight w.
    center : bool
        If false, the mean is taken as 0.

    Examples
    --------
    >>> x = torch.tensor([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    >>> pca(x, 1).variances
    tensor([2.6667])
    """
    rows, batch = _checked_batch(x, mask, center)
    axes = _solve(batch, check_count("k", k, x.shape[-1]))
    largest = axes.values[..., :1].to(x.dtype)
    guard = check_range(largest, rows.detach(), batch.centred, batch.weights)
    mean, components, variances, scores = Project.run(rows, batch, axes.signed(guard))
    return PCAResult(mean, components, variances, _masked(scores, batch.weights))


def _solve(batch: Batch, k: int) -> Axes:
    """Return the axes of a batch, from the smallest matrix that gives its first `k`."""
    n, p = batch.centred.shape[-2:]
    if has_rest := is_truncated(k, min(n, p)):
        rows = batch.root_weighted()
        gram = gram_matrix(rows.mT if n < p else rows, batch.dtype, True).div_(batch.divisor)
        values, vectors = leading_pairs(gram, k)
        vectors = torch.linalg.qr(batch.matmul(vectors, rows).mT).Q.mT if n < p else vectors
    elif 2 * max(n, k) <= p:  # Solve in a basis that spans the rows, and has at least k vectors.
        basis, inside = torch.linalg.qr(pad(batch.scaled().mT, (0, max(k - n, 0))))
        values, vectors = solve(gram := inside @ inside.mT)
        vectors = vectors @ basis.mT
    else:
        values, vectors = solve(gram := batch.statistics().covariance)
    variances = gram.diagonal(0, -2, -1) if gram.shape[-1] == p else batch.variances()
    if batch.dtype == torch.float64:  # A covariance is too coarse for a steep spectrum.
        values, vectors, gram, errors = refine_by_svd(batch.scaled(), values, vectors, gram, k)
    else:
        errors = eigh_errors(values, gram)
    pairs = values, vectors, errors
    noise = INPUT_NOISE[batch.dtype].is_noise(pairs, batch.total, batch.mean, variances)
    return Axes(*pairs, noise, k, gram=gram if has_rest else None)


def whiten(x: Tensor, eps: float = 1e-5, *, mask: Tensor | None = None) -> Tensor:
    """Return the ZCA whitening `(x - mean) @ (covariance + eps * I) ** -0.5`, with ddof 1.

    A batch whose variances are too far apart for a float64 covariance is refused.

    Parameters
    ----------
    x : Tensor of shape (..., n, p)
    eps : float
        If positive, the gradient is exact for every input. With 0, a direction whose spread is only
        rounding whitens to 0, and the gradient is that of the rank staying as it is.
    mask : Tensor, optional
        As for `pca`. Rows of weight 0 come out as 0.

    Examples
    --------
    >>> whiten(torch.tensor([[-2.0], [0.0], [2.0]]), eps=0).flatten()
    tensor([-1.,  0.,  1.])
    """
    eps = check_eps(eps)
    rows, batch = _checked_batch(x, mask, center=True)
    solved_rows, solved, roots = rows, batch, None
    if x.shape[-2] < x.shape[-1] and eps > 0:  # Wide rows solve the smaller n x n matrix.
        if batch.weights is not None:
            solved_rows, roots = _root_weighted(rows, batch, batch.weights)
            solved = batch._replace(centred=solved_rows.detach(), weights=None, center=False)
        stats = solved._replace(centred=solved.centred.mT).statistics()
        variances = solved.variances()
    else:
        stats = batch.statistics()
        variances = stats.variances()
    root = solve_zca(stats, eps, INPUT_NOISE[x.dtype])
    if x.dtype == torch.float64:  # The squares of any other dtype are within float64's range.
        trace = variances.sum(-1, keepdim=True) + eps
        variances = variances + check_range(trace, rows.detach(), batch.centred, batch.weights)
    root.matrix.add_(check_whitening(solved, variances, eps, *root[1:]).unsqueeze(-1))
    white = Whiten.run(solved_rows, solved, root)
    return _masked(white if roots is None else to_input_dtype(white / roots, x), batch.weights)


def svd(A: Tensor, k: int) -> SVDResult:
    """Return the `k` largest singular values of `A` and their vectors, all differentiable.

    The results meet the accuracy contract before they are rounded to the dtype of `A`. U and Vh
    are orthonormal at any rank, and the rows of Vh have the estimators' signs. Gradients at ties
    are as for `pca`.

    Parameters
    ----------
    A : Tensor of shape (..., n, p)
    k : int
        At most `min(n, p)`.

    Examples
    --------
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
    u, s, vh = Factorise.run(tall, SVDResult(u * flips.mT, s, vh * flips))
    return SVDResult(vh.mT, s, u.mT) if n < p else SVDResult(u, s, vh)


def _checked_batch(x: Tensor, mask: Tensor | None, center: bool) -> tuple[Tensor, Batch]:
    """Return `x` with zeros in the rows of weight 0, and its batch."""
    check_rows(x)
    if mask is None:
        return x, as_batch(x, None, center=center)
    check_tensor(mask, "mask")
    # Broadcasting (batch, tokens) would match batch to heads, silently if their sizes are equal.
    pairs = zip(mask.shape[::-1], x.shape[-2::-1], strict=False)
    if mask.ndim not in (1, x.ndim - 1) or any(given != 1 and given != n for given, n in pairs):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must broadcast to the rows of x, "
            f"{tuple(x.shape[:-1])}, with all of their axes or only the last. "
            "For x of (batch, heads, tokens, features), pass mask[:, None]."
        )
    weights = to_float64(mask.detach().to(float64_device(x.device)).expand(x.shape[:-1]))
    weights = checked_weights(weights.unsqueeze(-1))
    rows = _masked(x, weights)
    return rows, as_batch(rows, weights, center=center)


def _masked(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else torch.where((weights != 0).to(rows.device), rows, 0)


def _root_weighted(rows: Tensor, batch: Batch, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centred rows times the roots of their weights, in autograd, and those roots."""
    # The result is divided by the roots. This floor changes the covariance by under its rounding.
    least = 1e-16 * weights.amax(-2, keepdim=True)
    roots = torch.where(weights != 0, weights.maximum(least).sqrt(), 1)
    rows = to_float64(rows) - batch.mean.unsqueeze(-2)
    # The rows' mean is now 0 but for rounding. Subtracting it again gives the mean its gradient.
    return _masked(roots * (rows - batch.mean_vjp(rows).sum(-2, keepdim=True)), weights), roots


@operator(fake=lambda variance, *_: torch.empty_like(variance))
def check_range(variance: Tensor, rows: Tensor, centred: Tensor, weights: Tensor | None) -> Tensor:
    """Refuse finite rows whose `variance` (..., 1) overflows or underflows.

    Add the result, which is 0 or NaN, to an output so that a compiler cannot drop the check.
    """
    if all(SMALLEST_SQUARE <= each < torch.inf for each in variance.flatten().tolist()):
        return variance.clamp(max=0.0)
    if rows[~variance[..., 0].isfinite()].isfinite().all((-2, -1)).any():
        wider = "" if variance.dtype == torch.float64 else ", or pass it in a wider dtype"
        raise ValueError(f"The variance of x overflows {variance.dtype}. Scale x down{wider}.")
    is_tiny = variance[..., 0] < SMALLEST_SQUARE
    if rows.dtype == torch.float64 and _masked(centred, weights)[is_tiny].any():
        raise ValueError(f"The variance of x is under {SMALLEST_SQUARE}. Scale x up.")
    return variance.clamp(max=0.0)
