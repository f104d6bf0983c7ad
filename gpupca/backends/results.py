"""Results that are computed row by row: joined where the rows are stored, and kept finite."""

from collections.abc import Callable, Iterable
from math import inf, isfinite
from typing import Any

import numpy as np

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import Array, Backend
from gpupca.backends.host import HOST, Host
from gpupca.backends.rows import Rows


def assemble(
    rows: Rows,
    function: Callable[[slice], tuple[Array, Array | None]],
    spans: list[slice],
    width: int,
    engine: Backend,
    dtype: str,
) -> tuple[Array, float]:
    """Join the results that `function` gives for each span, and read one number back.

    `function` may give a length for each row too. The number is the greatest length over the
    largest result, or 0 without lengths. It is not finite if a result is not.
    """
    sink = HOST if isinstance(rows.storage, Host) else rows.storage
    peaks: list[Array] = []
    longest: list[Array] = []

    def computed(span: slice) -> Array:
        block, lengths = function(span)
        block = sink.put(block, dtype)
        if width:
            peaks.append(sink.peak(block))
        if lengths is not None:
            longest.append(engine.peak(lengths))
        return block

    def fill(share: Iterable[slice]) -> None:
        for span in share:
            result[span, :] = computed(span)

    if len(spans) == 1:
        result = computed(spans[0])
    elif spans and not sink.can_assign(rows.reader.read(slice(0, 1), slice(0, 1))):
        result = sink.xp.concat([computed(span) for span in spans])
    else:
        result = sink.zeros((rows.rows, width), dtype)
        engine.share_out(fill, spans, 0)
    if not peaks:
        return result, 0.0
    peak = sink.largest(peaks)
    if not longest:
        return result, 0.0 if isfinite(sink.number(peak)) else inf
    length = sink.put(engine.largest(longest))
    return result, sink.number((length + 0 * peak) / peak)  # an infinite peak gives NaN


def without_junk(
    rows: Rows, span: slice, result: Array, products: Products, dtype: str
) -> tuple[Array, Array | None]:
    """A row of weight 0 may hold anything. Where its result is not finite, it gets zeros.

    The second result marks those rows.
    """
    roots = rows.root_weights(span, products)
    if roots is None:
        return result, None
    xp = rows.backend.engine(products).xp
    is_usable = xp.abs(result) <= float(np.finfo(dtype).max)
    is_junk = (roots == 0) & ~xp.all(is_usable, axis=1, keepdims=True)
    return xp.where(is_junk, 0.0, result), is_junk[:, 0]


def unit_rows(xp: Any, scores: Array) -> tuple[Array, Array]:
    """The rows at length 1, and the lengths that they had. A row of zeros stays so."""
    largest = xp.max(xp.abs(scores), axis=1, keepdims=True)
    is_zero = largest == 0
    largest = xp.where(is_zero, 1.0, largest)
    scores = scores / largest
    relative = xp.where(is_zero, 1.0, xp.linalg.vector_norm(scores, axis=1, keepdims=True))
    return scores / relative, (largest * relative)[:, 0]
