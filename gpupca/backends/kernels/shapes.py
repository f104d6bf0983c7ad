"""The tile shapes of the kernels on each kind of card.

They fit each card's shared memory and registers, which tests/backends/test_compile.py checks.
They have not been tuned on a GPU.
"""

from dataclasses import dataclass

# Triton vectorises and pipelines loads only if it knows that a row's length is a multiple of this.
ALIGNMENT = 16


@dataclass(frozen=True)
class Shapes:
    # The kernels that wait on memory read tiles of this shape, and sum over this many in float32.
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
LARGE_CARDS = Shapes()
# The others have 99 KiB or more. Their tensor cores keep one bit less and truncate twice as often.
OTHER_CARDS = Shapes(depth=64, product_rows=64, product_depth=32)


def shapes_for(capability: tuple[int, int]) -> Shapes:
    return LARGE_CARDS if capability in {(9, 0), (10, 0)} else OTHER_CARDS
