"""The QR route, which never squares the data: a triangle built block by block, then its SVD."""

import numpy as np

from gpupca.backends import Array, HostArray, Products
from gpupca.backends.passes import Passes
from gpupca.core.columns import Columns, along, norm
from gpupca.core.counts import count_to_keep
from gpupca.core.matrix import Matrix
from gpupca.core.model import Model, overflow
from gpupca.core.options import Options
from gpupca.core.precision import FLOAT64
from gpupca.core.tier import Tier
from gpupca.core.triangle import Triangle, column_norms, dense_spans, extended
from gpupca.solvers.gram import FittedColumns, centred, mean_direction
from gpupca.solvers.outcome import Outcome


def fit_qr(tier: Tier, options: Options) -> Outcome:
    matrix = tier.matrix
    if matrix.rows < matrix.width and not matrix.is_small:
        tier.passes_made += 3
        return Outcome(_fit_wide(matrix, tier.passes, options))
    tier.passes_made += 1
    return Outcome(solve_triangle(Triangle.of(matrix), options, matrix))


def solve_triangle(triangle: Triangle, options: Options, matrix: Matrix | None = None) -> Model:
    backend, columns = triangle.backend, triangle.columns(options)
    _require_finite(columns, matrix)
    root = triangle.root(options.center) / backend.put(columns.scale)
    missing = options.most_components(columns.weight, columns.count, columns.width) - root.shape[0]
    if missing > 0:
        root = backend.xp.concat([root, backend.zeros((missing, columns.width))])
    values, vectors = backend.svd(root)
    kept = count_to_keep(values, columns, options)
    return _model(columns, backend.to_host(vectors[:, :kept]).T, values)


def _fit_wide(matrix: Matrix, passes: Passes, options: Options) -> Model:
    """The triangle of the transpose gives the left vectors, as the Gram matrix would."""
    wide, spans = matrix.backend.wide, dense_spans(matrix, matrix.width, matrix.rows)
    columns = _wide_columns(matrix, options, spans)
    _require_finite(columns, matrix)
    fitted, direction = FittedColumns(matrix, columns, passes), mean_direction(matrix)
    triangle = None
    for span in spans:
        block = passes.engine.dense(passes.columns(matrix, span, fitted.shift, fitted.factors))
        triangle = extended(
            wide, triangle, (centred(block, direction) if options.center else block).T
        )
    values, left = wide.svd(triangle)
    kept = count_to_keep(values, columns, options)
    components = fitted.components(left[:, : min(kept, columns.rank_bound)], kept)
    return _model(columns, components, values)


def _wide_columns(matrix: Matrix, options: Options, spans: list[slice]) -> Columns:
    """Means and norms from whole columns, with no square that could overflow or vanish."""
    engine, wide = matrix.backend.engine(Products.DOUBLE), matrix.backend.wide
    direction, rows = mean_direction(matrix), slice(0, matrix.rows)
    weights = matrix.weights
    heaviest = 0 if weights is None else int(weights.backend.xp.argmax(weights.values))
    shift = engine.dense(matrix.block(slice(heaviest, heaviest + 1), Products.DOUBLE))[0, :]
    means, norms = [], []
    for span in spans:
        block = engine.dense(matrix.weighted_block(rows, Products.DOUBLE, shift[span], span))
        means.append(wide.to_host(shift[span] + direction @ block / matrix.weight**0.5))
        norms.append(column_norms(wide, centred(block, direction)))
    totals = matrix.weight, matrix.count, matrix.precision
    return Columns.of(np.concatenate(means), np.concatenate(norms), *totals, options)


def _require_finite(columns: Columns, matrix: Matrix | None) -> None:
    if not np.isfinite(columns.fitted_norms).all():
        if matrix is not None:
            matrix.refuse_non_finite()
        raise overflow("The variances", "float64")


def _model(columns: Columns, components: Array, values: HostArray) -> Model:
    kept = components.shape[0]
    # QR errs by a little of each column, and the SVD by a little of the whole.
    of_columns = np.sqrt(columns.count) * along(components, FLOAT64.eps * columns.fitted_norms)
    growth = max(16, np.sqrt(columns.width) * (columns.count < columns.width))
    resolution = of_columns + growth * FLOAT64.eps * values[0]
    return Model.of(columns, components, values, resolution, norm(values[kept:]), "qr")
