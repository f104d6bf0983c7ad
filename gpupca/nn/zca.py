"""ZCA whitening, with a gradient that never divides by a gap between eigenvalues.

The matrix comes from `eigh`, which waits for a GPU, or from a fixed number of Newton-Schulz steps.
For those, a jitter on the diagonal raises tiny eigenvalues to the covariance's rounding error. That
bounds the condition number, and so the number of steps that any matrix needs.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupca.backends.costs import DATA_CENTRE_GPUS, OTHER_GPUS
from gpupca.data.precision import CLEARLY_RESOLVED, LOST_FRACTION, is_resolved
from gpupca.nn.moments import Batch, FitFunction, Statistics, all_reduced, gradients, saved_inputs
from gpupca.nn.operators import operator, to_float64, to_input_dtype
from gpupca.nn.spectrum import (
    INPUT_NOISE,
    InputNoise,
    divided_differences,
    eigh_errors,
    inverse_roots,
    solve,
    solver_error,
)

_EPS = torch.finfo(torch.float64).eps
# The least that eps and the jitter add to a diagonal entry, over the Frobenius norm. A constant
# feature has no rounding error to set its jitter. Its gradient is exact while eps is above this.
_FLOOR = 1e-22
_SERIES = (1, 1 / 2, 3 / 8, 5 / 16)  # of (1 - e) ** -0.5, which corrects for a small jitter
# A lower bound on the singular values of a normalised factor of up to 4,096 rows. The series raises
# the largest by at most 3, and the norm exceeds that by at most 4,096 ** 0.25.
_LEAST = math.sqrt(_FLOOR) / (3 * 8)
# After d doublings, the terms left out of Smith's sum are exp(-4 * sqrt(_LEAST) * 2**d) of it.
_DOUBLINGS = math.ceil(math.log2(-math.log(_EPS) / (4 * math.sqrt(_LEAST))))


def _step_scales(least: float) -> list[float]:
    """Return the scales (Chen and Chow, 2014) that take singular values in [least, 1] to 1."""
    scales = []
    while 1 - least > 4 * _EPS:  # A scale of sqrt(3) would send 1 to 0, so they stop at 1.7.
        scales.append(min(math.sqrt(3 / (1 + least + least**2)), 1.7))
        least = scales[-1] * least * (3 - (scales[-1] * least) ** 2) / 2
    return scales


_SCALES = _step_scales(_LEAST)
_PRODUCTS = 2 * len(_SCALES) + 3 * _DOUBLINGS + 20  # forward and backward


class EighRoot(NamedTuple):
    """The matrix `(covariance + eps I) ** -0.5`, and the spectrum of `covariance + eps I`."""

    matrix: Tensor
    values: Tensor
    vectors: Tensor
    noise: Tensor | None

    def vjp(self, grad: Tensor) -> Tensor:
        """Return the gradient of the covariance plus its transpose, from the matrix's `grad`."""
        rotated = self.vectors @ grad @ self.vectors.mT
        rotated.mul_(divided_differences(self.values, self.noise))
        return self.vectors.mT @ (rotated + rotated.mT) @ self.vectors


class IteratedRoot(NamedTuple):
    """The matrix `(covariance + eps I) ** -0.5`, which is NaN if it could not be found.

    The other fields serve the gradient. `whitener` is a rotation of the matrix, in which the large
    factors of low-variance directions stay in separate rows. `shift` (..., 1, 1) is the geometric
    mean of bounds on the matrix's eigenvalues, and `ratio` is `matrix @ inverse(matrix + shift I)`.
    It is solved here because the backward thread cannot set up cuSOLVER during a graph's capture.
    """

    matrix: Tensor
    whitener: Tensor
    shift: Tensor
    ratio: Tensor

    def vjp(self, grad: Tensor) -> Tensor:
        """Return the gradient of the covariance plus its transpose, from the matrix's `grad`.

        For the matrix W and `B = W @ grad`, that is `W @ (R - B @ W)`, where R solves
        `W R + R W = W (B - B') W`. Smith's iteration sums a series for R, doubling its terms.
        """
        matrix, ratio = self.matrix, self.ratio
        inner = matrix @ grad
        total = ratio @ (inner - inner.mT) @ ratio.mT * (2 * self.shift)
        cayley = 2 * ratio - _identity(ratio)
        for _ in range(_DOUBLINGS):
            total = total + cayley @ total @ cayley.mT
            cayley = cayley @ cayley
        # This equals `W @ B @ W`, in which the large entries of W would swamp the small ones.
        return matrix @ total - self.whitener.mT @ (self.whitener @ grad @ matrix)


