"""BatchNorm's protocol, for a layer that multiplies centred rows by a matrix."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.types import Device

from gpupca.model.affine import Affine
from gpupca.nn.inputs import check_enough_rows, check_rows, float64_device, row_weights, to_float64
from gpupca.nn.moments import CentredBatch, centre
from gpupca.nn.products import matmul
from gpupca.nn.running import RunningStatistics
from gpupca.nn.runtime import checked_weights


class AffineLayer(RunningStatistics):
    """A layer that maps by the batch's own fit in training, and by a fixed matrix in eval."""

    _eval_matrix: Tensor
    _solved_state: Tensor

    def __init__(
        self,
        num_features: int,
        group_size: int,
        momentum: float | None,
        sync: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(num_features, group_size, momentum, device, dtype)
        self.sync = sync
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    def _reserve_map(self, *shape: int) -> None:
        """Add buffers for the fixed map, and for the statistics that it was solved from."""
        self._add_buffer("_eval_matrix", *shape, persistent=False)
        self._add_buffer("_solved_state", self._state().numel(), persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The fixed map depends on these options too.
        if name in ("eps", "whiten") and "_solved_state" in self._buffers:
            self._undo_casts()
            self._solve()

    def _fit_and_map(self, batch: CentredBatch) -> Tensor:
        """Solve the batch, add it to the running statistics, and return its mapped rows."""
        raise NotImplementedError

    def _running_matrix(self) -> Tensor:
        raise NotImplementedError

    def _dense_map(self, inverse: bool) -> tuple[Tensor, Tensor]:
        """Return the matrix (p, k) of the fixed map, or (k, p) of its inverse, and a bias (k,)."""
        raise NotImplementedError

    def _checked_weights(self, weights: Tensor) -> Tensor:
        return checked_weights(weights)

    def _scaled(self, mapped: Tensor) -> Tensor:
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
        rows, weights, kept = x.flatten(0, -2), None, None
        if mask is not None:
            weights = row_weights(mask, x).to(float64_device(x.device))
            if self.training:
                weights = self._checked_weights(to_float64(weights))
            kept = (weights != 0).to(x.device)
            rows = torch.where(kept, rows, 0)
        mapped = self._map_by_batch(rows, weights) if self.training else self._map_by_running(rows)
        if mapped.ndim == 3:
            mapped = mapped.movedim(0, 1).flatten(1)
        mapped = self._scaled(mapped)
        if kept is not None:
            mapped = torch.where(kept, mapped, 0)
        return mapped if x.ndim == 2 else mapped.reshape(*x.shape[:-1], mapped.shape[-1])

    def _grouped(self, rows: Tensor) -> Tensor:
        """Return rows (n, p) as (groups, n, group_size), if there are several groups."""
        if self.running_covariance.ndim == 2:
            return rows
        return torch.unflatten(rows, 1, self.running_covariance.shape[:2]).movedim(1, 0)

    def _map_by_batch(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        sync = self.sync and dist.is_available() and dist.is_initialized()
        if not sync:
            check_enough_rows(rows.shape[0])
        return self._fit_and_map(centre(self._grouped(rows), weights, sync=sync))

    def _map_by_running(self, rows: Tensor) -> Tensor:
        mean, matrix = self.running_mean, self._current_matrix()
        if float64_device(rows.device) == rows.device:
            centred = self._grouped(rows.double() - mean)
            if _is_inference():
                return matmul(rows.dtype, centred, matrix).to(rows.dtype)
            return (centred @ matrix).to(rows.dtype)
        # Subtracting the mean in two float32 parts keeps the precision that a large mean needs.
        high = mean.float()
        centred = rows.float() - high.to(rows.device) - (mean - high).float().to(rows.device)
        with torch.autocast(rows.device.type, enabled=False):
            return (self._grouped(centred) @ matrix.float().to(rows.device)).to(rows.dtype)

    @property
    def mean_(self) -> Tensor:
        """The running mean, under the name by which `gpupca.export` finds a dtype and a device."""
        like = self._current_like()
        return self.running_mean.to(like.device, torch.promote_types(like.dtype, torch.float32))

    def _affine(self, inverse: bool = False) -> Affine:
        """Return the map of eval, or its inverse, for `gpupca.export`."""
        self._undo_casts()
        if self.running_mean.is_meta or not self.num_batches_tracked:
            raise ValueError("The layer has seen no batch. Train it, or load its state, first.")
        deviation = self._running_statistics().variances().flatten().sqrt()
        parts = *self._dense_map(inverse), self.running_mean, deviation
        matrix, bias, mean, spread = (part.detach().cpu().numpy().copy() for part in parts)
        if inverse:
            return Affine.to_rows(matrix.T, mean - bias @ matrix)
        return Affine(matrix.T, mean, spread, bias)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Entering eval solves for the fixed map, if the statistics have changed."""
        super().train(mode)
        if not mode:
            self._undo_casts()
            self._refresh()
        return self

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        self.train(self.training)

    def _current_matrix(self) -> Tensor:
        """Return the fixed map, solved again if a weight average or the like wrote the buffers.

        A write through `.data` or NumPy leaves no trace but the values, so those are compared.
        """
        if torch.compiler.is_compiling():
            from gpupca.nn.tracing import is_exporting

            return self._asserted_matrix() if is_exporting() else self._compiled_matrix()
        if self.running_mean.is_cuda and torch.cuda.is_current_stream_capturing():
            return self._asserted_matrix()
        self._refresh()
        # DistributedDataParallel rewrites buffers in place, between two forward passes.
        return self._eval_matrix.clone() if torch.is_grad_enabled() else self._eval_matrix

    def _compiled_matrix(self) -> Tensor:
        state = self._state()
        matrix: Tensor = torch.cond(
            (state == self._solved_state).all(),
            lambda: self._eval_matrix.clone(),
            lambda: self._running_matrix().contiguous(),
        )
        self._eval_matrix.copy_(matrix)
        self._solved_state.copy_(state)
        return matrix

    def _asserted_matrix(self) -> Tensor:
        """Return the map after checking that it is current, for a program that cannot solve."""
        torch._assert_async(
            (self._state() == self._solved_state).all(),
            "The statistics of a gpupca.nn layer were written after its last eval(), as by weight "
            "averaging. Call model.eval() just before exporting it or capturing a CUDA graph.",
        )
        return self._eval_matrix

    def _refresh(self) -> None:
        if not self.running_mean.is_meta and not torch.equal(self._state(), self._solved_state):
            self._solve()

    def _solve(self) -> None:
        # A map solved during inference may be differentiated through later.
        with torch.inference_mode(False), torch.no_grad():
            solved = {"_eval_matrix": self._running_matrix(), "_solved_state": self._state()}
            for name, new in solved.items():
                old = self.get_buffer(name)  # A captured CUDA graph reads this very memory.
                if (old.shape, old.device) == (new.shape, new.device) and not old.is_inference():
                    old.copy_(new)
                else:
                    setattr(self, name, new.contiguous())

    def _map_inputs(self) -> list[Tensor]:
        """Return the buffers that the fixed map is solved from."""
        for_noise_rule = self.num_rows_tracked, self.input_rounding
        return [self.running_mean, self.running_covariance, *for_noise_rule]

    def _state(self) -> Tensor:
        return torch.cat([buffer.flatten() for buffer in self._map_inputs()])


def _is_inference() -> bool:
    """Tell whether an operator may be used, which has no derivative and cannot be exported."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return False
    if not torch.compiler.is_compiling():
        return not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    from gpupca.nn.tracing import is_exporting

    return not is_exporting()


def _after_loading(layer: AffineLayer, _: Any) -> None:
    layer._solve()
