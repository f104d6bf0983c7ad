"""A float64 eigensolve, and functions of it whose gradients survive tied eigenvalues.

`solve` runs outside autograd. `leading` and `inverse_root` turn its result into values that
depend differentiably on the covariance.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_FLOAT64 = torch.finfo(torch.float64)


class Spectrum(NamedTuple):
    """Eigenvalues (..., p), largest first, and their eigenvectors as the rows of (..., p, p)."""

    values: Tensor
    vectors: Tensor


def solve(covariance: Tensor) -> Spectrum:
    """The spectrum of each matrix: all NaN, with no error raised, for one that is not finite."""
    covariance = covariance.detach()
    # The diagonal of a covariance bounds every entry.
    trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    spoiled = torch.where(trace.isfinite(), torch.zeros_like(trace), torch.nan)
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0, 0, 0))
    return Spectrum(
        values.flip(-1).clamp(min=0) + spoiled, vectors.mT.flip(-2) + spoiled.unsqueeze(-1)
    )


def rounding_variance(mean: Tensor, variance: Tensor, resolution: float | Tensor) -> Tensor:
    """A bound on the variance that rounding adds to each feature; `resolution` is `finfo.eps`."""
    return (mean.detach() * (resolution / 2)).square() + variance.detach() * (resolution / 2) ** 2


def is_noise(spectrum: Spectrum, rounding: Tensor) -> Tensor:
    """Which directions have no spread beyond rounding, judged along each."""
    along = (spectrum.vectors.square() * rounding.unsqueeze(-2)).sum(-1)
    return spectrum.values <= along + _solver_error(spectrum.values)


def _solver_error(values: Tensor) -> Tensor:
    return values[..., :1] * ((8 + values.shape[-1] ** 0.5) * _FLOAT64.eps)


def leading(
    covariance: Tensor, spectrum: Spectrum, noise: Tensor, k: int, resolution: float
) -> tuple[Tensor, Tensor]:
    """The first `k` eigenvalues and eigenvectors, with no rotation between tied ones.

    Two eigenvalues are tied if rounding could explain their gap, or if both are `noise`.
    """
    values, vectors = spectrum
    gaps = values[..., :k, None] - values[..., None, :]
    tolerance = values * min(8 * resolution, 2**-11) + _solver_error(values)
    tied = (gaps.abs() <= tolerance[..., :k, None]) | (noise[..., :k, None] & noise[..., None, :])
    inverse_gaps = torch.where(tied, 0, gaps.reciprocal())
    return _Leading.apply(covariance, values, vectors, inverse_gaps, resolution)


class _Leading(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        covariance: Tensor, values: Tensor, vectors: Tensor, inverse_gaps: Tensor, resolution: float
    ) -> tuple[Tensor, Tensor]:
        k = inverse_gaps.shape[-2]
        return values[..., :k].clone(), vectors[..., :k, :].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        covariance, _, vectors, inverse_gaps, ctx.resolution = inputs
        ctx.save_for_backward(covariance, vectors, inverse_gaps)

    @staticmethod
    def backward(ctx: Any, grad_values: Tensor, grad_vectors: Tensor) -> tuple[Tensor | None, ...]:
        covariance, vectors, inverse_gaps = ctx.saved_tensors
        k = inverse_gaps.shape[-2]
        kept = vectors[..., :k, :]
        # pull[i, j] is what the loss gains as vector i turns towards vector j.
        pull = grad_vectors @ vectors.mT
        # Two kept vectors turn together. If the loss depends only on their span the two pulls
        # cancel, and what rounding leaves of them must not be divided by a small gap.
        twist = pull[..., :k] - pull[..., :k].mT
        size = grad_vectors.square() @ kept.square().mT
        twist = torch.where(twist.abs() < 4 * ctx.resolution * (size + size.mT).sqrt(), 0, twist)
        turns = torch.cat([twist / 2, pull[..., k:]], dim=-1) * inverse_gaps
        grad = kept.mT @ (turns @ vectors + grad_values.unsqueeze(-1) * kept)
        return _first_order_only(grad, covariance), None, None, None, None


def inverse_root(
    covariance: Tensor, spectrum: Spectrum, eps: float, noise: Tensor | None = None
) -> Tensor:
    """`(covariance + eps I) ** -0.5`, or 0 along the directions marked as `noise`."""
    roots = (spectrum.values + eps).sqrt()
    if noise is not None:
        roots = torch.where(noise, 0, roots)
    return _InverseRoot.apply(covariance, roots, spectrum.vectors)


class _InverseRoot(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(covariance: Tensor, roots: Tensor, vectors: Tensor) -> Tensor:
        return vectors.mT @ (vectors * reciprocal_or_zero(roots).unsqueeze(-1))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        covariance, roots, vectors = ctx.saved_tensors
        # The divided difference of w ** -0.5 between roots r and s is -1 / (r s (r + s)), which
        # has no gap in it. Between r and a direction held at 0 it is +1 / r ** 3.
        gains = reciprocal_or_zero(roots).unsqueeze(-1)
        held = (roots == 0).to(roots.dtype).unsqueeze(-1)
        left = torch.cat([-gains, gains.square(), held], dim=-1)
        right = torch.cat([gains, held, gains.square()], dim=-1)
        spans = (roots.unsqueeze(-1) + roots.unsqueeze(-2)).clamp(min=_FLOAT64.tiny)
        rotated = (vectors @ grad @ vectors.mT) * (left @ right.mT / spans)
        return _first_order_only(vectors.mT @ rotated @ vectors, covariance), None, None


def reciprocal_or_zero(values: Tensor) -> Tensor:
    """`1 / values`, with 0 for 0."""
    return torch.where(values == 0, 0, values.reciprocal())


def _first_order_only(grad: Tensor, covariance: Tensor) -> Tensor:
    # Under create_graph=True the spectrum would pass for a constant: a wrong second derivative.
    return _RefuseBackward.apply(grad, covariance) if torch.is_grad_enabled() else grad


class _RefuseBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, covariance: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(
            "gpupca.nn has no second derivative through a fit. "
            "A layer in eval() is affine, and has derivatives of every order."
        )
