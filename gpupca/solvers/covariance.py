"""The covariance solver, for tall data: one pass for the p x p moments, then their eigenpairs."""

from dataclasses import replace

from gpupca.backends.checks import AccuracyError
from gpupca.data.options import Options
from gpupca.model.fitted import Model
from gpupca.moments.moments import ColumnStats, Moments
from gpupca.moments.r_factor import RFactor
from gpupca.solvers.accuracy import checked_columns, checked_model, pairs_of_matrix
from gpupca.solvers.plan import qr_fits
from gpupca.solvers.qr import solve_r_factor
from gpupca.solvers.step import Scan


def fit_covariance(scan: Scan, options: Options) -> Model:
    moments = scan.moments()
    columns = checked_columns(scan.data, moments, options)
    try:
        return solve_moments(moments, columns, options)
    except AccuracyError:
        # Columns in very different units defeat `eigh`, though their float64 products may be right.
        if scan.step.matmul.is_low or not qr_fits(moments.backend, columns.width):
            raise
        if (factor := RFactor.of_moments(moments, scan.matrix)) is None:
            raise
    return replace(solve_r_factor(factor, options), solver="covariance")


def solve_moments(moments: Moments, columns: ColumnStats, options: Options) -> Model:
    """Centre and scale the products, find their top eigenpairs in float64, and check those."""
    scatter = moments.scatter(options.center)
    if options.standardize:
        scale = moments.backend.asarray(columns.scale)
        scatter = scatter / scale / scale[:, None]
    pairs, kept = pairs_of_matrix(moments.backend, scatter, columns, options)
    return checked_model(pairs, kept, moments, columns, options, "covariance")
