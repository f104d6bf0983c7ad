"""The Krylov route, for few components of many columns: some passes, and no p x p matrix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from gpupca.backends import Array, HostArray, Products
from gpupca.core.accuracy import allowed_errors
from gpupca.core.columns import Columns
from gpupca.core.matrix import Matrix, Source
from gpupca.core.memory import require
from gpupca.core.moments import Moments
from gpupca.core.options import Options
from gpupca.solvers.attempt import (
    Attempt,
    contract_tolerance,
    enough_pairs,
    judged,
    rounding_of,
    singular_values,
    usable_columns,
)
from gpupca.solvers.eigen import (
    MOST_PASSES,
    Eigenpairs,
    block_size,
    krylov_eigenpairs,
    krylov_entries,
)

SAMPLE_SHARE = 32  # one row in this many makes the first guess
SAMPLE_PASSES = 4


class Scatter:
    """The scatter matrix of the centred and scaled rows, as a product with vectors."""

    def __init__(
        self, source: Source, moments: Moments, columns: Columns, products: Products
    ) -> None:
        self.source, self.products, self.backend = source, products, moments.backend
        shift = moments.on_host()[0]
        # Merged batches are shifted to their mean, which would fill a sparse block.
        self.shift = source.backend.offset_for(shift, columns.deviation)
        step = self.backend.put(shift - self.shift)
        blocks = replace(
            moments, sums=moments.sums + moments.weight * step, shift=moments.shift - step
        )
        self.left, self.right = blocks.correction(blocks.step_to_centre(columns.center))
        self.scale = self.backend.put(columns.scale[:, None])

    def __call__(self, vectors: Array) -> Array:
        vectors = vectors / self.scale
        images = self.left.T @ (self.right @ vectors)
        for part in self.source.parts():
            with part.scope():
                images += self.backend.put(self._product(part, vectors))
        return images / self.scale

    def _product(self, part: Matrix, vectors: Array) -> Array:
        shift = part.vector(self.shift, self.products) if self.shift.any() else None
        vectors = part.vector(vectors, self.products)

        def terms(rows: slice) -> list[Array]:
            block = part.weighted_block(rows, self.products, shift)
            return [(block @ vectors).T @ block]

        return part.total(terms, self.products, vectors.shape[1])[0].T


def column_moments(source: Source, products: Products) -> Moments:
    def of(part: Matrix) -> Moments:
        with part.scope():
            return Moments.of(part, products, diagonal=True)

    return reduce(Moments.merge, map(of, source.parts()))


def fit_krylov(
    source: Source, options: Options, products: Products, passes: int = MOST_PASSES
) -> Attempt:
    """Raises `NotConverged` after `passes` passes."""
    moments = column_moments(source, products)
    options.check_size(moments.weight, moments.count, source.width)
    columns = usable_columns(source, moments, options, products)
    if columns is None:
        return Attempt()
    scatter = Scatter(source, moments, columns, products)
    guess = partial(_guess, source, columns, options, products)
    return solve_scatter(scatter, moments, columns, options, products, passes, guess)


def solve_scatter(
    scatter: Callable[[Array], Array],
    moments: Moments,
    columns: Columns,
    options: Options,
    products: Products,
    passes: int,
    guess: Callable[[int, int], Array | None] = lambda count, block: None,
) -> Attempt:
    """Iterate on the scatter matrix, wherever its products are computed."""
    backend, width = moments.backend, columns.width
    tolerance = contract_tolerance(columns, options)

    def solve(count: int) -> Eigenpairs:
        block = block_size(count, width, options.oversamples)
        what = f"Finding {count} components of {width} columns"
        require(backend, krylov_entries(width, block), what, "Ask for fewer components.")
        return krylov_eigenpairs(
            backend, scatter, width, count, tolerance, options.passes or passes, block=block,
            guess=guess(count, block), seed=options.seed, settle=options.passes is not None,
        )  # fmt: skip

    pairs, kept = enough_pairs(solve, width, False, columns, options)
    if products is not Products.DOUBLE and not _symmetric_enough(pairs, kept, columns, options):
        return Attempt()
    rounding = rounding_of(moments, columns, products)
    return judged(backend, pairs, kept, rounding, columns, options, "krylov")


def _guess(
    source: Source, columns: Columns, options: Options, products: Products, count: int, block: int
) -> Array | None:
    """Rough components of a sample of the rows, which save passes over all of them."""
    if not isinstance(source, Matrix):
        return None
    size = min(source.rows // SAMPLE_SHARE, 2**16, 2**23 // source.width)
    if size < 128 * block:
        return None
    sample = source.sample(size)
    moments = column_moments(sample, products)
    scatter = Scatter(sample, moments, columns, products)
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
