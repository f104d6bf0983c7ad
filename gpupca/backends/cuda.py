"""What NVIDIA cards need from either library: large blocks, and products suited to the card."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import PRODUCT_ROWS, Array, Backend
from gpupca.backends.checks import CHECKS, check_library_products
from gpupca.backends.costs import DATA_CENTRE_CARDS, OTHER_CARDS, Costs

# Tensor cores truncate as they accumulate, so the bias grows with the rows in one product.
# float16 products have more bits to lose than bfloat16 ones.
SLICE_ROWS = {"float16": 256, "bfloat16": 512, "float32": PRODUCT_ROWS, "float64": 4096}
PANEL_COLUMNS = 128
LARGE_UPLOAD = 2**20  # bytes, from which uploads are paced by the arithmetic
# Up to this many multiply-adds, one full product takes less time than the launches of its panels.
WORTH_PANELS = 2**33
OLDEST_TENSOR_CORES = {"float16": (7, 0), "bfloat16": (8, 0)}
OLDEST_FOR_TRITON = (8, 0)


class Cuda(Backend, ABC):
    has_float64 = True
    largest_dense = 16_384  # cuSOLVER has refused, or given wrong values, from about 19,000
    takes_whole_spectrum = 2048
    is_card = True
    copy_traffic = 2

    @property
    @abstractmethod
    def capability(self) -> tuple[int, int]:
        """The card's compute capability."""

    @abstractmethod
    def panel_product(self, stack: Array, start: int, stop: int) -> Array:
        """`stack[:, :, start:stop].mT @ stack[:, :, start:]`, in float32 at the least."""

    @property
    @abstractmethod
    def processors(self) -> int:
        """The card's multiprocessors."""

    @property
    def costs(self) -> Costs:
        return DATA_CENTRE_CARDS.get(self.capability, OTHER_CARDS)

    @cached_property
    def kernels(self) -> Any:
        if self.capability < OLDEST_FOR_TRITON or not (find_spec("torch") and find_spec("triton")):
            return None

        def load() -> Any:
            from gpupca.backends.kernels.passes import Kernels

            with self.launching():  # beside CuPy, torch may be a build without CUDA
                return Kernels(self)

        return None if CHECKS.fault(self, "Triton", load) else load()

    def suits_kernels(self, array: Array) -> bool:
        """Whether the array is plain memory, of which nothing but the values matters."""
        return True

    def as_tensor(self, array: Array) -> Any:
        """The torch tensor that shares this array's memory, for a kernel."""
        return array

    def from_tensor(self, tensor: Any) -> Array:
        return tensor

    def launching(self) -> AbstractContextManager[Any]:
        """Makes this card, and the stream that computes on it, current for torch and Triton."""
        return nullcontext()

    def narrow_products(self, stored: str) -> list[Products]:
        offered = []
        oldest_card = OLDEST_TENSOR_CORES.get(stored)
        if oldest_card and self.capability >= oldest_card and self.multiplies_well(stored):
            offered.append(Products.STORED)
        if self.costs.double > 2 * self.costs.single and self.multiplies_well("float32"):
            offered.append(Products.SINGLE)
        return offered

    def multiplies_well(self, dtype: str) -> bool:
        """Whether cuBLAS's products in that dtype are as accurate here as their passes state."""
        name, rows = f"cuBLAS's {dtype} product", 4 * SLICE_ROWS[dtype]
        return not CHECKS.fault(self, name, lambda: check_library_products(self, dtype, rows))

    def block_rows(self, rows: int, width: int, result_rows: int) -> int:
        # Enough work to hide the launches, and in float64 a sixteenth of a float32 input.
        entries = min(max(rows * width // 32, 2**22), 2**26)
        return max(entries // width, 2 * result_rows)

    def symmetric_product(self, block: Array) -> Array:
        (rows, width), dtype = block.shape, self.dtype_name(block)
        if dtype == "float64" and rows * width**2 <= WORTH_PANELS:
            return block.T @ block
        return self.sliced_product(block, SLICE_ROWS[dtype])

    def stacked_product(self, stack: Array) -> Array:
        """Only the upper triangle is multiplied, a panel of columns at a time."""
        width = stack.shape[2]
        dtype = "float64" if self.dtype_name(stack) == "float64" else "float32"
        upper = self.zeros((width, width), dtype)
        panel = PANEL_COLUMNS * -(-width // (6 * PANEL_COLUMNS))
        for start in range(0, width, panel):
            stop = min(start + panel, width)
            upper[start:stop, start:] = self.xp.sum(self.panel_product(stack, start, stop), axis=0)
        return self.mirrored(upper)

    def mirrored(self, upper: Array) -> Array:
        return self.xp.triu(upper) + self.xp.triu(upper, k=1).T
