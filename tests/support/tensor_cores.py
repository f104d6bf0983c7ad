"""Products that truncate as tensor cores do, for cuBLAS's stand-in and for Triton's interpreter."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class TensorCore:
    """It adds `step` products at once to its sum, and cuts the result to float32.

    With `bits`, it first cuts each product and the sum to that many bits of the largest of them.
    """

    step: int = 16
    bits: int | None = None

    def multiply(self, left, right, start=None):
        """`start + left @ right` for two matrices, in float32."""
        total = np.zeros((len(left), right.shape[1])) if start is None else start.astype(np.float64)
        # Tiles are mostly padding on small input, which adds nothing and would take most time.
        rows, columns = _used(left.any(axis=1)), _used(right.any(axis=0))
        left, right = left[:rows].astype(np.float64), right[:, :columns].astype(np.float64)
        part = np.ascontiguousarray(total[:rows, :columns])
        with np.errstate(all="ignore"):
            for first in range(0, _used(left.any(axis=0) | right.any(axis=1)), self.step):
                a, b = left[:, first : first + self.step], right[first : first + self.step]
                part = part + a @ b if self.bits is None else self._aligned_sum(part, a, b)
                part.view(np.int64)[...] &= -1 << 29  # float64 has 29 bits more than float32
            total[:rows, :columns] = part
            return total.astype(np.float32)

    def _aligned_sum(self, total, a, b):
        terms = a.T[:, :, None] * b[:, None, :]
        largest = np.maximum(np.abs(total), np.abs(terms).max(axis=0))
        scale = np.ldexp(1.0, self.bits - np.frexp(largest)[1])
        terms *= scale
        return (np.trunc(terms, out=terms).sum(axis=0) + np.trunc(total * scale)) / scale


def _used(flags):
    return len(flags) - int(flags[::-1].argmax()) if flags.any() else 0


ONLY_THE_SUM_CUT = TensorCore()
HOPPER = TensorCore(16, 26)
AMPERE = TensorCore(8, 25)


def interpreted_dot(core):
    """A replacement for the interpreter's `create_dot`, which rounds and has no bfloat16."""
    from triton.runtime.interpreter import TensorHandle

    def values(handle):
        return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.is_bf16() else handle.data

    def create_dot(builder, a, b, start, *_):
        left, right = (values(handle).astype(np.float32) for handle in (a, b))
        return TensorHandle(core.multiply(left, right, start.data), start.dtype.scalar)

    return create_dot


def sum_in_pairs(reduction, tile):
    """A replacement for the interpreter's `tl.sum`, which adds rows in turn. A GPU adds a tree."""
    values = np.moveaxis(tile.handle.data, reduction.axis, 0)
    while (half := len(values) // 2) > 0:
        values = values[:half] + values[half:]
    return reduction.to_tensor(np.ascontiguousarray(values[0]), tile.dtype)
