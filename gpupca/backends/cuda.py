"""What NVIDIA cards need from either library: large blocks, and products suited to the card."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from gpupca.backends.base import PRODUCT_ROWS, Array, Backend, Products

# Tensor cores truncate as they accumulate, so the bias grows with the rows in one product.
# float16 products have more bits to lose than bfloat16 ones.
SLICE_ROWS = {"float16": 256, "bfloat16": 512, "float32": PRODUCT_ROWS, "float64": 4096}
PANEL_COLUMNS = 128
LARGE_UPLOAD = 2**20  # bytes, from which uploads are paced by the arithmetic
# The error that the estimate in core/accuracy.py allows one entry of a narrow product.
ASSUMED_ERROR = 128 * 2.0**-24


class Cuda(Backend, ABC):
    has_float64 = True
    largest_dense = 16_384  # cuSOLVER has refused, or given wrong values, from about 19,000
    takes_whole_spectrum = 2048

    @property
    @abstractmethod
    def capability(self) -> tuple[int, int]:
        """The card's compute capability."""

    @abstractmethod
    def panel_product(self, stack: Array, start: int, stop: int) -> Array:
        """`stack[:, :, start:stop].mT @ stack[:, :, start:]`, in float32 at the least."""

    @property
    def has_fast_float64(self) -> bool:
        """The data-centre cards: P100, V100, A100, H100 and H200, B200."""
        return self.capability in {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}

    def tiers(self, stored: str) -> list[Products]:
        tiers = []
        oldest_card = {"float16": (7, 0), "bfloat16": (8, 0)}.get(stored)
        if oldest_card and self.capability >= oldest_card and self.multiplies_well(stored):
            tiers.append(Products.HALF)
        if stored != "float64" and not self.has_fast_float64 and self.multiplies_well("float32"):
            tiers.append(Products.SINGLE)
        return [*tiers, Products.DOUBLE]

    @cached_property
    def _verdicts(self) -> dict[str, bool]:
        return {}

    def multiplies_well(self, dtype: str) -> bool:
        """Whether this card's products in that dtype are as accurate as the estimate assumes."""
        if dtype not in self._verdicts:
            with self.scope():
                self._verdicts[dtype] = self._product_error(dtype) <= ASSUMED_ERROR
        return self._verdicts[dtype]

    def _product_error(self, dtype: str) -> float:
        # Random columns hide a bias, so a third are constant and a third are signs.
        noise = np.random.default_rng(0).standard_normal((4 * SLICE_ROWS[dtype], 64))
        sizes = np.linspace(1, 2, 64, endpoint=False) / 3
        block = self.put(np.hstack([noise, 0 * noise + sizes, np.sign(noise) * sizes]), dtype)
        exact = self.to_host(self.widen(block))
        expected = exact.T @ exact
        norms = np.sqrt(expected.diagonal())
        error = self.to_host(self.widen(self.symmetric_product(block))) - expected
        return float(np.abs(error / np.outer(norms, norms)).max())

    def block_rows(self, rows: int, width: int, result_rows: int) -> int:
        # Enough work to hide the launches, and in float64 a sixteenth of a float32 input.
        entries = min(max(rows * width // 32, 2**22), 2**26)
        return max(entries // width, 2 * result_rows)

    def symmetric_product(self, block: Array) -> Array:
        return self.sliced_product(block, SLICE_ROWS[self.dtype_name(block)])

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
