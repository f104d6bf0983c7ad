"""The algebraically largest eigenpairs of a symmetric operator, by block Krylov."""

from collections.abc import Callable
from functools import partial

import array_api_extra as xpx
import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.data.precision import FLOAT64
from gpupca.solvers.eigen.subspace import (
    RANDOM_VECTORS,
    Eigenpairs,
    Tolerance,
    block_size,
    orthonormalise,
    random_columns,
    tightened_on_plateau,
)

MOST_PASSES = 300  # over 10 times what a flat spectrum takes
# A residual under this fraction of the largest eigenvalue may be only rounding, so it gets only a
# few more steps in which to fall.
RESIDUAL_FLOOR, STEPS_AT_FLOOR = 32 * 2.0**-52, 8
# A basis has 512 MB at most, but from 4 to 11 blocks, so that a usual solve needs no restart.
BASIS_ENTRIES, LEAST_BLOCKS, MOST_BLOCKS = 2**26, 4, 11
CLUSTER_WIDTH = 100  # Values within this many tolerances may be copies of one eigenvalue.
GUESS_NOISE = 0.02  # An exact guess would converge before a direction that it lacks could show.
# Deflation, in fractions of a stage's largest eigenvalue. A stage locks the pairs above the first,
# solved to float64's limit, so that what they leave in the operator is under the contract's
# absolute term. The last stage resolves values down to the second.
LOCKED_RATIO, LAST_RATIO = 1e-2, 1e-5
NEGLIGIBLE = 1e-29  # Its root is 30 times under the contract's absolute term.


class Basis:
    """Block Lanczos with full reorthogonalisation.

    For the basis Q, `apply(Q) = Q @ projected + rest @ last`. That is because only the latest
    block's product has a part outside the basis.
    """

    def __init__(
        self, backend: Backend, apply: Callable[[Array], Array], start: Array, capacity: int
    ) -> None:
        self.backend, self.apply = backend, apply
        self._rows = backend.zeros((capacity, start.shape[0]))
        self.length = 0
        self.projected = backend.zeros((0, 0))
        self._append(orthonormalise(backend, start), backend.zeros((start.shape[1], 0)))

    @property
    def rows(self) -> Array:
        return self._rows[: self.length, :]

    def _split(self, vectors: Array) -> tuple[Array, Array]:
        """Return the vectors' coordinates in the basis, and what of them lies outside it."""
        inside = self.backend.threaded_product(self.rows, vectors)
        return inside, vectors - self.backend.threaded_product(self.rows.T, inside)

    def _append(self, fresh: Array, coupling: Array) -> None:
        xp, before, width = self.backend.xp, self.length, fresh.shape[1]
        self.length += width
        self._rows = xpx.at(self._rows)[before : self.length, :].set(fresh.T)
        images = self.apply(fresh)
        inside, self.rest = self._split(images)
        self.projected = xp.concat([xp.concat([self.projected, coupling]), inside], axis=1)
        self.last = self.backend.asarray(np.eye(width, self.length, before))

    def extend(self, noise: Array, size: float) -> None:
        """Add the next block, for an operator whose largest eigenvalue is about `size`.

        A trace of `noise` gives a direction to any column of the rest that has vanished.
        """
        room = min(noise.shape[0] - self.length, noise.shape[1])
        fresh = (self.rest / size + FLOAT64.eps * noise)[:, :room]
        fresh = orthonormalise(self.backend, fresh)
        for _ in range(2):
            inside, outside = self._split(fresh)
            fresh = orthonormalise(self.backend, outside)
            if self.backend.number(self.backend.xp.sum(inside**2)) < 0.5:
                break  # Little cancelled, so nothing of the basis is left.
        self._append(fresh, (fresh.T @ self.rest) @ self.last)

    def restart(self, mix: Array) -> None:
        """Keep only these combinations of the basis."""
        kept = self.backend.threaded_product(self.rows.T, mix).T
        self.length = kept.shape[0]
        self._rows = xpx.at(self._rows)[: self.length, :].set(kept)
        self.projected, self.last = mix.T @ self.projected @ mix, self.last @ mix


class NotConverged(ValueError):
    pass


