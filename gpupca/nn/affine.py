"""BatchNorm's protocol, for a layer that multiplies centred rows by a matrix."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.types import Device

from gpupca.nn.buffers import Float64Buffers, _before_saving
from gpupca.nn.moments import (
    Batch,
    Statistics,
    as_batch,
    check_rows,
    check_tensor,
    checked_weights,
)
from gpupca.nn.operators import float64_device, is_recomputing, matmul, operator, to_float64
from gpupca.nn.spectrum import INPUT_NOISE, InputNoise
from gpupca.passes.blocks import Affine

_after_loading = _before_saving  # Layers that release 8121698 pickled name this hook.


class AffineLayer(Float64Buffers):
    """A layer that maps by the batch's own fit in training, and by running statistics in eval.

    The covariance is (p, p), or (groups, group_size, group_size) for several groups of features.
    """

    running_mean: Tensor
    running_covariance: Tensor
    num_batches_tracked: Tensor
    num_rows_tracked: Tensor
    input_rounding: Tensor  # the `InputNoise` of the last batch's dtype, for eval's noise rule
    _eval_matrix: Tensor
    _solved_state: Tensor  # the statistics that `_eval_matrix` was solved from

    def __init__(
        self,
        num_features: int,
        group_size: int,
        momentum: float | None,
        sync: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(device, dtype)
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be None or between 0 and 1, not {momentum}.")
        self.num_features, self.momentum, self.sync = num_features, momentum, sync
        groups = () if group_size == num_features else (num_features // group_size,)
        self._add_buffer("running_mean", num_features)
        self._add_buffer("running_covariance", *groups, group_size, group_size)
        self._add_buffer("num_batches_tracked", dtype=torch.long)
        self._add_buffer("num_rows_tracked")
        self._add_buffer("input_rounding", len(InputNoise._fields))

    def _add_eval_matrix(self, *shape: int) -> None:
        self._add_buffer("_eval_matrix", *shape, persistent=False)
        self._add_buffer("_solved_state", self._solve_inputs().numel(), persistent=False)

    def _fit_and_map(self, rows: Tensor, batch: Batch) -> Any:
        """Solve the batch, add it to the running statistics, and return its mapped rows."""
        raise NotImplementedError

    def _running_matrix(self) -> Tensor:
        raise NotImplementedError

    def _dense_map(self, inverse: bool) -> tuple[Tensor, Tensor]:
        """Return the matrix (p, k) of eval's map, or (k, p) of its inverse, and a bias (k,)."""
        raise NotImplementedError

    def _checked_weights(self, weights: Tensor) -> Tensor:
        return checked_weights(weights)

    def _apply_affine(self, mapped: Tensor) -> Tensor:
        """Return the mapped rows after any trainable scale and bias."""
        return mapped

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map `x` (..., p), in its dtype.

        `mask` has shape `x.shape[:-1]` and counts repeats. Rows where it is 0 are ignored whatever
        they hold, and come out as 0.
        """
        check_rows(x)
        if x.shape[-1] != self.num_features:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but its last axis must hold the layer's "
                f"{self.num_features} features. For channels first, pass x.movedim(1, -1)."
            )
        self._undo_casts()
        if self._is_uninitialised():
            raise ValueError(
                "The buffers of a gpupca.nn layer are uninitialised memory, as to_empty and "
                "from_pretrained leave a layer that no checkpoint held. Call reset_parameters()."
            )
        rows, weights, kept = x.flatten(0, -2), None, None
        if mask is not None:
            check_tensor(mask, "mask")
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"mask has shape {tuple(mask.shape)}, but needs one entry for each row of x: "
                    f"{tuple(x.shape[:-1])}."
                )
            weights = mask.detach().reshape(-1, 1).to(float64_device(x.device))
            if self.training:
                weights = self._checked_weights(to_float64(weights))
            kept = (weights != 0).to(x.device)
            rows = torch.where(kept, rows, 0)
        if self.training:
            rows, sync = self._grouped(rows), self.sync and dist.is_available()
            batch = as_batch(rows, weights, sync=sync and dist.is_initialized())
            mapped = self._fit_and_map(rows, batch)
        else:
            mapped = self._eval_map(rows)
        mapped = self._apply_affine(mapped.movedim(0, 1).flatten(1) if mapped.ndim == 3 else mapped)
        if kept is not None:
            mapped = torch.where(kept, mapped, 0)
        return mapped if x.ndim == 2 else mapped.reshape(*x.shape[:-1], mapped.shape[-1])

    def _grouped(self, rows: Tensor) -> Tensor:
        """Return rows (n, p) as (groups, n, group_size), if there are several groups."""
        if self.running_covariance.ndim == 2:
            return rows
        return torch.unflatten(rows, 1, self.running_covariance.shape[:2]).movedim(1, 0)

    def _eval_map(self, rows: Tensor) -> Tensor:
        mean, matrix = self.running_mean, self._fresh_eval_matrix()
        if float64_device(rows.device) == rows.device:
            centred = self._grouped(rows.double() - mean)
            mapped = matmul(rows.dtype, centred, matrix) if _is_inference() else centred @ matrix
            return mapped.to(rows.dtype)
        # Subtracting the mean in two float32 parts keeps the precision that a large mean needs.
        high = mean.float()
        centred = rows.float() - high.to(rows.device) - (mean - high).float().to(rows.device)
        with torch.autocast(rows.device.type, enabled=False):
            return (self._grouped(centred) @ matrix.float().to(rows.device)).to(rows.dtype)

    def _update_running_stats(self, stats: Statistics, dtype: torch.dtype) -> None:
        running = self.running_mean, self.running_covariance
        counts = self.num_batches_tracked, self.num_rows_tracked
        track_batch(*stats, dtype, self.momentum, *running, *counts, self.input_rounding)

    def _running_statistics(self) -> tuple[Statistics, InputNoise]:
        mean = self.running_mean.view(self.running_covariance.shape[:-1])
        stats = Statistics(self.num_rows_tracked, mean, self.running_covariance)
        return stats, InputNoise(*self.input_rounding.unbind())

    def reset_running_stats(self) -> None:
        """Forget every batch. Until the next, the mean is 0 and the covariance the identity."""
        self._undo_casts(accept_rounded=True)
        for buffer in self.buffers():
            buffer.zero_()
        self.running_covariance.diagonal(dim1=-2, dim2=-1).fill_(1)
        self._was_meta = self.running_mean.is_meta
        self.train(self.training)

    def reset_parameters(self) -> None:
        """Call `reset_running_stats`, under the name that initialisers look for."""
        self.reset_running_stats()

    def _is_uninitialised(self) -> bool:
        """Tell whether buffers that came from the meta device hold values that no layer could."""
        if not self._was_meta or self.running_mean.is_meta:
            return False
        batches, rows = self.num_batches_tracked.item(), self.num_rows_tracked.item()
        covariance, least = self.running_covariance, 1e-300  # Stale pointers read as subnormals.
        peak = covariance.abs().max().item()
        is_new = batches == rows == 0 and peak > least
        is_trained = 0 < batches < 2**40 and rows > least
        is_symmetric = (covariance - covariance.mT).max() <= peak / 100
        self._was_meta = not ((is_new or is_trained) and is_symmetric)
        return self._was_meta

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Entering eval solves for the fixed map, if the statistics have changed."""
        super().train(mode)
        if not self._is_uninitialised() and not mode:
            self._undo_casts()
            self._solve_if_stale()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("eps", "whiten") and "_solved_state" in self._buffers:
            self._undo_casts()
            self._solve_eval_matrix()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if not self._is_uninitialised():
            self._solve_eval_matrix()

    def _fresh_eval_matrix(self) -> Tensor:
        """Return eval's matrix, solved again if the buffers were written, as by weight averaging.

        A write through `.data` or NumPy changes no version counter, so the values are compared.
        """
        is_compiling = torch.compiler.is_compiling()
        may_capture = self.running_mean.is_cuda and not is_compiling
        if _is_exporting() or (may_capture and torch.cuda.is_current_stream_capturing()):
            torch._assert_async(
                (self._solve_inputs() == self._solved_state).all(),
                "The statistics of a gpupca.nn layer were written after its last eval(). "
                "Call model.eval() just before an export, or a CUDA graph's capture or replay.",
            )
            return self._eval_matrix
        if not is_compiling:
            self._solve_if_stale()
            # Autograd saves a copy, since DistributedDataParallel rewrites buffers in place.
            return self._eval_matrix.clone() if torch.is_grad_enabled() else self._eval_matrix
        state = self._solve_inputs()
        matrix: Tensor = torch.cond(
            (state == self._solved_state).all(),
            lambda: self._eval_matrix.clone(),
            lambda: self._running_matrix().contiguous(),
        )
        self._eval_matrix.copy_(matrix)
        self._solved_state.copy_(state)
        return matrix

    def _solve_if_stale(self) -> None:
        if not (self.running_mean.is_meta or self._solve_inputs().equal(self._solved_state)):
            self._solve_eval_matrix()

    def _solve_eval_matrix(self) -> None:
        # A map solved during inference may be differentiated through later.
        with torch.inference_mode(False), torch.no_grad():
            solved = {
                "_eval_matrix": self._running_matrix(),
                "_solved_state": self._solve_inputs(),
            }
            for name, new in solved.items():
                old = self.get_buffer(name)  # Written in place, as a CUDA graph may read it.
                if (old.shape, old.device) == (new.shape, new.device) and not old.is_inference():
                    old.copy_(new)
                else:
                    setattr(self, name, new.contiguous())

    def _solve_inputs(self, *others: Tensor) -> Tensor:
        """Return all the values that eval's matrix is solved from."""
        own = self.running_mean, self.running_covariance, self.num_rows_tracked, self.input_rounding
        return torch.cat([buffer.flatten() for buffer in (*own, *others)])

    def _in_layer_dtype(self, values: Tensor) -> Tensor:
        """Return a copy on the layer's device, in its dtype or in float32 if that is wider."""
        like = self._current_like()
        return values.to(like.device, torch.promote_types(like.dtype, torch.float32), copy=True)

    @property
    def mean_(self) -> Tensor:
        """The running mean, from which `gpupca.export` takes a dtype and a device."""
        return self._in_layer_dtype(self.running_mean)

    def affine_map(self, inverse: bool = False) -> Affine:
        """Return the map of eval, or its inverse, for `gpupca.export`."""
        self._undo_casts()
        if self.running_mean.is_meta or self._is_uninitialised() or not self.num_batches_tracked:
            raise ValueError("The layer has seen no batch. Train it, or load its state, first.")
        deviation = self.running_covariance.diagonal(0, -2, -1).flatten().sqrt()
        parts = *self._dense_map(inverse), self.running_mean, deviation
        matrix, bias, mean, spread = (part.detach().cpu().numpy().copy() for part in parts)
        if inverse:
            return Affine.to_rows(matrix.T, mean - bias @ matrix)
        return Affine(matrix.T, mean, spread, bias)


