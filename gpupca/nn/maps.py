"""From moments to the matrices that centred rows are multiplied by."""

import torch
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.core.signs import sign_flips
from gpupca.nn import eigh


def principal_axes(
    covariance: Tensor, rounding: Tensor, k: int, resolution: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Variances (..., k), components (..., k, p) of either sign, and which are only noise."""
    spectrum = eigh.solve(covariance)
    noise = eigh.is_noise(spectrum, rounding)
    variances, components = eigh.leading(covariance, spectrum, noise, k, resolution)
    return variances, components, noise[..., :k]


def with_standard_signs(components: Tensor) -> Tensor:
    """`components` with the signs that the estimators give."""
    flips: Tensor = sign_flips(xp, components.detach())
    return components * flips


def unit_variance(
    components: Tensor, variances: Tensor, noise: Tensor, covariance: Tensor
) -> Tensor:
    """`components` scaled to give scores of variance 1, or 0 where the spread is `noise`."""
    # Dividing by the roots has the same value, but between tied variances its gradient lacks the
    # term that keeps the scores uncorrelated.
    axes = torch.eye(variances.shape[-1], dtype=variances.dtype, device=variances.device)
    among_scores = components @ covariance @ components.mT
    spectrum = eigh.Spectrum(variances.detach(), axes)
    return eigh.inverse_root(among_scores, spectrum, 0, noise) @ components


def zca(mean: Tensor, covariance: Tensor, eps: float, resolution: float | Tensor) -> Tensor:
    """`(covariance + eps I) ** -0.5`; with `eps=0`, directions of mere rounding go to 0."""
    spectrum = eigh.solve(covariance)
    if eps > 0:
        return eigh.inverse_root(covariance, spectrum, eps)
    rounding = eigh.rounding_variance(mean, covariance.diagonal(dim1=-2, dim2=-1), resolution)
    return eigh.inverse_root(covariance, spectrum, 0, eigh.is_noise(spectrum, rounding))
