"""Removing the row and column means of a square matrix."""

from typing import Any

from gpupca.backends import Array, Products
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix
from gpupca.data.memory import require
from gpupca.data.precision import overflow
from gpupca.moments.centring import double_centred


def require_square(matrix: Matrix, remedy: str) -> None:
    if matrix.shape != (matrix.width, matrix.width):
        raise ValueError(
            f"{matrix.name} has shape {matrix.shape}, but the array must be 2-dimensional and "
            f"square. {remedy}"
        )


def double_center(M: Any) -> Array:
    """Return `H @ M @ H` for the centring matrix `H = I - 1/n`, without forming H.

    Every row and column of the result sums to 0. It is computed in float64, and returned in the
    library and on the device of M. Gradients pass through it.

    Examples
    --------
    >>> double_center([[1, 2], [3, 40]]).round(9)
    array([[ 9., -9.],
           [-9.,  9.]])
    """
    matrix = as_matrix(M, differentiable=True, name="M")
    require_square(matrix, "To centre the columns of a table, subtract their means.")
    size, f64 = matrix.width, matrix.backend.f64
    require(f64, 3 * size**2, f"Centring a {size:,} x {size:,} matrix", "Pass a smaller one.")
    with matrix.scope():
        values = matrix.block(slice(0, size), Products.DOUBLE)
        direction = f64.zeros((size,)) + size**-0.5
        # Centring removes any constant, and rounds less once a large one has gone.
        centred = double_centred(f64.xp, values - values[0, 0], direction)
        result = matrix.home.put(centred, matrix.precision.result)
        if matrix.home.non_finite(result) is not None:
            matrix.refuse_non_finite()
            raise overflow("The centred entries", matrix.precision.result)
    return result
