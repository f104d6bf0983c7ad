"""What the hand-written gradients share.

A backward pass may read a module's float constant only inside an operator. With `dynamic=True`,
torch's compiler takes such a float for an input, and fails when a second backward pass reads it.
"""

from typing import Any

import torch
from torch import Tensor

from gpupca.nn.inputs import to_input_dtype
from gpupca.nn.moments import CentredBatch


class FitFunction(torch.autograd.Function):
    """A map of a batch by a fit that was solved from that batch outside autograd.

    The inputs are `batch.rows`, the batch, and the fit as a named tuple. Only the first gets a
    gradient, which includes the way in which the fit depends on the rows.
    """

    generate_vmap_rule = True

    @classmethod
    def run(cls, batch: CentredBatch, fit: tuple[Any, ...]) -> Any:
        return cls.apply(batch.rows, batch, fit)  # type: ignore[no-untyped-call]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        rows, batch, fit = inputs
        if isinstance(output, tuple) and not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        fields = [rows, *batch[1:], *fit]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in fields])
        ctx.others = [None if isinstance(each, Tensor) else each for each in fields]


def restore(ctx: Any) -> tuple[CentredBatch, list[Any]]:
    """Return the batch that a `FitFunction` saved, and the fields of its fit."""
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    fields = [other if tensor is None else tensor for tensor, other in pairs]
    split = len(CentredBatch._fields)
    return CentredBatch(*fields[:split]), fields[split:]


def gradients(grad_rows: Tensor, batch: CentredBatch) -> tuple[Tensor | None, ...]:
    """Return the result of a `FitFunction`'s `backward`, from the float64 gradient of the rows."""
    return final_gradient(grad_rows, batch.rows), None, None


def final_gradient(grad_rows: Tensor, rows: Tensor) -> Tensor:
    """Return a float64 gradient in the dtype of `rows`, as one that has no second derivative."""
    grad_rows = to_input_dtype(grad_rows, rows)
    if torch.is_grad_enabled():
        # Differentiating this again would take the fit for a constant. `once_differentiable`
        # stays silent about that when the incoming gradient is a constant too.
        grad_rows = _Final.apply(grad_rows, rows)  # type: ignore[no-untyped-call]
    return grad_rows


class _Final(torch.autograd.Function):
    """A copy of a gradient, which raises if it is differentiated."""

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
