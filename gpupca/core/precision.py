"""What the dtype of the input promises and permits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """A dtype in which data is stored. Integers and booleans count as float64."""

    name: str
    eps: float
    smallest_normal: float
    # Rounding noise, in units of eps: 16-bit values were rounded once, from wider arithmetic.
    # Wider ones also carry the rounding of the arithmetic that made their spread.
    noise_of_mean: float
    noise_of_spread: float

    @property
    def is_narrow(self) -> bool:
        return self.name != "float64"

    @property
    def result(self) -> str:
        """The dtype of results."""
        return "float32" if self.is_narrow else "float64"

    @property
    def rtol(self) -> float:
        """The contract: a singular value `s[i]` is within `rtol * s[i] + atol * s[0]`."""
        return 5e-5 if self.is_narrow else 5e-10

    @property
    def atol(self) -> float:
        return 1e-7 if self.is_narrow else 1e-13


FLOAT64 = Precision("float64", 2.0**-52, 2.0**-1022, 1.0, 4.0)
PRECISIONS = {
    "float64": FLOAT64,
    "float32": Precision("float32", 2.0**-23, 2.0**-126, 1.0, 4.0),
    "float16": Precision("float16", 2.0**-10, 2.0**-14, 0.5, 0.5),
    "bfloat16": Precision("bfloat16", 2.0**-7, 2.0**-126, 0.5, 0.5),
}


def coarser(first: Precision, second: Precision) -> Precision:
    return first if first.eps >= second.eps else second
