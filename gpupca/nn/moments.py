"""A batch's mean and covariance, differentiably, on one process or across all ranks."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.core.centring import recentring


class Moments(NamedTuple):
    """Total weight (), mean (..., p) and covariance (..., p, p) with ddof 1, in float64."""

    weight: Tensor
    mean: Tensor
    covariance: Tensor


def measure(rows: Tensor, weights: Tensor | None, *, sync: bool) -> tuple[Tensor, Moments]:
    """The (..., n, p) rows less their mean, and their moments.

    `weights` is (n, 1), and rows of weight 0 must be finite. With `sync` the moments are those of
    all ranks' rows; every rank runs the same collectives, whatever its rows hold.
    """
    weight, mean, centred = centre(rows, weights, sync=sync)
    scatter = outer_products(centred if weights is None else centred * weights.sqrt())
    if sync:
        scatter = _sum_over_ranks(scatter)
    return centred, Moments(weight, mean, scatter / _freedom(weight))


def centre(
    rows: Tensor, weights: Tensor | None = None, *, sync: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' total weight, their mean, and the rows less that mean."""
    weight = rows.new_full((), rows.shape[-2]) if weights is None else weights.sum()
    sums = (rows if weights is None else rows * weights).sum(-2)
    if sync:
        totals = _sum_over_ranks(torch.cat([weight[None], sums.flatten()]))
        weight, sums = totals[0].detach(), totals[1:].view_as(sums)
    mean = sums / torch.where(weight > 0, weight, 1)
    # Adding the negated mean saves the backward pass from negating a whole batch.
    return weight, mean, rows + mean.neg().unsqueeze(-2)


def outer_products(rows: Tensor) -> Tensor:
    """`rows.mT @ rows`."""
    return _Scatter.apply(rows)


def pool(first: Moments, second: Moments) -> Moments:
    """The moments of two sets of rows together."""
    weight = first.weight + second.weight
    mean = first.mean.lerp(second.mean, second.weight / weight)
    scatter = _scatter_about(mean, first) + _scatter_about(mean, second)
    return Moments(weight, mean, scatter / _freedom(weight))


def _scatter_about(point: Tensor, part: Moments) -> Tensor:
    left, right = recentring(xp, torch.zeros_like(point), part.weight, part.mean - point)
    own = torch.where(part.weight > 0, _freedom(part.weight), 0) * part.covariance
    scatter: Tensor = own + left.mT @ right
    return scatter


def _freedom(weight: Tensor) -> Tensor:
    # A mask can leave one row or none, which only a read from the device could refuse.
    return torch.where(weight > 1, weight - 1, 1)


class _Scatter(torch.autograd.Function):
    """One product in the backward pass, where autograd would use two."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor) -> Tensor:
        return rows.mT @ rows

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        rows: Tensor = ctx.saved_tensors[0]
        return rows @ (grad + grad.mT)


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over ranks too."""

    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        return _all_reduced(part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_reduced(grad)


def _all_reduced(part: Tensor) -> Tensor:
    total = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def _sum_over_ranks(part: Tensor) -> Tensor:
    return _SumOverRanks.apply(part)
