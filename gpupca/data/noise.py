"""The noise rule: which directions vary only because the input was rounded.

It decides what whitens to 0 and what a rank counts, and never changes a variance. The estimators,
the pairwise methods and `gpupca.nn` all use it, so it takes NumPy or torch as `xp`, allows leading
axes, and has no branch on values. Spreads may be deviations or norms, if all are the same kind.
"""

from typing import Any, NamedTuple

# A column that takes two neighbouring values deviates by at most half the step between them.
LAST_BIT = 0.51
LEAST_SPREAD = 1e-150  # 1 / spread**2 must fit in float64.
SMALLEST_FLOAT = 5e-324
# Thresholds chosen by judgement.
CLEARLY_RESOLVED = 16  # A column is resolved if its spread is 16 times its noise: four bits.
LOST_FRACTION = 0.04  # A column is lost if whitening would erase this fraction of its variance.
SAVING_FRACTION = 1e-4  # Components that hold this fraction of a lost column are then kept.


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
