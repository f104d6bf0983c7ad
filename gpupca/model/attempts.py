"""The record of what a fit did: each solver that it tried, and why it fell back."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import repeat
from typing import Any


@dataclass(frozen=True)
class Attempt:
    """One solver in one precision. `failure` says why the fit fell back, or is "" if it did not."""

    route: str
    arithmetic: str = "float64"
    passes: int = 1  # over the data
    heavy_rows: int = 0  # multiplied separately, in float64
    failure: str = ""
    library: str = ""  # On an NVIDIA GPU, the rows were multiplied by "cuBLAS" or "Triton".

    def __str__(self) -> str:
        heavy = f", {self.heavy_rows:,} heavy rows in float64" if self.heavy_rows else ""
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        outcome = f". Fell back: {self.failure}" if self.failure else ""
        library = f" by {self.library}" if self.library else ""
        return f"{self.route}, {self.arithmetic}{library}{heavy}, {passes}{outcome}"


def stored_attempts(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Libraries have a key of their own, as version 2's readers refuse unknown fields."""
    fields = [asdict(attempt) for attempt in attempts]
    libraries = [each.pop("library") for each in fields]
    return {"attempts": fields} | ({"libraries": libraries} if any(libraries) else {})


def attempts_from(stored: dict[str, Any]) -> tuple[Attempt, ...]:
    pairs = zip(stored.get("attempts", ()), stored.get("libraries", repeat("")), strict=False)
    return tuple(Attempt(**fields, library=library) for fields, library in pairs)
