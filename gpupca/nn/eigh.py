"""The float64 eigensolve, which runs outside autograd, and what rounding hides in its result."""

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
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0, 0, 0).mT)
    finite = trace(covariance) < torch.inf
    return Spectrum(torch.where(finite, values.clamp(min=0), torch.nan), vectors.mT)


def trace(covariance: Tensor) -> Tensor:
    """The total variance (..., 1), which is finite only if every entry is."""
    return covariance.diagonal(0, -2, -1).sum(-1, keepdim=True)


def is_noise(spectrum: Spectrum, rounding: Tensor) -> Tensor:
    """Which directions have no spread beyond the features' `rounding` variances along them."""
    along = (spectrum.vectors.square() @ rounding.unsqueeze(-1)).squeeze(-1)
    return spectrum.values <= along + solver_error(spectrum.values)


def solver_error(values: Tensor) -> Tensor:
    """How far the solver may have moved any eigenvalue, (..., 1)."""
    error: Tensor = values.amax(-1, keepdim=True) * ((8 + values.shape[-1] ** 0.5) * _EPS64)
    return error
