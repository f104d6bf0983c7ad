"""The input's dtype: its rounding noise, and the tolerances that the contract gives it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.backends.integers import LONG_INTEGERS
from gpupca.data.noise import CLEARLY_RESOLVED, LAST_BIT, NoiseLevels

# The noise of 64-bit integers, relative to their mean. They are exact, but arithmetic rounds what a
# float64 shift leaves of the mean. 2**-82 is far above that rounding, and far below a step of 1.
INTEGER_NOISE = 2.0**-82


@dataclass(frozen=True)
class Precision:
    """A dtype in which data is stored. Integers and booleans count as float64."""

    name: str
    eps: float
    smallest_normal: float
    # The rounding noise, in units of eps. 8- and 16-bit values were rounded only once.
    # Others also carry the rounding of the arithmetic that made their spread.
    noise_of_mean: float
    noise_of_spread: float
    # Marks the columns of 64-bit integers, which are exact. A single entry stands for all.
    long_integers: tuple[bool, ...] = (False,)

    @cached_property
    def noise(self) -> NoiseLevels:
        of_mean: Any = self.eps * self.noise_of_mean
        if any(self.long_integers):
            of_mean = np.where(self.long_integers, INTEGER_NOISE, of_mean)
        return NoiseLevels(of_mean, self.eps * self.noise_of_spread, of_mean * self.smallest_normal)

    @property
    def clearly_resolved(self) -> float:
        """How many times its noise a column must spread to be resolved. 8 bits cannot reach 16."""
        return min(CLEARLY_RESOLVED, 1 / (2 * self.eps))

    def stored(self) -> dict[str, Any]:
        exact = {"long_integers": list(self.long_integers)} if any(self.long_integers) else {}
        return {"precision": self.name, **exact}

    @property
    def is_low(self) -> bool:
        """Whether it is float32 or less, which the contract holds to float32's tolerances."""
        return self.name != "float64"

    @property
    def result(self) -> str:
        """The dtype of results."""
        return "float32" if self.is_low else "float64"

    @property
    def rtol(self) -> float:
        """The relative tolerance: a singular value is within `rtol * s[i] + atol * s[0]`."""
        return 5e-5 if self.is_low else 5e-10

    @property
    def atol(self) -> float:
        return 1e-7 if self.is_low else 1e-13


FLOAT64 = Precision("float64", 2.0**-52, 2.0**-1022, 1.0, 4.0)
# The 8-bit floats that have a sign and a zero. The others hold only scales.
FLOAT8 = {
    name: Precision(name, eps, smallest_normal, LAST_BIT, 0.5)
    for name, eps, smallest_normal in [
        ("float8_e3m4", 2.0**-4, 2.0**-2),
        ("float8_e4m3", 2.0**-3, 2.0**-6),
        ("float8_e4m3b11fnuz", 2.0**-3, 2.0**-10),
        ("float8_e4m3fn", 2.0**-3, 2.0**-6),
        ("float8_e4m3fnuz", 2.0**-3, 2.0**-7),
        ("float8_e5m2", 2.0**-2, 2.0**-14),
        ("float8_e5m2fnuz", 2.0**-2, 2.0**-15),
    ]
}
PRECISIONS = {
    "float64": FLOAT64,
    "float32": Precision("float32", 2.0**-23, 2.0**-126, 1.0, 4.0),
    "float16": Precision("float16", 2.0**-10, 2.0**-14, LAST_BIT, 0.5),
    "bfloat16": Precision("bfloat16", 2.0**-7, 2.0**-126, LAST_BIT, 0.5),
    **FLOAT8,
}


def overflow(what: str, dtype: str) -> ValueError:
    convert = "" if dtype == "float64" else "convert it to float64, or "
    return ValueError(f"{what} overflow {dtype}. The data is too large: {convert}scale it down.")


def coarser(first: Precision, second: Precision) -> Precision:
    if first == second:
        return first
    in_both = np.logical_and(first.long_integers, second.long_integers).tolist()
    return replace(first if first.eps >= second.eps else second, long_integers=tuple(in_both))


def precision_from(stored: dict[str, Any]) -> Precision:
    long_integers = tuple(stored.get("long_integers", [False]))
    return replace(PRECISIONS[stored["precision"]], long_integers=long_integers)


def precision_of(dtype: str, name: str) -> Precision:
    if dtype in PRECISIONS:
        return PRECISIONS[dtype]
    if dtype in LONG_INTEGERS:
        return replace(FLOAT64, long_integers=(True,))
    if dtype.startswith(("int", "uint", "bool", "longdouble")):
        return FLOAT64
    if "complex" in dtype:
        raise ValueError(
            f"Complex data not supported: {name} has dtype {dtype}. "
            "Pass the real and imaginary parts as separate columns."
        )
    raise TypeError(f"{name} has dtype {dtype}, which is not supported. Convert it to float32.")
