"""Results that are computed row by row, joined where the rows are stored and checked."""

from collections.abc import Callable, Iterable
from math import inf, isfinite

import numpy as np

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import Array, Backend
from gpupca.backends.rows import Rows


def assemble(
    rows: Rows,
    function: Callable[[slice], tuple[Array, Array | None]],
    spans: list[slice],
    width: int,
    backend: Backend,
    dtype: str,
) -> tuple[Array, float]:
    """Return the joined results of `function` on each span, and one number that judges them.

    `function` may give a length for each row too. The number is the greatest length over the
    largest result, or 0 without lengths. It is not finite if a result is not.
    """
    storage = rows.storage
    peaks: list[Array] = []
    longest: list[Array] = []

    def computed(span: slice) -> Array:
        block, lengths = function(span)
        block = storage.put(block, dtype)
        if width:
            peaks.append(storage.peak(block))
        if lengths is not None:
            longest.append(backend.peak(lengths))
        return block

    def fill(share: Iterable[slice]) -> None:
        for span in share:
            result[span, :] = computed(span)

    if len(spans) == 1:
        result = computed(spans[0])
    elif spans and not storage.can_assign(rows.reader.read(slice(0, 1), slice(0, 1))):
        result = storage.xp.concat([computed(span) for span in spans])
    else:
        result = storage.zeros((rows.rows, width), dtype)
        backend.share_out(fill, spans, 0)
    if not peaks:
        return result, 0.0
    peak = storage.largest(peaks)
    if not longest:
        return result, 0.0 if isfinite(storage.number(peak)) else inf
    length = storage.put(backend.largest(longest))
    return result, storage.number((length + 0 * peak) / peak)  # An infinite peak gives NaN.


def without_junk(
    rows: Rows, span: slice, result: Array, products: Products, dtype: str
) -> tuple[Array, Array | None]:
    """Zero each result that is not finite and whose row has weight 0, and mark those rows."""
    roots = rows.root_weights(span, products)
    if roots is None:
        return result, None
    xp = rows.backend.for_products(products).xp
    is_usable = xp.abs(result) <= float(np.finfo(dtype).max)
    is_junk = (roots == 0) & ~xp.all(is_usable, axis=1, keepdims=True)
    return xp.where(is_junk, 0.0, result), is_junk[:, 0]
