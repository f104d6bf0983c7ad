"""Eigenpairs that span many orders of magnitude, found a few orders at a time."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.solvers.eigen.krylov import Eigenpairs, Tolerance
from gpupca.solvers.eigen.orthonormal import orthonormalise

# These are shares of the largest eigenvalue, and follow from float64's contract. A stage that
# others follow takes the values above the first, and solves them to float64's limit, so that what
# they leave in the operator is under the absolute term. The last stage resolves down to the second.
LOCKED_RATIO, LAST_RATIO = 1e-2, 1e-5
NEGLIGIBLE = 1e-29  # The root of this is 30 times under the absolute term.


def deflated_eigenpairs(
    backend: Backend,
    solve: Callable[[Callable[[Array], Array], int, Tolerance], Eigenpairs],
    apply: Callable[[Array], Array],
    tolerance: Tolerance,
    count: int,
) -> Eigenpairs:
    """Call `solve` again and again, each time with the pairs found so far projected out.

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
