"""The float64 eigensolve, which runs outside autograd, and the inverse roots of its values."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpupca.nn.operators import batched_operator


class Spectrum(NamedTuple):
    """Eigenvalues (..., m), ascending, and their eigenvectors as the rows of (..., m, p)."""

    values: Tensor
    vectors: Tensor


@batched_operator(fake=lambda x: (x.new_empty(x.shape[:-1]), x.new_empty(x.shape)))
def eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Call `eigh`, which the compiler would put in a CUDA graph although it waits for the card."""
    # MKL reduces a small matrix faster from its upper triangle.
    values, vectors = torch.linalg.eigh(matrix.mT, "U")
    return values, vectors.mT.contiguous()


def solve(covariance: Tensor) -> Spectrum:
    """Return the spectrum of each matrix. One that is not finite gets NaN values, and no error."""
    values, vectors = eigenpairs(covariance.nan_to_num(0, 0, 0))
    trace = covariance.diagonal(0, -2, -1).sum(-1, keepdim=True)
    least = trace.fmod(torch.inf).clamp(max=0.0)  # This is 0, or NaN if the trace is NaN or inf.
    return Spectrum(values.maximum(least), vectors)


def solver_error(size: int) -> float:
    """Return the error of any of `size` eigenvalues, as a share of the largest.

    Roundings add up as the root of the size. The 8 was chosen as a margin for small matrices.
    """
    return float(8 + size**0.5) * torch.finfo(torch.float64).eps


def gains_of(values: Tensor, noise: Tensor | None) -> Tensor:
    """Return `values ** -0.5`, or 0 where `noise` is true."""
    return values.rsqrt() if noise is None else values.rsqrt().masked_fill(noise, 0)


def slopes_of(values: Tensor, noise: Tensor | None) -> Tensor:
    """Return `(gain[i] - gain[j]) / (value[i] - value[j])`, or its limit, without taking the gap.

    These are the derivative of the matrix function, entry by entry in the eigenbasis.
    """
    roots, gains = values.sqrt(), gains_of(values, noise)
    spans = roots.unsqueeze(-1) + roots.unsqueeze(-2)
    slopes = gains.neg().unsqueeze(-1) * gains.unsqueeze(-2) / spans
    if noise is None:
        return slopes
    # Towards a direction held at 0, the gain falls to 0 as the value does.
    falls = gains.unsqueeze(-1) ** 3 + gains.unsqueeze(-2) ** 3
    return torch.where(noise.unsqueeze(-1) | noise.unsqueeze(-2), falls, slopes)
