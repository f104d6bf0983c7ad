"""What the torch and CuPy backends share on NVIDIA GPUs: large blocks and suitable products."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpupca.backends.arithmetic import MatmulPrecision
from gpupca.backends.base import (
    FLOAT64_RUN,
    LARGE_BLOCK,
    PRODUCT_ROWS,
    Array,
    Backend,
)
from gpupca.backends.checks import multiplies_well
from gpupca.backends.costs import DATA_CENTRE_GPUS, OTHER_GPUS, Costs

# Tensor cores truncate as they accumulate, so the bias grows with the rows in one product.
# float16 products have more bits to lose than bfloat16 ones.
SLICE_ROWS = {"float16": 256, "bfloat16": 512, "float32": PRODUCT_ROWS, "float64": FLOAT64_RUN}
# Tuning choices that have not been measured on a GPU.
PANEL_COLUMNS = 128  # Panels are multiples of this, to fill the tiles of cuBLAS.
MOST_PANELS = 6  # With this many, a symmetric product does 7/12 of the work of a full one.
LARGE_UPLOAD = 2**20  # bytes: a larger upload waits until the arithmetic has caught up
WORTH_PANELS = 2**33  # multiply-adds: a smaller full product is quicker than launching its panels
OLDEST_TENSOR_CORES = {"float16": (7, 0), "bfloat16": (8, 0)}


class Cuda(Backend, ABC):
    has_float64 = True
    largest_dense = 16_384  # cuSOLVER has refused, or given wrong values, from about 19,000.
    dense_eigh_below = 2048
    is_gpu = True
    copy_traffic = 2

    @property
    @abstractmethod
    def capability(self) -> tuple[int, int]:
        """The GPU's compute capability."""

    @abstractmethod
    def panel_product(self, stack: Array, start: int, stop: int) -> Array:
        """Return `stack[:, :, start:stop].mT @ stack[:, :, start:]`, in float32 or float64."""

    @property
    @abstractmethod
    def processors(self) -> int:
        """The number of the GPU's multiprocessors."""

    @property
    def costs(self) -> Costs:
        return DATA_CENTRE_GPUS.get(self.capability, OTHER_GPUS)

    @abstractmethod
    def int8_product(self, left: Array, right: Array) -> Array:
        """Return `left @ right.T` in int32. Rows are contiguous, and sizes multiples of 32."""

    @abstractmethod
    def sliding_windows(self, vector: Array, length: int) -> Array:
        """Return a view whose row i is `vector[i : i + length]`."""

    def row_absmax(self, block: Array) -> Array:
        """Return the largest magnitude in each row, or NaN."""
        return self.xp.maximum(self.xp.max(block, axis=1), -self.xp.min(block, axis=1))

    def multiply_add(self, block: Array, factors: Array, addend: Array, out: Array) -> None:
        """Write `block * factors + addend` into `out`, computing in float64."""
        self.xp.multiply(block, factors, out=out)
        out += addend

    def is_plain(self, array: Array) -> bool:
        """Tell whether the array is plain memory, with no gradient or other state to keep."""
        return True

    def as_tensor(self, array: Array) -> Any:
        """Return a torch tensor that shares this array's memory, for a kernel to read."""
        return array

    def from_tensor(self, tensor: Any) -> Array:
        return tensor

    def launching(self) -> AbstractContextManager[Any]:
        """Return a context in which torch and Triton use this GPU and its computing stream."""
        return nullcontext()

    def release_cached_memory(self) -> bool:
        """Free another library's memory pool for torch's kernels. Return False if there is none."""
        return False

    def low_precisions(self, stored: str) -> list[MatmulPrecision]:
        offered = []
        oldest = OLDEST_TENSOR_CORES.get(stored)
        if oldest and self.capability >= oldest and self.multiplies_well(stored):
            offered.append(MatmulPrecision.STORED)
        if self.costs.double > 2 * self.costs.single and self.multiplies_well("float32"):
            offered.append(MatmulPrecision.FLOAT32)
        return offered

    def multiplies_well(self, dtype: str) -> bool:
        """Tell whether cuBLAS's products in this dtype are as accurate as their passes state."""
        return multiplies_well(self, "cuBLAS", dtype, 4 * SLICE_ROWS[dtype])

    def _block_rows(self, rows: int, width: int, result_rows: int) -> int:
        # Large blocks amortise launches. In float64, one is 1/16 of a float32 input, up to 512 MB.
        entries = min(max(rows * width // 32, 2 * LARGE_BLOCK), 16 * LARGE_BLOCK)
        return max(entries // width, 2 * result_rows)

    def symmetric_product(self, block: Array) -> Array:
        (rows, width), dtype = block.shape, self.dtype_name(block)
        if dtype == "float64" and rows * width**2 <= WORTH_PANELS:
            return block.T @ block
        return self.sliced_product(block, SLICE_ROWS[dtype])

    def stacked_product(self, stack: Array) -> Array:
        """Multiply only the upper triangle, a panel of columns at a time."""
        width = stack.shape[2]
        dtype = "float64" if self.dtype_name(stack) == "float64" else "float32"
        upper = self.zeros((width, width), dtype)
        panel = PANEL_COLUMNS * -(-width // (MOST_PANELS * PANEL_COLUMNS))
        for start in range(0, width, panel):
            stop = min(start + panel, width)
            products = self.panel_product(stack, start, stop)
            self.xp.sum(products, axis=0, out=upper[start:stop, start:])
        return self.mirrored(upper)

    def mirrored(self, upper: Array) -> Array:
        return self.xp.triu(upper) + self.xp.triu(upper, k=1).T
