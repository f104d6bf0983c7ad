"""PCA and whitening layers, with batch statistics in training and running ones in eval."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor
from torch.types import Device

from gpupca.nn.affine import AffineLayer
from gpupca.nn.moments import BAD_MASK, Batch, are_valid_weights, check_count, check_rows
from gpupca.nn.operators import operator, to_float64, to_input_dtype
from gpupca.nn.principal import (
    Alignment,
    Axes,
    Scores,
    align,
    new_history,
    solve_axes,
    track_alignment,
)
from gpupca.nn.spectrum import INPUT_NOISE
from gpupca.nn.zca import Whiten, check_eps, check_whitening, iterate_zca, should_iterate, solve_zca

# A GPU step cannot raise, so it writes `_MARK` at one of these indices of `_faults`, which the next
# `eval()` reads. The mark is not 1, as a model loader may leave that buffer uninitialised.
_BAD_MASK, _BAD_SCALES, _FEW_ROWS, _MARK = 0, 1, 2, 0x6770757063
_CAUSES = {
    _BAD_MASK: f"Its {BAD_MASK}",
    _BAD_SCALES: "Its features were too far apart in scale for the solver, so whitening would have "
    "erased or distorted one. Standardise the features first, as BatchNorm does.",
}


class PCA(AffineLayer):
    """A projection of (..., num_features) onto its first `n_components` principal components.

    In training the components are the batch's own, and gradients flow through them. In eval the
    layer is a fixed affine map of the running statistics.

    Parameters
    ----------
    num_features, n_components : int
    whiten : bool
        Scale the scores to variance 1, or to 0 where the spread is only rounding.
    momentum : float or None
        The weight of a batch in the running statistics, which average the batches alone. `None`
        gives the exact statistics of all rows so far.
    steady : bool, optional
        Rotate the components, within their span, to the basis that is nearest to earlier steps'
        (Procrustes alignment). If false, each score is one component's. The default is true
        unless `momentum` is `None`.
    sync : bool
        Use the rows of all ranks of the default process group, if there is one.
    device, dtype : optional
        Those of `components` and of exports. The statistics are always float64.

    Examples
    --------
    >>> PCA(16, 4)(torch.randn(8, 10, 16)).shape
    torch.Size([8, 10, 4])
    """

    def __init__(
        self,
        num_features: int,
        n_components: int,
        *,
        whiten: bool = False,
        momentum: float | None = 0.1,
        steady: bool | None = None,
        sync: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        p = check_count("num_features", num_features)
        k = check_count("n_components", n_components, p)
        super().__init__(p, p, momentum, sync, device, dtype)
        self.n_components, self.whiten = k, whiten
        steady = momentum is not None if steady is None else steady
        self._add_buffer("basis_reference" if steady else "sign_reference", k, p)
        # Not a buffer, which DistributedDataParallel would overwrite with that of rank 0.
        self._basis_history = new_history(k, p)
        self._add_eval_matrix(p, k)
        self.reset_running_stats()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("_sign_history", None) is not None:  # pickled by an earlier release
            self._basis_history = new_history(self.n_components, self.num_features)

    @property
    def steady(self) -> bool:
        """Whether the scores are in a steady basis, and not those of single components."""
        return "basis_reference" in self._buffers

    @property
    def _reference(self) -> Any:
        return self.basis_reference if self.steady else self.sign_reference

    @property
    def components(self) -> Tensor:
        """The orthonormal rows (k, p) onto which eval projects, in the layer's dtype."""
        self._undo_casts()
        if self.whiten:
            axes, rotation = self._running_axes(self.steady)
            return (rotation.mT @ axes.components()).to(self._current_like())
        return self._fresh_eval_matrix().mT.to(self._current_like(), copy=True)

    @property
    def variances(self) -> Tensor:
        """The running variances (k,) of the principal components, largest first.

        Whitening and `steady` do not change them. They are float32, or float64 in such a layer.
        """
        self._undo_casts()
        values = torch.linalg.eigvalsh(self.running_covariance).flip(0)[: self.n_components]
        return self._in_layer_dtype(values.clamp(min=0))

    def inverse(self, scores: Tensor) -> Tensor:
        """Return the rows (..., p) in the components' span that eval maps to `scores` (..., k)."""
        check_rows(scores, "scores")
        if scores.shape[-1] != self.n_components:
            raise ValueError(
                f"scores has shape {tuple(scores.shape)}, but its last axis must hold the layer's "
                f"{self.n_components} components."
            )
        if self.training:
            raise ValueError(
                "inverse undoes the map of eval, but in training each batch has a map of its own. "
                "Call eval() first. To rebuild a batch from its own fit, use functional.pca."
            )
        self._undo_casts()
        matrix, _ = self._dense_map(inverse=True)
        return to_input_dtype(to_float64(scores) @ matrix + self.running_mean, scores)

    def extra_repr(self) -> str:
        options = f"momentum={self.momentum}, steady={self.steady}, sync={self.sync}"
        return f"{self.num_features}, {self.n_components}, whiten={self.whiten}, {options}"

    def _fit_and_map(self, rows: Tensor, batch: Batch) -> Any:
        stats, k = batch.statistics(), self.n_components
        axes = solve_axes(stats, k, INPUT_NOISE[batch.dtype], self.whiten)
        kept = axes.components()
        if self.whiten:
            spectrum = axes.values[:k], kept, axes.noise[:k]
            guard = check_whitening(batch, stats.variances(), 0.0, *spectrum)
            stats = stats._replace(mean=stats.mean + guard)
        self._update_running_stats(stats, batch.dtype)
        past = self.steady, self._reference, self._basis_history
        alignment = Alignment(*track_alignment(kept, axes.values, axes.noise, batch.total, *past))
        if self.steady:
            return Scores.run(rows, batch, axes, alignment)
        kept.mul_(alignment.left.diagonal().unsqueeze(-1))
        return Scores.run(rows, batch, axes)

    def _running_axes(self, rotate: bool) -> tuple[Axes, Tensor]:
        """Return the axes of the running statistics, and the rotation (k, k) of their scores."""
        stats, input_noise = self._running_statistics()
        axes = solve_axes(stats, self.n_components, input_noise, self.whiten)
        kept = axes.signed(guard=axes.values[:1].clamp(max=0.0)).components()
        reference = torch.where(self._reference.any(), self._reference, kept)
        return axes, align(kept, axes.noise, reference, rotate).rotation()

    def _running_matrix(self) -> Tensor:
        axes, rotation = self._running_axes(self.steady)
        return axes.matrix() @ rotation

    def _dense_map(self, inverse: bool) -> tuple[Tensor, Tensor]:
        matrix = self._fresh_eval_matrix()
        if inverse:  # covariance @ (v / deviation) = v * deviation
            matrix = matrix.mT @ self.running_covariance if self.whiten else matrix.mT
        return matrix, matrix.new_zeros(self.n_components)

    def _solve_inputs(self, *others: Tensor) -> Tensor:
        return super()._solve_inputs(self._reference)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Load the state. One saved with `steady=False` gives a steady layer the same eval map."""
        signs = state.pop(f"{prefix}sign_reference", None) if self.steady else None
        if signs is not None:
            state[f"{prefix}basis_reference"] = signs
        super()._load_from_state_dict(state, prefix, *others)
        if signs is not None and not self._reference.is_meta and self._reference.any():
            axes, flips = self._running_axes(rotate=False)
            self._reference.copy_(flips @ axes.components())
            self._solve_eval_matrix()


class Whitening(AffineLayer):
    """ZCA whitening of (..., num_features): `(x - mean) @ (covariance + eps * I) ** -0.5`.

    In training the statistics are the batch's own, and gradients flow through them. In eval the
    layer is a fixed affine map of the running statistics.

    On a GPU, a training step with `eps > 0` does not wait for the device, unless the groups are so
    large that `eigh` is faster. A batch that would be refused then gives NaN, and the next `eval()`
    raises the error.

    Parameters
    ----------
    num_features : int
    eps : float
    momentum, sync : optional
        As for `PCA`.
    group_size : int, optional
        Whiten each run of this many features separately. It must divide `num_features`, and should
        be well under the rows in a batch.
    affine : bool
        Multiply the result by a trainable `weight`, and add a trainable `bias`.
    device, dtype : optional
        Those of `weight`, `bias` and exports. The statistics are always float64.

    Examples
    --------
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
        self.eps, self.group_size = check_eps(eps), size
        self._add_eval_matrix(*self.running_covariance.shape)
        self._warned = torch.tensor(False, device="cpu")
        self._add_parameters_and_faults(affine)
        self.reset_parameters()

    def _add_parameters_and_faults(self, affine: bool) -> None:
        self.affine = affine
        for name in ("weight", "bias"):
            values = torch.nn.Parameter(self._like.new_empty(self.num_features)) if affine else None
            self.register_parameter(name, values)
        self._add_buffer("_faults", 3, dtype=torch.long, persistent=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "affine" not in state:  # pickled by an earlier release
            self._add_parameters_and_faults(affine=False)

    def reset_parameters(self) -> None:
        """Reset the running statistics, and set any `weight` to 1 and `bias` to 0."""
        self.reset_running_stats()
        if self.weight is not None and self.bias is not None:
            torch.nn.init.ones_(self.weight)
            torch.nn.init.zeros_(self.bias)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Entering eval raises any error that training on a GPU deferred."""
        super().train(mode)
        if not mode and not self._faults.is_meta and _MARK in (found := self._faults.tolist()):
            self._faults.zero_()
            if found[_FEW_ROWS] == _MARK:
                self._warn_if_few(self.group_size)
            for kind, cause in _CAUSES.items():
                if found[kind] == _MARK:
                    raise ValueError(
                        "Since the last eval(), a batch of a gpupca.nn.Whitening layer gave NaN "
                        f"and was left out of the statistics. {cause}"
                    )
        return self

    def extra_repr(self) -> str:
        options = f"group_size={self.group_size}, affine={self.affine}, sync={self.sync}"
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, {options}"

    def _iterates(self) -> bool:
        return should_iterate(self.running_mean.device, self.group_size, self.eps)

    def _defer(self, kind: int, happened: Tensor) -> None:
        self._faults[kind].masked_fill_(happened, _MARK)

    def _warn_if_few(self, rows: int) -> None:
        if rows <= self.group_size:
            warn_of_few_rows(torch.full((), rows, device="cpu"), self.group_size, self._warned)

    def _checked_weights(self, weights: Tensor) -> Tensor:
        if not self._iterates():
            return super()._checked_weights(weights)
        self._defer(_BAD_MASK, is_bad := ~are_valid_weights(weights))
        return weights.masked_fill(is_bad, torch.nan)

    def _fit_and_map(self, rows: Tensor, batch: Batch) -> Any:
        stats, total = batch.statistics(), batch.total
        if not (is_weighted := batch.sync or batch.weights is not None):
            self._warn_if_few(rows.shape[-2])
        if not self._iterates():
            solved = solve_zca(stats, self.eps, INPUT_NOISE[batch.dtype])
            guard = check_whitening(batch, stats.variances(), self.eps, *solved[1:])
            self._update_running_stats(stats._replace(mean=stats.mean + guard), batch.dtype)
            if is_weighted:
                warn_of_few_rows(total, self.group_size, self._warned)
            return Whiten.run(rows, batch, solved)
        root = iterate_zca(batch, stats, self.eps)
        failed = root.matrix.isnan().any()
        self._update_running_stats(stats._replace(weight=total.masked_fill(failed, 0)), batch.dtype)
        # NaN or inf in the input is no error: a loss scaler skips that step.
        self._defer(_BAD_SCALES, failed & (stats.variances().sum() < torch.inf))
        if is_weighted:
            self._defer(_FEW_ROWS, (total > 0) & (total <= self.group_size))
        return Whiten.run(rows, batch, root)

    def _apply_affine(self, mapped: Tensor) -> Tensor:
        if self.weight is None or self.bias is None:
            return mapped
        return (mapped * self.weight + self.bias).to(mapped.dtype)

    def _running_matrix(self) -> Tensor:
        stats, input_noise = self._running_statistics()
        return solve_zca(stats, self.eps, input_noise).matrix

    def _dense_map(self, inverse: bool) -> tuple[Tensor, Tensor]:
        blocks = self._fresh_eval_matrix()
        if inverse:
            blocks = blocks @ self.running_covariance + self.eps * blocks
        matrix = torch.block_diag(*blocks.reshape(-1, *blocks.shape[-2:]))  # type: ignore[no-untyped-call]
        if self.weight is None or self.bias is None:
            return matrix, torch.zeros_like(self.running_mean)
        weight, bias = to_float64(self.weight), to_float64(self.bias)
        if not inverse:
            return matrix * weight, bias
        # As in a pseudo-inverse, a weight of 0 inverts to 0.
        return matrix / weight.masked_fill(weight == 0, torch.inf).unsqueeze(-1), bias

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self._faults.device != self.running_mean.device:  # Loading assigned the other buffers.
            self._faults = torch.zeros_like(self._faults, device=self.running_mean.device)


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
