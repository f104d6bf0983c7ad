"""The estimators' noise rule for torch tensors, and the refusal of what the solver hides."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupca.data.noise import LOST_SHARE, NoiseLevels, column_noise, is_noise, is_resolved
from gpupca.data.precision import FLOAT8, PRECISIONS
from gpupca.nn.eigh import Spectrum, solver_error


class Rounding(NamedTuple):
    """The squares of a dtype's `NoiseLevels`, which is how a layer's buffer holds them."""

    of_mean: float | Tensor
    of_spread: float | Tensor
    floor: float | Tensor

    def of_features(self, mean: Tensor, deviations: Tensor) -> Tensor:
        """Return the deviation (..., p) that rounding gives each feature."""
        levels = NoiseLevels(self.of_mean**0.5, self.of_spread**0.5, self.floor**0.5)
        noise: Tensor = column_noise(torch, levels, mean, deviations)
        return noise

    def is_noise(self, spectrum: Spectrum, rows: Tensor, mean: Tensor, variances: Tensor) -> Tensor:
        """Return which directions vary only by the rounding of the input or of the eigensolve."""
        (values, vectors), deviations = spectrum, variances.sqrt()
        noise = self.of_features(mean, deviations)
        of_input: Tensor = is_noise(
            torch, values.sqrt(), vectors, deviations, noise, rows.clamp(min=1)
        )
        return of_input | (values <= values.narrow(-1, -1, 1) * solver_error(values.shape[-1]))


ROUNDINGS = {
    getattr(torch, name): Rounding(*(level**2 for level in precision.noise))
    for name, precision in PRECISIONS.items()
    if name not in FLOAT8
}


def _reached_share(variances: Tensor) -> float:
    """Return the share of the largest variance under which the solver can be LOST_SHARE off."""
    return solver_error(variances.shape[-1]) / LOST_SHARE


def is_hidden(
    largest: Tensor, mean: Tensor, variances: Tensor, dtype: torch.dtype, eps: float
) -> Tensor:
    """Return which features the input resolves, and the solver beside `largest` does not."""
    deviations = variances.sqrt()
    is_real: Tensor = is_resolved(deviations, ROUNDINGS[dtype].of_features(mean, deviations))
    return is_real & (variances > eps) & (variances + eps < _reached_share(variances) * largest)


def refuse_hidden_feature(
    whitened: Tensor, rows: Any, mean: Tensor, variances: Tensor, dtype: torch.dtype, eps: float
) -> None:
    """Refuse to whiten where the solver's error hides a feature that the input resolves.

    `whitened` (..., m) holds the eigenvalues, plus `eps`, whose roots the result is divided by.
    `mean` and `variances` (..., p) are the features'. This reads values, so call it in an operator.
    """
    values = whitened.flatten().tolist()
    if not values or min(values) > _reached_share(variances) * max(values):
        return
    largest = whitened.amax(-1, keepdim=True)
    reach = _reached_share(variances) * largest
    # Centred rows span at most `rows - 1` directions, so the other eigenvalues hide nothing.
    resolved = (whitened >= reach).sum(-1, keepdim=True)
    is_affected = (resolved < whitened.shape[-1]) & (resolved < rows - 1)
    hidden = is_affected & is_hidden(largest, mean, variances, dtype, eps)
    if hidden.any():
        *outer, feature = place = tuple(hidden.nonzero()[0].tolist())
        where = f" of group or problem {', '.join(map(str, outer))}" if outer else ""
        raise ValueError(
            f"Feature {feature}{where} has variance {variances[place]:.3g}, which the solver "
            f"cannot resolve beside a variance of {whitened[place[:-1]].max():.3g}, so whitening "
            "would erase or distort it. Standardise the features first, as BatchNorm does."
        )
