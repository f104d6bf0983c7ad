"""The Gram route, for wide data: the n x n products of the rows, then one pass for components."""

import numpy as np

from gpupca.backends import Array
from gpupca.backends.passes import Passes
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.moments.centring import double_centred
from gpupca.moments.columns import Columns
from gpupca.solvers.accuracy import Rounding
from gpupca.solvers.eigen.orthonormal import orthonormalise, random_columns
from gpupca.solvers.outcome import (
    Failure,
    Outcome,
    judged,
    out_of_range,
    pairs_of_matrix,
    usable_columns,
)
from gpupca.solvers.tier import Tier


class FittedColumns:
    """The shift and the factors with which `passes` centre and scale the rows."""

    def __init__(self, matrix: Matrix, columns: Columns, passes: Passes) -> None:
        self.matrix, self.passes, self.size = matrix, passes, columns.total_norm or 1.0
        offset = passes.shift_for(columns.centre, columns.deviation)
        self.shift = passes.vector(offset if columns.center else None)
        self.factors = passes.vector(1 / columns.scale if columns.standardize else None)

    def components(self, left: Array, kept: int) -> Array:
        """Return `kept` components (k, p), of which the first go with these left singular vectors.

        They are as large as k rows of the data, so they stay on its device.
        """
        matrix, f64 = self.matrix, self.matrix.backend.f64
        if left.shape[1] == 0:
            right = f64.zeros((matrix.width, 0))
        else:
            if self.shift is not None:  # This cancels whatever the shift left of the mean.
                left = centred(left, mean_direction(matrix))
            right = f64.put(
                self.passes.transposed_product(matrix, self.shift, self.factors, left), "float64"
            )
            right /= self.size
        if (missing := kept - left.shape[1]) > 0:
            # Made orthogonal to the others now, these spare all of them a second round below.
            added, squares = random_columns(f64, matrix.width, missing, 0), f64.row_squares(right.T)
            along = (right.T @ added) / f64.xp.where(squares > 0, squares, 1.0)[:, None]
            right = f64.xp.concat([right, added - right @ along], axis=1)
        # Each vector carries errors along the larger ones, which orthonormalising in order removes.
        return (orthonormalise(f64, right) if kept else right).T


def mean_direction(matrix: Matrix) -> Array:
    """Return the unit vector (n,) that centring removes from the weighted rows."""
    f64, weights = matrix.backend.f64, matrix.weights
    roots = f64.zeros((matrix.rows,)) + 1 if weights is None else f64.put(weights.roots)
    return roots / matrix.weight**0.5


def centred(block: Array, direction: Array) -> Array:
    return block - direction[:, None] * (direction @ block)


def fit_gram(tier: Tier, options: Options) -> Outcome:
    matrix, f64 = tier.matrix, tier.matrix.backend.f64
    # Shift and scale the columns, by their statistics from a first pass.
    moments = tier.column_moments()
    columns = usable_columns(matrix, moments, options)
    if columns is None:
        return out_of_range(tier, moments)
    fitted = FittedColumns(matrix, columns, tier.passes)

    # Multiply the rows by each other.
    squares = tier.passes.gram(matrix, fitted.shift, fitted.factors, columns.fitted_norms.max())
    tier.passes_made += 1
    sizes, noise = f64.to_host(f64.xp.stack([squares.stated.sizes, squares.stated.noise]))
    if not np.isfinite(sizes.sum()):
        return Outcome(failure=Failure.RANGE)
    rounding = Rounding(squares.stated.bound, sizes, noise, np.zeros(matrix.rows), matrix.width)
    gram = squares.matrix
    del squares

    # Solve the centred products.
    if options.center:
        gram = double_centred(f64.xp, gram, mean_direction(matrix))
    pairs, kept = pairs_of_matrix(f64, gram, columns, options)
    del gram

    # Judge the result. Only one that is accepted is worth the last pass, for its components.
    def components() -> Array:
        tier.passes_made += 1
        return fitted.components(pairs.vectors[:, : min(kept, columns.rank_bound)], kept)

    return judged(pairs, kept, rounding, columns, options, "gram", components)
