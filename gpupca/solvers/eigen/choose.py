"""The largest eigenpairs of a formed scatter matrix, by whichever eigensolver is cheapest."""

from functools import partial

import numpy as np

from gpupca.backends import Array, Backend
from gpupca.backends.costs import Costs
from gpupca.data.precision import FLOAT64
from gpupca.solvers.eigen.krylov import MOST_PASSES, NotConverged, krylov_eigenpairs
from gpupca.solvers.eigen.subspace import (
    LEAST_EXTRA,
    Eigenpairs,
    Tolerance,
    block_size,
    filtered_eigenpairs,
    filtered_width,
    gains_from_float32,
)

# The work that reaches USUAL_RESIDUAL, float32's contract, on variances 1/i and on real embeddings.
USUAL_RESIDUAL = 2.5e-5
USUAL_PRODUCTS, USUAL_ROUNDS = 16, 7  # of subspace iteration
ROUND_LAUNCHES, PRODUCT_LAUNCHES = 14, 5
USUAL_STEPS, STEP_LAUNCHES, STEP_WAITS = 8, 50, 5  # of block Krylov
THIN_PRODUCT = 1.5  # the cost of a multiply-add with few vectors, in those of a large product


def product_seconds(costs: Costs, size: int, width: int) -> float:
    of_entry = max(THIN_PRODUCT * width * costs.double, 8 * costs.byte)
    return size**2 * of_entry + costs.overhead(PRODUCT_LAUNCHES, 0)


def filtered_seconds(costs: Costs, size: int, count: int) -> float:
    width = filtered_width(count, size)
    multiply_adds = (4 * size + 3 * width) * width**2
    one_round = multiply_adds * THIN_PRODUCT * costs.double + costs.overhead(ROUND_LAUNCHES, 1)
    products = USUAL_PRODUCTS * product_seconds(costs, size, width)
    return products + USUAL_ROUNDS * one_round + costs.eigh(width)


def krylov_step_seconds(costs: Costs, size: int, block: int) -> float:
    """Estimate a usual step without its product, for a basis of about five blocks."""
    of_basis = 50 * size * block**2 * costs.double
    return of_basis + costs.eigh(5 * block) + costs.overhead(STEP_LAUNCHES, STEP_WAITS)


def eigen_seconds(backend: Backend, size: int, count: int) -> dict[str, float]:
    """Return the seconds in which each solver that applies would find `count` pairs."""
    costs, block = backend.costs, block_size(count, size)
    seconds = {"dense": costs.eigh(size)} if size <= backend.largest_dense else {}
    if 2 * filtered_width(count, size) <= size:
        seconds["filtered"] = filtered_seconds(costs, size, count)
    if USUAL_STEPS * block <= size or not seconds:
        step = product_seconds(costs, size, block) + krylov_step_seconds(costs, size, block)
        seconds["krylov"] = USUAL_STEPS * step
    return seconds


def top_eigenpairs(
    backend: Backend, matrix: Array, trace: float, count: int, tolerance: Tolerance
) -> Eigenpairs:
    """Return at least `count` pairs of a positive semi-definite float64 matrix.

    An iteration falls back to the dense solver once it would cost as much.
    """
    size = matrix.shape[0]
    if size < 2 * LEAST_EXTRA:  # No iteration has room for its block.
        return Eigenpairs(*backend.eigh(matrix))
    block, seconds = block_size(count, size), eigen_seconds(backend, size, count)
    # An iteration's cost grows with log(1 / tolerance), and a dense solve's does not.
    effort = np.log(max(tolerance(np.ones(1))[0], FLOAT64.eps)) / np.log(USUAL_RESIDUAL)
    way = min(seconds, key=lambda name: seconds[name] * (1 if name == "dense" else max(effort, 1)))
    dense = seconds.get("dense")
    if way == "filtered" and trace > 0:
        one_product = product_seconds(backend.costs, size, filtered_width(count, size))
        most = MOST_PASSES if dense is None else min(int(dense / one_product), MOST_PASSES)
        exact, rough = partial(backend.threaded_product, matrix), None
        if gains_from_float32(backend, size, count, trace):
            rough = partial(_single_product, backend, backend.asarray(matrix, "float32"))
        if found := filtered_eigenpairs(backend, exact, rough, size, trace, count, tolerance, most):
            return Eigenpairs(*found, are_exact=False)
    if way == "krylov" or dense is None:
        passes = MOST_PASSES if dense is None else size // block
        try:
            return krylov_eigenpairs(
                backend, partial(backend.threaded_product, matrix), size, count, tolerance, passes
            )
        except NotConverged:
            if dense is None:
                raise
    return Eigenpairs(*backend.eigh(matrix, block))


def _single_product(backend: Backend, matrix: Array, vectors: Array) -> Array:
    return backend.to_f64(matrix @ backend.asarray(vectors, "float32"))
