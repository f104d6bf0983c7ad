"""The top eigenpairs of a symmetric operator, from products, Choleskys and one small `eigh`.

The method is Chebyshev-filtered subspace iteration (Zhou, Saad, Tiago and Chelikowsky 2006). Block
Krylov needs fewer products, but a growing eigensolve at each step, so it suits costly operators.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import rounded_up

# Given Ritz values from the largest down, it returns the residual norm that each may have.
Tolerance = Callable[[HostArray], HostArray]

# Small residuals do not show that nothing was missed, but spare random vectors do. With 4 in a
# block, a 12-fold eigenvalue was missed.
RANDOM_VECTORS = 8
LEAST_EXTRA = 24  # The filtered block has this many more, or a quarter, so the last pair converges.
PLATEAU_WIDTH = 16  # Ritz values within this many tolerances of the block's last form a plateau.
FILTER_GROWTH = 1e6  # The top eigenvector may outgrow a column by this, and a Cholesky undoes it.
RESOLUTION = 2.0**-46  # Under this fraction of the largest, an eigenvalue may be only rounding.
ROUGH_ROUNDS = 3  # The first rounds' values are too rough to predict how many products are left.
# Margins that make a wasted round rare. The filter aims past the tolerance, lengthens only as the
# values improve, and overrates how much of the top eigenvector the other columns hold.
OVERSHOOT, DEGREES_PER_ROUND, IMPURITY_MARGIN, LEAST_IMPURITY = 3, 4, 100, 1e-13
# Cholesky QR errs by eps times the square of its growth. Under the first figure that is
# negligible, and under the second another round removes it.
HARMLESS_GROWTH, MOST_GROWTH = 2, 1e3
MOST_KEPT_ENTRIES = 2**20  # The two cached random blocks take at most 16 MB.


@dataclass(frozen=True)
class Eigenpairs:
    """Values from the largest down, and vectors as columns.

    There may be more than were asked for. From an iteration, those are only approximate.
    """

    values: HostArray
    vectors: Array
    are_exact: bool = True  # whether the extra pairs are exact too
    # Entry (j, i) is how far from symmetric the operator's rounding was between those vectors.
    asymmetry: HostArray | None = None


def block_size(count: int, size: int, oversamples: int = RANDOM_VECTORS) -> int:
    """Return the vectors in a block: a multiple of 8, which matrix kernels prefer."""
    return min(size, rounded_up(count + max(oversamples, RANDOM_VECTORS), 8))


def tightened_on_plateau(allowed: HostArray, values: HostArray, size: int) -> HostArray:
    """Return the residuals allowed to the first of these Ritz values, which fill a block.

    If nearly equal eigenvalues fill the block, a slightly larger one may hide among them. A Ritz
    vector then has about `1 / sqrt(size)` of its eigenvector, and so of its distance as a residual.
    """
    is_on_plateau = values[: len(allowed)] - values.min() <= PLATEAU_WIDTH * allowed
    return np.where(is_on_plateau, allowed / math.sqrt(size), allowed)


def filtered_width(count: int, size: int) -> int:
    return min(size, rounded_up(count + max(count // 4, LEAST_EXTRA), 16))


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
    tolerance: Tolerance,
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
        return tightened_on_plateau(tolerance(values * norm)[:count] / norm, values, size)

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
        bearable = math.log(FILTER_GROWTH / impurity) / _growth_rate(top, cut)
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


def random_columns(backend: Backend, size: int, count: int, seed: int) -> Array:
    """Draw columns on the host, so that every backend starts alike. Never write into them.

    Drawing takes longer than a GPU's whole eigensolve, so the last two small blocks are cached.
    """
    draw = _kept_columns if size * count <= MOST_KEPT_ENTRIES else _drawn_columns
    return backend.asarray(draw(size, count, seed))


def _drawn_columns(size: int, count: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal((size, count)) / np.sqrt(size)


_kept_columns = lru_cache(maxsize=2)(_drawn_columns)


def orthonormalise(backend: Backend, columns: Array) -> Array:
    """Return the Q of a QR decomposition. Cholesky is much faster, and is used where accurate."""
    xp = backend.xp
    for _ in range(2):
        gram = columns.T @ columns
        inverse = backend.inverse_of_upper(backend.cholesky(gram))
        growth = backend.number(xp.max(xp.sqrt(xp.linalg.diagonal(gram)) @ xp.abs(inverse)))
        if not growth < MOST_GROWTH:
            break
        columns = columns @ inverse
        if growth < HARMLESS_GROWTH:
            return columns
    return xp.linalg.qr(columns)[0]
