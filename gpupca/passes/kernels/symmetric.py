"""The symmetric product `Y.T @ Y` of 16-bit rows, from the tiles of its upper triangle."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpupca.backends.base import rounded_up
from gpupca.passes.kernels.operand import Shapes, launch

# None of these has been tuned on a GPU.
FLOAT32_TERMS = 64  # added in float32 before the sum moves to float64: equal terms bias more
LEAST_SPLIT = 1024  # rows that repay a program's start and its float64 update
UNFOLD_SIDE = 32  # of a float64 square that fits in a program's registers


@triton.jit
def _place_of(tile):
    """Return the row and column of an upper tile. Tiles are counted down each column in turn."""
    column = ((tl.sqrt(8.0 * tile + 1.0) - 1.0) / 2.0).to(tl.int32)
    # The root is approximate, so it may be one out either way.
    column += ((column + 1) * (column + 2) // 2 <= tile).to(tl.int32)
    column -= (column * (column + 1) // 2 > tile).to(tl.int32)
    return tile - column * (column + 1) // 2, column


@triton.jit(do_not_specialize=["rows", "split_rows", "terms"])
def triangle_kernel(
    planes, totals, rows, width, row_stride, plane_stride, split_rows, terms, one,
    TILE: tl.constexpr, DEPTH: tl.constexpr, SEGMENT: tl.constexpr,
):  # fmt: skip
    """Add one tile of the product over one split of the rows to that split's float64 totals.

    One term is `H.T @ H`. Three terms are `H.T @ L + L.T @ H + H.T @ H`, the small ones first.
    """
    tile_row, tile_column = _place_of(tl.program_id(0))
    i, j = tile_row * TILE + tl.arange(0, TILE), tile_column * TILE + tl.arange(0, TILE)
    first = tl.program_id(1) * split_rows
    last = tl.minimum(first + split_rows, rows)
    # No other program writes these totals, so the order of the sums is fixed.
    slot = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    totals += slot * TILE * TILE + tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    for start in range(first, last, SEGMENT):
        stop = tl.minimum(start + SEGMENT, last)
        total = tl.zeros((TILE, TILE), tl.float32)
        for term in range(3 - terms, 3):
            left = planes + tl.where(term == 1, plane_stride, 0) + i[None, :]
            right = planes + tl.where(term == 0, plane_stride, 0) + j[None, :]
            for row in range(start, stop, DEPTH):
                r = row + tl.arange(0, DEPTH)
                places, is_row = r.to(tl.int64)[:, None] * row_stride, (r < stop)[:, None]
                a = tl.load(left + places, is_row & (i < width)[None, :], 0.0)
                b = tl.load(right + places, is_row & (j < width)[None, :], 0.0)
                # Tensor cores truncate, so `total` is summed outside them. `one` is 1 at run time,
                # and stops the compiler from folding this addition into `tl.dot`.
                total += tl.dot(a.T, b) * one
        tl.store(totals, tl.load(totals) + total.to(tl.float64))


@triton.jit(do_not_specialize=["width", "splits", "tiles"])
def unfold_kernel(
    totals, units, matrix, width, splits, tiles, TILE: tl.constexpr, SIDE: tl.constexpr
):
    """Write one square of the whole matrix: the splits' sum, times the units of its columns."""
    r = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    c = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    inside = (r < width)[:, None] & (c < width)[None, :]
    upper, lower = tl.minimum(r[:, None], c[None, :]), tl.maximum(r[:, None], c[None, :])
    tile = (lower // TILE) * (lower // TILE + 1) // 2 + upper // TILE
    places = tile.to(tl.int64) * TILE * TILE + upper % TILE * TILE + lower % TILE
    total = tl.zeros((SIDE, SIDE), tl.float64)
    for _ in range(splits):
        total += tl.load(totals + places, inside, 0.0)
        places += tiles.to(tl.int64) * TILE * TILE
    total *= tl.load(units + r, r < width, 0.0)[:, None]
    total *= tl.load(units + c, c < width, 0.0)[None, :]
    tl.store(matrix + r.to(tl.int64)[:, None] * width + c[None, :], total, inside)


class SymmetricSum:
    """The running sum of the symmetric products of blocks of at most `rows` rows.

    The rows of each block are divided into splits, so that there is a program for each of the
    GPU's `processors`. Each split has totals of its own, within `most_bytes` for all.
    """

    def __init__(
        self, rows: int, width: int, device: torch.device, shapes: Shapes, processors: int,
        most_bytes: float,
    ) -> None:  # fmt: skip
        self.width, self.shapes = width, shapes
        side = triton.cdiv(width, shapes.tile)
        tiles = side * (side + 1) // 2
        most = min(int(most_bytes / (8 * tiles * shapes.tile**2)), rows // LEAST_SPLIT, processors)
        # Programs run in waves, so the time is the number of waves times the rows of a split.
        splits = min(range(1, max(most, 1) + 1), key=lambda n: -(-n * tiles // processors) / n)
        self.totals = torch.zeros(
            splits, tiles, shapes.tile, shapes.tile, dtype=torch.float64, device=device
        )

    def add(self, planes: Tensor) -> None:
        """Add a block that is given as one plane, or as a high and a low one."""
        count, rows, width = planes.shape
        (splits, tiles), shapes = self.totals.shape[:2], self.shapes
        split_rows = rounded_up(triton.cdiv(rows, splits), shapes.depth)
        launch(
            triangle_kernel[tiles, splits],
            planes, self.totals, rows, width, planes.stride(1), planes.stride(0) * (count - 1),
            split_rows, 2 * count - 1, 1.0, shapes.tile, shapes.depth, FLOAT32_TERMS * shapes.depth,
            num_stages=shapes.stages, **shapes.options,
        )  # fmt: skip

    def matrix(self, units: Tensor) -> Tensor:
        """Return the whole float64 matrix. Column j of the blocks was in units of `units[j]`."""
        matrix, side = self.totals.new_empty(self.width, self.width), UNFOLD_SIDE
        launch(
            unfold_kernel[(triton.cdiv(self.width, side),) * 2],
            self.totals, units, matrix, self.width, *self.totals.shape[:2], self.shapes.tile, side,
            **self.shapes.options,
        )  # fmt: skip
        return matrix
