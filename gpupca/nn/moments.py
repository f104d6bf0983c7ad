"""A batch's mean and covariance, on one process or across all ranks."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gpupca.moments.centring import pooled
from gpupca.nn.inputs import to_float64
from gpupca.nn.products import gram_of, matmul
from gpupca.nn.rounding import ROUNDINGS, Rounding


class Statistics(NamedTuple):
    """The total weight (), mean (..., p) and ddof-1 covariance (..., p, p), outside autograd."""

    weight: Tensor
    mean: Tensor
    covariance: Tensor

    def variances(self) -> Tensor:
        return self.covariance.diagonal(0, -2, -1)


class CentredBatch(NamedTuple):
    """The input `rows` (..., n, p), and a `centred` float64 copy of them outside autograd.

    `weights` is (n, 1), `total` is their sum, and the covariance divides by `freedom`. With `sync`
    the totals are over all ranks, and each rank runs the same collectives whatever its rows hold.
    Where each problem has its own weights, they are (..., n, 1), and both totals are (..., 1, 1).
    """

    rows: Tensor
    centred: Tensor
    mean: Tensor
    weights: Tensor | None
    total: Tensor
    freedom: Tensor
    sync: bool
    dtype: torch.dtype  # The dtype of the caller's input, which decides how to multiply.
    has_mean: bool = True  # If not, the rows were left as they are, and `mean` is 0.

    def rounding(self) -> Rounding:
        return ROUNDINGS[self.rows.dtype]

    def statistics(self) -> Statistics:
        rows = self.centred if self.weights is None else self.centred * self.weights.sqrt()
        scatter = self.summed(gram_of(rows, self.dtype))
        return Statistics(self.total, self.mean, scatter.div_(self.freedom))

    def matmul(self, *factors: Tensor) -> Tensor:
        return matmul(self.dtype, *factors)

    def weighted(self, rows: Tensor) -> Tensor:
        return rows if self.weights is None else rows * self.weights

    def scaled(self) -> Tensor:
        """Return the rows Y for which `Y.mT @ Y` is the covariance, without `sync`."""
        weights = 1 if self.weights is None else self.weights
        return self.centred * (weights / self.freedom).sqrt()

    def summed(self, part: Tensor) -> Tensor:
        """Return `part`, summed over all ranks if `sync` is set."""
        return _summed_over_ranks(part) if self.sync else part

    def through_centring(self, grad: Tensor) -> Tensor:
        """Return the gradient of some rows, from the `grad` of those rows less their mean."""
        if not self.has_mean:
            return grad
        return grad - self.through_mean(self.summed(grad.sum(-2, keepdim=True)))

    def through_mean(self, grad: Tensor) -> Tensor:
        """Return the gradient of each row, from the `grad` (..., 1, p) of their mean."""
        total = self.total if self.weights is None else torch.where(self.total > 0, self.total, 1)
        return self.weighted(grad / total)


def centre(rows: Tensor, weights: Tensor | None = None, *, sync: bool = False) -> CentredBatch:
    """Centre `rows` (..., n, p). Rows of weight 0 must be finite."""
    n, centred = rows.shape[-2], to_float64(rows.detach(), copy=True)
    total, mean = _subtract_mean(centred, weights, sync)
    if rows.dtype == torch.float64:
        # The mean is rounded as these rows are, and that would give a constant some spread.
        mean = mean + _subtract_mean(centred, weights, sync)[1]
    freedom = _freedom(total) if sync or weights is not None else centred.new_full((), n - 1)
    return CentredBatch(rows, centred, mean, weights, total, freedom, sync, rows.dtype)


def uncentred(rows: Tensor, weights: Tensor | None = None) -> CentredBatch:
    """Return `rows` (..., n, p) as a batch whose moments are taken about 0."""
    copy = to_float64(rows.detach(), copy=True)
    total, mean = _total(copy, weights), torch.zeros_like(copy[..., 0, :])
    return CentredBatch(rows, copy, mean, weights, total, _freedom(total), False, rows.dtype, False)


def _total(rows: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return rows.new_full((), rows.shape[-2])
    return weights.sum() if weights.ndim == 2 else weights.sum(-2, keepdim=True)


def _subtract_mean(rows: Tensor, weights: Tensor | None, sync: bool) -> tuple[Tensor, Tensor]:
    """Centre `rows` in place, and return their total weight and mean."""
    sums = (rows if weights is None else rows * weights).sum(-2, keepdim=True)
    total = _total(rows, weights)
    if sync:
        both = _summed_over_ranks(torch.cat([total[None], sums.flatten()]))
        total, sums = both[0], both[1:].view_as(sums)
    mean = sums / total
    if sync or weights is not None:
        mean = torch.where(total > 0, mean, 0)
    rows.sub_(mean)
    return total, mean.squeeze(-2)


def pool(first: Statistics, second: Statistics) -> Statistics:
    """Return the statistics of two sets of rows together."""
    weight = first.weight + second.weight
    step, between = pooled(first.weight, second.weight, second.mean - first.mean)
    scatter = between.unsqueeze(-1) * between.unsqueeze(-2)
    for part in (first, second):
        scatter += torch.where(part.weight > 0, _freedom(part.weight), 0) * part.covariance
    return Statistics(weight, first.mean + step, scatter / _freedom(weight))


def _freedom(weight: Tensor) -> Tensor:
    # A mask can leave one row or none, and refusing that would take a read from the device.
    return (weight - 1).clamp(min=1)


def _summed_over_ranks(part: Tensor) -> Tensor:
    total = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
