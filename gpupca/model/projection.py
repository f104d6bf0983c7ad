"""Applying a fitted map to rows, block by block. Results return to the caller's device."""

from collections.abc import Callable, Iterator
from functools import partial
from math import isfinite

from gpupca.backends import Array, MatmulPrecision
from gpupca.backends.arithmetic import FLOAT32_BOUND
from gpupca.backends.base import THIN
from gpupca.backends.checks import AccuracyError
from gpupca.data.matrix import Matrix
from gpupca.data.precision import overflow
from gpupca.passes.blocks import Affine, Passes, assemble, zero_ignored
from gpupca.passes.dispatch import kernel_passes
from gpupca.passes.sparse import SparsePasses

SCORE_TOLERANCE = 1e-5  # The contract allows a score this error, relative to the largest score.
# Past this, float32 is expected to miss the tolerance. A GPU tries anyway: its float64 may be slow.
MOST_CONDITION = SCORE_TOLERANCE / (FLOAT32_BOUND.score_factor * FLOAT32_BOUND.unit)


def project(matrix: Matrix, affine: Affine, normalize: bool = False) -> Array:
    """Apply the map in the cheapest precision whose error bound turns out to be small enough."""
    dtype = matrix.precision.result
    with matrix.scope():
        for passes in _cheapest_first(matrix, affine):
            try:
                key = passes.library, passes.matmul, matrix.is_sparse
                prepared = passes.backend.cached(affine, key, partial(passes.prepare, affine))
                if not prepared.gain:
                    matrix.check_finite()  # A product with zeros may hide NaN.
                result, error = passes.project(matrix, prepared, normalize, dtype)
            except AccuracyError:  # A kernel failed its self-test.
                continue
            if error <= SCORE_TOLERANCE:
                return _returned(matrix, result)
            del result
        raise _non_finite_error(matrix, dtype)


def _cheapest_first(matrix: Matrix, affine: Affine) -> Iterator[Passes]:
    backend = matrix.backend
    if matrix.precision.is_low and not matrix.is_sparse and matrix.rows and affine.linear.size:
        single, size = Passes(backend, MatmulPrecision.FLOAT32), len(affine.linear)
        if backend.is_gpu:  # The last kernel passes are the split ones.
            yield from kernel_passes(matrix, 3 * size, single.seconds(matrix, size))[-1:]
        # On small input, float32 saves less than its error bound costs.
        is_worthwhile = not (matrix.is_small and backend.has_float64)
        is_worthwhile &= backend.is_gpu or affine.condition < MOST_CONDITION
        if is_worthwhile and MatmulPrecision.FLOAT32 in backend.low_precisions("float32"):
            yield single
    yield (SparsePasses if matrix.is_sparse else Passes)(backend, MatmulPrecision.FLOAT64)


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
    f64, exact = matrix.backend.f64, MatmulPrecision.FLOAT64

    def of_rows(rows: slice) -> tuple[Array, None]:
        result = function(matrix.block(rows, exact, shift))
        return zero_ignored(matrix, rows, result, exact, matrix.precision.result)[0], None

    slices = f64.row_blocks(matrix.rows, max(matrix.width, width), THIN)
    dtype = dtype or matrix.precision.result
    result, check = assemble(matrix, of_rows, slices, width, f64, dtype)
    if not isfinite(check):
        raise _non_finite_error(matrix, dtype)
    return _returned(matrix, result)


def _returned(matrix: Matrix, result: Array) -> Array:
    """Return the result in the caller's library, with the caller's leading axes."""
    result = matrix.output_backend.asarray(result)
    if len(matrix.shape) == 2:
        return result
    return matrix.output_backend.xp.reshape(result, (*matrix.shape[:-1], result.shape[1]))


def _non_finite_error(matrix: Matrix, dtype: str) -> ValueError:
    matrix.check_finite()
    is_rounded = dtype == "float64" and not matrix.output_backend.has_float64
    return overflow("The results", "float32" if is_rounded else dtype)
