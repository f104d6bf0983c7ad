"""Scores in a basis of the principal subspace that stays put from one training step to the next.

Components of similar variance turn into each other from batch to batch, and the next layer cannot
learn from that. So the scores are turned to the basis that is nearest to a slowly moving reference.
"""

from typing import Any, NamedTuple

import torch
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.model.signs import sign_flips
from gpupca.nn.backward import FitFunction, restore
from gpupca.nn.continuity import FOLLOW_RATE, REMEMBERED_PASSES, SAME_PASS, fingerprints
from gpupca.nn.inputs import to_float64, to_input_dtype
from gpupca.nn.moments import CentredBatch
from gpupca.nn.operators import operator
from gpupca.nn.principal import Axes, rows_gradient
from gpupca.nn.runtime import is_recomputing

# The history of references takes 16 MiB at most, unless that would hold fewer passes than this.
_HISTORY_ENTRIES, _FEWEST_PASSES = 2**21, 8
_LARGEST_HOST_SVD = 128  # A GPU spends about 50 microseconds a column on a small SVD.


class Turn(NamedTuple):
    """A `reference` (k, p), and the SVD of the components' products with it."""

    reference: Tensor
    left: Tensor
    cosines: Tensor
    right: Tensor

    @classmethod
    def towards(cls, reference: Tensor, components: Tensor, noise: Tensor) -> "Turn":
        """Return the turn of `components`. Those that are `noise` are arbitrary and have no say."""
        products = (components @ reference.mT).masked_fill(noise[: len(reference), None], 0)
        place = "cpu" if len(reference) <= _LARGEST_HOST_SVD else reference.device
        factors = torch.linalg.svd(products.nan_to_num(0).to(place))
        return cls(reference, *(factor.to(reference.device) for factor in factors))

    def rotation(self) -> Tensor:
        """Return the orthogonal Q for which `Q.mT @ components` is nearest to the reference."""
        return self.left @ self.right

    def pull_back(self, grad: Tensor) -> Tensor:
        """Return the gradient of the components, from the rotation's `grad`."""
        inner = self.left.mT @ grad @ self.right.mT
        sums = self.cosines.unsqueeze(-1) + self.cosines
        # Two directions that are normal to the reference but for rounding have no derivative.
        twist = (inner - inner.mT) / sums.masked_fill(sums < 1e-8, torch.inf)
        return self.left @ twist @ self.right @ self.reference


def new_history(k: int, p: int) -> Tensor:
    """Return room for past passes: each component's reference, fingerprint and pass number."""
    passes = min(max(_HISTORY_ENTRIES // (k * p), _FEWEST_PASSES), REMEMBERED_PASSES)
    return torch.zeros(passes, k, p + 2, dtype=torch.float64, device="cpu")


def _fake_turn(components: Tensor, *_: Any) -> tuple[Tensor, ...]:
    k, p = components.shape
    return tuple(components.new_empty(shape) for shape in ((k, p), (k, k), (k,), (k, k)))


@operator("reference", "history", fake=_fake_turn)
def follow_basis(
    components: Tensor,
    variances: Tensor,
    noise: Tensor,
    weight: Tensor,
    reference: Tensor,
    history: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `Turn` to `reference`, and move that towards the turned components.

    The first batch keeps its components, with the estimators' signs. The turn is NaN if the
    `variances` are. A batch of one row or none leaves the reference alone, and a pass that
    activation checkpointing repeats gets the reference that it had from `history`.
    """
    is_finite = not variances[0].isnan()
    is_followed = is_finite and weight.item() > 1
    used = reference.clone() if reference.any() else components * sign_flips(xp, components)
    prints, numbers = fingerprints(components).abs(), history[:, 0, -1]
    if is_followed and is_recomputing():
        newest_first = numbers.argsort(descending=True)
        distance, nearest = (history[newest_first, :, -2] - prints).abs().amax(-1).min(0)
        if not distance < SAME_PASS:
            raise RuntimeError(
                f"A checkpoint repeated a pass that is not among the last {len(history)} of this "
                "gpupca.nn.PCA layer, so its gradient would be wrong. Call backward after fewer "
                "passes, or leave the layer out of the checkpoint."
            )
        used = history[newest_first[nearest], :, :-2].to(components.device, copy=True)
    turn = Turn.towards(used, components, noise)
    if is_followed and not is_recomputing():
        entry = history[numbers.argmin()]
        entry[:, :-2], entry[:, -2], entry[:, -1] = used.cpu(), prints, numbers.max() + 1
        rotation = turn.rotation()
        step = (components - rotation @ used).masked_fill_(noise[: len(used), None], 0)
        reference.copy_(used.addmm(rotation.mT, step, alpha=FOLLOW_RATE))
    left = turn.left if is_finite else torch.full_like(turn.left, torch.nan)
    return used.contiguous(), left.contiguous(), turn.cosines, turn.right.contiguous()


class SteadyScores(FitFunction):
    """The scores of a batch on its own `Axes`, after a `Turn`. The fit holds the fields of both."""

    @staticmethod
    def forward(rows: Tensor, batch: CentredBatch, fit: tuple[Any, ...]) -> Tensor:
        axes, turn = _split(fit)
        return to_input_dtype(batch.matmul(batch.centred, axes.matrix() @ turn.rotation()), rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        batch, fields = restore(ctx)
        (axes, turn), grad = _split(fields), to_float64(grad)
        grad_rotation = axes.matrix().mT @ batch.summed(batch.matmul(batch.centred.mT, grad))
        grad_components = turn.pull_back(grad_rotation).masked_fill(axes.noise[: axes.k, None], 0)
        return rows_gradient(batch, axes, None, grad_components, None, grad @ turn.rotation().mT)


def _split(fields: Any) -> tuple[Axes, Turn]:
    size = len(Axes._fields)
    return Axes(*fields[:size]), Turn(*fields[size:])
