"""A batch's mean and covariance, on one process or across all ranks."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gpupca.moments.centring import pooled
from gpupca.nn.inputs import widen
from gpupca.nn.rounding import ROUNDINGS, Rounding


class Statistics(NamedTuple):
    """Total weight (), mean (..., p) and covariance (..., p, p) with ddof 1, outside autograd."""

    weight: Tensor
    mean: Tensor
    covariance: Tensor

    def variances(self) -> Tensor:
        """The diagonal (..., p) of the covariance."""
        return self.covariance.diagonal(0, -2, -1)


class Centred(NamedTuple):
    """The input `rows` (..., n, p), and in float64 outside autograd, those rows less their mean.

    `weights` is (n, 1), `total` their sum, and `freedom` what the covariance divides by. With
    `sync` the totals are over all ranks, each running the same collectives whatever its rows hold.
    """

    rows: Tensor
    centred: Tensor
    mean: Tensor
    weights: Tensor | None
    total: Tensor
    freedom: Tensor
    sync: bool

    def rounding(self) -> Rounding:
        """That of the input's dtype."""
        return ROUNDINGS[self.rows.dtype]

    def moments(self) -> Statistics:
        """The moments of the rows."""
        scatter = self.summed(self.weighted(self.centred).mT @ self.centred)
        return Statistics(self.total, self.mean, scatter.div_(self.freedom))

    def weighted(self, rows: Tensor) -> Tensor:
        """Each row times its weight."""
        return _weighted(rows, self.weights)

    def summed(self, part: Tensor) -> Tensor:
        """The sum of all ranks' `part` if `sync`, else `part`."""
        return _summed_over_ranks(part) if self.sync else part

    def through_centring(self, grad: Tensor) -> Tensor:
        """The gradient of some rows, from the `grad` of those rows less their mean."""
        total = self.total if self.weights is None else torch.where(self.total > 0, self.total, 1)
        return grad - self.weighted(self.summed(grad.sum(-2, keepdim=True)) / total)


def centre(rows: Tensor, weights: Tensor | None = None, *, sync: bool = False) -> Centred:
    """Centre `rows` (..., n, p). Those of weight 0 must be finite."""
    n, centred = rows.shape[-2], widen(rows.detach(), copy=True)
    total, mean = _subtract_mean(centred, weights, sync)
    if rows.dtype == torch.float64:
        # The sum was no wider than the rows, and its rounding would pass for a constant's spread.
        mean = mean + _subtract_mean(centred, weights, sync)[1]
    freedom = _freedom(total) if sync or weights is not None else centred.new_full((), n - 1)
    return Centred(rows, centred, mean, weights, total, freedom, sync)


def _subtract_mean(rows: Tensor, weights: Tensor | None, sync: bool) -> tuple[Tensor, Tensor]:
    """Centre `rows` in place, and return their total weight and mean."""
    sums = _weighted(rows, weights).sum(-2)
    total = rows.new_full((), rows.shape[-2]) if weights is None else weights.sum()
    if sync:
        both = _summed_over_ranks(torch.cat([total[None], sums.flatten()]))
        total, sums = both[0], both[1:].view_as(sums)
    mean = sums / total
    if sync or weights is not None:
        mean = torch.where(total > 0, mean, 0)
    rows.sub_(mean.unsqueeze(-2))
    return total, mean


def _weighted(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else rows * weights


def pool(first: Statistics, second: Statistics) -> Statistics:
    """The moments of two sets of rows together."""
    weight = first.weight + second.weight
    step, between = pooled(first.weight, second.weight, second.mean - first.mean)
    scatter = between.unsqueeze(-1) * between.unsqueeze(-2)
    for part in (first, second):
        scatter += torch.where(part.weight > 0, _freedom(part.weight), 0) * part.covariance
    return Statistics(weight, first.mean + step, scatter / _freedom(weight))


def _freedom(weight: Tensor) -> Tensor:
    # A mask can leave one row or none, which only a read from the device could refuse.
    return (weight - 1).clamp(min=1)


def _summed_over_ranks(part: Tensor) -> Tensor:
    total = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
