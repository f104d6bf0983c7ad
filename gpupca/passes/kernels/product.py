"""The product of the data with a few vectors, from high and low float16 parts of both."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpupca.backends.base import rounded_up
from gpupca.passes.blocks import LEAST_LENGTH
from gpupca.passes.kernels.operand import Operand, Shapes, launch, load_tile

LONGEST_SUM = 8192  # columns in one program's float32 sum
SPLIT_SIZE = 2.0**14  # Values are scaled to under 2**15, which float16 just holds, and then split.


@triton.jit
def product_kernel(
    values, rows, width, row_stride, column_stride, shift, row_factors, column_factors,
    SHIFTS_ROWS: tl.constexpr, high, low, units, bias, results, extremes, count, packed_width,
    ROWS: tl.constexpr, COUNT: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
    LEAST_LENGTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of `operand @ vectors + bias`, over one split of the operand's columns."""
    across, down = tl.cdiv(count, COUNT), tl.cdiv(rows, ROWS)
    tile, split = tl.program_id(0) % across, tl.program_id(0) // across // down
    r = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    n = tile * COUNT + tl.arange(0, COUNT)
    total, squared = tl.zeros((ROWS, COUNT), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(split * SPLIT, tl.minimum((split + 1) * SPLIT, width), DEPTH):
        c = start + tl.arange(0, DEPTH)
        x = load_tile(
            r, c, values, rows, width, row_stride, column_stride, shift, row_factors,
            column_factors, SHIFTS_ROWS,
        )  # fmt: skip
        squares = tl.sum(x * x, 1)
        squared += squares
        # Each row of the tile is scaled by a power of two of its own, so float16 cannot overflow.
        exponent = (tl.sqrt(squares) + LEAST_LENGTH).to(tl.int32, bitcast=True) >> 23 & 255
        x *= ((254 + 14 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        x_high = x.to(tl.float16)
        x_low = (x - x_high.to(tl.float32)).to(tl.float16)
        places = n.to(tl.int64)[None, :] * packed_width + c[:, None]
        v_high = tl.load(high + places, (n < count)[None, :], 0.0)
        v_low = tl.load(low + places, (n < count)[None, :], 0.0)
        # Tensor cores truncate, so the small terms go first and `total` is summed outside them.
        truncated = tl.dot(x_high, v_high, tl.dot(x_high, v_low, tl.dot(x_low, v_high)))
        total += truncated * (exponent << 23).to(tl.float32, bitcast=True)[:, None]
    total *= tl.load(units + n, n < count, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + n, n < tl.where(split == 0, count, 0), 0.0)[None, :]
    places = (split.to(tl.int64) * rows + r)[:, None] * count + n[None, :]
    tl.store(results + places, total, (r < rows)[:, None] & (n < count)[None, :])
    # A maximum may skip NaN, so whatever is not finite counts as infinite.
    peak = tl.max(tl.where(tl.abs(total) < float("inf"), tl.abs(total), float("inf")), 1)
    length = tl.where(peak < float("inf"), tl.sqrt(squared) + LEAST_LENGTH, float("inf"))
    places = ((split.to(tl.int64) * across + tile) * 2) * rows + r
    tl.store(extremes + places, length, r < rows)
    tl.store(extremes + places + rows, peak, r < rows)


@dataclass(frozen=True)
class SplitVectors:
    """Vectors, held as the rows of `(high + low) * units[:, None] * SPLIT_SIZE` with padding."""

    high: Tensor
    low: Tensor
    units: Tensor

    @classmethod
    def of(cls, vectors: Tensor, shapes: Shapes) -> "SplitVectors":
        """Split the columns of a float32 or float64 matrix."""
        length, count = vectors.shape
        largest = torch.linalg.vector_norm(vectors, torch.inf, dim=0)
        units = power_of_two(largest) / SPLIT_SIZE
        scaled = (vectors / units).T
        padded = rounded_up(length, shapes.product_depth)
        high, low = vectors.new_zeros((2, count, padded), dtype=torch.float16)
        high[:, :length] = scaled
        low[:, :length] = scaled.sub_(high[:, :length])
        return cls(high, low, units / SPLIT_SIZE)


def power_of_two(sizes: Tensor) -> Tensor:
    """Return the power of two at or just under each size, kept well inside float32's range."""
    bits = sizes.clamp(2.0**-96, 2.0**120).float().view(torch.int32)
    return (bits & 0x7F800000).view(torch.float32)


def multiply(
    operand: Operand, vectors: SplitVectors, bias: Tensor | None, shapes: Shapes
) -> tuple[Tensor, Tensor]:
    """Return `operand @ vectors + bias` in float32, and each row's extremes in each program.

    The extremes have the shape (splits of the columns, tiles of the results, 2, rows). They are
    the length of the row within that split, and the largest magnitude that the split gave it.
    """
    (rows, width), (count, packed_width) = operand.values.shape, vectors.high.shape
    splits, across = triton.cdiv(width, LONGEST_SUM), triton.cdiv(count, shapes.tile)
    results, extremes = operand.empty(splits, rows, count), operand.empty(splits, across, 2, rows)
    # Each stage holds a tile of the data in shared memory, and float64 tiles are twice as large.
    stages = shapes.product_stages - (operand.values.dtype == torch.float64)
    launch(
        product_kernel[(splits * triton.cdiv(rows, shapes.product_rows) * across,)],
        *operand.arguments(), vectors.high, vectors.low, vectors.units, bias, results, extremes,
        count, packed_width, shapes.product_rows, shapes.tile, shapes.product_depth, LONGEST_SUM,
        LEAST_LENGTH, num_stages=stages, **shapes.options,
    )  # fmt: skip
    return results[0] if splits == 1 else results.sum(0), extremes
