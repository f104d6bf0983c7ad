"""The Gram solver, for wide data: the n x n products of the rows, then one pass for components."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpupca.backends import Array
from gpupca.backends.checks import AccuracyError
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.model.fitted import Model
from gpupca.moments.moments import ColumnStats, double_centred
from gpupca.solvers.accuracy import RANGE, checked_columns, checked_model, pairs_of_matrix
from gpupca.solvers.eigen.subspace import orthonormalise, random_columns
from gpupca.solvers.step import Scan


class Standardised:
    """A matrix with the shift and the factors by which its passes centre and scale it."""

    def __init__(self, scan: Scan, columns: ColumnStats) -> None:
        self.scan, self.columns, passes = scan, columns, scan.passes
        offset = passes.shift_for(columns.centre, columns.deviation)
        self.shift = passes.vector(offset if columns.center else None)
        self.factors = passes.vector(1 / columns.scale if columns.standardize else None)

    def components(self, left: Array, kept: int) -> Array:
        """Make one pass for the `kept` components, (k, p), from the left singular vectors.

        They are as large as k rows of the data, so they stay on its device.
        """
        matrix, passes = self.scan.matrix, self.scan.passes
        f64, left = matrix.backend.f64, left[:, : min(kept, self.columns.rank_bound)]
        self.scan.n_passes += 1
        if left.shape[1] == 0:
            right = f64.zeros((matrix.width, 0))
        else:
            if self.shift is not None:  # Cancel whatever the shift left of the mean.
                left = centred(left, mean_direction(matrix))
            right = f64.asarray(
                passes.transposed_product(matrix, self.shift, self.factors, left), "float64"
            )
            right /= self.columns.total_norm or 1.0
        if (missing := kept - left.shape[1]) > 0:
            # Pad with random directions. Projecting them now saves a second round of Cholesky QR.
            added, squares = random_columns(f64, matrix.width, missing, 0), f64.row_squares(right.T)
            along = (right.T @ added) / f64.xp.where(squares > 0, squares, 1.0)[:, None]
            right = f64.xp.concat([right, added - right @ along], axis=1)
        # Each vector carries errors along the larger ones, which orthonormalising in order removes.
        return (orthonormalise(f64, right) if kept else right).T


def mean_direction(matrix: Matrix) -> Array:
    """Return the unit vector (n,) that centring removes from the weighted rows."""
    f64, weights = matrix.backend.f64, matrix.weights
    roots = f64.zeros((matrix.rows,)) + 1 if weights is None else f64.asarray(weights.roots)
    return roots / matrix.weight**0.5


def centred(block: Array, direction: Array) -> Array:
    return block - direction[:, None] * (direction @ block)


def fit_gram(scan: Scan, options: Options) -> Model:
    matrix, f64 = scan.matrix, scan.matrix.backend.f64
    columns = checked_columns(matrix, scan.moments(diagonal=True), options)
    rows = Standardised(scan, columns)
    moments = scan.passes.gram(matrix, rows.shift, rows.factors, columns.fitted_norms.max())
    scan.n_passes += 1
    gram = moments.products  # The check needs only its diagonal, so the rest can be freed early.
    moments = replace(moments, products=f64.xp.asarray(moments.diagonal, copy=True))
    if not np.isfinite(moments.on_host.sums_of_squares.sum()):
        raise AccuracyError(RANGE)
    if options.center:
        gram = double_centred(f64.xp, gram, mean_direction(matrix))
    pairs, kept = pairs_of_matrix(f64, gram, columns, options)
    del gram
    components = partial(rows.components, pairs.vectors, kept)  # It runs if the check passes.
    return checked_model(pairs, kept, moments, columns, options, "gram", components)
