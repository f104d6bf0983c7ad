"""The algebraically largest eigenpairs of a symmetric operator, by block Krylov."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import rounded_up
from gpupca.backends.costs import Costs
from gpupca.solvers.eigen.basis import Basis
from gpupca.solvers.eigen.orthonormal import random_columns

# Given Ritz values from the largest down, the residual norm that each may have.
Tolerance = Callable[[HostArray], HostArray]

# Small residuals do not show that nothing was missed. Enough random vectors do.
RANDOM_VECTORS = 8
MOST_PASSES = 300
# A residual this small, beside the largest eigenvalue, may be rounding: or may yet fall.
RESIDUAL_FLOOR = 32 * 2.0**-52
STEPS_AT_FLOOR = 8
USUAL_STEPS = 8  # in which block Krylov takes variances 1/i to the contract
STEP_LAUNCHES, STEP_WAITS = 50, 5


class NotConverged(ValueError):
    pass


@dataclass(frozen=True)
class Eigenpairs:
    """Values from the largest down, and vectors as columns.

    There may be more than were asked for. From an iteration, those are only approximate.
    """

    values: HostArray
    vectors: Array
    are_exact: bool = True  # the extra pairs too
    # Entry (j, i) is how far from symmetric the operator's rounding was between those vectors.
    asymmetry: HostArray | None = None


def block_size(count: int, size: int, oversamples: int = RANDOM_VECTORS) -> int:
    """A multiple of 8, which matrix kernels prefer."""
    return min(size, rounded_up(count + max(oversamples, RANDOM_VECTORS), 8))


def _capacity(size: int, block: int, wanted: int) -> int:
    """The vectors in a basis, before it is restarted."""
    blocks = min(max(2**26 // (size * block), 4), 11)
    return min(size, max(wanted + blocks * block, 2 * wanted + block))


def krylov_entries(size: int, block: int) -> int:
    """The float64 entries that an iteration holds at its peak."""
    capacity = _capacity(size, block, block)
    return size * (2 * capacity + 8 * block) + 6 * capacity**2


def krylov_step_seconds(costs: Costs, size: int, block: int) -> float:
    """The price of a usual step without its product, when the basis has about five blocks."""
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
    """Block Krylov (Musco and Musco 2015) with thick restarts, on float64 columns.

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
            converged = (
                np.all(norms <= allowed) or at_floor > STEPS_AT_FLOOR or basis.length == size
            )
            if (
                converged
                and block < count
                and _has_cluster(values[:count] / largest, allowed, block)
            ):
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
    """A block finds no more copies of an eigenvalue than it is wide, so these may not be all."""
    run = block // 2
    return bool(np.any(values[:-run] - values[run:] <= 100 * (allowed[:-run] + RESIDUAL_FLOOR)))


def _start(xp: Array, noise: Array, guess: Array | None) -> Array:
    guessed = 0 if guess is None else min(guess.shape[1], noise.shape[1] - RANDOM_VECTORS)
    if guess is None or guessed <= 0:
        return noise
    # An exact guess would pass the test at once, before a direction that it lacks could show.
    return xp.concat([guess[:, :guessed] + 0.02 * noise[:, :guessed], noise[:, guessed:]], axis=1)
