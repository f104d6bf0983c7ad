"""Centring sums of products, without the rows."""

from typing import Any


def recentring(xp: Any, sums: Any, weight: Any, step: Any) -> tuple[Any, Any]:
    """Factors of what adding `step` to every row adds to the rows' summed outer products.

    `sums` (..., p) and `weight` are the rows' weighted sum and total weight. The change is
    `left.mT @ right`, for the (..., 2, p) factors returned; `step = -sums / weight` centres.
    """
    halfway = sums + step * (weight / 2)
    return xp.stack([step, halfway], axis=-2), xp.stack([halfway, step], axis=-2)


def double_centred(xp: Any, matrix: Any, direction: Any) -> Any:
    """`H @ matrix @ H` for `H = I - direction direction^T`, a unit vector, without forming H."""
    of_rows, of_columns = matrix @ direction, direction @ matrix
    half = direction * (xp.sum(direction * of_rows) / 2)
    left, right = xp.stack([direction, half - of_rows]), xp.stack([half - of_columns, direction])
    centred = left.T @ right
    centred += matrix
    return centred
