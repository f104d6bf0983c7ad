"""The passes over the data, as loops over blocks. A device may replace them with kernels.

In the formulas, Y is the n x p matrix of the rows, less a shift, each times the square root of
its weight, and each column times its factor where there are factors.
"""

from collections.abc import Callable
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
from gpupca.backends.base import Array, Backend, HostArray, even_spans
from gpupca.backends.results import assemble, unit_rows, without_junk
from gpupca.backends.rows import Rows

# Smaller values have no float32 square, so lengths are known only to within this.
LEAST_LENGTH = 2.0**-63
# Equal terms bias a float32 sum in proportion to their number, so a score sums this many at once.
SCORE_COLUMNS = 2048
BLOCK_LAUNCHES = 8  # array operations, about, that a loop spends on a block
_BOUNDS = {Products.STORED: TENSOR_CORE_BOUND, Products.DOUBLE: FLOAT64_BOUND}


class PassRefused(Exception):
    """These passes cannot be trusted on this device, so the caller must take the next ones."""


@dataclass(frozen=True)
class Stated:
    """What a pass says of the rounding of the square matrix that it made, column by column."""

    bound: ErrorBound
    sizes: Array  # the sums of squares to which the rounding is in proportion
    noise: Array  # the largest standard deviation with which an entry was rounded at random


@dataclass(frozen=True)
class Squares:
    """A product in float64 on the backend's `f64`: a symmetric matrix, or its diagonal."""

    matrix: Array
    stated: Stated
    sums: Array | None = None


@dataclass(frozen=True)
class PreparedMap:
    """The map `(x - shift) @ linear + bias`, on a device and in the form that its passes take."""

    shift: Array | None
    linear: Any
    bias: Array
    width: int  # of the results
    gain: float  # the length of the longest column of `linear`
    is_zero: bool


