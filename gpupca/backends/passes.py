"""The passes over the data, as loops over blocks. A device may replace them with kernels.

In the formulas, Y is the n x p matrix of the rows, less a shift, each times the square root of
its weight, and each column times its factor where there are factors.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends.arithmetic import (
    FLOAT32_BOUND,
    FLOAT64_BOUND,
    TENSOR_CORE_BOUND,
    ErrorBound,
    Products,
)
from gpupca.backends.base import THIN, Array, Backend, HostArray, even_spans
from gpupca.backends.norms import unit_vectors
from gpupca.backends.results import assemble, without_junk
from gpupca.backends.rows import ALL, Rows
from gpupca.backends.totals import Total

# Smaller values have no float32 square, so lengths are known only to within this.
LEAST_LENGTH = 2.0**-63
# Equal terms bias a float32 sum in proportion to their number, so this limit on them was chosen.
SCORE_COLUMNS = 2048
BLOCK_LAUNCHES = 8  # A loop spends about this many array operations on a block.
_BOUNDS = {Products.STORED: TENSOR_CORE_BOUND, Products.DOUBLE: FLOAT64_BOUND}


class PassRefused(Exception):
    """These passes cannot be trusted on this device, so the caller must take the next ones."""


@dataclass(frozen=True)
class Stated:
    """What a pass states about the rounding of each column of its square matrix."""

    bound: ErrorBound
    sizes: Array  # The rounding is in proportion to these sums of squares.
    noise: Array  # No entry was rounded at random with a larger standard deviation than this.


@dataclass(frozen=True)
class Squares:
    """A product in float64 on the backend's `f64`: a symmetric matrix, or its diagonal."""

    matrix: Array
    stated: Stated
    sums: Array = None


@dataclass(frozen=True)
class PreparedMap:
    """The map `(x - shift) @ linear + bias`, on a device and in the form that its passes take."""

    shift: Array | None
    linear: Any
    bias: Array
    width: int  # The results have this many columns.
    gain: float  # No column of `linear` is longer than this.
    is_zero: bool


