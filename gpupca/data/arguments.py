"""Checks of the numbers that callers pass as arguments."""

from numbers import Integral
from typing import Any


def as_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not a count. Pass an integer.")
    if int(value) < least:
        raise ValueError(f"{name}={value} is too small. Pass {least} or more.")
    return int(value)


def as_real(value: Any, name: str) -> float:
    """Return a Python number, or a scalar of any array library, as a float."""
    if isinstance(value, bool) or getattr(value, "shape", None) or not hasattr(value, "__float__"):
        raise TypeError(f"{name}={value!r} is not a number. Pass one real number.")
    return float(value)