class Passes:
    """The passes of one backend in one arithmetic. Vectors may come from any backend."""

    def __init__(self, backend: Backend, products: Products) -> None:
        self.backend, self.products = backend, products
        self.engine = backend.engine(products)
        self.bound = _BOUNDS.get(products, FLOAT32_BOUND)

    def seconds(self, rows: Rows, multiply_adds: float) -> float:
        """The price of a pass that spends this many multiply-adds on each entry."""
        costs = self.engine.costs
        of_entry = multiply_adds * costs.multiply_add(self.products)
        of_entry += self.bytes_moved(rows) * costs.byte + rows.is_sent * 4 * costs.sent_byte
        return rows.rows * rows.width * of_entry + costs.overhead(self.launches(rows), 0)

    def launches(self, rows: Rows) -> int:
        length, width = sorted((rows.rows, rows.width), reverse=True)
        return BLOCK_LAUNCHES * -(-length // self.engine.block_rows(length, width, width))

    def bytes_moved(self, rows: Rows) -> float:
        """For each entry: it is read, and unless it is multiplied as stored, copied."""
        if self.products is Products.STORED:
            return 4
        return 4 + self.engine.copy_traffic * (8 if self.products is Products.DOUBLE else 4)

    def _vector(self, values: Array | None) -> Array | None:
        return None if values is None else self.engine.put(values, self.products.dtype)

    def _with_statement(self, matrix: Array, sums: Array | None = None) -> Squares:
        xp = self.backend.f64.xp
        diagonal = matrix if matrix.ndim == 1 else xp.linalg.diagonal(matrix)
        return Squares(matrix, Stated(self.bound, diagonal, xp.zeros_like(diagonal)), sums)

    def _joined(self, piece: Callable[[slice], Array], spans: list[slice]) -> Array:
        """The pieces of all the spans, in order. Each worker's share is a run of them."""
        shares = self.engine.share_out(lambda share: [piece(span) for span in share], spans, 0)
        return self.engine.xp.concat([each for share in shares for each in share])

    # Moments

    def moments(self, rows: Rows, shift: Array | None, reach: Array | None = None) -> Squares:
        """`Y.T @ Y`, and the weighted sums of the shifted rows.

        `reach` is about the largest magnitude in each column of Y. Only float16 needs it.
        """
        return self._sums_and_squares(rows, shift, diagonal=False)

    def column_moments(self, rows: Rows, shift: Array | None) -> Squares:
        """The same sums, and only the diagonal of `Y.T @ Y`."""
        return self._sums_and_squares(rows, shift, diagonal=True)

    def _sums_and_squares(self, rows: Rows, shift: Array | None, diagonal: bool) -> Squares:
        engine, products, shift = self.engine, self.products, self._vector(shift)
        square = engine.column_squares if diagonal else engine.symmetric_product

        def terms(span: slice) -> list[Array]:
            block, roots = rows.block(span, products, shift), rows.root_weights(span, products)
            if roots is not None:
                block, roots = engine.weighted(block, roots)
            return [engine.column_sums(block, roots), square(block)]

        result_rows = 1 if diagonal else rows.width
        sums, squares = rows.total(terms, products, result_rows, unchanged=shift is None)
        return self._with_statement(squares, sums)

    def gram(self, rows: Rows, shift: Array | None, factors: Array | None, reach: float) -> Squares:
        """`Y @ Y.T`, where no entry of Y is larger than `reach`."""
        shift, factors = self._vector(shift), self._vector(factors)

        def terms(span: slice) -> list[Array]:
            return [self.engine.symmetric_product(self.columns(rows, span, shift, factors).T)]

        return self._with_statement(*rows.total(terms, self.products, rows.rows, transposed=True))

    def columns(self, rows: Rows, span: slice, shift: Array | None, factors: Array | None) -> Array:
        """These whole columns of Y, for a shift and factors that are on the engine already."""
        shift = None if shift is None else shift[span]
        block = rows.weighted_block(slice(0, rows.rows), self.products, shift, span)
        return block if factors is None else self.engine.scale(block, factors[span])

    def row_lengths(self, rows: Rows, shift: Array | None) -> Array:
        """The length of each shifted row, without its weight."""
        engine, shift = self.engine, self._vector(shift)
        spans = engine.spans(rows.rows, rows.width)
        return self._joined(lambda s: engine.row_norms(rows.block(s, self.products, shift)), spans)

    # Products with a few vectors

    def transposed_product(
        self, rows: Rows, shift: Array | None, factors: Array | None, left: Array
    ) -> Array:
        """`Y.T @ left`, p x k in the dtype of the products."""
        shift, factors, left = map(self._vector, (shift, factors, left))
        spans = self.engine.spans(rows.width, rows.rows, 64)
        return self._joined(lambda span: self.columns(rows, span, shift, factors).T @ left, spans)

    def scatter_product(
        self, rows: Rows, shift: Array | None, factors: Array | None, vectors: Array, offsets: Array
    ) -> tuple[Array, Array]:
        """`Y.T @ Z` and `roots @ Z` in float64, where `Z = Y @ vectors - outer(roots, offsets)`.

        The offsets take out of the scores what the shift left of the mean.
        """
        engine, products, f64 = self.engine, self.products, self.backend.f64
        if factors is not None:
            factors = f64.put(factors)[:, None]
            vectors = f64.put(vectors) * factors
        shift, sent, offsets = map(self._vector, (shift, vectors, offsets))

        def terms(span: slice) -> list[Array]:
            block = rows.weighted_block(span, products, shift)
            roots = rows.root_weights(span, products)
            scores = engine.product(block, sent) - (offsets if roots is None else roots * offsets)
            sums = engine.xp.sum(scores if roots is None else roots * scores, axis=0)
            return [engine.transposed_product(block, scores), sums]

        images, sums = rows.total(terms, products, vectors.shape[1])
        return (images if factors is None else images * factors), sums

    # Projection

    def prepare(self, shift: HostArray, linear: HostArray, bias: HostArray) -> PreparedMap:
        """Send `(x - shift) @ linear.T + bias` to the device, where it may be kept."""
        gain = float(np.sqrt(np.einsum("ij,ij->i", linear, linear).max(initial=0)))
        return PreparedMap(
            shift=self._vector(shift) if shift.any() else None,
            linear=self._prepared_linear(linear),
            bias=self._vector(bias),
            width=len(linear),
            gain=max(gain, LEAST_LENGTH),
            is_zero=not linear.any(),
        )

    def _prepared_linear(self, linear: HostArray) -> Any:
        return self.engine.put(linear, self.products.dtype).T

    def project(
        self, rows: Rows, prepared: PreparedMap, normalize: bool, dtype: str
    ) -> tuple[Array, float]:
        """The mapped rows, where the rows are stored, and their error over the largest of them.

        The error is not finite if a result is not. It is 0 for float64 products.
        """
        xp, is_narrow = self.engine.xp, self.products is not Products.DOUBLE

        def mapped(span: slice) -> tuple[Array, Array | None]:
            scores, lengths = self._scores(rows, span, prepared)
            scores, is_junk = without_junk(rows, span, scores, self.products, dtype)
            if normalize and prepared.width:
                scores, norms = unit_rows(xp, scores)
                lengths = lengths / norms if is_narrow else None
            if is_junk is not None and is_narrow:
                lengths = xp.where(is_junk, 0.0, lengths)
            return scores, lengths

        spans = self._projection_spans(rows, prepared.width)
        with self.backend.sharing(spans, 0):
            result, reach = assemble(rows, mapped, spans, prepared.width, self.engine, dtype)
        return result, self._score_error(prepared, reach)

    def _score_error(self, prepared: PreparedMap, reach: float) -> float:
        """`reach` is the longest row's length over the largest score."""
        return reach and self.bound.of_scores * self.bound.unit * prepared.gain * reach

    def _projection_spans(self, rows: Rows, width: int) -> list[slice]:
        return self.engine.result_spans(rows.rows, max(rows.width, width))

    def _scores(self, rows: Rows, span: slice, prepared: PreparedMap) -> tuple[Array, Any]:
        """The map of these rows, and under narrow products the lengths of the shifted rows."""
        engine, linear = self.engine, prepared.linear
        block = rows.block(span, self.products, prepared.shift)
        if self.products is Products.DOUBLE or rows.width <= SCORE_COLUMNS:
            scores = engine.product(block, linear)
        else:
            parts = even_spans(rows.width, -(-rows.width // SCORE_COLUMNS))
            scores = sum(engine.to_f64(block[:, part] @ linear[part, :]) for part in parts)
        scores += prepared.bias
        if self.products is Products.DOUBLE:
            return scores, None
        return scores, engine.row_norms(block) + LEAST_LENGTH
