"""The covariance route, for tall data: one pass for the p x p moments, then their eigenpairs."""

from gpupca.data.options import Options
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.solvers.outcome import Outcome, judged, out_of_range, pairs_of_matrix, usable_columns
from gpupca.solvers.tier import Tier


def fit_covariance(tier: Tier, options: Options) -> Outcome:
    moments = tier.moments()
    columns = usable_columns(tier.source, moments, options)
    return (
        out_of_range(tier, moments) if columns is None else solve_moments(moments, columns, options)
    )


def solve_moments(moments: Moments, columns: Columns, options: Options) -> Outcome:
    backend = moments.backend
    scatter = moments.scatter(options.center)
    if options.standardize:
        scale = backend.put(columns.scale)
        scatter = scatter / scale / scale[:, None]
    pairs, kept = pairs_of_matrix(backend, scatter, columns, options)
    return judged(backend, pairs, kept, moments.rounding(columns), columns, options, "covariance")
