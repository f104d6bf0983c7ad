"""The rows that training reads: centred, and scaled so that their total variance is about 1."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gpupca.backends import Array, Backend, HostArray, Products
from gpupca.backends.norms import column_norms, norm
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, coarser, overflow
from gpupca.moments.centring import pooled
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.moments.triangle import Triangle
from gpupca.solvers.outcome import usable_columns

BY_WEIGHT = Options(ddof=0)
# Up to this many columns per code, one QR of the rows is judged cheaper than reading them in every
# epoch. The number was chosen.
COLUMNS_PER_CODE = 64
CANCELLED = 1e-5  # A smaller share found by subtraction keeps under 11 of float64's 16 digits.
SMALLEST_UNIT = 1e-295  # Under this, `RESOLUTION` times the unit is not a normal float64.
LARGEST_UNIT = 1e154  # The square of a much larger unit overflows float64.


def columns_of(matrix: Matrix) -> Columns:
    """Return the column statistics at any scale of the data, and refuse NaN."""
    moments = Moments.of(matrix, diagonal=True)
    columns = usable_columns(matrix, moments, BY_WEIGHT)
    if columns is not None:
        return columns
    columns, f64 = moments.columns(BY_WEIGHT), matrix.backend.f64
    mean = f64.put(columns.mean)
    norms = (column_norms(matrix.weighted_block(rows, mean)) for rows in matrix.dense_spans())
    return replace(columns, norms=reduce(np.hypot, norms))


def pooled_columns(first: Columns, second: Columns) -> tuple[Columns, HostArray]:
    """Return the statistics of both sets of rows, and the `pooled` term between their means."""
    step, between = pooled(first.weight, second.weight, second.mean_from(first))
    norms = np.hypot(np.hypot(first.norms, second.norms), between)
    weight, count = first.weight + second.weight, first.count + second.count
    offset, precision = first.mean_rest + step, coarser(first.precision, second.precision)
    return Columns.of(first.mean, offset, norms, weight, count, precision, BY_WEIGHT), between


def unit_of(columns: Columns) -> float:
    """Return the root of the total variance, or 1 if there is none."""
    unit = norm(columns.deviation) or 1.0
    if not unit < LARGEST_UNIT:
        raise overflow("The squared errors", "float64")
    if unit < SMALLEST_UNIT:
        raise ValueError(
            f"The rows spread by only {unit:.1e}, where float64 gradients lose their digits. "
            "Scale the data up."
        )
    return unit


@dataclass(frozen=True)
class UnitRows:
    """The X of the formulas: the matrix's weighted rows, less `centre` and times `factor`."""

    matrix: Matrix
    centre: HostArray
    deviation: HostArray
    factor: float
    centre_rest: HostArray | float = 0.0  # Adding this small part to `centre` would round it away.

    @classmethod
    def of(cls, matrix: Matrix, columns: Columns) -> "UnitRows":
        """Scale the rows so that `X.T @ X` estimates the covariance of the data of `columns`."""
        factor = 1 / np.sqrt(matrix.weight) / unit_of(columns)
        return cls(matrix, columns.mean, columns.deviation, factor, columns.mean_rest)

    @property
    def backend(self) -> Backend:
        return self.matrix.backend.f64

    def condensed(self, codes: int) -> "UnitRows":
        """Return the QR triangle where that saves time. Its p rows give the same loss and steps."""
        matrix, width = self.matrix, self.matrix.width
        pays = 2 * width <= matrix.rows and width <= COLUMNS_PER_CODE * max(codes, 8)
        if not (pays and fits(self.backend, 12 * width**2)):
            return self
        triangle = Matrix.of(Triangle.of(matrix).root(center=True), self.backend, FLOAT64)
        return replace(self, matrix=triangle, centre=np.zeros(width), centre_rest=0.0)

    def batch(self, indices: HostArray) -> "UnitRows":
        """Return these rows, scaled to stand for all the rows."""
        whole, chosen = self.matrix, self.matrix.chosen(indices)
        part = replace(chosen, reader=whole.rows_at(indices).reader)
        return replace(self, matrix=part, factor=self.factor * np.sqrt(whole.weight / part.weight))

    def products(self, frame: Array) -> tuple[Array, Array]:
        """Return `X.T @ Z` and `Z.T @ Z`, for the codes `Z = X @ frame`."""
        passes, frame = self.matrix.float64_passes(), frame * float(self.factor)
        # Sparse blocks stay sparse, so the rest of their centre is taken off the products.
        offset = passes.shift_for(self.centre, self.deviation)
        shift = offset if offset.any() else None
        rest = self.backend.put(self.centre - offset + self.centre_rest)
        cross, sums, squares = passes.score_products(self.matrix, shift, frame, rest @ frame, True)
        return (cross - rest[:, None] * sums) * float(self.factor), squares

    def loss(self, frame: Array, total: float, kept: float) -> float:
        """Return the squared distance to an orthonormal frame, which holds `kept` of `total`."""
        if total - kept >= CANCELLED * total:
            return total - kept
        matrix, xp, centre = self.matrix, self.backend.xp, self.backend.put(self.centre)
        loss = self.backend.zeros(())
        rest = self.backend.put(0 * self.centre + self.centre_rest)
        for rows in matrix.dense_spans():
            block = matrix.weighted_block(rows, centre)
            roots = matrix.root_weights(rows, Products.DOUBLE)
            block = (block - (rest if roots is None else roots * rest)) * float(self.factor)
            loss = loss + xp.sum((block - block @ frame @ frame.T) ** 2)
        return float(loss)
