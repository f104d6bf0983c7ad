"""Keeping the sign of each component from one training step to the next."""

import functools
import math

import torch
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.model.signs import sign_flips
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
def follow_signs(
    components: Tensor, variances: Tensor, weight: Tensor, reference: Tensor, history: Tensor
) -> Tensor:
    """`flips_towards` the reference, which then moves towards the components of a real batch.

    Where the reference is no guide, as at first, the signs are the estimators'. They are NaN if
    the `variances` are.

    Activation checkpointing repeats a pass after later ones have moved the reference, and its
    gradient is wrong unless it gets the signs it had. So `history` keeps a signed fingerprint
    of each component of the last passes, newest first, on the CPU.
    """
    flips = (components * reference).sum(-1, keepdim=True).sign_()
    if math.isnan(variances.tolist()[0]):
        return flips.fill_(torch.nan)
    if not flips.all():
        flips = torch.where(flips == 0, sign_flips(xp, components), flips)
    probe = _probe(components.shape[-1], components.device)
    if is_recomputing():
        prints = (components @ probe).cpu()
        distance, nearest = (history.abs() - prints.abs()).abs().amax(-1).min(0)
        earlier = flips_towards(prints[:, None], history[nearest][:, None])
        return earlier.to(flips.device) if distance < _SAME_PASS else flips
    if weight.item() > 1:
        signed = components * flips
        reference.lerp_(signed, _FOLLOW_RATE)
        history.copy_(torch.cat([(signed @ probe).cpu()[None], history[:-1]]))
    return flips


@functools.cache
def _probe(width: int, device: torch.device) -> Tensor:
    """For fingerprints: any fixed direction that structured data is unlikely to be normal to."""
    return torch.arange(width, dtype=torch.float64, device=device).square().cos()
