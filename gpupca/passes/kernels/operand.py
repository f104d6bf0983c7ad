"""What every kernel shares: tile shapes, its launch, and how it reads a tile of the data."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton vectorises and pipelines loads only if it knows that a row's length is a multiple of this.
ALIGNMENT = 16


@dataclass(frozen=True)
class Shapes:
    """Tile shapes that fit a GPU's shared memory and registers. They are not tuned on a GPU."""

    # Memory-bound kernels read tiles of this shape, and sum `read_steps` of them in float32.
    read_rows: int = 32
    read_columns: int = 128
    read_steps: int = 16
    # The symmetric product is made in square tiles. Tensor cores truncate as they add, so `depth`,
    # the rows in one step, also sets the bias of the product.
    tile: int = 128
    depth: int = 128
    stages: int = 3
    # The product with a few vectors is made in tiles of these rows and `tile` columns.
    product_rows: int = 128
    product_depth: int = 64
    product_stages: int = 3
    warps: int = 8

    @property
    def options(self) -> dict[str, int]:
        """The options of every launch. Triton's default for fused multiply-adds is changing."""
        return {"num_warps": self.warps, "enable_fp_fusion": True}


# H100, H200 and B200 have 227 KiB of shared memory for a program.
LARGE_GPUS = Shapes()
# The others have 99 KiB or more. Their tensor cores keep one bit less and truncate twice as often.
OTHER_GPUS = Shapes(depth=64, product_rows=64, product_depth=32)


def shapes_for(capability: tuple[int, int]) -> Shapes:
    return LARGE_GPUS if capability in {(9, 0), (10, 0)} else OTHER_GPUS


class LaunchError(Exception):
    """A kernel failed to compile or to start. The argument is the cause."""


def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
    try:
        kernel(*arguments, **options)
    except Exception as error:  # A compiler may raise anything.
        raise LaunchError(error) from error


@dataclass(frozen=True)
class Operand:
    """The matrix `(values - shift) * row_factors[:, None] * column_factors`, which is never formed.

    `values` has any strides and float dtype. The vectors are contiguous float32, or None.
    """

    values: Tensor
    shift: Tensor | None = None
    row_factors: Tensor | None = None
    column_factors: Tensor | None = None
    shifts_rows: bool = False  # If so, `shift` has an entry for each row and not for each column.

    @property
    def T(self) -> "Operand":
        factors = self.column_factors, self.row_factors
        return Operand(self.values.T, self.shift, *factors, not self.shifts_rows)

    def times_columns(self, factors: Tensor) -> "Operand":
        own = self.column_factors
        return replace(self, column_factors=factors if own is None else own * factors)

    def arguments(self) -> tuple[Any, ...]:
        """Return the arguments of `load_tile` after its indices. Each kernel starts with these."""
        vectors = self.shift, self.row_factors, self.column_factors
        return self.values, *self.values.shape, *self.values.stride(), *vectors, self.shifts_rows

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.values.device)


@triton.jit
def load_tile(
    r, c, values, rows, width, row_stride, column_stride, shift, row_factors, column_factors,
    SHIFTS_ROWS: tl.constexpr,
):  # fmt: skip
    """Load rows `r` and columns `c` of an `Operand` in float32, with zeros outside it."""
    is_row, is_column = r < rows, c < width
    counts = is_row[:, None] & is_column[None, :]
    # The offsets are 64-bit, as an array may have more than 2**31 entries.
    places = r.to(tl.int64)[:, None] * row_stride + c.to(tl.int64)[None, :] * column_stride
    tile = tl.load(values + places, counts, 0.0)
    if tile.dtype != tl.float64:
        tile = tile.to(tl.float32)
    if shift is not None:
        if SHIFTS_ROWS:
            tile -= tl.load(shift + r, is_row, 0.0)[:, None]
        else:
            tile -= tl.load(shift + c, is_column, 0.0)[None, :]
    tile = tile.to(tl.float32)
    # A factor of 0 erases even NaN.
    if row_factors is not None:
        of_row = tl.load(row_factors + r, is_row, 0.0)[:, None]
        tile *= of_row
        counts &= of_row != 0
    if column_factors is not None:
        of_column = tl.load(column_factors + c, is_column, 0.0)[None, :]
        tile *= of_column
        counts &= of_column != 0
    return tl.where(counts, tile, 0.0)
