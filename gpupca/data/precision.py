"""The input's dtype: the tolerances that the contract gives it, and its rounding noise.

The noise rule decides which directions vary only because the input was rounded, and so what whitens
to 0 and what a rank counts. It never changes a variance. `gpupca.nn` uses it too, so it takes NumPy
or torch as `xp`, allows leading axes, and has no branch on values. Spreads may be deviations or
norms, if all are the same kind.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends.integers import LONG_INTEGERS

# A column that takes two neighbouring values deviates by at most half the step between them.
LAST_BIT = 0.51
LEAST_SPREAD = 1e-150  # 1 / spread**2 must fit in float64.
SMALLEST_FLOAT = 5e-324
# Thresholds chosen by judgement.
CLEARLY_RESOLVED = 16  # A column is resolved if its spread is 16 times its noise: four bits.
LOST_FRACTION = 0.04  # A column is lost if whitening would erase this fraction of its variance.
SAVING_FRACTION = 1e-4  # Components that hold this fraction of a lost column are then kept.
# The noise of 64-bit integers, relative to their mean. They are exact, but arithmetic rounds what a
# float64 shift leaves of the mean. 2**-82 is far above that rounding, and far below a step of 1.
INTEGER_NOISE = 2.0**-82


class NoiseLevels(NamedTuple):
    """A stored value's rounding error: relative to its column's mean and spread, and a floor."""

    of_mean: Any
    of_spread: Any
    floor: Any  # the spacing of subnormal numbers


def power_below(xp: Any, mean: Any, deviation: Any) -> Any:
    """Return the power of two whose product with `eps` is the step between a column's values."""
    return xp.exp2(xp.floor(xp.log2(xp.abs(mean) + deviation + SMALLEST_FLOAT)))


def column_noise(xp: Any, levels: NoiseLevels, mean: Any, deviation: Any) -> Any:
    """Return the deviation (..., p) that rounding gives each column."""
    of_steps = (levels.of_mean * power_below(xp, mean, deviation)).clip(min=levels.floor)
    return xp.hypot(of_steps, levels.of_spread * deviation)


def noise_along(directions: Any, noise: Any, rows: Any) -> Any:
    """Return the largest spread (..., k) that `noise` (..., p) gives `directions` (..., k, p).

    The second term is what a direction gains by having been fitted to so few rows (Chevet's bound).
    """
    sizes, noise = abs(directions), noise[..., None]
    of_fitting = (sizes @ noise) / rows**0.5
    sizes *= sizes  # In place, as the directions are as large as k rows of the data.
    return ((sizes @ (noise * noise)) ** 0.5 + of_fitting)[..., 0]


def is_resolved(spreads: Any, noise: Any, clearly: float = CLEARLY_RESOLVED) -> Any:
    """Tell whether each column varies by clearly more than its noise."""
    return spreads > clearly * noise


def inverse_variances(xp: Any, of_columns: Any, noise: Any, clearly: float) -> Any:
    """Return 1 / variance for each column, or 0 where the column is not resolved."""
    resolved = xp.where(is_resolved(of_columns, noise, clearly), of_columns, xp.inf)
    return resolved.clip(min=LEAST_SPREAD) ** -2


def is_noise(
    xp: Any,
    spreads: Any,
    directions: Any,
    of_columns: Any,
    noise: Any,
    rows: Any,
    clearly: float = CLEARLY_RESOLVED,
) -> Any:
    """Tell whether each component, whose spreads are (..., k), is only rounding noise.

    One that is no larger than the noise along it still counts if a resolved column needs it, as
    when a small column is mixed with the noise of large ones.
    """
    is_small = spreads <= noise_along(directions, noise, rows)
    squares = directions * directions
    factors = inverse_variances(xp, of_columns, noise, clearly)[..., None]
    erased = (spreads * spreads * is_small)[..., None]
    is_lost = (squares.mT @ erased) * factors > LOST_FRACTION
    return is_small & (erased * (squares @ (factors * is_lost)) <= SAVING_FRACTION)[..., 0]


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