def check_eps(eps: float) -> float:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number of at least 0, not {eps}.")
    return float(eps)


def solve_zca(stats: Statistics, eps: float, input_noise: InputNoise) -> EighRoot:
    """Return the whitening matrix. With `eps=0`, it sends directions of rounding noise to 0."""
    (values, vectors), noise = solve(stats.covariance), None
    if eps == 0:
        pairs = values, vectors, eigh_errors(values, stats.covariance)
        noise = input_noise.is_noise(pairs, stats.weight, stats.mean, stats.variances())
    values = values + eps
    matrix = vectors.mT @ (vectors * inverse_roots(values, noise).unsqueeze(-1))
    return EighRoot(matrix, values, vectors, noise)


def should_iterate(device: torch.device, size: int, eps: float) -> bool:
    """Tell whether to use `iterate_zca`: on a GPU, unless its products cost more than `eigh`.

    Launches are left out of that cost, since a host that does not wait queues them in advance.
    """
    if eps == 0 or device.type == "cpu":
        return False
    costs = DATA_CENTRE_GPUS[9, 0]  # A device of unknown speed counts as an H100.
    if device.type == "cuda":
        if not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            return True  # A CUDA graph cannot hold `eigh`.
        gpu = torch.cuda.get_device_properties(device)
        costs = DATA_CENTRE_GPUS.get((gpu.major, gpu.minor), OTHER_GPUS)
    return _PRODUCTS * size**3 * costs.double <= costs.eigh(size)


def iterate_zca(batch: Batch, stats: Statistics, eps: float) -> IteratedRoot:
    """Return the whitening matrix for `eps > 0` with no wait, or NaN if a feature is too small."""
    (n, p), weights, covariance = batch.centred.shape[-2:], batch.weights, stats.covariance
    # All ranks must find the same matrix, so the total weight stands in for the number of rows.
    terms = batch.total.clamp(p, 2**20) if batch.sync else covariance.new_full((), max(n, p))
    root, largest = _inverse_root(covariance, eps, terms)
    too_small = _is_too_small(largest, batch.mean, stats.variances(), batch.dtype, eps)
    is_refused = too_small.any(-1)[..., None, None]
    if not batch.sync and n <= p:
        # Few rows leave a singular covariance. Accept it if all `rank` directions get variance 1.
        rank = (n if weights is None else (weights != 0).sum(-2, keepdim=True)) - 1
        squares = batch.weighted(_apply_root(root.matrix, batch).square())
        is_white = squares.sum((-2, -1), keepdim=True) / batch.divisor > rank - LOST_FRACTION
        is_refused = is_refused & ~is_white
    return root._replace(matrix=root.matrix.masked_fill(is_refused, torch.nan))