def _is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # torch 2.10 traces `is_exporting()` as always true.


def _is_inference() -> bool:
    """Tell whether nothing is differentiating or exporting, which our operators do not support."""
    is_traced = _is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (is_traced or torch.is_grad_enabled() or forward_ad._current_level >= 0)


@operator("running_mean", "running_covariance", "batches", "rows", "input_rounding")
def track_batch(
    weight: Tensor,
    mean: Tensor,
    covariance: Tensor,
    dtype: torch.dtype,
    momentum: float | None,
    running_mean: Tensor,
    running_covariance: Tensor,
    batches: Tensor,
    rows: Tensor,
    input_rounding: Tensor,
) -> None:
    """Update the running statistics with no wait. Skip a batch that is recomputed or not finite."""
    if is_recomputing():
        return
    stats = Statistics(weight, mean, covariance)
    old = Statistics(rows, running_mean.view_as(mean), running_covariance)
    # A single row has no covariance to blend in, but can be pooled.
    is_tracked = (weight > (0 if momentum is None else 1)) & (stats.variances().sum() < torch.inf)
    if momentum is None:
        _, mean, covariance = old.pooled_with(stats)
    else:
        # Adam's bias correction: the starting values get no weight in the average.
        count: Any = batches.item() if batches.is_cpu else batches.double()
        earlier = (1 - momentum) * (1 - (1 - momentum) ** count)
        kept = earlier / (earlier + momentum) if momentum else 1.0
        mean, covariance = mean.lerp(old.mean, kept), covariance.lerp(old.covariance, kept)
    # A tensor made from a list would be sent from the host, which waits for the device.
    noise = torch.stack([rows.new_full((), float(level)) for level in INPUT_NOISE[dtype]])
    updates = rows + weight, mean, covariance, noise
    for buffer, new in zip((*old, input_rounding), updates, strict=True):
        torch.where(is_tracked, new, buffer, out=buffer)
    batches.add_(is_tracked)
