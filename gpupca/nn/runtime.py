"""Checks that read values, as custom operators that `torch.compile` does not trace into."""

import warnings

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from gpupca.nn.operators import batched_operator, operator
from gpupca.nn.rounding import refuse_hidden_feature

# The gradient of whitening holds variance ** -1.5, which overflows float64 soon below this.
_SMALLEST_VARIANCE = 1e-200
BAD_MASK = (
    "mask must be finite and at least 0, with 0 on the rows to ignore. "
    "For an additive attention mask, pass mask == 0."
)
_TRACKER = ModuleTracker()


def is_recomputing() -> bool:
    """Return whether activation checkpointing is repeating a forward pass inside a backward one."""
    return bool(_TRACKER.is_bw)


@batched_operator(fake=lambda variance, _: torch.empty_like(variance))
def range_guard(variance: Tensor, x: Tensor) -> Tensor:
    """Refuse a finite problem of `x` (..., n, p) whose `variance` (..., 1) is out of range.

    Add the result, which is 0 or NaN, to an output so that a compiler cannot drop the check.
    """
    if all(_SMALLEST_VARIANCE <= each < torch.inf for each in variance.flatten().tolist()):
        return variance.clamp(max=0.0)
    overflowed = ~variance.isfinite()
    if x[overflowed[..., 0]].isfinite().flatten(-2).all(-1).any():
        wider = "" if variance.dtype == torch.float64 else ", or pass it in a wider dtype"
        raise ValueError(f"The variance of x overflows {variance.dtype}. Scale x down{wider}.")
    if x.dtype == torch.float64:
        tiny = x[variance[..., 0] < _SMALLEST_VARIANCE]
        if (tiny != tiny[..., :1, :]).any():
            raise ValueError(f"The variance of x is under {_SMALLEST_VARIANCE}. Scale x up.")
    return variance.clamp(max=0.0)


@batched_operator(fake=lambda whitened, *_: torch.empty_like(whitened[..., :1]))
def whitening_guard(
    whitened: Tensor, mean: Tensor, variances: Tensor, x: Tensor, eps: float
) -> Tensor:
    """Apply `range_guard` and `refuse_hidden_feature` to `x`, and return zeros (..., 1)."""
    if x.dtype == torch.float64:  # No narrower input can leave the range of the solve.
        range_guard(variances.sum(-1, keepdim=True) + eps, x)
    refuse_hidden_feature(whitened, x.shape[-2], mean, variances, x.dtype, eps)
    return torch.zeros_like(whitened[..., :1])


@operator("warned")
def warn_of_few_rows(n_rows: Tensor, group_size: int, warned: Tensor) -> None:
    """Warn, unless already `warned`, if whitening so few rows erases their geometry."""
    if not warned and 0 < n_rows.item() <= group_size:
        warned.fill_(True)
        warnings.warn(
            f"Whitening no more rows than a group has features, {group_size}, leaves all rows "
            "equally far apart, whatever they held. Use a group_size well under the number of "
            "rows, or larger batches.",
            stacklevel=1,
        )


@batched_operator(fake=lambda weights: torch.empty_like(weights))
def checked_weights(weights: Tensor) -> Tensor:
    """Return a copy of `weights`, after checking that all are finite and at least 0."""
    if not _are_valid(weights):
        raise ValueError(BAD_MASK)
    return weights.clone()


def weights_or_nan(weights: Tensor) -> Tensor:
    """Return `weights`, or NaN for all if `checked_weights` would refuse them, with no read."""
    return torch.where(_are_valid(weights), weights, torch.nan)


def _are_valid(weights: Tensor) -> Tensor:
    return ((weights >= 0) & (weights < torch.inf)).all()