def _inverse_root(covariance: Tensor, eps: float, terms: Tensor) -> tuple[IteratedRoot, Tensor]:
    """Return the root, and a lower estimate (..., 1) of the top eigenvalue of `covariance + eps I`.

    Each entry of the covariance is a sum of `terms` products. The inverse of a Cholesky factor
    whitens, and its polar decomposition is an orthogonal matrix times the symmetric root.
    """
    identity = _identity(covariance)
    shifted = covariance + eps * identity
    trace = shifted.diagonal(0, -2, -1).sum(-1)[..., None, None]
    shifted = shifted / trace  # No square can now overflow or vanish.
    norm = _norm(shifted)
    least = _least_jitter(shifted, norm, terms)
    jitter = (least - torch.full_like(trace, eps) / trace).clamp(min=0)
    inverse = _inverse_cholesky(shifted + jitter * identity)
    correction = (inverse * jitter.mT) @ inverse.mT  # 0 wherever eps is large enough
    whitener = _SERIES[-1] * inverse
    for coefficient in _SERIES[-2::-1]:
        whitener = torch.add(correction @ whitener, inverse, alpha=coefficient)
    bound = _norm(whitener.mT @ whitener).sqrt()
    rotation = _polar_factor(whitener / bound)
    squares = rotation.square().sum((-2, -1), keepdim=True)  # `vector_norm` rounds far more.
    converged = (squares / identity.shape[0] - 1).abs() < 1e-13
    rescale = torch.where(converged, trace.rsqrt(), torch.nan)
    largest = _norm(shifted @ shifted) / norm * trace
    shift = (bound * norm.rsqrt()).sqrt() * rescale
    whitener = whitener * rescale
    matrix = rotation.mT @ whitener
    half = _inverse_cholesky(matrix + shift * identity)
    return IteratedRoot(matrix, whitener, shift, half.mT @ (half @ matrix)), largest.squeeze(-1)


def _least_jitter(matrix: Tensor, norm: Tensor, terms: Tensor) -> Tensor:
    """Return the least jitter (..., p, 1) that exceeds the rounding error of each row.

    That error is proportional to the row's entries and to `sqrt(terms)`, so a large feature does
    not raise the jitter of a small one. The 8 is a margin for short sums.
    """
    diagonal = matrix.diagonal(0, -2, -1).unsqueeze(-1).clamp(min=_FLOOR * norm)
    size = torch.linalg.vector_norm(matrix * diagonal.mT.rsqrt(), dim=-1, keepdim=True)
    rounding: Tensor = (8 + terms.sqrt()) * _EPS * size * diagonal.sqrt()
    return rounding.clamp(min=_FLOOR * norm)


def _polar_factor(matrix: Tensor) -> Tensor:
    """Return the orthogonal polar factor of matrices with singular values in [_LEAST, 1]."""
    stack = matrix.reshape(-1, *matrix.shape[-2:])
    for scale in _SCALES:
        stack = stack.baddbmm(stack, stack.mT.bmm(stack), beta=1.5 * scale, alpha=-0.5 * scale**3)
    return stack.reshape(matrix.shape)


