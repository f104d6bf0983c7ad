"""Choosing a model's layers by their names, or by patterns of them."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that a pattern stands for. Its dots part it as slashes part a path."""
    if pattern in names:
        return [pattern]
    return [name for name in names if name and _matches(pattern.split("."), name.split("."))]


def _matches(pattern: list[str], name: list[str]) -> bool:
    if not pattern or not name:
        return pattern == name
    if pattern[0] == "**":
        return any(_matches(pattern[1:], name[start:]) for start in range(len(name) + 1))
    return fnmatchcase(name[0], pattern[0]) and _matches(pattern[1:], name[1:])


def chosen(layers: str | Iterable[str], names: Collection[str]) -> dict[str, list[str]]:
    """Return the names for each item of `layers`, and refuse an item that has none."""
    patterns = [layers] if isinstance(layers, str) else list(layers)
    if not patterns:
        raise ValueError("layers is empty: pass names from model.named_modules().")
    for item in patterns:
        if not isinstance(item, str):
            raise TypeError(f"layers must be names of named_modules(), not {type(item).__name__}.")
    found = {pattern: matching(pattern, names) for pattern in patterns}
    for pattern, matches in found.items():
        if not matches:
            raise ValueError(
                f"No layer of the model matches {pattern!r}. The nearest names are "
                f"{_nearest(pattern, names)}."
            )
    return found


def _nearest(pattern: str, names: Collection[str]) -> list[str]:
    # A model with a task's head holds the same layers under a prefix, such as "transformer".
    candidates = matching(f"**.{pattern}", names) or list(names)
    if "*" in pattern:
        candidates = [re.sub(r"\b\d+\b", "*", name) for name in candidates]
    return difflib.get_close_matches(pattern, dict.fromkeys(candidates), cutoff=0)


def by_layer(option: str, value: Any, names: Collection[str], kind: type = int) -> dict[str, Any]:
    """Return an option's value for each layer that has one. A name overrules a pattern."""
    if not isinstance(value, Mapping):
        value = {} if value is None else dict.fromkeys(names, value)
    found: dict[str, Any] = {}
    for key in sorted(value, key=lambda key: key in names):
        each = value[key]
        if not (matches := matching(str(key), names)):
            raise ValueError(
                f"{option} has the key {key!r}, which is not among layers: {[*names]}."
            )
        if not isinstance(each, Integral) or isinstance(each, bool) != (kind is bool):
            wanted = "True or False" if kind is bool else "an integer"
            raise TypeError(f"{option} must be {wanted}, or a dict of such by layer, not {each!r}.")
        found |= dict.fromkeys(matches, kind(each))
    return found
