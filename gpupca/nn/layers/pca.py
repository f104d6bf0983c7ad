"""PCA as a layer that behaves as BatchNorm does."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from gpupca.nn.affine import AffineLayer
from gpupca.nn.continuity import REMEMBERED_PASSES, flips_towards, follow_signs
from gpupca.nn.inputs import check_count, check_rows, to_float64, to_input_dtype
from gpupca.nn.moments import CentredBatch
from gpupca.nn.principal import Axes, Scores, signed, solve_axes
from gpupca.nn.steady import SteadyScores, Turn, follow_basis, new_history


class PCA(AffineLayer):
    """A projection of (..., num_features) onto its first `n_components` principal components.

    In training the components are the batch's own, and gradients flow through them. In eval the
    layer is a fixed affine map of the running statistics.

    Args:
        whiten: Scale the scores to variance 1, or to 0 where the spread is only rounding.
        momentum: The weight of a batch in the running statistics. `None` gives the exact
            statistics of all rows so far.
        steady: Give the scores in a basis of the components' span that stays put from step to
            step, so that the next layer can learn from them. If false, each score is that of one
            component, which keeps only its sign. The default is true unless `momentum` is `None`.
        sync: Use the rows of all ranks of the default process group, if there is one.
        dtype: The dtype of `components` and of exports. The statistics are always float64.

    >>> PCA(16, 4)(torch.randn(8, 10, 16)).shape
    torch.Size([8, 10, 4])
    """

    sign_reference: Tensor
    basis_reference: Tensor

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
        self.n_components = k
        self.whiten = whiten
        # If a history were a buffer, DistributedDataParallel would overwrite it with rank 0's.
        if momentum is not None if steady is None else steady:
            self._add_buffer("basis_reference", k, p)
            self._basis_history = new_history(k, p)
        else:
            self._add_buffer("sign_reference", k, p)
            self._sign_history = torch.zeros(
                REMEMBERED_PASSES, k, dtype=torch.float64, device="cpu"
            )
        self._reserve_map(p, k)
        self.reset_running_stats()

    @property
    def steady(self) -> bool:
        return "basis_reference" in self._buffers

    @property
    def components(self) -> Tensor:
        """The orthonormal rows (k, p) onto which eval projects, in the layer's dtype."""
        self._undo_casts()
        if self.whiten:
            axes, rotation = self._running_axes()
            return (rotation.mT @ axes.components()).to(self._current_like())
        return self._current_matrix().mT.to(self._current_like(), copy=True)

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

    def _fit_and_map(self, batch: CentredBatch) -> Any:
        stats = batch.statistics()
        axes = solve_axes(stats, self.n_components, batch.rounding())._replace(whiten=self.whiten)
        whitened = axes.values[: self.n_components] if self.whiten else None
        self._track(stats, batch.rows.dtype, whitened)
        kept = axes.components()
        if self.steady:
            past = self.basis_reference, self._basis_history
            turn = follow_basis(kept, axes.values, axes.noise, batch.total, *past)
            return SteadyScores.run(batch, (*axes, *turn))
        past = self.sign_reference, self._sign_history
        kept.mul_(follow_signs(kept, axes.values, batch.total, *past))
        return Scores.run(batch, axes)

    def _signed_axes(self) -> Axes:
        axes = solve_axes(self._running_statistics(), self.n_components, self._running_rounding())
        return signed(axes, axes.values[:1].clamp(max=0.0))._replace(whiten=self.whiten)

    def _running_axes(self) -> tuple[Axes, Tensor]:
        """Return the axes of the running statistics, and the rotation (k, k) of their scores."""
        axes = self._signed_axes()
        kept = axes.components()
        if not self.steady:
            return axes, flips_towards(kept, self.sign_reference).squeeze(-1).diag_embed()
        reference = torch.where(self.basis_reference.any(), self.basis_reference, kept)
        return axes, Turn.towards(reference, kept, axes.noise).rotation()

    def _running_matrix(self) -> Tensor:
        axes, rotation = self._running_axes()
        return axes.matrix() @ rotation

    def _dense_map(self, inverse: bool) -> tuple[Tensor, Tensor]:
        matrix = self._current_matrix()
        bias = matrix.new_zeros(self.n_components)
        if not inverse:
            return matrix, bias
        # The covariance turns a component over its deviation into that component times it.
        return matrix.mT @ self.running_covariance if self.whiten else matrix.mT, bias

    def _map_inputs(self) -> list[Tensor]:
        reference = self.basis_reference if self.steady else self.sign_reference
        return [*super()._map_inputs(), reference]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Load the state. That of a layer which was not steady keeps the map that it had."""
        signs = state.pop(f"{prefix}sign_reference", None) if self.steady else None
        if signs is not None:
            state[f"{prefix}basis_reference"] = signs
        super()._load_from_state_dict(state, prefix, *others)
        if signs is not None and not self.basis_reference.is_meta and self.basis_reference.any():
            kept = self._signed_axes().components()
            self.basis_reference.copy_(kept * flips_towards(kept, self.basis_reference))
