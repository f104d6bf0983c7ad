"""Functions of each row, computed block by block and returned where the rows came from."""

from collections.abc import Callable, Iterator
from math import isfinite

from gpupca.backends import Array, Products
from gpupca.backends.arithmetic import FLOAT32_BOUND
from gpupca.backends.dispatch import kernel_passes
from gpupca.backends.passes import Passes, PassRefused
from gpupca.backends.results import assemble, without_junk
from gpupca.data.matrix import Matrix
from gpupca.data.precision import overflow
from gpupca.model.affine import Affine

SCORE_TOLERANCE = 1e-5  # The contract allows a score to err by this share of the largest score.
# Past this, float32 is expected to fail its check. A card tries it, as its float64 may be slow.
MOST_MAGNIFICATION = SCORE_TOLERANCE / (FLOAT32_BOUND.of_scores * FLOAT32_BOUND.unit)


def project(matrix: Matrix, affine: Affine, normalize: bool = False) -> Array:
    """Apply the map in the cheapest arithmetic whose error turns out to be small enough."""
    dtype, is_empty = matrix.precision.result, matrix.rows == 0 or affine.linear.size == 0
    with matrix.scope():
        for passes in _passes_to_try(matrix, affine, "float64" if is_empty else dtype):
            try:
                prepared = affine.prepared(passes)
                if prepared.is_zero:
                    matrix.refuse_non_finite()  # A product with zeros may hide NaN.
                result, error = passes.project(matrix, prepared, normalize, dtype)
            except PassRefused:
                continue
            if error <= SCORE_TOLERANCE:
                return _returned(matrix, result)
            del result
        raise _refusal(matrix, dtype)


def _passes_to_try(matrix: Matrix, affine: Affine, dtype: str) -> Iterator[Passes]:
    backend = matrix.backend
    if dtype != "float64" and not matrix.is_sparse:
        if backend.is_card:
            count = len(affine.linear)
            seconds = Passes(backend, Products.SINGLE).seconds(matrix, count)
            yield from kernel_passes(matrix, 3 * count, seconds)[-1:]  # The last are split.
        # On small input, float32 loops save less than the check of their error costs.
        is_worthwhile = not (matrix.is_small and backend.has_float64)
        is_worthwhile &= backend.is_card or affine.magnification < MOST_MAGNIFICATION
        if is_worthwhile and Products.SINGLE in backend.narrow_products("float32"):
            yield Passes(backend, Products.SINGLE)
    yield matrix.float64_passes()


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
        return without_junk(matrix, rows, result, Products.DOUBLE, matrix.precision.result)[0], None

    spans = f64.result_spans(matrix.rows, max(matrix.width, width))
    dtype = dtype or matrix.precision.result
    result, check = assemble(matrix, of_rows, spans, width, f64, dtype)
    if not isfinite(check):
        raise _refusal(matrix, dtype)
    return _returned(matrix, result)


def _returned(matrix: Matrix, result: Array) -> Array:
    """Return the result in the caller's library, with the caller's leading axes."""
    result = matrix.home.put(result)
    if len(matrix.shape) == 2:
        return result
    return matrix.home.xp.reshape(result, (*matrix.shape[:-1], result.shape[1]))


def _refusal(matrix: Matrix, dtype: str) -> ValueError:
    matrix.refuse_non_finite()
    is_narrowed = dtype == "float64" and not matrix.home.has_float64
    return overflow("The results", "float32" if is_narrowed else dtype)
