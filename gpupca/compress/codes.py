"""The rounding of scores to codes, and the rotation and scale that suit each dtype."""

from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.model.rotation import itq, random_rotation

BITS = {"binary": 1, "int8": 8, "float16": 16, "float32": 32}  # They go from cheapest to dearest.
# The int8 range ends at this many times the 99th percentile of the rows' peaks, if not sooner. It
# was chosen so that a few huge rows are clipped, and do not round all the others to 0.
_FARTHEST_PEAK = 4


def bytes_per_row(dtype: str, size: int) -> int:
    return -(-size * BITS[dtype] // 8)


def code_metric(dtype: str, metric: str) -> str:
    """Return "dot" or "euclidean": how to search these codes for the neighbours by `metric`.

    For bits as -1 and 1, the dot product gives the order of the Hamming distance. Rounding to
    int8 changes the lengths of unit rows, which a dot product would take for closeness.
    """
    if dtype == "binary" or metric == "dot":
        return "dot"
    return "dot" if metric == "cosine" and dtype != "int8" else "euclidean"


@dataclass(frozen=True)
class Rounding:
    """The step from rotated scores to codes. Only int8 codes have a scale."""

    dtype: str
    scale: float = 1.0

    def codes(self, backend: Backend, scores: Array) -> Array:
        """Return the codes of (n, k) scores, as they are stored."""
        if self.dtype == "binary":
            return backend.packed_bits(scores > 0)
        if self.scale > float(backend.xp.finfo(scores.dtype).max):
            raise ValueError("The scores are too small to scale to int8. Scale the data up.")
        values = self._rounded(backend, scores)
        if self.dtype != "int8" and backend.non_finite(values) is not None:
            raise ValueError(
                f"A score is too large for {self.dtype}. Choose another dtype, or scale the data "
                "down."
            )
        return values

    def searched(self, backend: Backend, scores: Array) -> Array:
        """Return floats whose distances are those of the codes. Bits become -1 and 1."""
        xp = backend.xp
        if self.dtype == "binary":
            return 2 * xp.astype(scores > 0, xp.float32) - 1
        wider = xp.float32 if self.dtype == "int8" else xp.float64
        return xp.astype(self._rounded(backend, scores), wider)

    def _rounded(self, backend: Backend, scores: Array) -> Array:
        xp = backend.xp
        if self.dtype == "int8":
            scores = xp.clip(xp.round(scores * self.scale), -128.0, 127.0)
        return xp.astype(scores, backend.dtype(self.dtype), copy=False)


@dataclass(frozen=True)
class Recipe:
    """A kind of code. Bits may do better from ITQ's random start than after its steps."""

    dtype: str
    size: int
    is_learned: bool = True

    @property
    def bytes(self) -> int:
        return bytes_per_row(self.dtype, self.size)

    @property
    def unlearned(self) -> "Recipe":
        return replace(self, is_learned=False)

    def rotation(self, backend: Backend, scores: Array) -> HostArray | None:
        """Return the rotation for rows with these scores. Floats need none."""
        if self.dtype == "binary":
            return itq(backend, scores) if self.is_learned else itq(backend, scores, steps=0)
        return random_rotation(self.size) if self.dtype == "int8" else None

    def rounding(self, backend: Backend, rotated: Array) -> Rounding:
        if self.dtype != "int8":
            return Rounding(self.dtype)
        peaks = backend.to_host(backend.xp.max(backend.xp.abs(rotated), axis=1))
        peaks = peaks[peaks > 0] if peaks.any() else np.ones(1)
        reach = min(peaks.max(), _FARTHEST_PEAK * np.quantile(peaks, 0.99, method="lower"))
        return Rounding(self.dtype, float(127 / reach))
