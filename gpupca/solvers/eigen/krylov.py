"""The algebraically largest eigenpairs of a symmetric operator, by block Krylov."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import rounded_up
from gpupca.backends.costs import Costs
from gpupca.solvers.eigen.basis import Basis
from gpupca.solvers.eigen.orthonormal import random_columns

# It takes Ritz values from the largest down, and gives the residual norm that each may have.
Tolerance = Callable[[HostArray], HostArray]

# Small residuals do not show that nothing was missed, but random vectors do. With 4 in a block, a
# 12-fold eigenvalue was missed.
RANDOM_VECTORS = 8
MOST_PASSES = 300  # This is over 10 times what a flat spectrum took.
# A residual under this share of the largest eigenvalue may be only rounding, so it gets only a few
# more steps in which to fall.
RESIDUAL_FLOOR, STEPS_AT_FLOOR = 32 * 2.0**-52, 8
USUAL_STEPS = 8  # On variances 1/i, block Krylov meets the contract in 8 steps.
STEP_LAUNCHES, STEP_WAITS = 50, 5  # These count a step's array operations and its reads.
# A basis has 512 MB at most, but from 4 to 11 blocks, so that a usual solve needs no restart.
BASIS_ENTRIES, LEAST_BLOCKS, MOST_BLOCKS = 2**26, 4, 11
CLUSTER_WIDTH = 100  # Values that are within so many tolerances may be copies of one.
GUESS_NOISE = 0.02  # An exact guess would pass before a direction that it lacks could show.


class NotConverged(ValueError):
    pass


@dataclass(frozen=True)
class Eigenpairs:
    """Values from the largest down, and vectors as columns.

    There may be more than were asked for. From an iteration, those are only approximate.
    """

    values: HostArray
    vectors: Array
    are_exact: bool = True  # This tells whether the extra pairs are exact too.
    # Entry (j, i) is how far from symmetric the operator's rounding was between those vectors.
    asymmetry: HostArray | None = None


def block_size(count: int, size: int, oversamples: int = RANDOM_VECTORS) -> int:
    """Return the vectors in a block: a multiple of 8, which matrix kernels prefer."""
    return min(size, rounded_up(count + max(oversamples, RANDOM_VECTORS), 8))


def _capacity(size: int, block: int, wanted: int) -> int:
    """Return the vectors that a basis holds before it is restarted."""
    blocks = min(max(BASIS_ENTRIES // (size * block), LEAST_BLOCKS), MOST_BLOCKS)
    return min(size, max(wanted + blocks * block, 2 * wanted + block))


def krylov_entries(size: int, block: int) -> int:
    """Return the float64 entries that an iteration holds at its peak."""
    capacity = _capacity(size, block, block)
    return size * (2 * capacity + 8 * block) + 6 * capacity**2


def krylov_step_seconds(costs: Costs, size: int, block: int) -> float:
    """Return the price of a usual step without its product, for a basis of about five blocks."""
    of_basis = 50 * size * block**2 * costs.double
    return of_basis + costs.eigh(5 * block) + costs.overhead(STEP_LAUNCHES, STEP_WAITS)


def krylov_eigenpairs(
    backend: Backend,
    apply: Callable[[Array], Array],
    size: int,
    count: int,
    tolerance: Tolerance,
    passes: int = MOST_PASSES,
    *,
    block: int | None = None,
    guess: Array | None = None,
    seed: int = 0,
    settle: bool = False,
) -> Eigenpairs:
    """Find `count` pairs by block Krylov (Musco and Musco 2015), with thick restarts.

    `guess` has columns near the answer. After `passes` products it raises `NotConverged`,
    or with `settle` returns what it has. A block narrower than `count` takes more products but
    fewer vectors, which suits an operator that is cheap beside the basis.
    """
    xp = backend.xp
    block = block or block_size(count, size)
    wanted = max(block, min(size, count + RANDOM_VECTORS))
    capacity, noise = _capacity(size, block, wanted), random_columns(backend, size, block, seed)
    basis = Basis(backend, apply, _start(xp, noise, guess), capacity)
    steps, at_floor = passes * -(-count // block), 0
    for step in range(1, steps + 1):
        projected = basis.projected
        values, mixes = backend.eigh((projected + projected.T) / 2)
        largest, mix = float(np.abs(values).max()) or 1.0, mixes[:, : min(wanted, basis.length)]
        if basis.length >= wanted:
            rest, weights = basis.rest / largest, basis.last @ mix[:, :count]
            norms = backend.to_host(xp.linalg.vector_norm(rest @ weights, axis=0))
            allowed = tolerance(values[:wanted])[:count] / largest
            at_floor += bool(np.all(norms <= allowed + RESIDUAL_FLOOR))
            is_exhausted = at_floor > STEPS_AT_FLOOR or basis.length == size
            converged = is_exhausted or np.all(norms <= allowed)
            may_miss_copies = converged and block < count
            if may_miss_copies and _has_cluster(values[:count] / largest, allowed, block):
                return krylov_eigenpairs(backend, apply, size, count, tolerance, passes, seed=seed)
            if converged or (settle and step == steps):
                asymmetry = backend.to_host(mix.T @ (projected - projected.T) @ mix)
                return Eigenpairs(values[:wanted], basis.rows.T @ mix, False, asymmetry)
        if step == steps:
            break
        if capacity < min(size, basis.length + block):
            basis.restart(mixes[:, : (wanted + capacity - block) // 2])
        basis.extend(xp.roll(noise, step, axis=0), largest)
    raise NotConverged(
        f"The largest {count} components did not converge in {passes} passes, as the spectrum is "
        "almost flat where it is cut. Ask for another number of components, or pass a tol."
    )


def _has_cluster(values: HostArray, allowed: HostArray, block: int) -> bool:
    """Tell whether half a block of values are equal. A block finds no more copies than its size."""
    run = block // 2
    return bool(
        np.any(values[:-run] - values[run:] <= CLUSTER_WIDTH * (allowed[:-run] + RESIDUAL_FLOOR))
    )


def _start(xp: Array, noise: Array, guess: Array | None) -> Array:
    guessed = 0 if guess is None else min(guess.shape[1], noise.shape[1] - RANDOM_VECTORS)
    if guess is None or guessed <= 0:
        return noise
    blurred = guess[:, :guessed] + GUESS_NOISE * noise[:, :guessed]
    return xp.concat([blurred, noise[:, guessed:]], axis=1)
