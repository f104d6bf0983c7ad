"""Registering functions that read values as operators, which `torch.compile` does not trace."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def operator(
    *mutated: str, fake: Callable[..., Any] = lambda *_: None
) -> Callable[[_Function], _Function]:
    """Register a function that writes its `mutated` arguments. `fake` gives the result's shape.

    This is `torch.library.custom_op` without the wrappers that would slow a small batch. The tag
    makes the compiler leave the operator out of its CUDA graphs, in which nothing may be read.
    """

    def register(function: _Function) -> _Function:
        name = f"gpupca::{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=mutated)
        torch.library.define(name, schema, tags=[torch.Tag.cudagraph_unsafe])
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        return cast(_Function, getattr(torch.ops.gpupca, function.__name__).default)

    return register


def batched_operator(fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Register an operator for which the axis of a `vmap` is one more axis of problems."""

    def register(function: _Function) -> _Function:
        registered = operator(fake=fake)(function)

        def mapped(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
            moved = list(arguments)
            for place, (each, dim) in enumerate(zip(arguments, dims, strict=True)):
                if dim is not None:
                    moved[place] = each.movedim(dim, 0)
                elif isinstance(each, Tensor):
                    moved[place] = each.expand(info.batch_size, *each.shape)
            return registered(*moved), 0

        torch.library.register_vmap(f"gpupca::{function.__name__}", mapped)
        return registered

    return register
