"""Memory-bound kernels: packing rows into float16, column sums and row norms."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpupca.backends.base import rounded_up
from gpupca.passes.kernels.operand import ALIGNMENT, Operand, Shapes, launch, load_tile


@triton.jit
def _scrambled(bits):
    """Apply Wellons' 32-bit hash "lowbias32"."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _rounded_at_random(tile, r, c):
    """Round to float16's 11 bits, up or down with the odds that make the mean error zero.

    A hash of the entry's place decides, so the result repeats and no data can bias it.
    """
    place = _scrambled(r.to(tl.uint32))[:, None] + (c.to(tl.uint32) * 0x9E3779B9)[None, :]
    bits = tile.to(tl.uint32, bitcast=True) + (_scrambled(place) >> 19)
    return (bits >> 13 << 13).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["first_row"])
def band_kernel(
    values, rows, width, row_stride, column_stride, shift, row_factors, column_factors,
    SHIFTS_ROWS: tl.constexpr, high, low, sums, sizes, packed_width, first_row,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Sum some columns over a band of rows, and pack them if there is a `high` plane."""
    across = tl.cdiv(width, COLUMNS)
    band = tl.program_id(0) // across
    c = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    summed, size = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(band * STEPS * ROWS, tl.minimum((band + 1) * STEPS * ROWS, rows), ROWS):
        r = start + tl.arange(0, ROWS)
        tile = load_tile(
            r, c, values, rows, width, row_stride, column_stride, shift, row_factors,
            column_factors, SHIFTS_ROWS,
        )  # fmt: skip
        if high is None:
            size += tile * tile
        else:
            places = r.to(tl.int64)[:, None] * packed_width + c[None, :]
            inside = (r < rows)[:, None] & (c < packed_width)[None, :]
            if low is None:
                rounded = _rounded_at_random(tile, r + first_row, c).to(tl.float16)
            else:
                rounded = tile.to(tl.float16)
                tl.store(low + places, (tile - rounded.to(tl.float32)).to(tl.float16), inside)
            tl.store(high + places, rounded, inside)
            size = tl.maximum(size, tl.where(rounded.to(tl.float32) != tile, tl.abs(tile), 0.0))
        if row_factors is not None:
            tile *= tl.load(row_factors + r, r < rows, 0.0)[:, None]
        summed += tile
    place = band.to(tl.int64) * width + c
    tl.store(sums + place, tl.sum(summed, 0), c < width)
    tl.store(sizes + place, tl.sum(size, 0) if high is None else tl.max(size, 0), c < width)


@triton.jit
def length_kernel(
    values, rows, width, row_stride, column_stride, shift, row_factors, column_factors,
    SHIFTS_ROWS: tl.constexpr, lengths, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    squared = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        tile = load_tile(
            r, start + tl.arange(0, COLUMNS), values, rows, width, row_stride, column_stride,
            shift, row_factors, column_factors, SHIFTS_ROWS,
        )  # fmt: skip
        squared += tile * tile
    tl.store(lengths + r, tl.sqrt(tl.sum(squared, 1)), r < rows)


def pack(operand: Operand, first_row: int, is_split: bool, shapes: Shapes) -> tuple[Tensor, Tensor]:
    """Return the operand in float16, and two float32 statistics of each column in each band.

    The first result is one plane that is rounded at random, or a high and a low plane. Its rows
    are padded with zeros. The statistics are the sum, with the row factors applied once more, and
    the largest magnitude that the first plane does not hold exactly.
    """
    rows, width = operand.values.shape
    planes = operand.empty(1 + is_split, rows, rounded_up(width, ALIGNMENT), dtype=torch.float16)
    return planes, _bands(operand, planes[0], planes[1] if is_split else None, first_row, shapes)


def column_sums(operand: Operand, shapes: Shapes) -> Tensor:
    """Return each column's float64 sum, with the row factors applied once more, and its squares."""
    return _bands(operand, None, None, 0, shapes).sum(1, dtype=torch.float64)


def _bands(
    operand: Operand, high: Tensor | None, low: Tensor | None, first_row: int, shapes: Shapes
) -> Tensor:
    rows, width = operand.values.shape
    bands = triton.cdiv(rows, shapes.read_rows * shapes.read_steps)
    statistics = operand.empty(2, bands, width)
    launch(
        band_kernel[(bands * triton.cdiv(width, shapes.read_columns),)],
        *operand.arguments(), high, low, *statistics, rounded_up(width, ALIGNMENT), first_row,
        shapes.read_rows, shapes.read_columns, shapes.read_steps, **shapes.options,
    )  # fmt: skip
    return statistics


def row_norms(operand: Operand, shapes: Shapes) -> Tensor:
    lengths = operand.empty(len(operand.values))
    launch(
        length_kernel[(triton.cdiv(len(lengths), shapes.read_rows),)],
        *operand.arguments(),
        lengths,
        shapes.read_rows,
        shapes.read_columns,
        **shapes.options,
    )
    return lengths
