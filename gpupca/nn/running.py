"""The running statistics of a layer: their buffers, and how a batch enters them."""

import torch
from torch import Tensor
from torch.types import Device

from gpupca.nn.buffers import Float64Buffers
from gpupca.nn.moments import Statistics, pool
from gpupca.nn.operators import operator
from gpupca.nn.rounding import ROUNDINGS, Rounding, refuse_hidden_feature
from gpupca.nn.runtime import is_recomputing


class RunningStatistics(Float64Buffers):
    """A running mean and covariance, which stay float64 whatever dtype the module is given.

    The covariance is (p, p), or (groups, group_size, group_size) for several groups of features.
    """

    running_mean: Tensor
    running_covariance: Tensor
    num_batches_tracked: Tensor
    num_rows_tracked: Tensor
    input_rounding: Tensor

    def __init__(
        self,
        num_features: int,
        group_size: int,
        momentum: float | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(device, dtype)
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be None or between 0 and 1, not {momentum}.")
        self.num_features = num_features
        self.momentum = momentum
        groups = () if group_size == num_features else (num_features // group_size,)
        self._add_buffer("running_mean", num_features)
        self._add_buffer("running_covariance", *groups, group_size, group_size)
        self._add_buffer("num_batches_tracked", dtype=torch.long)
        self._add_buffer("num_rows_tracked")
        # Eval needs the rounding of the last batch's dtype, to tell noise from spread.
        self._add_buffer("input_rounding", len(Rounding._fields))

    def reset_running_stats(self) -> None:
        """Forget every batch: the mean is 0 and the covariance the identity, as at the start."""
        self._undo_casts(accept_rounded=True)
        for buffer in self.buffers():
            buffer.zero_()
        self.running_covariance.diagonal(dim1=-2, dim2=-1).fill_(1)

    def reset_parameters(self) -> None:
        """Call `reset_running_stats`, under the name that initialisers look for."""
        self.reset_running_stats()

    def _running_statistics(self) -> Statistics:
        mean = self.running_mean.view(self.running_covariance.shape[:-1])
        return Statistics(self.num_rows_tracked, mean, self.running_covariance)

    def _running_rounding(self) -> Rounding:
        return Rounding(*self.input_rounding.unbind())

    def _track(
        self, batch: Statistics, dtype: torch.dtype, whitened: Tensor | None, eps: float = 0.0
    ) -> None:
        running = self.running_mean, self.running_covariance
        counts = self.num_batches_tracked, self.num_rows_tracked
        track_batch(
            *batch, dtype, whitened, eps, self.momentum, *running, *counts, self.input_rounding
        )


@operator("running_mean", "running_covariance", "batches", "rows", "input_rounding")
def track_batch(
    weight: Tensor,
    mean: Tensor,
    covariance: Tensor,
    dtype: torch.dtype,
    whitened: Tensor | None,
    eps: float,
    momentum: float | None,
    running_mean: Tensor,
    running_covariance: Tensor,
    batches: Tensor,
    rows: Tensor,
    input_rounding: Tensor,
) -> None:
    """Add a finite batch to the buffers, unless checkpointing is only repeating it.

    A layer that whitens by eigenvalues passes them, so that a batch which they cannot whiten is
    refused before any buffer changes. Without them, this reads nothing back from the device.
    """
    if is_recomputing():
        return
    variances = covariance.diagonal(0, -2, -1)
    # A single row has no covariance to blend in, but can be pooled.
    is_tracked = (weight > (0 if momentum is None else 1)) & (variances.sum() < torch.inf)
    if whitened is not None:
        refuse_hidden_feature(whitened, weight, mean, variances, dtype, eps)
    old_mean = running_mean.view_as(mean)
    if momentum is None:
        old = Statistics(rows, old_mean, running_covariance)
        _, mean, covariance = pool(old, Statistics(weight, mean, covariance))
    else:
        mean = old_mean.lerp(mean, momentum)
        covariance = running_covariance.lerp(covariance, momentum)
    # A tensor made from a list would be sent from the host, which waits for the device.
    rounding = torch.stack([rows.new_full((), float(level)) for level in ROUNDINGS[dtype]])
    buffers = old_mean, running_covariance, rows, input_rounding
    for buffer, new in zip(buffers, (mean, covariance, rows + weight, rounding), strict=True):
        torch.where(is_tracked, new, buffer, out=buffer)
    batches.add_(is_tracked)
