"""A measurement at several values of k."""

from dataclasses import dataclass
from itertools import takewhile

from gpupca.backends import HostArray


@dataclass(frozen=True, eq=False)
class Curve:
    """`values[i]` is the `measure` of the reduction called `name`, with `ks[i]` components."""

    ks: HostArray
    values: HostArray
    measure: str
    name: str


def usual_counts(most: int) -> list[int]:
    """Return 1, 2, 3, 4, 6, 8, 12, 16 and so on, ending in `most`."""
    counts = sorted(base << power for base in (1, 3) for power in range(most.bit_length()))
    return [*takewhile(lambda count: count < most, counts), most]
