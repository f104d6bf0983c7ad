"""The comparison with float64 that a kernel must pass on a GPU before it is used there."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.backends.arithmetic import NOISE_DEVIATIONS, MatmulPrecision
from gpupca.backends.base import Array, HostArray
from gpupca.backends.checks import require_squares_within, require_within, self_test_columns
from gpupca.backends.weights import Weights
from gpupca.data.matrix import ArrayReader, Matrix
from gpupca.data.precision import PRECISIONS
from gpupca.moments.moments import Moments
from gpupca.passes.blocks import Affine, Passes

# Triton compiles other code where a size is a multiple of 16, so both kinds are tried. The ragged
# shape has several tiles each way. The long one shows a sum that stayed in the tensor cores, and
# takes a second turn of the outer loop, whose longest segment has 8,192 rows.
RAGGED, LONG = (301, 141), (8208, 48)
VECTORS = {RAGGED: 131, LONG: 16}


@dataclass(frozen=True)
class SelfTest:
    """One method of `Passes`, and all that decides which code Triton compiles for it."""

    job: str
    matmul: MatmulPrecision
    dtype: str
    is_shifted: bool
    is_weighted: bool
    has_factors: bool
    by_columns: bool
    ones: tuple[bool, bool, bool]  # one row, one column, one result a row

    @property
    def name(self) -> str:
        options = self.is_shifted, self.is_weighted, self.has_factors, self.by_columns
        words: tuple[str, ...] = "shifted ", "weighted ", "scaled ", "column-major "
        rows = "".join(word for word, applies in zip(words, options, strict=True) if applies)
        words = ", one row", ", one column", ", one result"
        ones = "".join(word for word, applies in zip(words, self.ones, strict=True) if applies)
        return f"The {self.job} kernel ({self.matmul.value}) for {rows}{self.dtype} rows{ones}"

    def run(self, passes: Passes) -> None:
        """Raise if a result differs from float64's by more than the passes' error bound."""
        for shape in (RAGGED, LONG):
            getattr(_Comparison(self, passes, shape), self.job)()


class _Comparison:
    """Each method makes the pass of the same name, and the same product in NumPy's float64."""

    def __init__(self, test: SelfTest, passes: Passes, shape: tuple[int, int]) -> None:
        self.test, self.passes, self.gpu = test, passes, passes.backend
        self.random = np.random.default_rng(1)
        self.count = 1 if test.ones[2] else VECTORS[shape]
        values = self_test_columns(*shape)
        values = values.T if test.job in ("gram", "transposed_product") else values
        self.values = values[: 1 if test.ones[0] else None, : 1 if test.ones[1] else None]
        length, width = self.values.shape
        self.shift = self._draw(width, -0.1, 0.1) if test.is_shifted else None
        self.factors = self._draw(width, 0.5, 2) if test.has_factors else None
        self.roots = self._draw(length, 0.5, 2) if test.is_weighted else np.ones(length)
        if test.is_weighted:
            self.roots[3::7], self.values[3:4] = 0, np.nan

    def _draw(self, size: int | tuple[int, int], low: float, high: float) -> HostArray:
        return self.random.uniform(low, high, size).astype(np.float32).astype(np.float64)

    @cached_property
    def rows(self) -> Matrix:
        gpu, test = self.gpu, self.test
        values = np.ascontiguousarray(self.values.T if test.by_columns else self.values)
        array = gpu.asarray(values, test.dtype)
        reader = ArrayReader(array.T if test.by_columns else array, gpu)
        weights = Weights(gpu.asarray(self.roots**2), gpu) if test.is_weighted else None
        return Matrix(reader, self.values.shape, gpu, gpu, PRECISIONS[test.dtype], gpu, weights)

    @cached_property
    def exact(self) -> HostArray:
        """The matrix Y of the passes' formulas."""
        values = self._host(self.rows.reader.whole) - (0 if self.shift is None else self.shift)
        values = np.where(self.roots[:, None] > 0, values * self.roots[:, None], 0)
        return values if self.factors is None else values * self.factors

    def _host(self, array: Array) -> HostArray:
        return self.gpu.to_host(array).astype(np.float64)

    def _require_product(
        self, found: Array, left: HostArray, right: HostArray, bound: float
    ) -> None:
        lengths = np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=0))
        allowed = bound * self.passes.bound.unit * lengths
        require_within(self._host(found), left @ right, allowed)

    def _require_sums(self, found: Array) -> None:
        self._require_product(found, self.roots[None], self.exact, self.passes.bound.score_factor)

    def _require_squares(self, found: Moments, columns: HostArray) -> None:
        # The noise that the kernel reports widens the tolerance, so it is checked first.
        stated, most = found.on_host.noise, np.abs(columns).max(axis=0) * 2.0**-11
        require_within(stated, 0 * most, 1.001 * most)
        expected, bound = columns.T @ columns, self.passes.bound
        require_squares_within(
            self._host(found.products), expected, bound, NOISE_DEVIATIONS * stated
        )

    def moments(self) -> None:
        found = self.passes.moments(self.rows, self.shift, np.abs(self.exact).max(axis=0))
        self._require_squares(found, self.exact)
        self._require_sums(found.sums)

    def gram(self) -> None:
        found = self.passes.gram(self.rows, self.shift, self.factors, np.abs(self.exact).max())
        self._require_squares(found, self.exact.T)

    def column_moments(self) -> None:
        found, bound = self.passes.moments(self.rows, self.shift, diagonal=True), self.passes.bound
        squares = (self.exact**2).sum(axis=0)
        require_within(
            self._host(found.products), squares, bound.trace_factor * bound.unit * squares
        )
        self._require_sums(found.sums)

    def row_norms(self) -> None:
        lengths, bound = np.linalg.norm(self.exact, axis=1), self.passes.bound
        found = self._host(self.passes.row_norms(self.rows, self.shift))
        require_within(found, lengths, bound.score_factor * bound.unit * lengths)

    def transposed_product(self) -> None:
        left = self_test_columns(len(self.exact), self.count)
        found = self.passes.transposed_product(self.rows, self.shift, self.factors, left)
        self._require_product(found, self.exact.T, left, self.passes.bound.value_factor)

    def scatter_product(self) -> None:
        vectors = self_test_columns(self.exact.shape[1], self.count)
        offsets = self._draw(self.count, -1, 1)
        images, sums = self.passes.scatter_product(
            self.rows, self.shift, self.factors, vectors, offsets
        )
        scores = self.exact @ vectors - np.outer(self.roots, offsets)
        self._require_product(images, self.exact.T, scores, self.passes.bound.value_factor)
        self._require_product(sums, self.roots[None], scores, self.passes.bound.value_factor)

    def project(self) -> None:
        width = self.exact.shape[1]
        linear, bias = self_test_columns(width, self.count).T, self._draw(self.count, -0.1, 0.1)
        zeros, shift = np.zeros(width), np.zeros(width) if self.shift is None else self.shift
        prepared = self.passes.prepare(Affine(np.ascontiguousarray(linear), shift, zeros, bias))
        found, error = self.passes.project(self.rows, prepared, False, "float32")
        expected, bound = self.exact @ linear.T + bias, self.passes.bound
        longest = np.linalg.norm(self.exact, axis=1).max()
        allowed = bound.score_factor * bound.unit * longest * prepared.gain
        require_within(self._host(found), expected, allowed)
        require_within(error * np.abs(expected).max(), allowed, 1e-3 * allowed)
