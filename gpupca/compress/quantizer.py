"""Rotated scores to codes and back: signs, uniform levels of 2, 4 or 8 bits, or floats."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray

BITS = {"binary": 1, "int2": 2, "int4": 4, "int8": 8, "float16": 16, "float32": 32}
USUAL_DTYPES = ("binary", "int8", "float16", "float32")  # Stores take these as they are.
# The uniform step with the least error on normal values, in standard deviations (Max 1960).
# On MiniLM, mpnet and e5-small-v2, steps 15% off changed recall by under 0.01.
_STEPS = {"int2": 0.996, "int4": 0.335}
# Rows are clipped at this many times their 99th percentile, or a huge one would round others to 0.
_CLIP = 4
_STORED = ("code_dtype", "code_scale", "code_offset", "code_zero", "metric", "normalize")


@dataclass(frozen=True)
class Quantizer:
    """Integer codes hold the levels `round((scores - offset) * scale)`, clipped."""

    dtype: str
    metric: str
    normalize: bool  # whether the scores have unit length
    scale: float = 1.0
    offset: HostArray | None = None  # (k,), for int2 and int4
    zero: HostArray | None = None  # (k,), the scores that stand in for a zero row's

    @property
    def is_asymmetric(self) -> bool:
        """Whether float queries search the decoded rows, and not codes the codes."""
        return self.dtype in _STEPS

    @property
    def distance(self) -> str:
        if self.dtype == "binary":
            return "hamming"
        if self.metric != "cosine" or self.is_asymmetric:
            return self.metric
        # Rounding changes the lengths of unit rows, which a dot product would take for closeness.
        return "euclidean" if self.dtype == "int8" and self.normalize else "dot"

    def fitted(self, backend: Backend, scores: Array, last_axis: HostArray) -> "Quantizer":
        """Return an integer quantizer with the range for these scores, (n, k).

        At the origin, a zero row would be nearer to a unit query than many true neighbours are.
        So it goes to the last principal axis, which is nearly orthogonal to every row.
        """
        xp, zero = backend.xp, last_axis if self.normalize else None
        absmax = HOST.asarray(xp.max(xp.abs(scores), axis=1), "float64")
        if not absmax.any():
            return self
        high = np.quantile(absmax[absmax > 0], 0.99, method="lower")
        limit = float(min(absmax.max(), _CLIP * high))
        if not self.is_asymmetric:
            return replace(self, scale=127 / limit, zero=zero)
        kept = backend.take_rows(scores, np.flatnonzero((absmax > 0) & (absmax <= limit))) / limit
        mean = xp.mean(kept, axis=0)
        step = _STEPS[self.dtype] * limit * (backend.number(xp.std(kept - mean)) or 1.0)
        offset = limit * HOST.asarray(mean, "float64") + step / 2  # Half lie on each side.
        return replace(self, scale=1 / step, offset=offset, zero=zero)

    def replace_zeros(self, backend: Backend, scores: Array) -> Array:
        if self.zero is None:
            return scores
        is_zero = (backend.row_squares(scores) == 0)[:, None]
        zero = _like(backend, self.zero, scores)
        return backend.xp.where(is_zero, zero, scores) if backend.xp.any(is_zero) else scores

    def levels(self, backend: Backend, scores: Array) -> Array:
        """Return the values that the codes hold, in the dtype of the scores. Bits are -1 and 1."""
        xp = backend.xp
        if self.dtype == "binary":
            return 2 * xp.astype(scores > 0, scores.dtype) - 1
        if self.dtype.startswith("float"):
            return xp.astype(xp.astype(scores, backend.dtype(self.dtype)), scores.dtype)
        if self.offset is not None:
            scores = scores - _like(backend, self.offset, scores)
        half = 2.0 ** (BITS[self.dtype] - 1)
        return xp.clip(xp.round(scores * self.scale), -half, half - 1)

    def dequantize(self, backend: Backend, levels: Array) -> Array:
        scores = levels / self.scale
        return scores if self.offset is None else scores + _like(backend, self.offset, scores)

    def encode(self, backend: Backend, scores: Array) -> Array:
        """Return the codes of (n, k) scores, as they are stored."""
        xp, (rows, size), bits = backend.xp, scores.shape, BITS[self.dtype]
        if self.dtype == "binary":
            return backend.packed_bits(scores > 0)
        if self.dtype.startswith("float"):
            codes = xp.astype(scores, backend.dtype(self.dtype), copy=False)
            if backend.non_finite(codes) is not None:
                raise ValueError(f"A score is too large for {self.dtype}. Scale the data down.")
            return codes
        if self.scale > float(xp.finfo(scores.dtype).max):
            raise ValueError(f"The scores are too small to scale to {self.dtype}. Scale up X.")
        if self.dtype == "int8":
            return xp.astype(self.levels(backend, scores), xp.int8)
        values = xp.astype(self.levels(backend, scores) + 2 ** (bits - 1), xp.uint8)
        values = xp.concat([values, backend.zeros((rows, -size % (8 // bits)), "uint8")], axis=1)
        # The first value takes the lowest bits.
        return sum(values[:, place :: 8 // bits] << (place * bits) for place in range(8 // bits))

    def decode(self, backend: Backend, codes: Array, size: int) -> Array:
        """Return the (n, size) scores that these codes stand for. The codes are given as floats."""
        xp, bits = backend.xp, BITS[self.dtype]
        low, high = (0.0, 255.0) if bits < 8 else (-128.0, 127.0)
        if bits <= 8 and not bool(xp.all(codes == xp.clip(xp.round(codes), low, high))):
            raise ValueError(
                f"{self.dtype} codes are whole numbers from {low:g} to {high:g}. Pass them as "
                "transform returns them. For the floats of project, use pca_."
            )
        if bits >= 8:
            return self.dequantize(backend, codes)
        shifts = np.arange(0, 8, bits)[:: -1 if self.dtype == "binary" else 1]
        values = xp.floor(codes[:, :, None] * _like(backend, 0.5**shifts, codes)) % 2**bits
        values = xp.reshape(values, (codes.shape[0], codes.shape[1] * len(shifts)))[:, :size]
        return self.dequantize(backend, 2 * values - 1 if bits == 1 else values - 2 ** (bits - 1))

    def stored(self) -> dict[str, Any]:
        values = {key: getattr(self, key.removeprefix("code_")) for key in _STORED}
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Quantizer":
        stored = {"normalize": stored["metric"] == "cosine"} | stored
        return cls(**{key.removeprefix("code_"): stored[key] for key in _STORED if key in stored})


def _like(backend: Backend, values: HostArray, array: Array) -> Array:
    return backend.asarray(values, backend.dtype_name(array))
