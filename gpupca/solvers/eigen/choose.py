"""The largest eigenpairs of a formed scatter matrix, by whichever solver is cheapest."""

from functools import partial

import numpy as np

from gpupca.backends import Array, Backend
from gpupca.data.precision import FLOAT64
from gpupca.solvers.eigen.filtered import (
    filtered_eigenpairs,
    filtered_seconds,
    filtered_width,
    gains_from_float32,
    product_seconds,
)
from gpupca.solvers.eigen.krylov import (
    MOST_PASSES,
    USUAL_STEPS,
    Eigenpairs,
    NotConverged,
    Tolerance,
    block_size,
    krylov_eigenpairs,
    krylov_step_seconds,
)

PRICED_RESIDUAL = 2.5e-5  # The iterations' prices are for float32's contract, which allows this.


def eigen_prices(backend: Backend, size: int, count: int) -> dict[str, float]:
    """Return the seconds in which each solver that applies would find `count` pairs."""
    costs, block = backend.costs, block_size(count, size)
    prices = {"dense": costs.eigh(size)} if size <= backend.largest_dense else {}
    if 2 * filtered_width(count, size) <= size:
        prices["filtered"] = filtered_seconds(costs, size, count)
    if USUAL_STEPS * block <= size or not prices:
        step = product_seconds(costs, size, block) + krylov_step_seconds(costs, size, block)
        prices["krylov"] = USUAL_STEPS * step
    return prices


def top_eigenpairs(
    backend: Backend, matrix: Array, trace: float, count: int, tolerance: Tolerance
) -> Eigenpairs:
    """Return at least `count` pairs of a positive semi-definite float64 matrix.

    An iteration gives way to the dense solver once it would cost as much.
    """
    size = matrix.shape[0]
    block, prices = block_size(count, size), eigen_prices(backend, size, count)
    # An iteration's steps go by the digits that it must find, and a dense solve's do not.
    digits = np.log(max(tolerance(np.ones(1))[0], FLOAT64.eps)) / np.log(PRICED_RESIDUAL)
    way = min(prices, key=lambda name: prices[name] * (1 if name == "dense" else max(digits, 1)))
    dense = prices.get("dense")
    if way == "filtered" and trace > 0:
        one_product = product_seconds(backend.costs, size, filtered_width(count, size))
        most = MOST_PASSES if dense is None else min(int(dense / one_product), MOST_PASSES)
        exact, rough = partial(backend.square_product, matrix), None
        if gains_from_float32(backend, size, count, trace):
            rough = partial(_single_product, backend, backend.put(matrix, "float32"))
        if found := filtered_eigenpairs(backend, exact, rough, size, trace, count, tolerance, most):
            return Eigenpairs(*found, are_exact=False)
    if way == "krylov" or dense is None:
        passes = MOST_PASSES if dense is None else size // block
        try:
            return krylov_eigenpairs(
                backend, partial(backend.square_product, matrix), size, count, tolerance, passes
            )
        except NotConverged:
            if dense is None:
                raise
    return Eigenpairs(*backend.eigh(matrix, block))


def _single_product(backend: Backend, matrix: Array, vectors: Array) -> Array:
    return backend.to_f64(matrix @ backend.put(vectors, "float32"))
