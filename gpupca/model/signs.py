"""The sign convention that makes components agree across solvers and backends."""

from typing import Any

NEAR_TIE = 1e-4  # This share was chosen to lie far above the rounding of float32.


def sign_flips(xp: Any, components: Any) -> Any:
    """Return the +1 or -1, (..., k, 1), that makes each row's largest entry positive.

    The first wins among entries within `NEAR_TIE` of the largest, so rounding cannot flip a sign.
    """
    size = xp.abs(components)
    near_largest = size >= (1 - NEAR_TIE) * xp.max(size, axis=-1, keepdims=True)
    first = xp.argmax(xp.astype(near_largest, xp.int8), axis=-1, keepdims=True)
    leading = xp.take_along_axis(components, first, axis=-1)
    return 1 - 2 * xp.astype(leading < 0, components.dtype)
