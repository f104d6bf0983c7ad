"""Checking arguments, and bringing tensors to float64, which autocast and TF32 leave alone."""

import math
from numbers import Integral

import torch
from torch import Tensor

from gpupca.nn.rounding import ROUNDINGS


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


def check_rows(x: Tensor, name: str = "x") -> None:
    """Refuse anything but a floating-point tensor with an axis of rows and one of features."""
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, not {type(x).__name__}: use torch.as_tensor."
        )
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor. Pad it to one length, and pass a mask.")
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {x.layout}: use {name}.to_dense().")
    if x.dtype not in ROUNDINGS:
        raise TypeError(
            f"{name} must be floating-point, of 16 to 64 bits, not {x.dtype}: use {name}.float()."
        )
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but needs an axis of rows and a last axis of "
            f"features. Reshape your data: {name}[None] is one row, and {name}[:, None] "
            "one feature."
        )


def check_enough_rows(n_rows: int) -> None:
    if n_rows < 2:
        raise ValueError(
            f"A covariance needs at least 2 rows, but x has {n_rows}. Pass a larger batch: "
            "drop_last=True leaves out a short last one, and a layer in eval() takes any size."
        )


def check_count(name: str, value: int, most: float = math.inf) -> int:
    """Return `value` as an int, if it is between 1 and `most`, the number of features."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    if value > most:
        raise ValueError(f"{name} must be at most the number of features, {most}, not {value}.")
    return int(value)


def check_eps(eps: float) -> float:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number of at least 0, not {eps}.")
    return float(eps)


def row_weights(mask: Tensor, x: Tensor) -> Tensor:
    """Return `mask` as a column with one weight for each row of `x`."""
    _check_mask(mask)
    if mask.shape != x.shape[:-1]:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but needs one entry for each row of x: "
            f"{tuple(x.shape[:-1])}."
        )
    return mask.detach().reshape(-1, 1)


def problem_weights(mask: Tensor, x: Tensor) -> Tensor:
    """Return `mask` as (..., n, 1), with a weight for each row of each problem of `x`."""
    _check_mask(mask)
    rows = x.shape[:-1]
    # Plain broadcasting would give each head a sequence's mask, whenever their numbers are equal.
    pairs = zip(mask.shape[::-1], rows[::-1], strict=False)
    if mask.ndim not in (1, len(rows)) or any(given != 1 and given != n for given, n in pairs):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must broadcast to the rows of x, "
            f"{tuple(rows)}, with all of their axes or only the last. "
            "For x of (batch, heads, tokens, features), pass mask[:, None]."
        )
    return mask.detach().to(x.device).expand(rows).unsqueeze(-1)


def _check_mask(mask: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a torch.Tensor, not {type(mask).__name__}.")
