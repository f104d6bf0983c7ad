"""The covariance route, for tall data: one pass for the p x p moments, then their eigenpairs."""

from dataclasses import replace

from gpupca.data.options import Options
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.moments.triangle import Triangle
from gpupca.solvers.accuracy import Rounding
from gpupca.solvers.choose import route_fits
from gpupca.solvers.outcome import Outcome, judged, out_of_range, pairs_of_matrix, usable_columns
from gpupca.solvers.qr import solve_triangle
from gpupca.solvers.tier import Tier


def fit_covariance(tier: Tier, options: Options) -> Outcome:
    # Shift the rows near to their mean, so that centring their products will cancel few digits.
    shift = tier.chosen_shift()

    # Multiply them. Any heavy rows are a second part, in float64.
    parts = [passes.moments(rows, shift, tier.reach) for rows, passes in tier.parts()]
    moments = Moments.of_parts(tier.matrix, shift, parts)
    del parts
    columns = usable_columns(tier.source, moments, options)
    if columns is None:
        return out_of_range(tier, moments)
    outcome = solve_moments(moments, columns, options)

    # Columns in very different units defeat the eigensolver, though their products may be right.
    sides = [columns.width] * 3
    if outcome.failure and tier.narrow is None and route_fits(moments.backend, "qr", *sides):
        triangle = Triangle.of_moments(moments, tier.matrix)
        if triangle is not None:
            return Outcome(replace(solve_triangle(triangle, options), route="covariance"))
    return outcome


def solve_moments(moments: Moments, columns: Columns, options: Options) -> Outcome:
    """Finish the route. A stream, which has its moments already, starts here."""
    # Solve the centred and scaled products, in float64.
    backend, scatter = moments.backend, moments.scatter(options.center)
    if options.standardize:
        scale = backend.put(columns.scale)
        scatter = scatter / scale / scale[:, None]
    pairs, kept = pairs_of_matrix(backend, scatter, columns, options)

    # Judge the result by the rounding that the pass stated.
    return judged(pairs, kept, Rounding.of(moments, columns), columns, options, "covariance")
