"""Keeping the sign of each component from one training step to the next."""

import math

import torch
from torch import Tensor

from gpupca.nn.runtime import is_recomputing, operator

# How many forward passes a checkpointed backward pass may reach back.
REMEMBERED_PASSES = 128
# The reference follows the components slowly enough that one odd batch cannot turn it round.
_FOLLOW_RATE = 0.25
_SAME_PASS = 1e-4


def flips_towards(components: Tensor, reference: Tensor) -> Tensor:
    """The +1 or -1, of shape (k, 1), that points each component the way of its reference."""
    against = (components * reference).sum(-1, keepdim=True) < 0
    return 1 - 2 * against.to(components.dtype)


@operator("reference", "history", fake=lambda components, *_: torch.empty_like(components[:, :1]))
def follow_signs(components: Tensor, weight: Tensor, reference: Tensor, history: Tensor) -> Tensor:
    """`flips_towards` the reference, which then moves towards the components of a real batch.

    Activation checkpointing repeats a pass after later ones have moved the reference, and its
    gradient is wrong unless it gets the signs it had. So `history` keeps a signed fingerprint
    of each component of the last passes, newest first, on the CPU.
    """
    flips = flips_towards(components, reference)
    prints = _fingerprints(components).cpu()
    if is_recomputing():
        distance, nearest = (history.abs() - prints.abs()).abs().amax(-1).min(0)
        earlier = flips_towards(prints[:, None], history[nearest][:, None])
        return earlier.to(flips.device) if distance < _SAME_PASS else flips
    if weight.item() > 1 and math.isfinite(prints[0]):
        reference.lerp_(components * flips, _FOLLOW_RATE)
        history.copy_(torch.cat([prints * flips.mT.cpu(), history[:-1]]))
    return flips


def _fingerprints(components: Tensor) -> Tensor:
    # Any fixed direction will do that structured data is unlikely to be orthogonal to.
    index = torch.arange(components.shape[-1], dtype=components.dtype, device=components.device)
    return components @ index.square().cos()
