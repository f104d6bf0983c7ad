"""Whitening as a layer that behaves as BatchNorm does."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.types import Device

from gpupca.nn import postponed
from gpupca.nn.affine import AffineLayer
from gpupca.nn.inputs import check_count, check_eps, to_float64
from gpupca.nn.moments import CentredBatch
from gpupca.nn.runtime import warn_of_few_rows, weights_or_nan
from gpupca.nn.zca import Whiten, iterate_zca, should_iterate, solve_zca


class Whitening(AffineLayer):
    """ZCA whitening of (..., num_features): `(x - mean) @ (covariance + eps * I) ** -0.5`.

    In training the statistics are the batch's own, and gradients flow through them. In eval the
    layer is a fixed affine map of the running statistics.

    On a GPU, a training step with `eps > 0` does not wait for the device, unless the groups are so
    large that `eigh` is faster. A batch that would be refused then gives NaN, and the next `eval()`
    raises the error.

    Args:
        momentum: The weight of a batch in the running statistics. `None` gives the exact
            statistics of all rows so far.
        group_size: Whiten each run of this many features separately. It must divide `num_features`
            and be well under the rows in a batch. `None` whitens all features together.
        affine: Multiply the result by a trainable `weight`, and add a trainable `bias`.
        sync: Use the rows of all ranks of the default process group, if there is one.
        dtype: The dtype of `weight`, `bias` and exports. The statistics are always float64.

    >>> Whitening(16, group_size=4)(torch.randn(64, 16)).shape
    torch.Size([64, 16])
    """

    weight: torch.nn.Parameter | None
    bias: torch.nn.Parameter | None
    _faults: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        group_size: int | None = None,
        affine: bool = False,
        sync: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        p = check_count("num_features", num_features)
        size = p if group_size is None else check_count("group_size", group_size, p)
        if p % size:
            raise ValueError(f"group_size must divide num_features, {p}, but is {size}.")
        super().__init__(p, size, momentum, sync, device, dtype)
        self.eps = check_eps(eps)
        self.group_size = size
        self._reserve_map(*self.running_covariance.shape)
        self._warned = torch.tensor(False, device="cpu")
        self._add_parameters_and_faults(affine)
        self.reset_parameters()

    def _add_parameters_and_faults(self, affine: bool) -> None:
        self.affine = affine
        for name in ("weight", "bias"):
            values = torch.nn.Parameter(self._like.new_empty(self.num_features)) if affine else None
            self.register_parameter(name, values)
        self._add_buffer("_faults", postponed.KINDS, dtype=torch.long, persistent=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "affine" not in state:  # An earlier release pickled this layer.
            self._add_parameters_and_faults(affine=False)

    def reset_parameters(self) -> None:
        """Reset the running statistics, and set any `weight` to 1 and `bias` to 0."""
        self.reset_running_stats()
        if self.weight is not None and self.bias is not None:
            torch.nn.init.ones_(self.weight)
            torch.nn.init.zeros_(self.bias)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Entering eval reports what training on a GPU could not stop to report."""
        super().train(mode)
        if not mode:
            postponed.report(self._faults, self.group_size, self._warned)
        return self

    def extra_repr(self) -> str:
        options = f"group_size={self.group_size}, affine={self.affine}, sync={self.sync}"
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, {options}"

    def _iterates(self) -> bool:
        return should_iterate(self.running_mean.device, self.group_size, self.eps)

    def _checked_weights(self, weights: Tensor) -> Tensor:
        if not self._iterates():
            return super()._checked_weights(weights)
        weights = weights_or_nan(weights)
        postponed.record(self._faults, postponed.MASK, weights.isnan().any())
        return weights

    def _fit_and_map(self, batch: CentredBatch) -> Any:
        stats, dtype, size = batch.statistics(), batch.rows.dtype, self.group_size
        is_weighted = batch.sync or batch.weights is not None
        if not is_weighted and (n := batch.rows.shape[-2]) <= size:
            warn_of_few_rows(torch.full((), n, device="cpu"), size, self._warned)
        if not self._iterates():
            solved = solve_zca(stats, self.eps, batch.rounding())
            self._track(stats, dtype, solved.values, self.eps)
            if is_weighted:
                warn_of_few_rows(batch.total, size, self._warned)
            return Whiten.run(batch, solved)
        root = iterate_zca(batch, stats, self.eps)
        failed = root.matrix.isnan().any()
        self._track(stats._replace(weight=stats.weight.masked_fill(failed, 0)), dtype, None)
        postponed.record(
            self._faults, postponed.SCALE, failed & (stats.variances().sum() < torch.inf)
        )
        if is_weighted:
            is_few = (batch.total > 0) & (batch.total <= size)
            postponed.record(self._faults, postponed.FEW_ROWS, is_few)
        return Whiten.run(batch, root)

    def _scaled(self, mapped: Tensor) -> Tensor:
        if self.weight is None or self.bias is None:
            return mapped
        return (mapped * self.weight + self.bias).to(mapped.dtype)

    def _running_matrix(self) -> Tensor:
        return solve_zca(self._running_statistics(), self.eps, self._running_rounding()).matrix

    def _dense_map(self, inverse: bool) -> tuple[Tensor, Tensor]:
        blocks = self._current_matrix()
        if inverse:
            blocks = blocks @ self.running_covariance + self.eps * blocks
        matrix = torch.block_diag(*blocks.reshape(-1, *blocks.shape[-2:]))  # type: ignore[no-untyped-call]
        if self.weight is None or self.bias is None:
            return matrix, torch.zeros_like(self.running_mean)
        weight, bias = to_float64(self.weight), to_float64(self.bias)
        if not inverse:
            return matrix * weight, bias
        # A weight of 0 leaves nothing to undo, as a dropped component does.
        return matrix / weight.masked_fill(weight == 0, torch.inf).unsqueeze(-1), bias

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self._faults.device != self.running_mean.device:  # Loading assigned the other buffers.
            self._faults = torch.zeros_like(self._faults, device=self.running_mean.device)
