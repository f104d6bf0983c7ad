"""A batch in float64: input checks, mean and covariance, and autograd through its fit.

Autocast and TF32 leave float64 alone. In a backward pass, read a global float only inside a custom
operator: `torch.compile(dynamic=True)` makes it a graph input, and fails if two functions read it.
"""

import inspect
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gpupca.data.validation import as_count
from gpupca.moments.moments import pooled
from gpupca.nn.operators import gram_matrix, matmul, operator, to_float64, to_input_dtype
from gpupca.nn.spectrum import INPUT_NOISE

BAD_MASK = (
    "mask must be finite and at least 0, with 0 on the rows to ignore. "
    "For an additive attention mask, pass mask == 0."
)


def check_rows(x: Tensor, name: str = "x") -> None:
    """Refuse anything but a floating-point tensor with an axis of rows and one of features."""
    check_tensor(x, name)
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor. Pad it to one length, and pass a mask.")
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {x.layout}: use {name}.to_dense().")
    if x.dtype not in INPUT_NOISE:
        raise TypeError(
            f"{name} must be floating-point, of 16 to 64 bits, not {x.dtype}: use {name}.float()."
        )
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but needs an axis of rows and a last axis of "
            f"features. Reshape your data: {name}[None] is one row, {name}[:, None] one feature."
        )


def check_tensor(x: Tensor, name: str) -> None:
    if not isinstance(x, Tensor):
        kind = type(x).__name__
        raise TypeError(f"{name} must be a torch.Tensor, not {kind}: use torch.as_tensor.")


def check_count(name: str, value: int, most: float = math.inf) -> int:
    """Return `value` as an int, if it is between 1 and `most`, the number of features."""
    if as_count(value, name) > most:
        raise ValueError(f"{name} must be at most the number of features, {most}, not {value}.")
    return int(value)


def are_valid_weights(weights: Tensor) -> Tensor:
    return ((weights >= 0) & (weights < torch.inf)).all()


@operator(fake=lambda weights: torch.empty_like(weights))
def checked_weights(weights: Tensor) -> Tensor:
    """Return a copy of `weights`, after checking that all are finite and at least 0."""
    if not are_valid_weights(weights):
        raise ValueError(BAD_MASK)
    return weights.clone()


def all_reduced(part: Tensor, sync: bool) -> Tensor:
    """Return `part`, summed over all ranks if `sync` is set."""
    if sync:
        dist.all_reduce(part := part.clone(memory_format=torch.contiguous_format))
    return part


class Statistics(NamedTuple):
    """The total weight (), mean (..., p) and ddof-1 covariance (..., p, p), outside autograd."""

    weight: Tensor
    mean: Tensor
    covariance: Tensor

    def variances(self) -> Tensor:
        return self.covariance.diagonal(0, -2, -1)

    def pooled_with(self, other: "Statistics") -> "Statistics":
        weight = self.weight + other.weight
        step, between = pooled(self.weight, other.weight, other.mean - self.mean)
        scatter = between.unsqueeze(-1) * between.unsqueeze(-2)
        for part in (self, other):
            scatter += torch.where(part.weight > 0, _divisor(part.weight), 0) * part.covariance
        return Statistics(weight, self.mean + step, scatter / _divisor(weight))


class Batch(NamedTuple):
    """A `centred` float64 copy (..., n, p) of rows of this `dtype`, outside autograd.

    `weights` is (n, 1), `total` is their sum, and the covariance divides by `divisor`. With `sync`
    the totals are over all ranks, and each rank runs the same collectives whatever its rows hold.
    Where each problem has its own weights, they are (..., n, 1), and both totals are (..., 1, 1).
    """

    centred: Tensor
    mean: Tensor
    weights: Tensor | None
    total: Tensor
    divisor: Tensor
    dtype: torch.dtype
    sync: bool
    center: bool  # If false, the rows were left as they are, and `mean` is 0.

    def statistics(self) -> Statistics:
        scatter = all_reduced(gram_matrix(self.root_weighted(), self.dtype), self.sync)
        return Statistics(self.total, self.mean, scatter.div_(self.divisor))

    def variances(self) -> Tensor:
        """Return the diagonal of the covariance without forming it, and without `sync`."""
        return (self.root_weighted().square().sum(-2, keepdim=True) / self.divisor).squeeze(-2)

    def weighted(self, rows: Tensor) -> Tensor:
        return rows if self.weights is None else rows * self.weights

    def root_weighted(self) -> Tensor:
        return self.centred if self.weights is None else self.centred * self.weights.sqrt()

    def scaled(self) -> Tensor:
        """Return the rows Y for which `Y.mT @ Y` is the covariance, without `sync`."""
        weights = 1 if self.weights is None else self.weights
        return self.centred * (weights / self.divisor).sqrt()

    def matmul(self, *factors: Tensor) -> Tensor:
        return matmul(self.dtype, *factors)

    def centring_vjp(self, grad: Tensor) -> Tensor:
        """Return the gradient of some rows, from the `grad` of those rows less their mean."""
        if not self.center:
            return grad
        return grad - self.mean_vjp(all_reduced(grad.sum(-2, keepdim=True), self.sync))

    def mean_vjp(self, grad: Tensor) -> Tensor:
        """Return the gradient of each row, from the `grad` (..., 1, p) of their mean."""
        total = self.total if self.weights is None else torch.where(self.total > 0, self.total, 1)
        return self.weighted(grad / total)


