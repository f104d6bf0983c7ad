"""The Gram route, for wide data: the n x n products of the rows, then one pass for components."""

from collections.abc import Iterable

import numpy as np

from gpupca.backends import Array, HostArray, Products
from gpupca.core.accuracy import Rounding
from gpupca.core.centring import double_centred
from gpupca.core.columns import Columns
from gpupca.core.matrix import Matrix
from gpupca.core.moments import Moments
from gpupca.core.options import Options
from gpupca.solvers.attempt import (
    Attempt,
    judged,
    pairs_of_matrix,
    usable_columns,
)
from gpupca.solvers.orthonormal import orthonormalise, random_columns


class ColumnBlocks:
    """Whole columns, scaled, weighted, and centred as nearly as `products` allows."""

    def __init__(self, matrix: Matrix, columns: Columns, products: Products) -> None:
        self.matrix, self.products = matrix, products
        self.size = columns.total_norm or 1.0
        self.engine = matrix.backend.engine(products)
        offset = self.engine.offset_for(columns.centre, columns.deviation)
        self.shift = matrix.vector(offset, products) if columns.center else None
        self.factors = matrix.vector(1 / columns.scale, products) if columns.standardize else None

    def __call__(self, span: slice) -> Array:
        shift = None if self.shift is None else self.shift[span]
        block = self.matrix.weighted_block(slice(0, self.matrix.rows), self.products, shift, span)
        return block if self.factors is None else self.engine.scale(block, self.factors[span])

    def components(self, left: Array, kept: int) -> HostArray:
        """The right singular vectors that go with these left ones, made up to `kept`."""
        matrix, wide = self.matrix, self.matrix.backend.wide
        if kept == 0:
            return np.zeros((0, matrix.width))
        if self.shift is not None:  # what the shift left of the mean must meet no trace of it
            left = centred(left, mean_direction(matrix))
        mix = self.engine.put(left, self.products.dtype)
        pieces: dict[int, Array] = {}

        def multiply(share: Iterable[slice]) -> None:
            pieces.update((span.start, self(span).T @ mix) for span in share)

        self.engine.share_out(multiply, self.engine.spans(matrix.width, matrix.rows, 64), 0)
        right = self.engine.xp.concat([pieces.pop(start) for start in sorted(pieces)])
        right = wide.put(right, "float64") / self.size
        if (missing := kept - left.shape[1]) > 0:
            right = wide.xp.concat([right, random_columns(wide, matrix.width, missing, 0)], axis=1)
        # In order: each vector carries errors from the larger ones, which dwarf it.
        return wide.to_host(orthonormalise(wide, right)).T


def mean_direction(matrix: Matrix) -> Array:
    """The unit vector, over weighted rows, that centring removes."""
    return matrix.backend.wide.put(np.sqrt(matrix.row_weights() / matrix.weight))


def centred(block: Array, direction: Array) -> Array:
    return block - direction[:, None] * (direction @ block)


def fit_gram(matrix: Matrix, options: Options, products: Products) -> Attempt:
    moments = Moments.of(matrix, products, diagonal=True)
    columns = usable_columns(matrix, moments, options, products)
    if columns is None:
        return Attempt()
    blocks, wide, size = ColumnBlocks(matrix, columns, products), matrix.backend.wide, matrix.rows
    (gram,) = matrix.total(
        lambda span: [blocks.engine.symmetric_product(blocks(span).T)], products, size, True
    )
    diagonal = wide.to_host(wide.xp.linalg.diagonal(gram)).copy()
    if not np.isfinite(diagonal.sum()):
        return Attempt()
    if options.center:
        gram = double_centred(wide.xp, gram, mean_direction(matrix))
    pairs, kept = pairs_of_matrix(wide, gram, columns, options)

    def components() -> HostArray:
        return blocks.components(pairs.vectors[:, : min(kept, columns.rank_bound)], kept)

    rounding = Rounding(products, diagonal, np.zeros(size), matrix.width)
    return judged(wide, pairs, kept, rounding, columns, options, "gram", components)
