"""The rows that a metric's PCA is fitted on, which for cosine search have unit length."""

from collections.abc import Iterator
from dataclasses import replace

from gpupca.backends import Products
from gpupca.backends.base import unit_vectors
from gpupca.data.matrix import Matrix
from gpupca.data.spans import in_spans


def fitted_rows(matrix: Matrix, metric: str) -> Iterator[Matrix]:
    if metric != "cosine" or matrix.count == 0:
        yield matrix
        return
    f64 = matrix.backend.f64
    length = f64._block_rows(matrix.rows, matrix.width, matrix.width)
    for part in in_spans(matrix, length * matrix.width):
        with matrix.scope():
            unit, lengths = unit_vectors(
                f64.xp, part.block(slice(0, part.rows), Products.DOUBLE), 1
            )
            if f64.non_finite(lengths) is not None:
                matrix.refuse_non_finite()
        weights = part.weights and part.weights.to(f64)
        yield replace(Matrix.of(unit, f64, matrix.precision), weights=weights)
