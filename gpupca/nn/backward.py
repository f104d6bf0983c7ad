"""What the hand-written gradients share."""

from typing import Any

import torch
from torch import Tensor

from gpupca.nn.inputs import narrow
from gpupca.nn.moments import Centred

_BATCH_FIELDS = len(Centred._fields)


class FitFunction(torch.autograd.Function):
    """Maps a batch by a fit that was solved from it outside autograd.

    The inputs are `batch.rows`, which alone get a gradient, the batch, and the fit: a named tuple.
    """

    generate_vmap_rule = True

    @classmethod
    def run(cls, batch: Centred, fit: tuple[Any, ...]) -> Any:
        return cls.apply(batch.rows, batch, fit)  # type: ignore[no-untyped-call]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        rows, batch, fit = inputs
        if isinstance(output, tuple) and not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        fields = [rows, *batch[1:], *fit]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in fields])
        ctx.others = [None if isinstance(each, Tensor) else each for each in fields]


def restore(ctx: Any) -> tuple[Centred, list[Any]]:
    """The batch of a `FitFunction`, and the fields of its fit."""
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    fields = [other if tensor is None else tensor for tensor, other in pairs]
    return Centred(*fields[:_BATCH_FIELDS]), fields[_BATCH_FIELDS:]


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, which may overwrite `total`."""
    return total.addmm(left, right) if total.ndim == 2 else total.add_(left @ right)


def gradients(grad_rows: Tensor, batch: Centred) -> tuple[Tensor | None, ...]:
    """What the `backward` of a `FitFunction` returns."""
    grad_rows = narrow(grad_rows, batch.rows)
    if torch.is_grad_enabled():
        # Differentiating this again would take the fit for a constant. `once_differentiable`
        # stays silent about that when the incoming gradient is a constant too.
        grad_rows = _Refuse.apply(grad_rows, batch.rows)  # type: ignore[no-untyped-call]
    return grad_rows, None, None


class _Refuse(torch.autograd.Function):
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
