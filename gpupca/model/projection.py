"""Applying a fitted map to rows, block by block. Results return to the caller's device."""

from collections.abc import Callable, Iterator
from functools import partial
from math import isfinite

from gpupca.backends import Array, Products
from gpupca.backends.arithmetic import FLOAT32_BOUND
from gpupca.backends.base import THIN
from gpupca.backends.checks import AccuracyError
from gpupca.data.matrix import Matrix
from gpupca.data.precision import overflow
from gpupca.passes.affine import Affine
from gpupca.passes.blocks import Passes, assemble, zero_ignored
from gpupca.passes.dispatch import kernel_passes
from gpupca.passes.sparse import SparsePasses

SCORE_TOLERANCE = 1e-5  # The contract allows a score this error, relative to the largest score.
# Past this, float32 is expected to miss the tolerance. A GPU tries anyway: its float64 may be slow.
MOST_MAGNIFICATION = SCORE_TOLERANCE / (FLOAT32_BOUND.of_scores * FLOAT32_BOUND.unit)


def project(matrix: Matrix, affine: Affine, normalize: bool = False) -> Array:
    """Apply the map in the cheapest precision whose error bound turns out to be small enough."""
    dtype = matrix.precision.result
    with matrix.scope():
        for passes in _cheapest_first(matrix, affine):
            try:
                key = passes.library, passes.products, matrix.is_sparse
                prepared = passes.backend.cached(affine, key, partial(passes.prepare, affine))
                if not prepared.gain:
                    matrix.refuse_non_finite()  # A product with zeros may hide NaN.
                result, error = passes.project(matrix, prepared, normalize, dtype)
            except AccuracyError:  # A kernel failed its self-test.
                continue
            if error <= SCORE_TOLERANCE:
                return _returned(matrix, result)
            del result
        raise _non_finite_error(matrix, dtype)


def _cheapest_first(matrix: Matrix, affine: Affine) -> Iterator[Passes]:
    backend = matrix.backend
    if matrix.precision.is_narrow and not matrix.is_sparse and matrix.rows and affine.linear.size:
        single, size = Passes(backend, Products.SINGLE), len(affine.linear)
        if backend.is_card:  # The last kernel passes are the split ones.
            yield from kernel_passes(matrix, 3 * size, single.seconds(matrix, size))[-1:]
        # On small input, float32 saves less than its error bound costs.
        is_worthwhile = not (matrix.is_small and backend.has_float64)
        is_worthwhile &= backend.is_card or affine.magnification < MOST_MAGNIFICATION
        if is_worthwhile and Products.SINGLE in backend.narrow_products("float32"):
            yield single
    yield (SparsePasses if matrix.is_sparse else Passes)(backend, Products.DOUBLE)


def map_rows(
    matrix: Matrix,
    function: Callable[[Array], Array],
    width: int,
    dtype: str | None = None,
    shift: Array | None = None,
) -> Array:
    """Apply `function` to dense float64 blocks less `shift`, and return (..., width) results.

    Call it inside `matrix.scope()`. A result that is not finite is refused, with its cause.
    """
    f64 = matrix.backend.f64

    def of_rows(rows: slice) -> tuple[Array, None]:
        result = function(matrix.block(rows, Products.DOUBLE, shift))
        return zero_ignored(matrix, rows, result, Products.DOUBLE, matrix.precision.result)[0], None

    spans = f64.spans(matrix.rows, max(matrix.width, width), THIN)
    dtype = dtype or matrix.precision.result
    result, check = assemble(matrix, of_rows, spans, width, f64, dtype)
    if not isfinite(check):
        raise _non_finite_error(matrix, dtype)
    return _returned(matrix, result)


def _returned(matrix: Matrix, result: Array) -> Array:
    """Return the result in the caller's library, with the caller's leading axes."""
    result = matrix.home.put(result)
    if len(matrix.shape) == 2:
        return result
    return matrix.home.xp.reshape(result, (*matrix.shape[:-1], result.shape[1]))


def _non_finite_error(matrix: Matrix, dtype: str) -> ValueError:
    matrix.refuse_non_finite()
    is_narrowed = dtype == "float64" and not matrix.home.has_float64
    return overflow("The results", "float32" if is_narrowed else dtype)