def as_batch(
    rows: Tensor, weights: Tensor | None, *, center: bool = True, sync: bool = False
) -> Batch:
    """Return `rows` (..., n, p) as a batch. Rows of weight 0 must be finite."""
    n, centred = rows.shape[-2], to_float64(rows.detach(), copy=True)
    if n < 2 and not sync:
        raise ValueError(
            f"A covariance needs at least 2 rows, but x has {n}. Pass a larger batch: "
            "drop_last=True leaves out a short last one, and a layer in eval() takes any size."
        )
    if weights is None:
        total = torch.full((), n, dtype=torch.float64, device=centred.device)
    else:
        total = weights.sum() if weights.ndim == 2 else weights.sum(-2, keepdim=True)
    if not center:
        mean = torch.zeros_like(centred[..., 0, :])
    else:
        own_total = total
        total, mean = _subtract_mean(centred, weights, own_total, sync)
        if rows.dtype == torch.float64:  # A second pass removes the rounding error of the mean.
            mean = mean + _subtract_mean(centred, weights, own_total, sync)[1]
    divisor = _divisor(total) if sync or weights is not None else total - 1
    return Batch(centred, mean, weights, total, divisor, rows.dtype, sync, center)


def _subtract_mean(
    rows: Tensor, weights: Tensor | None, total: Tensor, sync: bool
) -> tuple[Tensor, Tensor]:
    """Centre `rows` in place, and return the total weight and mean over all ranks."""
    sums = (rows if weights is None else rows * weights).sum(-2, keepdim=True)
    if sync:
        both = all_reduced(torch.cat([total[None], sums.flatten()]), sync)
        total, sums = both[0], both[1:].view_as(sums)
    mean = sums / total
    if sync or weights is not None:
        mean = torch.where(total > 0, mean, 0)
    rows.sub_(mean)
    return total, mean.squeeze(-2)


def _divisor(weight: Tensor) -> Tensor:
    """Return `max(weight - 1, min(weight, 1))`, or 1 for 0. A refusal would wait for a GPU."""
    return torch.where((weight > 0) & (weight < 1), weight, (weight - 1).clamp(min=1))


class FitFunction(torch.autograd.Function):
    """An autograd function of rows and of a fit that was solved from them outside autograd.

    The fit is a tuple of named tuples, such as a batch and its axes. Only the rows get a gradient,
    which includes the fit's dependence on them.
    """

    generate_vmap_rule = True

    def __init_subclass__(cls) -> None:
        # `apply` inspects `forward` in every call, which takes 2% of a small batch's step.
        cls.forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]

    @classmethod
    def run(cls, rows: Tensor, *parts: tuple[Any, ...]) -> Any:
        return cls.apply(rows, parts)  # type: ignore[no-untyped-call]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        rows, parts = inputs
        if isinstance(output, tuple) and not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        fields = [rows, *[field for part in parts for field in part]]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in fields])
        ctx.others = [None if isinstance(each, Tensor) else each for each in fields]
        ctx.types = [type(part) for part in parts]


def saved_inputs(ctx: Any) -> list[Any]:
    """Return the rows and the named tuples that a `FitFunction` saved."""
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    fields = iter([other if tensor is None else tensor for tensor, other in pairs])
    return [next(fields), *[kind(*[next(fields) for _ in kind._fields]) for kind in ctx.types]]


def gradients(grad_rows: Tensor, rows: Tensor) -> tuple[Tensor, None]:
    """Return the result of a `FitFunction`'s `backward`, from the float64 gradient of `rows`."""
    grad_rows = to_input_dtype(grad_rows, rows)
    if torch.is_grad_enabled():
        # A second derivative would take the fit for a constant. `once_differentiable` does not
        # raise when the incoming gradient is a constant too.
        grad_rows = _NotDifferentiable.apply(grad_rows, rows)  # type: ignore[no-untyped-call]
    return grad_rows, None


class _NotDifferentiable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, rows: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(
            "gpupca.nn has no second derivative through a fit. "
            "A layer in eval() is affine, and has derivatives of every order."
        )
