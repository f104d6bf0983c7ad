"""The algebraically largest eigenpairs of a symmetric operator: dense, or by block Krylov."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.solvers.orthonormal import orthonormalise, random_columns, unit_columns

# Given Ritz values from the largest down, the residual norm that each may have.
Tolerance = Callable[[HostArray], HostArray]

# Small residuals do not show that nothing was missed. Enough random vectors do.
RANDOM_VECTORS = 8
MOST_PASSES = 300
RESIDUAL_FLOOR = 32 * 2.0**-52  # of the largest eigenvalue


class NotConverged(ValueError):
    pass


@dataclass(frozen=True)
class Eigenpairs:
    """Values from the largest down, and vectors as columns.

    There may be more than were asked for. From an iteration, those are only approximate.
    """

    values: HostArray
    vectors: Array
    # Entry (j, i) is how far from symmetric the operator's rounding was between those vectors.
    asymmetry: HostArray | None = None


def block_size(count: int, size: int, oversamples: int = RANDOM_VECTORS) -> int:
    """A multiple of 8, which matrix kernels prefer."""
    return min(size, -(-(count + max(oversamples, RANDOM_VECTORS)) // 8) * 8)


def _most_blocks(size: int, block: int) -> int:
    return min(max(2**26 // (size * block), 4), 12)


def krylov_entries(size: int, block: int) -> int:
    """The float64 entries that an iteration holds at its peak."""
    basis = min(size, block * _most_blocks(size, block))
    return size * (3 * basis + 6 * block) + 6 * basis**2


def top_eigenpairs(backend: Backend, matrix: Array, count: int, tolerance: Tolerance) -> Eigenpairs:
    """At least `count` pairs of a float64 matrix, by whichever way is cheaper."""
    size = matrix.shape[0]
    block = block_size(count, size)
    too_large = size > backend.largest_dense
    if too_large or size >= max(backend.takes_whole_spectrum, 20 * block):
        passes = MOST_PASSES if too_large else size // block
        try:
            return krylov_eigenpairs(
                backend, lambda vectors: matrix @ vectors, size, count, tolerance, passes
            )
        except NotConverged:
            if too_large:
                raise
    return Eigenpairs(*backend.eigh(matrix, block))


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
    or with `settle` returns what it has.
    """
    xp = backend.xp
    block = block or block_size(count, size)
    noise = random_columns(backend, size, block, seed)
    basis = orthonormalise(backend, _start(xp, noise, guess))
    images = apply(basis)
    projected = basis.T @ images
    for done in range(1, passes + 1):
        values, mixes = backend.eigh((projected + projected.T) / 2)
        mix = mixes[:, :block]
        residuals = images @ mix - basis @ (projected @ mix)
        largest = float(np.abs(values).max()) or 1.0
        norms = backend.to_host(xp.linalg.vector_norm(residuals[:, :count] / largest, axis=0))
        converged = np.all(norms <= tolerance(values[:block])[:count] / largest + RESIDUAL_FLOOR)
        room = size - basis.shape[1]
        if converged or room == 0 or (settle and done == passes):
            asymmetry = backend.to_host(mix.T @ (projected - projected.T) @ mix)
            return Eigenpairs(values[:block], basis @ mix, asymmetry)
        if done == passes:
            break
        if basis.shape[1] >= (most := _most_blocks(size, block)) * block:
            keep = mixes[:, : most // 2 * block]
            basis, images, projected = basis @ keep, images @ keep, keep.T @ projected @ keep
        # A trace of noise gives a residual that has vanished a new direction.
        fresh = unit_columns(backend, residuals) + 1e-12 * xp.roll(noise, done, axis=0)
        fresh = fresh[:, : min(block, room)]
        for _ in range(2):
            fresh = orthonormalise(backend, fresh - basis @ (basis.T @ fresh))
        fresh_images = apply(fresh)
        projected = xp.concat([projected, fresh.T @ images])
        basis, images = xp.concat([basis, fresh], axis=1), xp.concat([images, fresh_images], axis=1)
        projected = xp.concat([projected, basis.T @ fresh_images], axis=1)
    raise NotConverged(
        f"The largest {count} components did not converge in {passes} passes, as the spectrum is "
        "almost flat where it is cut. Ask for another number of components, or pass a tol."
    )


def _start(xp: Array, noise: Array, guess: Array | None) -> Array:
    guessed = 0 if guess is None else min(guess.shape[1], noise.shape[1] - RANDOM_VECTORS)
    if guess is None or guessed <= 0:
        return noise
    # An exact guess would pass the test at once, before a direction that it lacks could show.
    return xp.concat([guess[:, :guessed] + 0.02 * noise[:, :guessed], noise[:, guessed:]], axis=1)