def _inverse_cholesky(matrix: Tensor) -> Tensor:
    """Return the inverse of the lower Cholesky factor, or NaN if there is none."""
    factor, failure = torch.linalg.cholesky_ex(matrix)
    inverse = torch.linalg.solve_triangular(factor, _identity(matrix), upper=False)
    return torch.where(failure[..., None, None] == 0, inverse, torch.nan)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _norm(matrix: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(matrix, dim=(-2, -1), keepdim=True)
    return norm


def _resolution(variances: Tensor) -> float:
    """Return the fraction of the largest variance under which errors reach LOST_FRACTION."""
    return solver_error(variances.shape[-1]) / LOST_FRACTION


def _is_too_small(
    largest: Tensor, mean: Tensor, variances: Tensor, dtype: torch.dtype, eps: float
) -> Tensor:
    """Return which features vary by more than rounding and `eps`, but too little for the solver."""
    deviations = variances.sqrt()
    is_real: Tensor = is_resolved(deviations, INPUT_NOISE[dtype].of_features(mean, deviations))
    return is_real & (variances > eps) & (variances + eps < _resolution(variances) * largest)


def check_whitening(batch: Batch, variances: Tensor, eps: float, *spectrum: Any) -> Tensor:
    """Refuse a batch that the solver's error would leave far from white.

    `spectrum` is the eigenvalues plus `eps`, their vectors, and which of them whiten to 0. Add the
    result, zeros (..., 1), to an output so that a compiler cannot drop the check.
    """
    rows = batch.centred, batch.weights, batch.mean, variances
    return whitening_check(*rows, batch.dtype, batch.sync, eps, *spectrum)


@operator(fake=lambda _, __, mean, *___: mean.new_empty(*mean.shape[:-1], 1))
def whitening_check(
    centred: Tensor,
    weights: Tensor | None,
    mean: Tensor,
    variances: Tensor,
    dtype: torch.dtype,
    sync: bool,
    eps: float,
    values: Tensor,
    vectors: Tensor,
    noise: Tensor | None,
) -> Tensor:
    """Run `check_whitening`, which reads values and so must not be traced."""
    zeros, listed = mean.new_zeros(*mean.shape[:-1], 1), values.flatten().tolist()
    if not listed or min(listed) > _resolution(variances) * max(listed):
        return zeros
    # The covariance cannot resolve some eigenvalue, so measure each on the rows themselves.
    rows = centred if weights is None else centred * weights.sqrt()
    scores = (rows.mT if vectors.shape[-1] < rows.shape[-1] else rows) @ vectors.mT
    of_rows = [rows.square().sum(-1, keepdim=True), rows.any(-1, keepdim=True)]
    sums = all_reduced(torch.cat([x.sum(-2) for x in (scores.square(), *of_rows)], -1), sync)
    measured = sums[..., :-2] / sums[..., -2:-1] * variances.sum(-1, keepdim=True)
    largest = values.amax(-1, keepdim=True)
    unresolved = values < _resolution(variances) * largest
    # n centred rows span at most n - 1 directions, so the other eigenvalues are truly 0.
    rank = (sums[..., -1:] - 1).clamp(max=values.shape[-1])
    is_affected = (~unresolved).sum(-1, keepdim=True) < rank
    too_small = is_affected & _is_too_small(largest, mean, variances, dtype, eps)
    white = measured * inverse_roots(values, noise).square()
    rounding = CLEARLY_RESOLVED * INPUT_NOISE[dtype].of_features(mean, variances.sqrt())
    # A null vector mixes with one of eigenvalue v by error / v, which adds variance error**2 / v.
    error = solver_error(variances.shape[-1]) * largest
    leak = error * (error / values.masked_fill(unresolved, torch.inf).amin(-1, keepdim=True))
    is_real = measured > rounding.square().sum(-1, keepdim=True) + leak
    is_off = is_real & ((white - measured / (measured + eps)).abs() > LOST_FRACTION)
    wrong = unresolved & (is_off | (white > 1 + LOST_FRACTION))
    for failed, sizes, subject, remedy in (
        (too_small, variances, "Feature {}", "Standardise the features first, as BatchNorm does"),
        (wrong, measured, "A combination of features", "Use gpupca.Whitening, or a larger eps"),
    ):
        if failed.any():
            *outer, index = place = tuple(failed.nonzero()[0].tolist())
            where = f" of group or problem {', '.join(map(str, outer))}" if outer else ""
            raise ValueError(
                f"{subject.format(index)}{where} has variance {sizes[place]:.3g}, which the solver "
                f"cannot resolve beside a variance of {largest[place[:-1]].item():.3g}, so "
                f"whitening would erase or distort it. {remedy}."
            )
    return zeros


class Whiten(FitFunction):
    """A batch whitened by an `EighRoot` or an `IteratedRoot`.

    For wide rows X, the root may be that of the smaller XX', since X f(X'X) equals f(XX') X.
    """

    @staticmethod
    def forward(rows: Tensor, parts: tuple[Batch, EighRoot | IteratedRoot]) -> Tensor:
        batch, root = parts
        return to_input_dtype(_apply_root(root.matrix, batch), rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows, batch, root = saved_inputs(ctx)
        centred, grad = batch.centred, batch.centring_vjp(to_float64(grad))
        if is_wide := root.matrix.shape[-1] < centred.shape[-1]:
            centred, grad = centred.mT, grad.mT
        grad_matrix = all_reduced(batch.matmul(centred.mT, grad), batch.sync)
        grad_scatter = root.vjp(grad_matrix).div_(batch.divisor)
        grad = batch.matmul(grad, root.matrix, batch.weighted(centred), grad_scatter)
        return gradients(grad.mT if is_wide else grad, rows)


def _apply_root(matrix: Tensor, batch: Batch) -> Tensor:
    # Each column of an iterated matrix is accurate relative to its own size, hence the transpose.
    if matrix.shape[-1] < batch.centred.shape[-1]:
        return batch.matmul(matrix, batch.centred)
    return batch.matmul(batch.centred, matrix.mT)
