"""The function w ** -0.5 of eigenvalues, and its divided differences."""

import torch
from torch import Tensor


def gains_of(values: Tensor, noise: Tensor | None) -> Tensor:
    """`values ** -0.5`, held at 0 where there is only `noise`."""
    return values.rsqrt() if noise is None else values.rsqrt().masked_fill(noise, 0)


def slopes_of(values: Tensor, noise: Tensor | None) -> Tensor:
    """`(gain[i] - gain[j]) / (value[i] - value[j])`, or its limit, in a form with no gap in it.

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
