"""The Krylov solver, for few components of many columns: some passes, and no p x p matrix."""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.backends.base import require
from gpupca.backends.checks import AccuracyError
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.model.fitted import Model
from gpupca.moments.moments import ColumnStats, Moments
from gpupca.passes.blocks import Passes
from gpupca.passes.sparse import SparsePasses
from gpupca.solvers import accuracy
from gpupca.solvers.accuracy import checked_model, enough_pairs, singular_values
from gpupca.solvers.eigen.krylov import (
    NotConverged,
    deflated_eigenpairs,
    krylov_eigenpairs,
    krylov_entries,
)
from gpupca.solvers.eigen.subspace import RANDOM_VECTORS, Eigenpairs, Tolerance, block_size
from gpupca.solvers.gram import Standardised, centred, mean_direction
from gpupca.solvers.step import Scan, Step

# A first guess comes from one row in 32, so its passes cost a tenth of a full one. It takes at most
# 32 MB of float32, and is skipped with under 128 rows for each vector.
GUESS_RATIO, GUESS_PASSES = 32, 3
MOST_GUESS_ROWS, MOST_GUESS_ENTRIES, GUESS_ROWS_PER_VECTOR = 2**16, 2**23, 128
# A sparse product costs in proportion to its vectors, and a narrower block needs fewer in all, so
# it has one vector for every 16 components. A small fit takes the same steps as a dense one.
COMPONENTS_PER_VECTOR, SMALL_BLOCK_ENTRIES = 16, 2**15
LEAST_WIDE = 2048  # With fewer columns, iterating on the rows would save too little.
DEFLATED_RESOLUTION = 1e-12  # 10 times the absolute term of float64's contract


@dataclass(frozen=True)
class Scatter:
    """The scatter matrix of the centred and scaled rows, as a product with vectors."""

    backend: Backend
    weight: float
    shift: Array | None
    rest: Array  # the part of the scaled mean that shifted blocks still have
    factors: Array | None

    @classmethod
    def of(cls, passes: Passes, moments: Moments, columns: ColumnStats) -> "Scatter":
        backend, (typical, sums, *_) = moments.backend, moments.on_host
        # Merged batches are shifted to their mean, which would fill a sparse block.
        shift = passes.shift_for(typical, columns.deviation) * columns.center
        rest = (typical - shift + sums / moments.weight) * columns.center / columns.scale
        factors = backend.asarray(1 / columns.scale) if columns.standardize else None
        sent = backend.asarray(shift) if shift.any() else None
        return cls(backend, moments.weight, sent, backend.asarray(rest), factors)

    def times(self, scan: Scan, vectors: Array) -> Array:
        """Make one pass. Centring the scores, not the product, keeps the error in proportion.

        Heavy rows are the exception. They move the mean far from the other rows, whose float32
        scores it would swamp, so it is then subtracted from the product in float64.
        """
        total = scan.reduce(partial(self._of_part, vectors, not scan.step.heavy_rows), operator.add)
        if scan.step.heavy_rows:
            total = total - self.rest[:, None] * (self.weight * (self.rest @ vectors))
        return total

    def _of_part(self, vectors: Array, centres: bool, rows: Matrix, passes: Passes) -> Array:
        offsets = self.rest @ vectors * float(centres)
        found = passes.scatter_product(rows, self.shift, self.factors, vectors, offsets)
        images, sums = map(self.backend.asarray, found)
        return images - self.rest[:, None] * sums if centres else images


def fit_krylov(scan: Scan, options: Options) -> Model:
    moments, matrix = scan.moments(diagonal=True), scan.matrix
    options.check_size(moments.weight, moments.count, matrix.width)
    columns = accuracy.checked_columns(scan.data, moments, options)
    is_wide = matrix is scan.data and matrix.width > max(2 * matrix.rows, LEAST_WIDE)
    try:
        if is_wide and isinstance(scan.passes, SparsePasses) and options.fixed_passes is None:
            with suppress(AccuracyError):  # Only the columns' side can go on to deflation.
                return _solve_by_rows(scan, scan.passes, columns, options)
        return _solve_by_columns(scan, moments, columns, options)
    except NotConverged:
        if scan.step.is_last:
            raise
        raise AccuracyError(accuracy.SLOW) from None


