"""The centring and pooling of sums of products, without the rows."""

from typing import Any


def divisor(weight: Any) -> Any:
    """Return a total weight, or 1 for 0. A total that is left on its device may be of no rows."""
    return weight + (weight == 0)


def pooled(first_weight: Any, second_weight: Any, apart: Any) -> tuple[Any, Any]:
    """Pool two sets of rows. The second mean less the first is `apart`, (..., p).

    The joint mean is the first's plus the first result. The joint scatter matrix is the sum of
    both sets' own, plus the outer square of the second result (Chan, Golub and LeVeque 1979).
    """
    share = second_weight / divisor(first_weight + second_weight)
    return apart * share, apart * (first_weight * share) ** 0.5


def double_centred(xp: Any, matrix: Any, direction: Any) -> Any:
    """Return `H @ matrix @ H` without forming H, which is `I` less a unit vector's outer square."""
    of_rows, of_columns = matrix @ direction, direction @ matrix
    half = direction * (xp.sum(direction * of_rows) / 2)
    left, right = xp.stack([direction, half - of_rows]), xp.stack([half - of_columns, direction])
    centred = left.T @ right
    centred += matrix
    return centred
