"""Custom operators, which `torch.compile` does not trace into, and float64 casts and products.

On a GPU with slow float64, large products are computed from int8 digits. `dtype` is that of the
user's input: float64 input always gets float64 products.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from gpupca.backends import Backend, backend_of, digits

DIGITS = 5  # Whitening errs by about 256**-DIGITS * sqrt(condition number), so four are too few.
LEAST_WORK = 2**26  # Fewer multiply-adds than this do not repay the overhead of an operator.
_Function = TypeVar("_Function", bound=Callable[..., Any])
_TRACKER = ModuleTracker()
_self_tested: set[Backend] = set()


def operator(
    *mutated: str, fake: Callable[..., Any] = lambda *_: None
) -> Callable[[_Function], _Function]:
    """Register a function that writes its `mutated` arguments. `fake` gives the result's shape.

    `torch.library.custom_op` would add wrappers that slow a small batch. The tag keeps the operator
    out of the compiler's CUDA graphs, in which no value can be read. Without `mutated` it supports
    `vmap`, whose axis becomes one more leading axis.
    """

    def register(function: _Function) -> _Function:
        name = f"gpupca::{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=mutated)
        torch.library.define(name, schema, tags=[torch.Tag.cudagraph_unsafe])
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        registered = getattr(torch.ops.gpupca, function.__name__).default

        def vmap_rule(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
            moved = list(arguments)
            for place, (each, dim) in enumerate(zip(arguments, dims, strict=True)):
                if dim is not None:
                    moved[place] = each.movedim(dim, 0)
                elif isinstance(each, Tensor):
                    moved[place] = each.expand(info.batch_size, *each.shape)
            return registered(*moved), 0

        if not mutated:
            torch.library.register_vmap(name, vmap_rule)
        return cast(_Function, registered)

    return register


def is_recomputing() -> bool:
    """Tell whether activation checkpointing is repeating a forward pass inside a backward one."""
    return bool(_TRACKER.is_bw)


def float64_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU if it has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def to_float64(x: Tensor, *, copy: bool = False) -> Tensor:
    """Return `x` in float64, on the CPU if its device has none."""
    return (x.cpu() if x.is_mps else x).to(torch.float64, copy=copy)


def to_input_dtype(result: Tensor, like: Tensor, *, copy: bool = False) -> Tensor:
    """Return `result` in the dtype and on the device of `like`."""
    result = result.to(like.dtype, copy=copy)
    return result.to(like.device) if like.is_mps else result


def uses_int8(like: Tensor, rows: int, inner: int, columns: int) -> bool:
    """Tell whether int8 digits are faster here. The first such call waits for their self-test."""
    gpu = backend_of(like)
    if like.is_cuda and gpu not in _self_tested and torch.cuda.is_current_stream_capturing():
        return False
    if serves := like.numel() > 0 and digits.serves(gpu, rows, inner, columns):
        _self_tested.add(gpu)
    return serves


def matmul(dtype: torch.dtype, a: Tensor, b: Tensor, *more: Tensor) -> Tensor:
    """Return `a @ b`, or `a @ b + c @ d`, outside autograd. All have the same leading axes."""
    if dtype == torch.float64 or a.shape[-2] * a.shape[-1] * b.shape[-1] < LEAST_WORK:
        return _native(a, b, *more)
    return large_product(*[each.detach() for each in (a, b, *more)])


def _native(a: Tensor, b: Tensor, c: Tensor | None = None, d: Tensor | None = None) -> Tensor:
    if c is None or d is None:
        return a @ b
    return (a @ b).addmm(c, d) if a.ndim == 2 else (a @ b).add_(c @ d)


@operator(fake=lambda a, b, *_: a.new_empty(*a.shape[:-1], b.shape[-1]))
def large_product(a: Tensor, b: Tensor, c: Tensor | None = None, d: Tensor | None = None) -> Tensor:
    if not uses_int8(a, a.shape[-2], a.shape[-1], b.shape[-1]):
        return _native(a, b, c, d)
    if c is not None or a.shape[-1] <= a.shape[-2]:  # The sum runs over features.
        a, b = _balanced([a] if c is None else [a, c], b if d is None else torch.cat([b, d], -2))
    gpu, problems = backend_of(a), np.ndindex(a.shape[:-2])
    return _stacked([digits.matmul(gpu, a[i], b[i], DIGITS) for i in problems], a)


def gram_matrix(rows: Tensor, dtype: torch.dtype, by_numpy: bool = False) -> Tensor:
    """Return `rows.mT @ rows`. From digits it is exact for rounded rows, so it is semi-definite.

    `by_numpy` is twice as fast on a CPU, but NumPy's idle threads slow the torch work that follows.
    """
    if rows.shape[-2] * rows.shape[-1] ** 2 < LEAST_WORK:
        return rows.mT @ rows
    return large_gram(rows, dtype, by_numpy)


@operator(fake=lambda rows, *_: rows.new_empty(*rows.shape[:-2], *rows.shape[-1:] * 2))
def large_gram(rows: Tensor, dtype: torch.dtype, by_numpy: bool) -> Tensor:
    n, p = rows.shape[-2:]
    if dtype != torch.float64 and uses_int8(rows, p, n, p):
        gpu, problems = cast(Any, backend_of(rows)), np.ndindex(rows.shape[:-2])
        return _stacked([digits.gram(gpu, rows[i].mT, count=DIGITS) for i in problems], rows)
    if not (by_numpy and rows.is_cpu and min(n, p) >= 512):
        return rows.mT @ rows
    with np.errstate(all="ignore"):
        return torch.from_numpy((array := rows.numpy(force=True)).mT @ array).contiguous()


def _balanced(lefts: list[Tensor], right: Tensor) -> tuple[Tensor, Tensor]:
    """Return `cat(lefts, -1) @ D` and `inverse(D) @ right`, whose rows have a peak of 1.

    Digits are relative to a row's largest entry, so unscaled, a small feature would lose precision.
    """
    peaks = torch.linalg.vector_norm(right, torch.inf, -1, keepdim=True).clamp_(min=1e-290)
    left, start = right.new_empty(*lefts[0].shape[:-1], right.shape[-2]), 0
    for part in lefts:
        piece = slice(start, start := start + part.shape[-1])
        torch.mul(part, peaks.mT[..., piece], out=left[..., piece])
    return left, right / peaks


def _stacked(parts: list[Tensor], like: Tensor) -> Tensor:
    return torch.unflatten(torch.stack(parts), 0, like.shape[:-2]) if like.ndim > 2 else parts[0]
