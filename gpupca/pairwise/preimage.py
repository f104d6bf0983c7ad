"""Pre-images by kernel ridge regression of the rows on their scores (Bakir et al. 2004)."""

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.backends.base import fits, norm, require
from gpupca.data.matrix import Matrix
from gpupca.data.precision import FLOAT64
from gpupca.pairwise.kernel_pca import KernelModel, require_finite_kernel
from gpupca.pairwise.pairs import KeptRows, Pairs
from gpupca.pairwise.tiles import Tiles
from gpupca.solvers.eigen.conjugate_gradients import conjugate_gradients

ITERATED_RESIDUAL = 1e-11  # the goal of conjugate gradients, to match a direct solve
WORST_RESIDUAL = 1e-5  # `transform`'s accuracy. A larger residual is refused.
MOST_STEPS = 1000  # bounds the time spent on a nearly singular kernel


def fit_preimage(matrix: Matrix, model: KernelModel, alpha: float) -> HostArray:
    """Return the coefficients of the regression, (n, p)."""
    f64, size, scores = matrix.backend.f64, matrix.rows, model.embedding.scores
    remedy = "Fit fewer rows, or pass fit_inverse_transform=False."
    if model.embedding.size == 0:
        raise ValueError(
            "The rows differ only by rounding, so there is no component to learn pre-images from. "
            "Pass fit_inverse_transform=False."
        )
    require(f64, 8 * size * matrix.width, "Learning pre-images", remedy)
    with matrix.scope():
        pairs = Pairs(f64, KeptRows(f64.asarray(scores), FLOAT64), model.kernel, None)

        def with_ridge(rows: slice, columns: slice) -> Array:
            tile = pairs.tile(rows, columns)
            return f64.plus_diagonal(tile, alpha) if rows == columns else tile

        tiles = Tiles(f64, size, with_ridge, pairs.width)
        require_finite_kernel(tiles.keep(8 * size * matrix.width).norm)
        targets = model.rows.block(f64, slice(0, size))
        is_dense = size <= f64.largest_dense and fits(f64, 3 * size**2)
        solution = (_solved if is_dense else _iterated)(tiles, targets)
        if not norm(tiles.times(solution) - targets) <= WORST_RESIDUAL * norm(targets):
            raise ValueError(
                f"Pre-images cannot be learned with alpha={alpha:g}: the kernel of the scores is "
                "too near singular. Pass a larger alpha."
            )
        return f64.to_host(solution)


def _solved(tiles: Tiles, targets: Array) -> Array:
    try:
        return tiles.backend.xp.linalg.solve(tiles.dense(), targets)
    except (np.linalg.LinAlgError, RuntimeError) as error:
        if "LinAlgError" not in type(error).__name__:  # Torch has its own class of that name.
            raise
        return 0 * targets  # The caller then finds a large residual, and refuses.


def _iterated(tiles: Tiles, targets: Array) -> Array:
    """Solve each column by conjugate gradients, which need only products with the tiles."""

    def multiply(vectors: Array, _: Array) -> Array:
        return tiles.times(vectors.T).T

    solution: Array = conjugate_gradients(multiply, targets.T, ITERATED_RESIDUAL, MOST_STEPS)
    return solution.T
