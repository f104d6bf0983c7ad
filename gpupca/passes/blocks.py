"""The passes over the data, as loops over row blocks.

In the formulas, Y is the n x p matrix of the rows, less a shift, each row times the square root of
its weight, and each column times its factor where there are factors.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray, MatmulPrecision
from gpupca.backends.arithmetic import FLOAT32_BOUND, FLOAT64_BOUND, TENSOR_CORE_BOUND
from gpupca.backends.base import THIN, concat_blocks, even_slices, unit_vectors
from gpupca.backends.host import serial_blas
from gpupca.data.matrix import ALL, Matrix
from gpupca.moments.moments import ColumnStats, Moments

WHITE_ABSMAX = 5.5  # about the largest of many standard normal scores
LEAST_LENGTH = 2.0**-63  # Smaller values have no float32 square, so norms err by this much.
SCORE_COLUMNS = 2048  # the longest float32 sum in a score: equal terms bias a longer one
BLOCK_LAUNCHES = 8  # array operations for each block
# A centre within this many deviations of zero goes into the bias, which saves a copy of the rows
# and at most doubles their norms. A map of larger `condition` cannot afford that.
SMALL_CENTRE, MILD_CONDITION = 2, 4
_BOUNDS = {MatmulPrecision.STORED: TENSOR_CORE_BOUND, MatmulPrecision.FLOAT64: FLOAT64_BOUND}


@dataclass(frozen=True, eq=False)
class Affine:
    """The map `(x - centre) @ linear.T + bias`, in host float64.

    `Passes.prepare` returns a copy whose arrays are on a device, in the form that its passes take.
    """

    linear: Any  # (k, p), or in a prepared copy (p, k)
    centre: Any
    deviation: HostArray  # expected of each column of x
    bias: Any = 0.0
    # For a whitening map, the expected `max norm(x) * gain / max abs(score)`, to which the relative
    # error of a float32 product is proportional. Otherwise 0.
    condition: float = 0.0
    # Only a prepared copy has these: k, and the largest norm of a row of `linear`.
    size: int = 0
    gain: float = 0.0

    @classmethod
    def about(cls, columns: ColumnStats, linear: HostArray, longest_row: float = 0.0) -> "Affine":
        """Return the map that subtracts the centre of these columns and applies `linear`.

        `longest_row` is given for a map that whitens.
        """
        rest = columns.centre_rest
        bias = -linear @ rest if rest.any() else 0.0
        gain = longest_row and float(HOST.row_squares(linear).max(initial=0)) ** 0.5
        return cls(
            linear, columns.centre, columns.deviation, bias, longest_row * gain / WHITE_ABSMAX
        )

    @classmethod
    def to_rows(cls, linear: HostArray, centre: HostArray) -> "Affine":
        """Return the map from scores back to rows about this centre."""
        zeros = np.zeros(linear.shape[1])
        return cls(linear, zeros, zeros, centre)


class Passes:
    """The passes of one backend in one precision. Vectors may come from any backend."""

    def __init__(self, backend: Backend, matmul: MatmulPrecision) -> None:
        self.backend, self.matmul = backend.for_matmul(matmul), matmul
        self.bound = _BOUNDS.get(matmul, FLOAT32_BOUND)
        self.arithmetic = matmul.value  # `explain()`'s name for the symmetric products
        self.library = "cuBLAS" if backend.is_gpu else ""  # and for what makes them

    def vector(self, values: Array | None) -> Any:
        """Return values from any backend on this one, in the dtype of the blocks."""
        return None if values is None else self.backend.asarray(values, self.matmul.dtype)

    def shift_for(self, mean: HostArray, deviation: HostArray) -> HostArray:
        """Return how much of this mean to subtract from the blocks themselves."""
        return mean

    # Moments

    def moments(
        self,
        matrix: Matrix,
        shift: Array | None,
        absmax: Array | None = None,
        diagonal: bool = False,
    ) -> Moments:
        """Return the weighted sums of the shifted rows, and `Y.T @ Y`, (p, p), or its diagonal.

        `absmax` estimates the largest magnitude in each column of Y. Only float16 needs it.
        """
        offset = self.vector(shift)
        are_views = shift is None and matrix.width > 4 * THIN and self._reads_views(matrix)
        sums, squares = self._sum_blocks(
            lambda rows: self._block_moments(matrix, rows, offset, diagonal),
            *self._blocks(matrix, 1 if diagonal else matrix.width, are_views and not diagonal),
        )
        return self._as_moments(matrix, shift, sums, squares)

    def gram(
        self, matrix: Matrix, shift: Array | None, factors: Array | None, absmax: float
    ) -> Moments:
        """Return `Y @ Y.T`, (n, n), as the moments of Y.T. `absmax` bounds the entries of Y."""
        shift, factors = self.vector(shift), self.vector(factors)
        (squares,) = self._sum_blocks(
            lambda part: [self._symmetric_product(self._columns(matrix, part, shift, factors).T)],
            *self._blocks(matrix, matrix.rows, transposed=True),
        )
        return self._as_moments(matrix, None, None, squares)

    def row_norms(self, matrix: Matrix, shift: Array | None) -> Array:
        """Return the norm of each shifted row, without its weight."""
        backend, shift = self.backend, self.vector(shift)
        blocks = backend.row_blocks(matrix.rows, matrix.width)
        return concat_blocks(
            backend,
            lambda rows: backend.row_norms(matrix.block(rows, self.matmul, shift)),
            blocks,
        )

    def _as_moments(
        self, matrix: Matrix, shift: Array | None, sums: Array | None, squares: Array
    ) -> Moments:
        """Wrap a pass's results. Without `sums`, they are a Gram matrix, summed over columns."""
        f64, count = self.backend.f64, matrix.width if sums is None else matrix.count
        sums = f64.zeros(squares.shape[:1]) if sums is None else sums
        shift = f64.zeros(squares.shape[:1]) if shift is None else f64.asarray(shift)
        totals = matrix.precision, matrix.weight, count
        made = self.arithmetic, self.library, self.bound
        return Moments(f64, *totals, shift, sums, squares, *made)

    # Products with a few vectors

    def transposed_product(
        self, matrix: Matrix, shift: Array | None, factors: Array | None, left: Array
    ) -> Array:
        """Return `Y.T @ left`, (p, k), in the dtype of the products."""
        shift, factors, left = map(self.vector, (shift, factors, left))
        blocks, _ = self._blocks(matrix, 2 * THIN, transposed=True)
        return concat_blocks(
            self.backend, lambda part: self._columns(matrix, part, shift, factors).T @ left, blocks
        )

    def scatter_product(
        self,
        matrix: Matrix,
        shift: Array | None,
        factors: Array | None,
        vectors: Array,
        offsets: Array,
        squares: bool = False,
    ) -> list[Array]:
        """Return `Y.T @ Z`, (p, k), `roots @ Z`, (k,), and with `squares` `Z.T @ Z`, in float64.

        Z is `Y @ vectors - outer(roots, offsets)`, where `roots` are the roots of the weights. The
        offsets remove from the scores the part of the mean that the shift left in.
        """
        backend = self.backend
        if factors is not None:
            factors = backend.f64.asarray(factors)[:, None]
            vectors = backend.f64.asarray(vectors) * factors
        shift, vectors, offsets = map(self.vector, (shift, vectors, offsets))

        def of_block(rows: slice) -> list[Array]:
            block, roots = self._read(matrix, rows, shift), matrix.root_weights(rows, self.matmul)
            block = block if roots is None else self._scaled(block, roots)
            scores = backend.product(block, vectors)
            scores -= offsets if roots is None else roots * offsets
            terms = [self._back_product(block, scores), backend.column_sums(scores, roots)]
            return [*terms, scores.T @ scores] if squares else terms

        images, *others = self._sum_blocks(of_block, *self._blocks(matrix, vectors.shape[1]))
        return [images if factors is None else images * factors, *others]

    # Projection

    def prepare(self, affine: Affine) -> Affine:
        """Return the map on this device, as `(x - centre) @ linear + bias`, where None means 0."""
        shift = self.shift_for(affine.centre, affine.deviation).astype(self.matmul.dtype)
        is_small = np.linalg.norm(shift) <= SMALL_CENTRE * np.linalg.norm(affine.deviation)
        is_small &= affine.condition < MILD_CONDITION
        if is_small and self.matmul.is_low:
            shift = np.zeros_like(shift)
        linear = affine.linear
        bias = linear @ (shift - affine.centre) + affine.bias
        gain = float(np.sqrt(np.einsum("ij,ij->i", linear, linear).max(initial=0)))
        return replace(
            affine,
            linear=self._prepared_linear(linear),
            centre=self.vector(shift) if shift.any() else None,
            bias=self.vector(bias) if bias.any() else None,
            size=len(linear),
            gain=max(gain, LEAST_LENGTH) if linear.any() else 0.0,
        )

    def _prepared_linear(self, linear: HostArray) -> Any:
        return self.backend.asarray(np.ascontiguousarray(linear.T), self.matmul.dtype)

    def project(
        self, matrix: Matrix, prepared: Affine, normalize: bool, dtype: str
    ) -> tuple[Array, float]:
        """Return the mapped rows on `matrix.storage`, and a bound on their relative error.

        The bound is relative to the largest result. It is 0 for float64 products, and it is not
        finite if a result is not.
        """
        xp, is_low = self.backend.xp, self.matmul.is_low

        def mapped(rows: slice) -> tuple[Array, Array | None]:
            scores, norms = self._scores(matrix, rows, prepared)
            scores, is_ignored = zero_ignored(matrix, rows, scores, self.matmul, dtype)
            if normalize and prepared.size:
                scores, of_scores = unit_vectors(xp, scores, 1)
                norms = norms / xp.where(of_scores > 0, of_scores, 1.0) if is_low else None
            if is_ignored is not None and is_low:
                norms = xp.where(is_ignored, 0.0, norms)
            return scores, norms

        blocks = self._projection_blocks(matrix, prepared.size)
        result, norm_ratio = assemble(matrix, mapped, blocks, prepared.size, self.backend, dtype)
        return result, self._score_error(prepared, norm_ratio)

    def _score_error(self, prepared: Affine, norm_ratio: float) -> float:
        return norm_ratio and self.bound.score_factor * self.bound.unit * prepared.gain * norm_ratio

    def _projection_blocks(self, matrix: Matrix, size: int) -> list[slice]:
        return self.backend.row_blocks(matrix.rows, max(matrix.width, size), THIN)

    def _scores(self, matrix: Matrix, rows: slice, prepared: Affine) -> tuple[Array, Any]:
        """Return the mapped rows and, below float64, the norms of the shifted rows."""
        backend, linear, is_low = self.backend, prepared.linear, self.matmul.is_low
        block = self._read(matrix, rows, prepared.centre)
        if is_low and matrix.width > SCORE_COLUMNS:
            parts = even_slices(matrix.width, -(-matrix.width // SCORE_COLUMNS))
            scores = sum(backend.to_f64(block[:, part] @ linear[part, :]) for part in parts)
        else:
            scores = backend.product(block, linear)
        if prepared.bias is not None:
            scores += prepared.bias
        return scores, backend.row_norms(block) + LEAST_LENGTH if is_low else None

    # Blocks. Sparse data overrides these steps.

    def _blocks(
        self, matrix: Matrix, result_rows: int, are_views: bool = False, transposed: bool = False
    ) -> tuple[list[slice], int]:
        """Return slices of the rows, or of the columns, and the bytes that a thread needs."""
        length, width = (matrix.width, matrix.rows) if transposed else (matrix.rows, matrix.width)
        if matrix.is_one_block:
            return [slice(0, length)], 0
        blocks = self.backend.row_blocks(length, width, result_rows, are_views)
        copied = 0 if are_views or not blocks else blocks[0].stop
        return blocks, 8 * width * (copied + 2 * result_rows)

    def _read(
        self, matrix: Matrix, rows: slice, shift: Array | None, columns: slice = ALL
    ) -> Array:
        return matrix.block(rows, self.matmul, shift, columns)

    def _scaled(self, block: Array, factors: Array) -> Array:
        return self.backend.scale(block, factors)

    def _back_product(self, block: Array, scores: Array) -> Array:
        return self.backend.product(block.T, scores)

    def _symmetric_product(self, block: Array) -> Array:
        return self.backend.symmetric_product(block)

    def _block_moments(
        self, matrix: Matrix, rows: slice, shift: Array | None, diagonal: bool
    ) -> list[Array]:
        backend, block = self.backend, self._read(matrix, rows, shift)
        if (roots := matrix.root_weights(rows, self.matmul)) is not None:
            block, roots = backend.weighted(block, roots)
        square = backend.column_squares if diagonal else backend.symmetric_product
        return [backend.column_sums(block, roots), square(block)]

    def _columns(
        self, matrix: Matrix, columns: slice, shift: Array | None, factors: Array | None
    ) -> Array:
        """Return these whole columns of Y."""
        rows = slice(0, matrix.rows)
        block = self._read(matrix, rows, None if shift is None else shift[columns], columns)
        if (roots := matrix.root_weights(rows, self.matmul)) is not None:
            block = self._scaled(block, roots)
        return block if factors is None else self._scaled(block, factors[columns])

    def _reads_views(self, matrix: Matrix) -> bool:
        """Tell whether an unshifted block can be multiplied without a copy."""
        whole = matrix.reader.whole
        is_here = whole is not None and matrix.storage is self.backend
        is_plain = matrix.weights is None and matrix.reader.dtype == self.matmul.dtype
        return is_here and is_plain and self.backend.is_contiguous(whole)

    def _sum_blocks(
        self, function: Callable[[slice], list[Array]], blocks: list[slice], workspace: int
    ) -> list[Array]:
        """Return the float64 sum, on `backend.f64`, of each array that `function` gives a block."""
        f64 = self.backend.f64
        if len(blocks) == 1:
            return [f64.asarray(term, "float64") for term in function(blocks[0])]

        def total(results: Iterable[list[Array]]) -> list[Array]:
            sums: list[Array] = []
            for terms in results:
                for index in range(len(sums)):
                    sums[index] += f64.asarray(terms[index])
                sums = sums or [f64.asarray(term, "float64") for term in terms]
                del terms  # Free them before the next block is read.
            return sums

        return total(
            self.backend.map_blocks(lambda run: total(map(function, run)), blocks, workspace)
        )

    def serial_blas(
        self, matrix: Matrix, result_rows: int, transposed: bool = False
    ) -> AbstractContextManager[Any]:
        """Return `host.serial_blas` for a task whose main work is a pass with such a result."""
        blocks = self._blocks(matrix, result_rows, transposed=transposed)
        return serial_blas(self.backend, *blocks)

    # Estimated costs

    def seconds(self, matrix: Matrix, multiply_adds: float) -> float:
        """Estimate a pass that spends this many multiply-adds on each entry."""
        costs = self.backend.costs
        of_entry = multiply_adds * costs.multiply_add(self.matmul)
        of_entry += self._bytes_moved(matrix) * costs.byte + matrix.is_sent * 4 * costs.sent_byte
        return matrix.rows * matrix.width * of_entry + costs.overhead(self._launches(matrix), 0)

    def syrk_seconds(self, matrix: Matrix) -> float:
        """Estimate the smaller of `Y.T @ Y` and `Y @ Y.T`."""
        return self.seconds(matrix, min(matrix.rows, matrix.width) / 2)

    def _launches(self, matrix: Matrix) -> int:
        side, length = sorted((matrix.rows, matrix.width))
        return BLOCK_LAUNCHES * len(Backend.row_blocks(self.backend, length, side, side))

    def _bytes_moved(self, matrix: Matrix) -> float:
        """Return the memory traffic for each entry, which is read and usually copied too."""
        if self.matmul is MatmulPrecision.STORED:
            return 4
        return 4 + self.backend.copy_traffic * (8 if self.matmul is MatmulPrecision.FLOAT64 else 4)


def assemble(
    matrix: Matrix,
    function: Callable[[slice], tuple[Array, Array | None]],
    blocks: list[slice],
    width: int,
    backend: Backend,
    dtype: str,
) -> tuple[Array, float]:
    """Join `function`'s results for each block, on `matrix.storage`.

    `function` may also give each row's norm. The second result is then the largest norm over the
    largest result, which bounds the relative error, or else 0. NaN or inf results carry into it.
    """
    storage = matrix.storage
    peaks: list[Array] = []
    longest: list[Array] = []

    def computed(rows: slice) -> Array:
        block, norms = function(rows)
        block = storage.asarray(block, dtype)
        if width:
            peaks.append(storage.absmax(block))
        if norms is not None:
            longest.append(backend.absmax(norms))
        return block

    def fill(run: Iterable[slice]) -> None:
        for rows in run:
            result[rows, :] = computed(rows)

    if len(blocks) == 1:
        result = computed(blocks[0])
    elif blocks and not storage.can_assign(matrix.reader.read(slice(0, 1), slice(0, 1))):
        result = storage.xp.concat([computed(rows) for rows in blocks])
    else:
        result = storage.zeros((matrix.rows, width), dtype)
        backend.map_blocks(fill, blocks)
    if not peaks:
        return result, 0.0
    peak = storage.largest(peaks)
    if not longest:
        return result, 0.0 if isfinite(storage.number(peak)) else inf
    length = storage.asarray(backend.largest(longest))
    return result, storage.number((length + 0 * peak) / peak)  # An infinite peak gives NaN.


def zero_ignored(
    matrix: Matrix, rows: slice, result: Array, matmul: MatmulPrecision, dtype: str
) -> tuple[Array, Array | None]:
    """Zero the non-finite results of rows whose weight is 0. Also return which rows those are."""
    roots = matrix.root_weights(rows, matmul)
    if roots is None:
        return result, None
    xp = matrix.backend.for_matmul(matmul).xp
    is_finite = xp.abs(result) <= float(np.finfo(dtype).max)
    is_ignored = (roots == 0) & ~xp.all(is_finite, axis=1, keepdims=True)
    return xp.where(is_ignored, 0.0, result), is_ignored[:, 0]
