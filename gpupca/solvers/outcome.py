"""Turning the eigenpairs of a scatter or Gram matrix into a model, and judging its accuracy."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray, Products
from gpupca.backends.arithmetic import PACKED
from gpupca.data.matrix import Source
from gpupca.data.options import Options
from gpupca.model.counts import count_to_keep
from gpupca.model.fitted import Model
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.solvers.accuracy import (
    CLEAR_OF_ERROR,
    Rounding,
    allowed_errors,
    dropped_tolerance,
    in_range,
    meets_contract,
)
from gpupca.solvers.eigen.choose import top_eigenpairs
from gpupca.solvers.eigen.krylov import Eigenpairs, Tolerance
from gpupca.solvers.tier import Tier

FIRST_COUNT = 32  # The search for a share of the variance starts with 32 components.
# The first 2k + 64 pairs each get their own error estimate. One bound serves all the others.
EXTRA_JUDGED = 64


class Failure(Enum):
    """Why a fit moves on, in the words that its user sees."""

    FLOAT16_RANGE = "a value far larger than any in the sample overflowed float16"
    RANGE = "the squares of the data overflowed or vanished"
    NOISE = "random rounding would have taken the estimated error past the contract"
    ROUNDING = "the estimated rounding error was past the contract"
    UNRESOLVED = "the dropped variance, or the smallest kept one, was too near the rounding error"
    SLOW = "the iteration had cost as much as the next route"

    def rules_out(self, products: Products) -> set[Products]:
        """Return the arithmetic that would fail in the same way, once `products` has."""
        if self is Failure.SLOW:
            return set()
        if self is Failure.FLOAT16_RANGE:
            return set(PACKED)
        if self is Failure.NOISE:
            return {products}
        return set(Products) - {Products.DOUBLE} | {products}


@dataclass(frozen=True)
class Outcome:
    """A route's result. If it has both fields, the model is kept unless a safer route succeeds."""

    model: Model | None = None
    failure: Failure | None = None

    @property
    def reason(self) -> str:
        return self.failure.value if self.failure else ""


def usable_columns(source: Source, moments: Moments, options: Options) -> Columns | None:
    """Return the column statistics, or None if the squares left their range. NaN is refused."""
    _, sums, diagonal = moments.on_host()
    if not np.isfinite(sums).all():
        for part in source.parts():
            part.refuse_non_finite()
    columns = moments.columns(options)
    return columns if in_range(sums, diagonal, moments.bound.dtype, columns, options) else None


def out_of_range(tier: Tier, moments: Moments) -> Outcome:
    """Name the failure of moments for which `usable_columns` gave None."""
    _, sums, diagonal = moments.on_host()
    overflowed = np.isfinite(sums).all() and not np.isfinite(diagonal).all()
    was_packed = tier.products in PACKED and moments.squares.ndim == 2
    return Outcome(failure=Failure.FLOAT16_RANGE if overflowed and was_packed else Failure.RANGE)


def singular_values(values: HostArray) -> HostArray:
    return np.asarray(np.sqrt(np.maximum(values, 0)))


def contract_tolerance(columns: Columns, options: Options) -> Tolerance:
    """Allow an iteration half of the contract's error, which leaves half for rounding."""

    def tolerance(values: HostArray) -> HostArray:
        roots = singular_values(values)
        return np.asarray(roots * allowed_errors(roots, columns, options) / 2)

    return tolerance


def enough_pairs(
    solve: Callable[[int], Eigenpairs], size: int, at_once: bool, columns: Columns, options: Options
) -> tuple[Eigenpairs, int]:
    """Return enough eigenpairs from `solve`, and how many of them to keep.

    A share of the variance has no known count. It is solved for all the pairs if `at_once` is
    true, and otherwise for twice as many each time until they hold that share.
    """
    count = options.most_components(columns.weight, columns.count, columns.width)
    if isinstance(options.n_components, float) and not at_once:
        count = min(count, FIRST_COUNT)
    count = min(max(count, 1), size)
    while True:
        pairs = solve(count)
        exact = len(pairs.values) if pairs.are_exact else count
        kept = count_to_keep(singular_values(pairs.values[:exact]), columns, options)
        if kept <= exact or exact == size:
            return pairs, kept
        count = min(2 * exact, size)


def pairs_of_matrix(
    backend: Backend, matrix: Array, columns: Columns, options: Options
) -> tuple[Eigenpairs, int]:
    """Return `enough_pairs` of a scatter or Gram matrix that has been formed."""
    size, tolerance = matrix.shape[0], contract_tolerance(columns, options)
    solve = partial(top_eigenpairs, backend, matrix, columns.total_norm**2, tolerance=tolerance)
    return enough_pairs(solve, size, size <= backend.largest_dense, columns, options)


def judged(
    pairs: Eigenpairs,
    kept: int,
    rounding: Rounding,
    columns: Columns,
    options: Options,
    route: str,
    components_of: Callable[[], Array] | None = None,
) -> Outcome:
    """Make the model if its estimated errors allow. By default the vectors are its components."""
    values = np.maximum(pairs.values[: 2 * kept + EXTRA_JUDGED], 0)
    vectors = HOST.put(pairs.vectors[:, : len(values)])
    errors = rounding.errors(values, vectors, kept)
    # Float64 products of narrower input are accepted, though QR may still be asked to do better.
    always_enough = rounding.bound.dtype == "float64" and columns.precision.is_narrow
    if not (always_enough or meets_contract(values, errors, kept, columns, options)):
        errors = rounding.without_noise().errors(values, vectors, kept)
        is_noise = meets_contract(values, errors, kept, columns, options)
        return Outcome(failure=Failure.NOISE if is_noise else Failure.ROUNDING)
    roots = np.sqrt(values)
    values, errors = (np.append(a, np.zeros(kept))[:kept] for a in (values, errors))
    components = vectors[:, :kept].T if components_of is None else components_of()
    dropped_norm = np.sqrt(max(columns.total_norm**2 - values.sum(), 0))
    noise = columns.noise_along(components)
    model = Model.of(columns, components, roots, 2 * np.sqrt(errors), dropped_norm, route, noise)

    is_surely_noise = ~model.is_signal & (values + errors <= noise**2)
    # Even noise has its size reported, so its root must be within the contract.
    allowed = allowed_errors(np.append(roots[0], np.sqrt(values)), columns, options)[1:]
    is_surely_noise &= np.sqrt(values + errors) - np.sqrt(values) <= allowed
    is_decided = ((values >= CLEAR_OF_ERROR * errors) | is_surely_noise)[: columns.rank_bound]
    if is_decided.all() and is_complete(model, rounding, options):
        return Outcome(model)
    is_noise = bool(rounding.noise.any())
    is_noise = is_noise and is_complete(model, rounding.without_noise(), options)
    return Outcome(model, Failure.NOISE if is_noise else Failure.UNRESOLVED)


def is_complete(model: Model, rounding: Rounding, options: Options) -> bool:
    """Tell whether no column is hidden, and the dropped variance is known within the contract.

    That variance is the total less the kept, so it has the errors of both.
    """
    dropped, columns = model.dropped_norm**2, model.columns
    error = rounding.dropped_error(dropped, columns.total_norm**2)
    tolerance, least = (
        dropped_tolerance(options),
        columns.precision.atol * model.singular_values[:1].sum(),
    )
    # The contract's absolute term serves for what is dropped, unless whole columns are that small.
    floor = min((columns.rank_bound - model.size) * least**2, tolerance * columns.least_resolved**2)
    allowed = tolerance * dropped + floor
    return model.hidden_column is None and (model.size >= columns.rank_bound or error <= allowed)
