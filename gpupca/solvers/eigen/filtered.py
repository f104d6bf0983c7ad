"""The top eigenpairs of a formed scatter matrix, from products, Choleskys and one small `eigh`.

This is Chebyshev-filtered subspace iteration (Zhou, Saad, Tiago and Chelikowsky 2006). Block
Krylov needs fewer products, but a growing eigensolve at each step, and beside that a product with
a formed matrix costs little.
"""

import math
from collections.abc import Callable

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import rounded_up
from gpupca.backends.costs import Costs
from gpupca.solvers.eigen.orthonormal import orthonormalise, random_columns

# The block is wider than the count by a quarter, or by this, so that the last pair converges.
LEAST_EXTRA = 24
# The top eigenvector may outgrow the rest of a column by this much, and a Cholesky still undoes it.
MOST_GROWTH = 1e6
# Under this share of the largest eigenvalue, a residual or an eigenvalue may be only rounding.
RESOLUTION = 2.0**-46
# Variances 1/i, 1/i**2 and language-model states met the float32 contract in this much work.
USUAL_PRODUCTS, USUAL_ROUNDS = 16, 7
ROUND_LAUNCHES, PRODUCT_LAUNCHES = 14, 5  # These count the array operations below.
THIN_PRODUCT = 1.5  # A multiply-add with few vectors costs so many of those in a large product.
# The first rounds' values are too rough to predict how many products are left.
ROUGH_ROUNDS = 3
# These margins were chosen to make a wasted round rare. The filter aims past the tolerance, grows
# longer only as the values improve, and overrates what columns hold of the top eigenvector.
OVERSHOOT, DEGREES_PER_ROUND, IMPURITY_MARGIN, LEAST_IMPURITY = 3, 4, 100, 1e-13


def filtered_width(count: int, size: int) -> int:
    return min(size, rounded_up(count + max(count // 4, LEAST_EXTRA), 16))


def product_seconds(costs: Costs, size: int, width: int) -> float:
    of_entry = max(THIN_PRODUCT * width * costs.double, 8 * costs.byte)
    return size**2 * of_entry + costs.overhead(PRODUCT_LAUNCHES, 0)


def filtered_seconds(costs: Costs, size: int, count: int) -> float:
    width = filtered_width(count, size)
    multiply_adds = (4 * size + 3 * width) * width**2
    one_round = multiply_adds * THIN_PRODUCT * costs.double + costs.overhead(ROUND_LAUNCHES, 1)
    products = USUAL_PRODUCTS * product_seconds(costs, size, width)
    return products + USUAL_ROUNDS * one_round + costs.eigh(width)


def gains_from_float32(backend: Backend, size: int, count: int, norm: float) -> bool:
    """Tell whether float64 products would take most of the time, and float32 has the range."""
    costs = backend.costs
    is_slow = size**2 * filtered_width(count, size) * costs.double > 40 * costs.launch
    return is_slow and costs.double > 8 * costs.single and 1e-20 < norm < 1e20


def filtered_eigenpairs(
    backend: Backend,
    exact: Callable[[Array], Array],
    rough: Callable[[Array], Array] | None,
    size: int,
    norm: float,
    count: int,
    tolerance: Callable[[HostArray], HostArray],
    most_products: int,
) -> tuple[HostArray, Array] | None:
    """Return values from the largest down and their vectors. The first `count` have converged.

    `exact` multiplies by a symmetric matrix of about this `norm`. `rough` does so in float32, and
    serves for as long as it makes progress: the result is always checked by `exact`. The result is
    None where the pairs are not all positive, or would take more than `most_products`.
    """
    xp, times = backend.xp, rough or exact
    block = times(random_columns(backend, size, filtered_width(count, size), 0)) / norm
    products, rounds, is_safe, earlier = 1, 0, False, np.inf

    def allowed(values: HostArray) -> HostArray:
        return tolerance(values * norm)[:count] / norm

    def measured(values: Array, residuals: Array) -> tuple[HostArray, HostArray, float]:
        """Read back the values and residual norms, and find the worst norm over its tolerance."""
        read = backend.to_host(xp.stack([values, backend.row_norms(residuals.T)]))
        return read[0], read[1], float(np.max(read[1][:count] / allowed(read[0])))

    while products < most_products:
        if is_safe:
            basis = xp.linalg.qr(block)[0]
        else:
            basis = block @ backend.inverse_of_upper(backend.cholesky(block.T @ block))
        image = times(basis) / norm
        projected = basis.T @ image
        products += 1
        # What leaks out of the block predicts the residual of a Ritz vector, with no `eigh`.
        values, leaks, excess = measured(xp.linalg.diagonal(projected), image - basis @ projected)
        if not np.isfinite(leaks).all():
            if is_safe:
                return None
            is_safe = True  # The Cholesky failed, so Householder QR makes this round again.
            continue
        rounds, is_safe = rounds + 1, False
        if excess <= 1:
            basis, times = orthonormalise(backend, basis), exact
            image = times(basis) / norm
            ritz_values, mix = xp.linalg.eigh(basis.T @ image)
            ritz_values, mix = xp.flip(ritz_values), xp.flip(mix, axis=1)
            basis, image = basis @ mix, image @ mix
            values, leaks, excess = measured(ritz_values, image - basis * ritz_values)
            if excess <= 1:
                return (values * norm, basis) if values[count - 1] > 0 else None
            products += 1

        cut, top, last = float(values.min()), float((values + leaks).max()), values[:count].min()
        if not min(cut, allowed(values).min()) > RESOLUTION * top:
            return None
        if rounds > ROUGH_ROUNDS and excess > earlier / 2:
            times = exact  # The residuals have reached float32's rounding.
        earlier = excess
        needed = math.log(OVERSHOOT * excess) / _growth_rate(last, cut)
        if rounds > ROUGH_ROUNDS and products + needed > most_products:
            return None
        # Columns that are already free of the top eigenvector can stand more of its growth.
        impurity = IMPURITY_MARGIN * float((leaks / values)[values.argmax()])
        impurity = min(max(impurity, LEAST_IMPURITY if times is exact else 1e-3), 1)
        bearable = math.log(MOST_GROWTH / impurity) / _growth_rate(top, cut)
        degree = max(1, min(math.ceil(needed), int(bearable), DEGREES_PER_ROUND * rounds))
        # This Chebyshev polynomial is small from 0 to the cut, and grows fastest past it.
        before, block = basis, image * (2 / cut) - basis
        for _ in range(degree - 1):
            image = backend.add_scaled(times(block) * (4 / cut / norm), block, -2)
            before, block = block, image - before
        products += degree - 1
    return None


def _growth_rate(value: float, cut: float) -> float:
    """Return the logarithm of what each degree of the filter multiplies that eigenvalue by."""
    return math.acosh(max(2 * value / cut - 1, 1 + 1e-6))
