"""The Krylov route, for few components of many columns: some passes, and no p x p matrix."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.passes import Passes
from gpupca.data.matrix import Matrix
from gpupca.data.memory import require
from gpupca.data.options import Options
from gpupca.model.fitted import Model
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.solvers.accuracy import Rounding, allowed_errors
from gpupca.solvers.eigen.deflation import deflated_eigenpairs
from gpupca.solvers.eigen.krylov import (
    MOST_PASSES,
    RANDOM_VECTORS,
    Eigenpairs,
    NotConverged,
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

# A first guess comes from one row in 32, so its passes cost a tenth of one over all the rows. It
# was chosen to have at most 32 MB of float32, and is skipped with under 128 rows for each vector.
GUESS_SHARE, GUESS_PASSES = 32, 3
MOST_GUESS_ROWS, MOST_GUESS_ENTRIES, GUESS_ROWS_PER_VECTOR = 2**16, 2**23, 128
# A sparse product costs in proportion to its vectors, so a narrow block, which needs fewer of them
# in all, is cheaper. It has one vector for every 8 components. A small block is left as it is, so
# that a small sparse fit takes the very steps of its dense twin.
COMPONENTS_PER_VECTOR, SMALL_BLOCK_ENTRIES = 8, 2**15
DEFLATED_RESOLUTION = 1e-12  # This is 10 times the float64 contract's absolute term.


@dataclass(frozen=True)
class Scatter:
    """The scatter matrix of the centred and scaled rows, as a product with vectors."""

    backend: Backend
    weight: float
    shift: Array | None
    rest: Array  # This is the part of the scaled mean that shifted blocks still have.
    factors: Array | None

    @classmethod
    def of(cls, passes: Passes, moments: Moments, columns: Columns) -> "Scatter":
        put, (typical, sums, _) = moments.backend.put, moments.on_host()
        # Merged batches are shifted to their mean, which would fill a sparse block.
        shift = passes.shift_for(typical, columns.deviation) * columns.center
        rest = (typical - shift + sums / moments.weight) * columns.center / columns.scale
        factors = put(1 / columns.scale) if columns.standardize else None
        return cls(
            moments.backend, moments.weight, put(shift) if shift.any() else None, put(rest), factors
        )

    def times(self, tier: Tier, vectors: Array) -> Array:
        """Make one pass. Centring the scores, not the product, keeps the error in proportion.

        Heavy rows are the exception. They move the mean far from the other rows, whose narrow
        scores it would swamp, so it is taken off the product in float64.
        """
        total = tier.reduce(partial(self._of_part, vectors, not tier.heavy_rows), operator.add)
        if tier.heavy_rows:
            total = total - self.rest[:, None] * (self.weight * (self.rest @ vectors))
        return total

    def _of_part(self, vectors: Array, centres: bool, rows: Matrix, passes: Passes) -> Array:
        offsets = self.rest @ vectors * float(centres)
        with rows.scope():
            found = passes.scatter_product(rows, self.shift, self.factors, vectors, offsets)
            images, sums = map(self.backend.put, found)
        return images - self.rest[:, None] * sums if centres else images


def fit_krylov(
    tier: Tier, options: Options, passes: int = MOST_PASSES, may_give_way: bool = False
) -> Outcome:
    """Fit within `passes` passes. Past them, fail as slow if `may_give_way`, and else raise."""
    source, moments = tier.source, tier.column_moments()
    options.check_size(moments.weight, moments.count, source.width)
    columns = usable_columns(source, moments, options)
    if columns is None:
        return out_of_range(tier, moments)
    try:
        return _solve(tier, moments, columns, options, passes)
    except NotConverged:
        if not may_give_way:
            raise
        return Outcome(failure=Failure.SLOW)


def _solve(
    tier: Tier, moments: Moments, columns: Columns, options: Options, passes: int
) -> Outcome:
    backend, width = moments.backend, columns.width
    scatter, tolerance = (
        Scatter.of(tier.passes, moments, columns),
        contract_tolerance(columns, options),
    )
    product = partial(scatter.times, tier)
    is_cheap = isinstance(tier.source, Matrix) and tier.source.is_sparse

    def iterate(apply: Callable[[Array], Array], count: int, tolerance: Tolerance) -> Eigenpairs:
        block = block_size(count, width, options.oversamples)
        what = f"Finding {count} components of {width} columns"
        require(backend, krylov_entries(width, block), what, "Ask for fewer components.")
        if is_cheap and options.passes is None and block * width > SMALL_BLOCK_ENTRIES:
            block = min(block, block_size(count // COMPONENTS_PER_VECTOR, width))
        guess = _guess(tier, scatter, options, count, block) if apply is product else None
        return krylov_eigenpairs(
            backend, apply, width, count, tolerance, options.passes or passes, block=block,
            guess=guess, seed=options.seed, settle=options.passes is not None,
        )  # fmt: skip

    solve = partial(iterate, product, tolerance=tolerance)
    pairs, kept = enough_pairs(solve, width, False, columns, options)
    if moments.bound.dtype != "float64" and not _symmetric_enough(pairs, kept, columns, options):
        return Outcome(failure=Failure.ROUNDING)
    rounding = Rounding.of(moments, columns)
    if not columns.center:  # The products are then of rows that still have their mean.
        mean = moments.on_host()[0] / columns.scale
        rounding = replace(rounding, mean_squares=columns.weight * float(mean @ mean))
    outcome = judged(pairs, kept, rounding, columns, options, "krylov")
    if outcome.model or columns.precision.is_narrow:
        return outcome

    # Float64 components that span many orders of magnitude are found again, in stages.
    solve = partial(deflated_eigenpairs, backend, iterate, product, tolerance)
    pairs, kept = enough_pairs(solve, width, False, columns, options)
    values = singular_values(pairs.values)
    dropped = max(columns.total_norm**2 - float(np.sum(values[:kept] ** 2)), 0)
    components = backend.to_host(pairs.vectors[:, :kept]).T
    resolution = np.full(kept, DEFLATED_RESOLUTION * values[0])
    model = Model.of(columns, components, values, resolution, np.sqrt(dropped), "krylov")
    return Outcome(model, None if is_complete(model, rounding, options) else Failure.UNRESOLVED)


def _guess(tier: Tier, scatter: Scatter, options: Options, count: int, block: int) -> Array | None:
    """Return rough components of a sample of the rows, which save passes over all of them."""
    source = tier.source
    if not isinstance(source, Matrix) or block < count + RANDOM_VECTORS:
        return None
    size = min(source.rows // GUESS_SHARE, MOST_GUESS_ROWS, MOST_GUESS_ENTRIES // source.width)
    if size < GUESS_ROWS_PER_VECTOR * block:
        return None
    product = partial(scatter.times, Tier(source.sample(size), tier.narrow))
    return krylov_eigenpairs(
        scatter.backend, product, source.width, count, lambda values: 0 * values, GUESS_PASSES,
        block=block, seed=options.seed + 1, settle=True,
    ).vectors  # fmt: skip


def _symmetric_enough(pairs: Eigenpairs, kept: int, columns: Columns, options: Options) -> bool:
    """Tell whether the products' asymmetry, which is all rounding, is within the contract."""
    roots = singular_values(pairs.values)
    assert pairs.asymmetry is not None
    turns: HostArray = pairs.asymmetry[:, :kept] / (roots[:, None] + roots[:kept])
    allowed = allowed_errors(roots, columns, options)[:kept]
    return bool(np.all(np.linalg.norm(turns, axis=0) <= allowed))
