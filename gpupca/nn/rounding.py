"""How much variance the rounding of the input adds, by the rule that the estimators use."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpupca.core.precision import PRECISIONS, Precision


class Rounding(NamedTuple):
    """A feature's rounding variance is `of_mean * mean**2 + of_spread * variance + floor`."""

    of_mean: float | Tensor
    of_spread: float | Tensor
    floor: float | Tensor

    def variances(self, weight: Tensor, mean: Tensor, variances: Tensor) -> Tensor:
        """The rounding variance (..., p) of each feature, as `weight` rows can show it."""
        own = (variances * self.of_spread + self.floor).addcmul(mean * self.of_mean, mean)
        # With few rows, noise gathers in as few directions.
        return own.addcdiv(own, weight.clamp(min=1), value=mean.shape[-1])


def _rounding(precision: Precision) -> Rounding:
    of_mean = precision.eps * precision.noise_of_mean
    return Rounding(
        of_mean**2,
        (precision.eps * precision.noise_of_spread) ** 2,
        (of_mean * precision.smallest_normal) ** 2,
    )


ROUNDINGS = {getattr(torch, name): _rounding(precision) for name, precision in PRECISIONS.items()}
