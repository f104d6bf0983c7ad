"""The covariance route, for tall data: one pass for the p x p moments, then their eigenpairs."""

from gpupca.backends import Products
from gpupca.core.columns import Columns
from gpupca.core.matrix import Matrix
from gpupca.core.moments import Moments
from gpupca.core.options import Options
from gpupca.solvers.attempt import (
    Attempt,
    judged,
    pairs_of_matrix,
    rounding_of,
    usable_columns,
)


def fit_covariance(matrix: Matrix, options: Options, products: Products) -> Attempt:
    moments = Moments.of(matrix, products)
    columns = usable_columns(matrix, moments, options, products)
    return Attempt() if columns is None else solve_moments(moments, columns, options, products)


def solve_moments(
    moments: Moments, columns: Columns, options: Options, products: Products
) -> Attempt:
    backend = moments.backend
    scatter = moments.scatter(options.center)
    if options.standardize:
        scale = backend.put(columns.scale)
        scatter = scatter / scale / scale[:, None]
    pairs, kept = pairs_of_matrix(backend, scatter, columns, options)
    rounding = rounding_of(moments, columns, products)
    return judged(backend, pairs, kept, rounding, columns, options, "covariance")
