"""Moving sums of products from one centre to another, without the rows."""

from typing import Any


def recentring(xp: Any, sums: Any, weight: Any, step: Any) -> tuple[Any, Any]:
    """Factors of what adding `step` to every row adds to the rows' summed outer products.

    `sums` (..., p) and `weight` are the rows' weighted sum and total weight. The change is
    `left.mT @ right`, for the (..., 2, p) factors returned; `step = -sums / weight` centres.
    """
    halfway = sums + step * (weight / 2)
    return xp.stack([step, halfway], axis=-2), xp.stack([halfway, step], axis=-2)
