"""The Krylov route, for few components of many columns: some passes, and no p x p matrix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.data.matrix import Matrix
from gpupca.data.memory import require
from gpupca.data.options import Options
from gpupca.data.sparse import Sparse
from gpupca.model.fitted import Model
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.solvers.accuracy import allowed_errors
from gpupca.solvers.eigen.deflation import deflated_eigenpairs
from gpupca.solvers.eigen.krylov import (
    MOST_PASSES,
    RANDOM_VECTORS,
    Eigenpairs,
    Tolerance,
    block_size,
    krylov_eigenpairs,
    krylov_entries,
)
from gpupca.solvers.outcome import (
    Failure,
    Outcome,
    contract_tolerance,
    enough_pairs,
    is_complete,
    judged,
    out_of_range,
    singular_values,
    usable_columns,
)
from gpupca.solvers.tier import Tier

SAMPLE_SHARE = 32  # one row in this many makes the first guess
SAMPLE_PASSES = 3
LONG_VECTORS = 2048  # from here, keeping them orthogonal outweighs a sparse product


class Scatter:
    """The scatter matrix of the centred and scaled rows, as a product with vectors."""

    def __init__(self, tier: Tier, moments: Moments, columns: Columns) -> None:
        self.tier, self.backend, self.weight = tier, moments.backend, moments.weight
        typical, sums, _ = moments.on_host()
        # Merged batches are shifted to their mean, which would fill a sparse block.
        shift = tier.source.backend.offset_for(typical, columns.deviation) * columns.center
        rest = (typical - shift + sums / moments.weight) * columns.center
        self.shift = self.backend.put(shift) if shift.any() else None
        self.rest = self.backend.put(rest / columns.scale)  # of the mean, which blocks still have
        self.factors = self.backend.put(1 / columns.scale) if columns.standardize else None

    def __call__(self, vectors: Array) -> Array:
        """Centring the scores, not the product, keeps the error in proportion to them.

        Heavy rows are the exception. They move the mean far from the other rows, whose narrow
        scores it would swamp, so it is taken off the product in float64.
        """
        offsets, total = self.rest @ vectors, 0.0
        centres_scores = not self.tier.heavy_rows
        of_scores = offsets if centres_scores else 0 * offsets
        for rows, passes in self.tier.parts():
            with rows.scope():
                found = passes.scatter_product(rows, self.shift, self.factors, vectors, of_scores)
                images, sums = map(self.backend.put, found)
            total = total + (images - self.rest[:, None] * sums if centres_scores else images)
        return total if centres_scores else total - self.rest[:, None] * (self.weight * offsets)


def fit_krylov(tier: Tier, options: Options, passes: int = MOST_PASSES) -> Outcome:
    """Raises `NotConverged` after `passes` passes."""
    source, moments = tier.source, tier.moments(diagonal=True)
    options.check_size(moments.weight, moments.count, source.width)
    columns = usable_columns(source, moments, options)
    if columns is None:
        return out_of_range(tier, moments)
    scatter = Scatter(tier, moments, columns)
    guess = partial(_guess, tier, moments, columns, options)
    is_sparse = isinstance(source, Matrix) and isinstance(source.backend, Sparse)
    is_cheap = is_sparse and source.width >= LONG_VECTORS
    return solve_scatter(scatter, moments, columns, options, passes, guess, is_cheap)


def solve_scatter(
    scatter: Callable[[Array], Array],
    moments: Moments,
    columns: Columns,
    options: Options,
    passes: int,
    guess: Callable[[int, int], Array | None] = lambda count, block: None,
    is_cheap: bool = False,
) -> Outcome:
    """Iterate on the scatter matrix, wherever its products are computed.

    `is_cheap` says that a product costs less than keeping its result orthogonal.
    """
    backend, width = moments.backend, columns.width
    tolerance = contract_tolerance(columns, options)

    def iterate(apply: Callable[[Array], Array], count: int, tolerance: Tolerance) -> Eigenpairs:
        block = block_size(count, width, options.oversamples)
        what = f"Finding {count} components of {width} columns"
        require(backend, krylov_entries(width, block), what, "Ask for fewer components.")
        if is_cheap and options.passes is None:
            block = min(block, block_size(count // 8, width))
        return krylov_eigenpairs(
            backend, apply, width, count, tolerance, options.passes or passes, block=block,
            guess=guess(count, block) if apply is scatter else None, seed=options.seed,
            settle=options.passes is not None,
        )  # fmt: skip

    solve = partial(iterate, scatter, tolerance=tolerance)
    pairs, kept = enough_pairs(solve, width, False, columns, options)
    if moments.bound.dtype != "float64" and not _symmetric_enough(pairs, kept, columns, options):
        return Outcome(failure=Failure.ROUNDING)
    rounding = moments.rounding(columns)
    if not columns.center:  # the products are then of rows that still have their mean
        mean = moments.on_host()[0] / columns.scale
        rounding = replace(rounding, mean_squares=columns.weight * float(mean @ mean))
    outcome = judged(backend, pairs, kept, rounding, columns, options, "krylov")
    if outcome.model or columns.precision.is_narrow:
        return outcome
    solve = partial(deflated_eigenpairs, backend, iterate, scatter, tolerance)
    pairs, kept = enough_pairs(solve, width, False, columns, options)
    values = singular_values(pairs.values)
    dropped = max(columns.total_norm**2 - float(np.sum(values[:kept] ** 2)), 0)
    components = backend.to_host(pairs.vectors[:, :kept]).T
    resolution = np.full(kept, 10 * columns.precision.atol * values[0])
    model = Model.of(columns, components, values, resolution, np.sqrt(dropped), "krylov")
    return Outcome(model, None if is_complete(model, rounding, options) else Failure.UNRESOLVED)


def _guess(
    tier: Tier, moments: Moments, columns: Columns, options: Options, count: int, block: int
) -> Array | None:
    """Rough components of a sample of the rows, which save passes over all of them."""
    source = tier.source
    if not isinstance(source, Matrix) or block < count + RANDOM_VECTORS:
        return None
    size = min(source.rows // SAMPLE_SHARE, 2**16, 2**23 // source.width)
    if size < 128 * block:
        return None
    scatter = Scatter(Tier(source.sample(size), tier.narrow), moments, columns)
    return krylov_eigenpairs(
        moments.backend, scatter, source.width, count, lambda values: 0 * values, SAMPLE_PASSES,
        block=block, seed=options.seed + 1, settle=True,
    ).vectors  # fmt: skip


def _symmetric_enough(pairs: Eigenpairs, kept: int, columns: Columns, options: Options) -> bool:
    """The true operator is symmetric, so what is not measures the rounding of long sums."""
    roots = singular_values(pairs.values)
    assert pairs.asymmetry is not None
    turns: HostArray = pairs.asymmetry[:, :kept] / (roots[:, None] + roots[:kept])
    allowed = allowed_errors(roots, columns, options)[:kept]
    return bool(np.all(np.linalg.norm(turns, axis=0) <= allowed))
