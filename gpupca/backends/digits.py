"""Float64 products on int8 tensor cores, for GPUs whose own float64 is slow (Ozaki et al. 2012).

Each vector is scaled by its largest magnitude and rounded to a fixed-point number of 8-bit digits.
Integer products of digits are exact, so the only error is that rounding, on any hardware.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from gpupca.backends.base import Array, Backend, even_slices, rounded_up
from gpupca.backends.checks import SELF_TESTS, require_within, self_test_columns
from gpupca.backends.cuda import Cuda

MOMENT_DIGITS, MOST_DIGITS = 4, 6
# A product of two digits is at most 2**14, so an int32 holds 2**16 of them, or 6 times 2**14.
LONGEST_SUM, LONGEST_JOINT_SUM = 2**16, 2**14
PADDING = 32  # torch._int_mm needs over 16 rows, and cuBLAS sizes that are multiples of 16.
# Adding 2**52 leaves an integer in the low 6 bytes of a float64. Each is biased by 128, so that
# flipping its top bit gives a signed digit.
FULL_SCALE, BIAS = 127.0 * 2**40, float(2**52 + 0x8080_8080_8080)
SPLIT_BYTES, LAUNCHES = 36, 45  # Memory traffic for each entry, and operations for each product.


def serves(gpu: Backend, rows: int, inner: int, columns: int) -> bool:
    """Tell whether digits beat float64 on a product of this shape, and pass their self-test."""
    if not (isinstance(gpu, Cuda) and _is_faster(gpu, rows, inner, columns)):
        return False
    return not SELF_TESTS.failure(gpu, "The int8 product", lambda: _self_test(gpu))


def _is_faster(gpu: Backend, rows: int, inner: int, columns: int) -> bool:
    return seconds(gpu, rows, inner, columns) < rows * inner * columns * gpu.costs.double / 2


def seconds(gpu: Backend, rows: int, inner: int, columns: int) -> float:
    """Estimate ten int8 products, at twice float16's rate, with their splitting and summing."""
    costs, moved = gpu.costs, SPLIT_BYTES * max(rows, columns) * inner + 200 * rows * columns
    products = 10 * rows * inner * columns * costs.half / 2
    return products + moved * costs.byte + costs.overhead(LAUNCHES, 0)


@cache
def _dither(gpu: Cuda, length: int) -> Array:
    """Return `BIAS` with random values in the two bytes that four digits drop."""
    return gpu.asarray(BIAS - 0x8080 + np.random.default_rng(0).integers(2**16, size=length))


def _split(gpu: Cuda, parts: Sequence[Array], count: int) -> tuple[Array, Array]:
    """Return int8 digits (rows, count, length), lowest first and padded, and each row's unit.

    `parts` are stacked, and row i is about `units[i] * sum(256**d * digits[i, d])`. A row with NaN
    or infinity gets such a unit. Four digits are rounded at random: rounded to nearest, repeated
    rows beside outliers share their errors, which add up to a false component.
    """
    xp, length, start, units = gpu.xp, parts[0].shape[1], 0, []
    height = rounded_up(sum(map(len, parts)), PADDING)
    shape = height, count, rounded_up(length, PADDING)
    digits = xp.empty(shape, dtype=xp.int8, device=gpu.device)
    if length % PADDING:
        digits[:, :, length:] = 0
    if count == MOMENT_DIGITS:  # A Hankel matrix of random values is a view of one vector.
        dither = _dither(gpu, rounded_up(height, LONGEST_SUM) + LONGEST_SUM)
        bias = gpu.sliding_windows(dither, length)
    else:
        bias = xp.broadcast_to(gpu.zeros((1, 1)) + BIAS, (height, length))
    for part in parts:
        rows, peaks = slice(start, start + len(part)), gpu.to_f64(gpu.row_absmax(part))
        fixed = xp.empty(part.shape, dtype=xp.float64, device=gpu.device)
        gpu.multiply_add(part, (FULL_SCALE / (peaks + 1e-290))[:, None], bias[rows], out=fixed)
        used = fixed.view(xp.int8).reshape(len(part), length, 8)[:, :, MOST_DIGITS - count : 6]
        xp.bitwise_xor(xp.matrix_transpose(used), -128, out=digits[rows, :, :length])
        start = rows.stop
        units.append(peaks)
    return digits, xp.concat(units) * (256.0 ** (MOST_DIGITS - count) / FULL_SCALE)


def gram(gpu: Cuda, *parts: Array, count: int = MOMENT_DIGITS) -> Array:
    """Return the exact float64 `A @ A.T`, for stacked `parts` A rounded to `count` digits."""
    if (length := parts[0].shape[1]) > LONGEST_SUM:
        slices = even_slices(length, -(-length // LONGEST_SUM))
        return sum(gram(gpu, *(part[:, piece] for part in parts), count=count) for piece in slices)
    digits, units = _split(gpu, parts, count)
    size = len(units)
    half = gpu.zeros((size, size))
    for a in range(count):
        for b in range(a + 1):
            product = gpu.int8_product(digits[:, a], digits[:, b])[:size, :size]
            half = gpu.add_scaled(half, product, 256.0 ** (a + b) / (1 + (a == b)))
    half *= units[:, None]
    half *= units
    return half + half.T


def matmul(gpu: Backend, left: Array, right: Array, count: int = MOST_DIGITS) -> Array:
    """Return `left @ right` in float64, from `count` digits if that is faster.

    An entry then errs by about `256**-count * sqrt(inner)` times the largest magnitudes in its row
    of `left` and its column of `right`. Arrays that carry a gradient are multiplied as they are.
    """
    is_plain = isinstance(gpu, Cuda) and gpu.is_plain(left) and gpu.is_plain(right)
    if not (is_plain and serves(gpu, len(left), *right.shape)):
        return left @ right
    assert isinstance(gpu, Cuda)
    slices = even_slices(len(right), -(-len(right) // LONGEST_JOINT_SUM))
    first, *others = (_matmul(gpu, left[:, part], right[part].T, count) for part in slices)
    return sum(others, first)


def _matmul(gpu: Cuda, left: Array, right: Array, count: int) -> Array:
    """Return `left @ right.T`. Pairs of digits that have one weight share one int8 product."""
    (ours, our_units), (theirs, their_units) = (_split(gpu, [x], count) for x in (left, right))
    theirs, total = gpu.xp.take(theirs, count - 1 - gpu.arange(count), axis=1), None
    for low in range(count):  # Digits from `low` up meet those from the top down to `low`.
        pair = (x.reshape(len(x), -1) for x in (ours[:, low:], theirs[:, : count - low]))
        product = gpu.int8_product(*pair)[: len(left), : len(right)]
        total = gpu.add_scaled(total, product, 256.0**low) if low else gpu.to_f64(product)
    total *= our_units[:, None] * 256.0 ** (count - 1)
    total *= their_units
    return total


def _self_test(gpu: Cuda) -> None:
    """Compare both products with float64, on a ragged shape and on the longest sum."""
    for rows, width in ((301, 141), (LONGEST_JOINT_SUM, 20)):
        columns = self_test_columns(rows, width)
        expected, vectors = columns.T @ columns, gpu.asarray(columns).T
        allowed = np.sqrt(rows) * np.outer(*[np.abs(columns).max(axis=0)] * 2)
        require_within(gpu.to_host(gram(gpu, vectors)), expected, 2.0**-27 * allowed)
        found = gpu.to_host(_matmul(gpu, vectors, vectors, MOST_DIGITS))
        require_within(found, expected, 2.0**-36 * allowed)
