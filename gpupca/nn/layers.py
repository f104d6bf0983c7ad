"""PCA and whitening as layers that behave as BatchNorm does."""

from typing import Any

import torch
from torch import Tensor

from gpupca.nn.affine import AffineLayer
from gpupca.nn.continuity import REMEMBERED_PASSES, flips_towards, follow_signs
from gpupca.nn.inputs import check_count, check_eps
from gpupca.nn.moments import CentredBatch
from gpupca.nn.principal import Scores, signed, solve_axes
from gpupca.nn.runtime import warn_of_few_rows
from gpupca.nn.zca import Whiten, solve_zca


class PCA(AffineLayer):
    """A projection of (..., num_features) onto its first `n_components` principal components.

    In training the components are the batch's own, gradients flow through them, and each keeps
    its sign from step to step. In eval the layer is a fixed affine map of the running statistics.

    Args:
        whiten: Scale the scores to variance 1, or to 0 where the spread is only rounding.
        momentum: The weight of a batch in the running statistics. `None` gives the exact
            statistics of all rows so far.
        sync: Use the rows of all ranks of the default process group, if there is one.

    >>> PCA(16, 4)(torch.randn(8, 10, 16)).shape
    torch.Size([8, 10, 4])
    """

    sign_reference: Tensor

    def __init__(
        self,
        num_features: int,
        n_components: int,
        *,
        whiten: bool = False,
        momentum: float | None = 0.1,
        sync: bool = False,
    ) -> None:
        p = check_count("num_features", num_features)
        k = check_count("n_components", n_components, p)
        super().__init__(p, p, momentum, sync)
        self.n_components = k
        self.whiten = whiten
        self._add_buffer("sign_reference", k, p)
        self._reserve_map(p, k)
        # If this were a buffer, DistributedDataParallel would overwrite it with that of rank 0.
        self._sign_history = torch.zeros(REMEMBERED_PASSES, k, dtype=torch.float64, device="cpu")
        self.reset_running_stats()

    def extra_repr(self) -> str:
        options = f"whiten={self.whiten}, momentum={self.momentum}, sync={self.sync}"
        return f"{self.num_features}, {self.n_components}, {options}"

    def _fit_and_map(self, batch: CentredBatch) -> Any:
        stats = batch.statistics()
        axes = solve_axes(stats, self.n_components, batch.rounding())
        whitened = axes.values[: self.n_components] if self.whiten else None
        self._track(stats, batch.rows.dtype, whitened)
        kept, reference = axes.components(), self.sign_reference
        kept.mul_(follow_signs(kept, axes.values, batch.total, reference, self._sign_history))
        return Scores.run(batch, axes._replace(whiten=self.whiten))

    def _running_matrix(self) -> Tensor:
        axes = solve_axes(self._running_statistics(), self.n_components, self._running_rounding())
        kept = signed(axes, axes.values[:1].clamp(max=0.0)).components()
        matrix = (kept * flips_towards(kept, self.sign_reference)).mT
        return matrix * axes.gains() if self.whiten else matrix

    def _map_inputs(self) -> list[Tensor]:
        return [*super()._map_inputs(), self.sign_reference]


class Whitening(AffineLayer):
    """ZCA whitening of (..., num_features): `(x - mean) @ (covariance + eps * I) ** -0.5`.

    In training the statistics are the batch's own, and gradients flow through them. In eval the
    layer is a fixed affine map of the running statistics.

    Args:
        momentum: The weight of a batch in the running statistics. `None` gives the exact
            statistics of all rows so far.
        group_size: Whiten each run of this many features separately. It must divide `num_features`
            and be well under the rows in a batch. `None` whitens all features together.
        sync: Use the rows of all ranks of the default process group, if there is one.

    >>> Whitening(16, group_size=4)(torch.randn(64, 16)).shape
    torch.Size([64, 16])
    """

    def __init__(
        self,
        num_features: int,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        group_size: int | None = None,
        sync: bool = False,
    ) -> None:
        p = check_count("num_features", num_features)
        size = p if group_size is None else check_count("group_size", group_size, p)
        if p % size:
            raise ValueError(f"group_size must divide num_features, {p}, but is {size}.")
        super().__init__(p, size, momentum, sync)
        self.eps = check_eps(eps)
        self.group_size = size
        self._reserve_map(*self.running_covariance.shape)
        self._warned = torch.tensor(False, device="cpu")
        self.reset_running_stats()

    def extra_repr(self) -> str:
        options = f"momentum={self.momentum}, group_size={self.group_size}, sync={self.sync}"
        return f"{self.num_features}, eps={self.eps}, {options}"

    def _fit_and_map(self, batch: CentredBatch) -> Any:
        stats = batch.statistics()
        root = solve_zca(stats, self.eps, batch.rounding())
        self._track(stats, batch.rows.dtype, root.values, self.eps)
        warn_of_few_rows(batch.total, self.group_size, self._warned)
        return Whiten.run(batch, root)

    def _running_matrix(self) -> Tensor:
        return solve_zca(self._running_statistics(), self.eps, self._running_rounding()).matrix
