"""Functions of each row, computed block by block and returned where the rows came from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray, Products
from gpupca.backends.base import THIN
from gpupca.backends.host import Host
from gpupca.core.accuracy import SMALLEST_NORMAL, UNIT
from gpupca.core.matrix import Matrix
from gpupca.core.model import overflow

SCORE_TOLERANCE = 1e-5  # of the largest score
_UNDERFLOW = SMALLEST_NORMAL["float32"] ** 0.5  # smaller values have no float32 square


@dataclass(frozen=True)
class Affine:
    """The map `(x - centre) @ linear.T + bias`, in host float64."""

    linear: HostArray
    centre: HostArray
    deviation: HostArray  # of the columns that it is expected to meet
    bias: HostArray | float = 0.0


def map_rows(
    matrix: Matrix, function: Callable[[Array], Array], width: int, dtype: str | None = None
) -> Array:
    """`function` of dense float64 blocks, as one (..., width) array like the input.

    Call it inside `matrix.scope()`. A result that is not finite is refused, with its cause.
    """
    engine, wide = matrix.backend.engine(Products.DOUBLE), matrix.backend.wide

    def of_rows(rows: slice) -> Array:
        result = function(engine.dense(matrix.block(rows, Products.DOUBLE)))
        return _without_junk(matrix, rows, result, Products.DOUBLE)

    return _finite(matrix, *_assemble(matrix, of_rows, width, wide, dtype))


def _without_junk(matrix: Matrix, rows: slice, result: Array, products: Products) -> Array:
    """A row of weight 0 may hold anything. Where its result is not finite, it gets zeros."""
    roots, xp = matrix.root_weights(rows, products), matrix.backend.engine(products).xp
    if roots is None:
        return result
    is_usable = xp.abs(result) <= float(np.finfo(matrix.precision.result).max)
    return xp.where((roots > 0) | xp.all(is_usable, axis=1, keepdims=True), result, 0.0)


def _finite(matrix: Matrix, result: Array, peak: float) -> Array:
    if not np.isfinite(peak):
        matrix.refuse_non_finite()
        raise overflow("The results", matrix.home.dtype_name(result))
    return result


def _spans(matrix: Matrix, width: int, engine: Backend) -> list[slice]:
    return engine.spans(matrix.rows, max(matrix.width, width), THIN)


def _assemble(
    matrix: Matrix,
    function: Callable[[slice], Array],
    width: int,
    engine: Backend,
    dtype: str | None = None,
) -> tuple[Array, float]:
    """The results for each span of rows, joined, and their largest magnitude."""
    home, dtype = matrix.home, dtype or matrix.precision.result
    sink = HOST if isinstance(matrix.storage, Host) else matrix.storage
    xp, spans = sink.xp, _spans(matrix, width, engine)
    peaks = [sink.zeros((), dtype)]

    def computed(rows: slice) -> Array:
        block = sink.put(function(rows), dtype)
        if width:
            peaks.append(sink.peak(block))
        return block

    def fill(share: Iterable[slice]) -> None:
        for rows in share:
            result[rows, :] = computed(rows)

    if len(spans) == 1:
        result = computed(spans[0])
    elif spans and not sink.can_assign(matrix.reader.read(slice(0, 1), slice(0, 1))):
        result = xp.concat([computed(rows) for rows in spans])
    else:
        result = sink.zeros((matrix.rows, width), dtype)
        engine.share_out(fill, spans, 0)
    peak = sink.number(xp.max(xp.stack(peaks)))
    return home.put(xp.reshape(result, (*matrix.shape[:-1], width))), peak


def project(matrix: Matrix, affine: Affine, normalize: bool = False) -> Array:
    """Apply the map in float32 where its error is then seen to be small, and else in float64."""
    backend, width = matrix.backend, len(affine.linear)
    with matrix.scope(), backend.sharing(_spans(matrix, width, backend), 0):
        if width == 0 or not affine.linear.any():
            matrix.refuse_non_finite()  # the product cannot be relied on to show it
        worthwhile = not (matrix.is_small and backend.has_float64) and width > 0
        if worthwhile and Products.SINGLE in backend.tiers(matrix.precision.result):
            single = _Projection(matrix, affine, Products.SINGLE, normalize)
            result, peak = _assemble(matrix, single, width, single.engine)
            if single.error() <= SCORE_TOLERANCE * peak < np.inf:
                return result
            del result
        double = _Projection(matrix, affine, Products.DOUBLE, normalize)
        return _finite(matrix, *_assemble(matrix, double, width, double.engine))


class _Projection:
    """An affine map of blocks, which notes the longest row that float32 had to multiply."""

    def __init__(self, matrix: Matrix, affine: Affine, products: Products, normalize: bool) -> None:
        self.matrix, self.affine = matrix, affine
        self.products, self.normalize = products, normalize
        self.engine = matrix.backend.engine(products)
        self.reaches = [self.engine.zeros((), products.dtype)]
        shift = self.engine.offset_for(affine.centre, affine.deviation).astype(products.dtype)
        small = np.linalg.norm(shift) <= 2 * np.linalg.norm(affine.deviation)
        if products is Products.SINGLE and small:
            shift = np.zeros_like(shift)
        self.shift = matrix.vector(shift, products) if shift.any() else None
        self.bias = matrix.vector(affine.linear @ (shift - affine.centre) + affine.bias, products)
        self.linear = matrix.vector(affine.linear, products).T

    def __call__(self, rows: slice) -> Array:
        xp = self.engine.xp
        block = self.matrix.block(rows, self.products, self.shift)
        scores = self.engine.product(block, self.linear)
        scores += self.bias
        scores, lengths = _without_junk(self.matrix, rows, scores, self.products), 1.0
        if self.normalize and scores.shape[1]:
            largest = xp.max(xp.abs(scores), axis=1, keepdims=True)
            is_zero = largest == 0  # and stays so
            largest = xp.where(is_zero, 1.0, largest)
            scores = scores / largest
            relative = xp.where(is_zero, 1.0, xp.linalg.vector_norm(scores, axis=1, keepdims=True))
            scores, lengths = scores / relative, (largest * relative)[:, 0]
        if self.products is Products.SINGLE:
            self.reaches.append(xp.max((self.engine.row_norms(block) + _UNDERFLOW) / lengths))
        return scores

    def error(self) -> float:
        xp = self.engine.xp
        reach = self.engine.number(xp.max(xp.stack(self.reaches)))
        gain = float(np.sqrt(np.einsum("ij,ij->i", self.affine.linear, self.affine.linear).max()))
        return 16 * UNIT["float32"] * reach * max(gain, _UNDERFLOW)