def _iterate(
    scan: Scan,
    options: Options,
    backend: Backend,
    size: int,
    apply: Callable[[Array], Array],
    count: int,
    tolerance: Tolerance,
    guess: Callable[[int, int], Array | None] = lambda *_: None,
) -> Eigenpairs:
    """Find `count` pairs of an operator on vectors of this `size`, within the step's passes."""
    block = block_size(count, size, options.oversamples)
    what = f"Finding {count} components of {scan.matrix.width} columns"
    require(backend, krylov_entries(size, block), what, "Ask for fewer components.")
    fixed, is_sparse = options.fixed_passes, isinstance(scan.data, Matrix) and scan.data.is_sparse
    if is_sparse and not fixed and block * size > SMALL_BLOCK_ENTRIES:
        block = min(block, block_size(count // COMPONENTS_PER_VECTOR, size))
    return krylov_eigenpairs(
        backend, apply, size, count, tolerance, fixed or scan.step.max_passes,
        block=block, guess=guess(count, block), seed=options.seed, settle=bool(fixed),
    )  # fmt: skip


def _solve_by_columns(
    scan: Scan, moments: Moments, columns: ColumnStats, options: Options
) -> Model:
    """Iterate on `Y.T @ Y`, whose eigenvectors are the components."""
    backend, width = moments.backend, columns.width
    scatter = Scatter.of(scan.passes, moments, columns)
    product, tolerance = partial(scatter.times, scan), accuracy.contract_tolerance(columns, options)
    iterate = partial(_iterate, scan, options, backend, width)
    guess = partial(_guess, scan, scatter, options)
    solve = partial(iterate, product, tolerance=tolerance, guess=guess)
    pairs, kept = enough_pairs(solve, width, False, columns, options)
    if moments.bound.dtype != "float64" and not _symmetric_enough(pairs, kept, columns, options):
        raise AccuracyError(accuracy.ROUNDING)
    try:
        return checked_model(pairs, kept, moments, columns, options, "krylov")
    except AccuracyError as error:
        if error.model or columns.precision.is_low:
            raise

    # Float64 components that span many orders of magnitude are found again, in stages.
    solve = partial(deflated_eigenpairs, backend, iterate, product, tolerance)
    pairs, kept = enough_pairs(solve, width, False, columns, options)
    values = singular_values(pairs.values)
    dropped = max(columns.total_norm**2 - float(np.sum(values[:kept] ** 2)), 0)
    components = backend.to_host(pairs.vectors[:, :kept]).T
    resolution = np.full(kept, DEFLATED_RESOLUTION * values[0])
    model = Model.of(columns, components, values, resolution, np.sqrt(dropped), "krylov")
    of_dropped = sum(accuracy.dropped_errors(moments, columns.scale, model, is_unshifted=True))
    if not accuracy.is_rest_accurate(model, of_dropped, options):
        raise AccuracyError(accuracy.UNRESOLVED, model)
    return model


def _solve_by_rows(
    scan: Scan, passes: SparsePasses, columns: ColumnStats, options: Options
) -> Model:
    """Iterate on `Y @ Y.T`. For wide sparse rows, the shorter basis saves most of the time."""
    matrix, rows = scan.matrix, Standardised(scan, columns)
    transposed = passes.transposed(matrix, rows.shift, rows.factors)
    direction = mean_direction(matrix) * options.center

    def product(left: Array) -> Array:
        scan.n_passes += 1
        left, offsets = centred(left, direction), np.zeros(left.shape[1])
        return centred(passes.scatter_product(transposed, None, None, left, offsets)[0], direction)

    tolerance = accuracy.contract_tolerance(columns, options)
    solve = partial(_iterate, scan, options, HOST, matrix.rows, product, tolerance=tolerance)
    pairs, kept = enough_pairs(solve, matrix.rows, False, columns, options)
    squares = passes.moments(transposed, None, diagonal=True)
    squares = replace(squares, sums=0 * squares.sums)  # The rows of Y are not centred.
    components = partial(rows.components, pairs.vectors, kept)
    return checked_model(pairs, kept, squares, columns, options, "krylov", components)


def _guess(scan: Scan, scatter: Scatter, options: Options, count: int, block: int) -> Array | None:
    """Return rough components of a sample of the rows, which save passes over all of them."""
    matrix = scan.data
    if not isinstance(matrix, Matrix) or block < count + RANDOM_VECTORS:
        return None
    size = min(matrix.rows // GUESS_RATIO, MOST_GUESS_ROWS, MOST_GUESS_ENTRIES // matrix.width)
    if size < GUESS_ROWS_PER_VECTOR * block:
        return None
    product = partial(scatter.times, Scan(matrix.sample(size), Step("krylov", scan.step.passes)))
    return krylov_eigenpairs(
        scatter.backend, product, matrix.width, count, lambda values: 0 * values, GUESS_PASSES,
        block=block, seed=options.seed + 1, settle=True,
    ).vectors  # fmt: skip


def _symmetric_enough(pairs: Eigenpairs, kept: int, columns: ColumnStats, options: Options) -> bool:
    """Tell whether the products' asymmetry, which is all rounding, is within the contract."""
    roots = singular_values(pairs.values)
    assert pairs.asymmetry is not None
    turns: HostArray = pairs.asymmetry[:, :kept] / (roots[:, None] + roots[:kept])
    allowed = accuracy.allowed_errors(roots, columns, options)[:kept]
    return bool(np.all(np.linalg.norm(turns, axis=0) <= allowed))