class Passes:
    """The passes of one backend in one arithmetic. Vectors may come from any backend."""

    library = "cuBLAS"  # On an NVIDIA GPU, `explain()` names the library that multiplied.

    def __init__(self, backend: Backend, products: Products) -> None:
        self.backend, self.products = backend.for_products(products), products
        self.bound = _BOUNDS.get(products, FLOAT32_BOUND)
        self.arithmetic = products.value  # `explain()` gives this name to the symmetric products.

    def seconds(self, rows: Rows, multiply_adds: float) -> float:
        """Return the price of a pass that spends this many multiply-adds on each entry."""
        costs = self.backend.costs
        of_entry = multiply_adds * costs.multiply_add(self.products)
        of_entry += self.bytes_moved(rows) * costs.byte + rows.is_sent * 4 * costs.sent_byte
        return rows.rows * rows.width * of_entry + costs.overhead(self.launches(rows), 0)

    def square_seconds(self, rows: Rows) -> float:
        """Return the price of the smaller of `Y.T @ Y` and `Y @ Y.T`."""
        return self.seconds(rows, min(rows.rows, rows.width) / 2)

    def launches(self, rows: Rows) -> int:
        length, width = sorted((rows.rows, rows.width), reverse=True)
        return BLOCK_LAUNCHES * -(-length // self.backend.block_rows(length, width, width))

    def bytes_moved(self, rows: Rows) -> float:
        """Return the bytes moved for each entry, which is read and usually copied too."""
        if self.products is Products.STORED:
            return 4
        return 4 + self.backend.copy_traffic * (8 if self.products is Products.DOUBLE else 4)

    def shift_for(self, mean: HostArray, deviation: HostArray) -> HostArray:
        """Return how much of this mean to subtract from the blocks themselves."""
        return mean

    def sharing(self, rows: Rows, result_rows: int, transposed: bool = False) -> Any:
        """Return a context to hold over a task whose main work is a pass with such a result."""
        return self.backend.sharing(*self._layout(rows, result_rows, transposed))

    def vector(self, values: Array | None) -> Any:
        """Return values from any backend, ready for arithmetic with the blocks."""
        return None if values is None else self.backend.put(values, self.products.dtype)

    def _spans(self, rows: Rows, length: int, width: int, result_rows: int) -> list[slice]:
        if rows.is_one_block:
            return [slice(0, length)]
        return self.backend.spans(length, width, result_rows)

    def _layout(
        self, rows: Rows, result_rows: int, transposed: bool = False
    ) -> tuple[list[slice], int]:
        """Return the spans of the rows or of the columns, and the bytes that a worker may need."""
        length, width = (rows.width, rows.rows) if transposed else (rows.rows, rows.width)
        longest = min(length, self.backend.block_rows(length, width, result_rows))
        workspace = 8 * width * (longest + 2 * result_rows)
        return self._spans(rows, length, width, result_rows), workspace

    # Sparse data replaces these four steps, and `_spans`.

    def _read(self, rows: Rows, span: slice, shift: Array | None, columns: slice = ALL) -> Array:
        return rows.block(span, self.products, shift, columns)

    def _scaled(self, block: Array, factors: Array) -> Array:
        return self.backend.scale(block, factors)

    def _block_moments(
        self, rows: Rows, span: slice, shift: Array | None, diagonal: bool
    ) -> list[Array]:
        backend, block = self.backend, self._read(rows, span, shift)
        roots = rows.root_weights(span, self.products)
        if roots is not None:
            block, roots = backend.weighted(block, roots)
        square = backend.column_squares if diagonal else backend.symmetric_product
        return [backend.column_sums(block, roots), square(block)]

    def _symmetric_product(self, block: Array) -> Array:
        return self.backend.symmetric_product(block)

    def _with_statement(self, matrix: Array, sums: Array | None = None) -> Squares:
        xp = self.backend.f64.xp
        diagonal = matrix if matrix.ndim == 1 else xp.linalg.diagonal(matrix)
        return Squares(matrix, Stated(self.bound, diagonal, xp.zeros_like(diagonal)), sums)

    # Moments

    def moments(
        self, rows: Rows, shift: Array | None, reach: Array | None = None, diagonal: bool = False
    ) -> Squares:
        """Return `Y.T @ Y`, (p, p), or only its diagonal, and the weighted sums of shifted rows.

        `reach` is about the largest magnitude in each column of Y. Only float16 needs it.
        """
        backend, shift = self.backend, self.vector(shift)
        spans, workspace = self._layout(rows, 1 if diagonal else rows.width)
        if not diagonal and shift is None and rows.width > 4 * THIN and self._reads_views(rows):
            spans = backend.longer(spans)

        def add_up(share: Iterable[slice]) -> Total:
            total = Total(backend)
            for span in share:
                total.add(self._block_moments(rows, span, shift, diagonal))
            return total

        sums, squares = Total.result(*backend.share_out(add_up, spans, workspace))
        return self._with_statement(squares, sums)

    def _reads_views(self, rows: Rows) -> bool:
        """Tell whether an unshifted block of these rows can be multiplied without a copy."""
        whole = rows.reader.whole
        is_here = whole is not None and rows.storage is self.backend
        is_plain = rows.weights is None and rows.reader.dtype == self.products.dtype
        return is_here and is_plain and self.backend.is_contiguous(whole)

    def gram(self, rows: Rows, shift: Array | None, factors: Array | None, reach: float) -> Squares:
        """Return `Y @ Y.T`, (n, n). No entry of Y may be larger than `reach`."""
        shift, factors = self.vector(shift), self.vector(factors)

        def add_up(share: Iterable[slice]) -> Total:
            total = Total(self.backend)
            for span in share:
                total.add([self._symmetric_product(self._columns(rows, span, shift, factors).T)])
            return total

        totals = self.backend.share_out(add_up, *self._layout(rows, rows.rows, transposed=True))
        return self._with_statement(*Total.result(*totals))

    def _columns(
        self, rows: Rows, span: slice, shift: Array | None, factors: Array | None
    ) -> Array:
        """Return these whole columns of Y."""
        every = slice(0, rows.rows)
        block = self._read(rows, every, None if shift is None else shift[span], span)
        if (roots := rows.root_weights(every, self.products)) is not None:
            block = self._scaled(block, roots)
        return block if factors is None else self._scaled(block, factors[span])

    def row_lengths(self, rows: Rows, shift: Array | None) -> Array:
        """Return the length of each shifted row, without its weight."""
        backend, shift = self.backend, self.vector(shift)
        spans = backend.spans(rows.rows, rows.width)
        return backend.joined(
            lambda s: backend.row_norms(rows.block(s, self.products, shift)), spans
        )

    # Products with a few vectors

    def transposed_product(
        self, rows: Rows, shift: Array | None, factors: Array | None, left: Array
    ) -> Array:
        """Return `Y.T @ left`, (p, k), in the dtype of the products."""
        shift, factors, left = map(self.vector, (shift, factors, left))
        spans = self._spans(rows, rows.width, rows.rows, 2 * THIN)
        return self.backend.joined(
            lambda span: self._columns(rows, span, shift, factors).T @ left, spans
        )

    def scatter_product(
        self, rows: Rows, shift: Array | None, factors: Array | None, vectors: Array, offsets: Array
    ) -> tuple[Array, Array]:
        """Return `Y.T @ Z`, (p, k), and `roots @ Z`, (k,), in float64.

        Z is `Y @ vectors - outer(roots, offsets)`. The offsets remove from the scores the part of
        the mean that the shift left in.
        """
        if factors is not None:
            factors = self.backend.f64.put(factors)[:, None]
            vectors = self.backend.f64.put(vectors) * factors
        images, sums = self.score_products(rows, shift, vectors, offsets)
        return (images if factors is None else images * factors), sums

    def score_products(
        self, rows: Rows, shift: Array | None, vectors: Array, offsets: Array, squares: bool = False
    ) -> list[Array]:
        """Return `scatter_product` without factors, and then `Z.T @ Z` if `squares` is true."""
        backend = self.backend
        shift, vectors, offsets = map(self.vector, (shift, vectors, offsets))

        def add_up(share: Iterable[slice]) -> Total:
            total = Total(backend)
            for span in share:
                block, roots = self._read(rows, span, shift), rows.root_weights(span, self.products)
                block = block if roots is None else self._scaled(block, roots)
                centre = offsets if roots is None else roots * offsets
                scores = backend.product(block, vectors) - centre
                sums = backend.xp.sum(scores if roots is None else roots * scores, axis=0)
                terms = [backend.transposed_product(block, scores), sums]
                total.add([*terms, scores.T @ scores] if squares else terms)
                del block, centre, scores, terms  # Free them before the next block is read.
            return total

        return Total.result(*backend.share_out(add_up, *self._layout(rows, vectors.shape[1])))

    # Projection

    def prepare(self, shift: HostArray, linear: HostArray, bias: HostArray) -> PreparedMap:
        """Send `(x - shift) @ linear.T + bias` to the device, where it may be kept."""
        gain = float(np.sqrt(np.einsum("ij,ij->i", linear, linear).max(initial=0)))
        return PreparedMap(
            shift=self.vector(shift) if shift.any() else None,
            linear=self._prepared_linear(linear),
            bias=self.vector(bias),
            width=len(linear),
            gain=max(gain, LEAST_LENGTH),
            is_zero=not linear.any(),
        )

    def _prepared_linear(self, linear: HostArray) -> Any:
        return self.backend.put(np.ascontiguousarray(linear.T), self.products.dtype)

    def project(
        self, rows: Rows, prepared: PreparedMap, normalize: bool, dtype: str
    ) -> tuple[Array, float]:
        """Return the mapped rows on `rows.storage`, and their error as a share of the largest.

        The error is not finite if a result is not. It is 0 for float64 products.
        """
        xp, is_narrow = self.backend.xp, self.products is not Products.DOUBLE

        def mapped(span: slice) -> tuple[Array, Array | None]:
            scores, lengths = self._scores(rows, span, prepared)
            scores, is_junk = without_junk(rows, span, scores, self.products, dtype)
            if normalize and prepared.width:
                scores, norms = unit_vectors(xp, scores, 1)
                lengths = lengths / xp.where(norms > 0, norms, 1.0) if is_narrow else None
            if is_junk is not None and is_narrow:
                lengths = xp.where(is_junk, 0.0, lengths)
            return scores, lengths

        spans = self._projection_spans(rows, prepared.width)
        with self.backend.sharing(spans, 0):
            result, reach = assemble(rows, mapped, spans, prepared.width, self.backend, dtype)
        return result, self._score_error(prepared, reach)

    def _score_error(self, prepared: PreparedMap, reach: float) -> float:
        """Return the relative error, where `reach` is the longest row over the largest score."""
        return reach and self.bound.of_scores * self.bound.unit * prepared.gain * reach

    def _projection_spans(self, rows: Rows, width: int) -> list[slice]:
        return self.backend.result_spans(rows.rows, max(rows.width, width))

    def _scores(self, rows: Rows, span: slice, prepared: PreparedMap) -> tuple[Array, Any]:
        """Return the mapped rows and, under narrow products, the lengths of the shifted rows."""
        backend, linear = self.backend, prepared.linear
        block = self._read(rows, span, prepared.shift)
        if self.products is Products.DOUBLE or rows.width <= SCORE_COLUMNS:
            scores = backend.product(block, linear)
        else:
            parts = even_spans(rows.width, -(-rows.width // SCORE_COLUMNS))
            scores = sum(backend.to_f64(block[:, part] @ linear[part, :]) for part in parts)
        scores += prepared.bias
        if self.products is Products.DOUBLE:
            return scores, None
        return scores, backend.row_norms(block) + LEAST_LENGTH
