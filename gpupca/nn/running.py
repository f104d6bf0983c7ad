"""The running statistics of a layer: their buffers, and how a batch enters them."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from gpupca.nn.inputs import float64_device
from gpupca.nn.moments import Moments, pool
from gpupca.nn.runtime import is_recomputing


class RunningMoments(torch.nn.Module):
    """A running mean and covariance, which stay float64 whatever dtype the module is given.

    The covariance is (p, p), or (groups, group_size, group_size) for several groups of features.
    """

    running_mean: Tensor
    running_covariance: Tensor
    num_batches_tracked: Tensor
    num_rows_tracked: Tensor
    input_resolution: Tensor

    def __init__(self, num_features: int, group_size: int, momentum: float | None) -> None:
        super().__init__()
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be None or between 0 and 1, not {momentum}.")
        self.num_features = num_features
        self.momentum = momentum
        groups = () if group_size == num_features else (num_features // group_size,)
        self._add_buffer("running_mean", num_features)
        self._add_buffer("running_covariance", *groups, group_size, group_size)
        self._add_buffer("num_batches_tracked", dtype=torch.long)
        self._add_buffer("num_rows_tracked")
        # The finfo.eps of the batches, which tells their rounding from their spread.
        self._add_buffer("input_resolution")

    def reset_running_stats(self) -> None:
        """Forget every batch: the mean is 0 and the covariance the identity, as at the start."""
        for buffer in self.buffers():
            buffer.zero_()
        self.running_covariance.diagonal(dim1=-2, dim2=-1).fill_(1)

    def reset_parameters(self) -> None:
        """As `reset_running_stats`, under the name that initialisers look for."""
        self.reset_running_stats()

    def _add_buffer(
        self, name: str, *shape: int, dtype: torch.dtype = torch.float64, persistent: bool = True
    ) -> None:
        device = float64_device(torch.get_default_device())
        self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device), persistent)

    def _track(self, batch: Moments, resolution: float) -> None:
        _track(
            *(part.detach() for part in batch),
            resolution,
            self.momentum,
            self.running_mean,
            self.running_covariance,
            self.num_batches_tracked,
            self.num_rows_tracked,
            self.input_resolution,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(buffer: Tensor) -> Tensor:
            target = fn(buffer.new_empty(0, dtype=torch.float32)).device
            if float64_device(target) != target:
                return buffer.to(float64_device(target))
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(target)

        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        return self


def is_usable(batch: Moments, least_weight: float = 1) -> Tensor:
    """Whether `batch` is finite throughout, and weighs more than `least_weight`."""
    trace = batch.covariance.detach().diagonal(dim1=-2, dim2=-1).sum()
    return trace.isfinite() & (batch.weight > least_weight)


@torch.library.custom_op(
    "gpupca::track_moments",
    mutates_args=["running_mean", "running_covariance", "batches", "rows", "input_resolution"],
)
def _track(
    weight: Tensor,
    mean: Tensor,
    covariance: Tensor,
    resolution: float,
    momentum: float | None,
    running_mean: Tensor,
    running_covariance: Tensor,
    batches: Tensor,
    rows: Tensor,
    input_resolution: Tensor,
) -> None:
    # An operator, so that a compiled layer too can tell that checkpointing is repeating a batch.
    if is_recomputing():
        return
    batch = Moments(weight, mean, covariance)
    old = Moments(rows, running_mean.view_as(mean), running_covariance)
    if momentum is None:
        usable, new = is_usable(batch, least_weight=0), pool(old, batch)
    else:
        blended = old.mean.lerp(mean, momentum), old.covariance.lerp(covariance, momentum)
        usable, new = is_usable(batch), Moments(rows + weight, *blended)
    for buffer, value in zip(old, new, strict=True):
        torch.where(usable, value, buffer, out=buffer)
    batches.add_(usable)
    input_resolution.masked_fill_(usable, resolution)
