"""The float64 eigensolve, which runs outside autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

_EPS64 = torch.finfo(torch.float64).eps


class Spectrum(NamedTuple):
    """Eigenvalues (..., m), ascending, and their eigenvectors as the rows of (..., m, p)."""

    values: Tensor
    vectors: Tensor


def solve(covariance: Tensor) -> Spectrum:
    """The spectrum of each matrix. One that is not finite gets NaN values, and raises no error."""
    # MKL reduces a small matrix faster from its upper triangle.
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0, 0, 0).mT, "U")
    total = trace(covariance)
    least = total.fmod(torch.inf).clamp(max=0.0)  # 0, or NaN if the total is NaN or inf.
    return Spectrum(values.maximum(least), vectors.mT)


def trace(covariance: Tensor) -> Tensor:
    """The total variance (..., 1), which is finite only if every entry is."""
    return covariance.diagonal(0, -2, -1).sum(-1, keepdim=True)


def solver_error(size: int) -> float:
    """How far the solver may have moved any of `size` eigenvalues, as a share of the largest."""
    error: float = (8 + size**0.5) * _EPS64
    return error
