"""Formatting of numbers and lists for use in sentences."""

from collections.abc import Sequence


def percent(share: float, digits: int = 0) -> str:
    """Format a share, adding digits where rounding would show 0% or 100%."""
    while digits < 3 and 1e-9 < min(share, 1 - share) < 0.005 / 10**digits:
        digits += 1
    return f"{share:.{digits}%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def joined(names: Sequence[str], most: int = 5) -> str:
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
