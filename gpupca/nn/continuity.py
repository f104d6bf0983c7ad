"""Keeping the sign of each component from one training step to the next."""

import functools
import math

import torch
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.model.fitted import sign_flips
from gpupca.nn.operators import operator
from gpupca.nn.runtime import is_recomputing

# A checkpointed backward pass may reach back this many forward passes. It was chosen as ample.
REMEMBERED_PASSES = 128
# This rate was chosen to be slow enough that one odd batch cannot turn the reference round.
FOLLOW_RATE = 0.25
# Fingerprints this close are taken for the same pass. It was chosen to allow for rounding.
SAME_PASS = 1e-4


def flips_towards(components: Tensor, reference: Tensor) -> Tensor:
    """Return the signs (k, 1) that point each component the way of its reference."""
    against = (components * reference).sum(-1, keepdim=True) < 0
    return 1 - 2 * against.to(components.dtype)


@operator("reference", "history", fake=lambda components, *_: torch.empty_like(components[:, :1]))
def follow_signs(
    components: Tensor, variances: Tensor, weight: Tensor, reference: Tensor, history: Tensor
) -> Tensor:
    """Return the signs that agree with `reference`, and move it towards the signed components.

    Where the reference is no guide, as at first, the signs are the estimators'. They are NaN if
    the `variances` are. A batch of one row or none leaves the reference alone.

    Activation checkpointing repeats a pass after later ones have moved the reference, and its
    gradient is wrong unless it gets the signs it had. So `history` keeps a signed fingerprint
    of each component of the last passes, newest first, on the CPU.
    """
    flips = (components * reference).sum(-1, keepdim=True).sign_()
    if math.isnan(variances.tolist()[0]):
        return flips.fill_(torch.nan)
    if not flips.all():
        flips = torch.where(flips == 0, sign_flips(xp, components), flips)
    if is_recomputing():
        prints = fingerprints(components)
        distance, nearest = (history.abs() - prints.abs()).abs().amax(-1).min(0)
        earlier = flips_towards(prints[:, None], history[nearest][:, None])
        return earlier.to(flips.device) if distance < SAME_PASS else flips
    if weight.item() > 1:
        signed = components * flips
        reference.lerp_(signed, FOLLOW_RATE)
        history.copy_(torch.cat([fingerprints(signed)[None], history[:-1]]))
    return flips


def fingerprints(components: Tensor) -> Tensor:
    """Return a number for each component, on the CPU, by which a repeated pass is recognised."""
    return (components @ _probe(components.shape[-1], components.device)).cpu()


@functools.cache
def _probe(width: int, device: torch.device) -> Tensor:
    """Return a fixed direction for fingerprints, to which real data is unlikely to be normal."""
    return torch.arange(width, dtype=torch.float64, device=device).square().cos()
