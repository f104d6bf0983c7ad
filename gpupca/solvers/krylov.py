"""The Krylov route, for few components of many columns: some passes, and no p x p matrix."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from gpupca.backends import Array, HostArray, Products
from gpupca.backends.sparse import Sparse
from gpupca.core.accuracy import allowed_errors
from gpupca.core.columns import Columns
from gpupca.core.matrix import Matrix, Source
from gpupca.core.memory import require
from gpupca.core.model import Model
from gpupca.core.moments import Moments
from gpupca.core.options import Options
from gpupca.solvers.attempt import (
    Attempt,
    contract_tolerance,
    dropped_is_known,
    enough_pairs,
    judged,
    rounding_of,
    singular_values,
    usable_columns,
)
from gpupca.solvers.deflation import deflated_eigenpairs
from gpupca.solvers.eigen import (
    MOST_PASSES,
    RANDOM_VECTORS,
    Eigenpairs,
    Tolerance,
    block_size,
    krylov_eigenpairs,
    krylov_entries,
)

SAMPLE_SHARE = 32  # one row in this many makes the first guess
SAMPLE_PASSES = 3
LONG_VECTORS = 2048  # from here, keeping them orthogonal outweighs a sparse product


class Scatter:
    """The scatter matrix of the centred and scaled rows, as a product with vectors."""

    def __init__(
        self, source: Source, moments: Moments, columns: Columns, products: Products
    ) -> None:
        self.source, self.products, self.backend = source, products, moments.backend
        shift, sums, _ = moments.on_host()
        # Merged batches are shifted to their mean, which would fill a sparse block.
        self.shift = source.backend.offset_for(shift, columns.deviation) * columns.center
        rest = (shift - self.shift + sums / moments.weight) * columns.center
        self.rest = self.backend.put(rest)  # of the mean, which blocks still have
        self.scale = self.backend.put(columns.scale[:, None])

    def __call__(self, vectors: Array) -> Array:
        vectors = vectors / self.scale
        return sum(self._product(part, vectors) for part in self.source.parts()) / self.scale

    def _product(self, part: Matrix, vectors: Array) -> Array:
        """Centring the scores, not the product, keeps the error in proportion to them."""
        products, engine = self.products, part.backend.engine(self.products)

        def terms(rows: slice) -> list[Array]:
            block = part.weighted_block(rows, products, shift)
            roots = part.root_weights(rows, products)
            scores = engine.product(block, sent) - (offsets if roots is None else roots * offsets)
            sums = engine.xp.sum(scores if roots is None else roots * scores, axis=0)
            return [engine.transposed_product(block, scores), sums]

        with part.scope():
            shift = part.vector(self.shift, products) if self.shift.any() else None
            sent, offsets = (part.vector(each, products) for each in (vectors, self.rest @ vectors))
            images, sums = map(self.backend.put, part.total(terms, products, vectors.shape[1]))
            return images - self.rest[:, None] * sums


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
    is_sparse = isinstance(source, Matrix) and isinstance(source.backend, Sparse)
    is_cheap = is_sparse and source.width >= LONG_VECTORS
    return solve_scatter(scatter, moments, columns, options, products, passes, guess, is_cheap)


def solve_scatter(
    scatter: Callable[[Array], Array],
    moments: Moments,
    columns: Columns,
    options: Options,
    products: Products,
    passes: int,
    guess: Callable[[int, int], Array | None] = lambda count, block: None,
    is_cheap: bool = False,
) -> Attempt:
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
    if products is not Products.DOUBLE and not _symmetric_enough(pairs, kept, columns, options):
        return Attempt()
    rounding = rounding_of(moments, columns, products)
    attempt = judged(backend, pairs, kept, rounding, columns, options, "krylov")
    if attempt.model or columns.precision.is_narrow:
        return attempt
    solve = partial(deflated_eigenpairs, backend, iterate, scatter, tolerance)
    pairs, kept = enough_pairs(solve, width, False, columns, options)
    values = singular_values(pairs.values)
    dropped = max(columns.total_norm**2 - float(np.sum(values[:kept] ** 2)), 0)
    components = backend.to_host(pairs.vectors[:, :kept]).T
    resolution = np.full(kept, 10 * columns.precision.atol * values[0])
    model = Model.of(columns, components, values, resolution, np.sqrt(dropped), "krylov")
    return Attempt(model, dropped_is_known(model, rounding, options))


def _guess(
    source: Source, columns: Columns, options: Options, products: Products, count: int, block: int
) -> Array | None:
    """Rough components of a sample of the rows, which save passes over all of them."""
    if not isinstance(source, Matrix) or block < count + RANDOM_VECTORS:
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