def _capacity(size: int, block: int, wanted: int) -> int:
    """Return the vectors that a basis holds before it is restarted."""
    blocks = min(max(BASIS_ENTRIES // (size * block), LEAST_BLOCKS), MOST_BLOCKS)
    return min(size, max(wanted + blocks * block, 2 * wanted + block))


def krylov_entries(size: int, block: int) -> int:
    """Return the float64 entries that an iteration holds at its peak."""
    capacity = _capacity(size, block, block)
    return size * (2 * capacity + 8 * block) + 6 * capacity**2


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
    steps, at_floor, largest = passes * -(-count // block), 0, 1.0
    for step in range(1, steps + 1):
        is_full, is_last = capacity < min(size, basis.length + block), step == steps
        # A narrow block takes many cheap steps, so only every third is worth its eigensolve.
        if block < count and step % 3 != 1 and not (is_full or is_last or basis.length == size):
            basis.extend(xp.roll(noise, step, axis=0), largest)
            continue
        projected = basis.projected
        values, mixes = backend.eigh((projected + projected.T) / 2)
        largest, mix = float(np.abs(values).max()) or 1.0, mixes[:, : min(wanted, basis.length)]
        if basis.length >= wanted:
            rest, weights = basis.rest / largest, basis.last @ mix[:, :count]
            norms = backend.to_host(xp.linalg.vector_norm(rest @ weights, axis=0))
            plain = tolerance(values[:wanted])[:count] / largest
            allowed = tightened_on_plateau(plain, values[:wanted] / largest, size)
            at_floor += bool(np.all(norms <= allowed + RESIDUAL_FLOOR))
            is_exhausted = at_floor > STEPS_AT_FLOOR or basis.length == size
            converged = is_exhausted or np.all(norms <= allowed)
            may_miss_copies = converged and block < count
            if may_miss_copies and _has_cluster(values[:count] / largest, plain, block):
                return krylov_eigenpairs(backend, apply, size, count, tolerance, passes, seed=seed)
            if converged or (settle and is_last):
                asymmetry = backend.to_host(mix.T @ (projected - projected.T) @ mix)
                return Eigenpairs(values[:wanted], basis.rows.T @ mix, False, asymmetry)
        if is_last:
            break
        if is_full:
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


def deflated_eigenpairs(
    backend: Backend,
    solve: Callable[[Callable[[Array], Array], int, Tolerance], Eigenpairs],
    apply: Callable[[Array], Array],
    tolerance: Tolerance,
    count: int,
) -> Eigenpairs:
    """Find pairs that span many orders of magnitude: `solve`, project them out, and repeat.

    `apply` must be `X.T @ (X @ v)` from the data. Its error then shrinks with `X @ v`, where a
    formed matrix would keep an error of the size of its largest eigenvalue.
    """
    xp = backend.xp
    values: HostArray = np.zeros(0)
    locked = None
    while (missing := count - len(values)) > 0:
        floor = NEGLIGIBLE * values.max(initial=0)
        operator = apply if locked is None else partial(_deflated, apply, locked)
        pairs = solve(operator, missing, partial(_stage_tolerance, tolerance, missing, floor))
        taken = _taken(pairs.values[:missing], floor)
        found = pairs.vectors[:, :taken]
        values = np.append(values, pairs.values[:taken])
        locked = found if locked is None else xp.concat([locked, found], axis=1)
        locked = orthonormalise(backend, locked)
    return Eigenpairs(np.minimum.accumulate(values), locked)


def _deflated(apply: Callable[[Array], Array], locked: Array, vectors: Array) -> Array:
    def without_locked(columns: Array) -> Array:
        for _ in range(2):  # One round leaves the rounding of a part that may dwarf the rest.
            columns = columns - locked @ (locked.T @ columns)
        return columns

    return without_locked(apply(without_locked(vectors)))


def _taken(values: HostArray, floor: float) -> int:
    if values[0] <= floor or values[-1] >= LAST_RATIO * values[0]:
        return len(values)
    return int(np.count_nonzero(values >= LOCKED_RATIO * values[0]))


def _stage_tolerance(
    tolerance: Tolerance, count: int, floor: float, values: HostArray
) -> HostArray:
    taken = _taken(values[:count], floor)
    if taken == count:
        return tolerance(values) + floor
    return np.where(np.arange(len(values)) < taken, floor, np.inf)
