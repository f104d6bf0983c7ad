"""The estimators' noise rule, for a spectrum of torch tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpupca.data.noise import NoiseLevels, column_noise, is_noise
from gpupca.data.precision import PRECISIONS
from gpupca.nn.eigh import Spectrum, solver_error


class Rounding(NamedTuple):
    """The squares of a dtype's `NoiseLevels`, which is how a layer's buffer holds them."""

    of_mean: float | Tensor
    of_spread: float | Tensor
    floor: float | Tensor

    def is_noise(self, spectrum: Spectrum, rows: Tensor, mean: Tensor, variances: Tensor) -> Tensor:
        """Which directions are only the rounding of the input, or of the eigensolve."""
        (values, vectors), deviations = spectrum, variances.sqrt()
        levels = NoiseLevels(self.of_mean**0.5, self.of_spread**0.5, self.floor**0.5)
        noise = column_noise(torch, levels, mean, deviations)
        of_input: Tensor = is_noise(
            torch, values.sqrt(), vectors, deviations, noise, rows.clamp(min=1)
        )
        return of_input | (values <= values.narrow(-1, -1, 1) * solver_error(values.shape[-1]))


ROUNDINGS = {
    getattr(torch, name): Rounding(*(level**2 for level in precision.noise))
    for name, precision in PRECISIONS.items()
}
