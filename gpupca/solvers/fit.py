"""Take the cheapest route, and move to a safer one until the result is within the contract."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.backends import Products
from gpupca.backends.base import THIN
from gpupca.backends.host import LARGEST_SERIAL_EIGH
from gpupca.backends.passes import PassRefused
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.model.attempts import Attempt
from gpupca.model.counts import most_likely_count
from gpupca.model.fitted import Model
from gpupca.solvers.choose import choose
from gpupca.solvers.covariance import fit_covariance
from gpupca.solvers.eigen.krylov import block_size
from gpupca.solvers.gram import fit_gram
from gpupca.solvers.krylov import fit_krylov
from gpupca.solvers.outcome import Failure
from gpupca.solvers.qr import fit_qr

DIRECT_ROUTES = {"covariance": fit_covariance, "gram": fit_gram, "qr": fit_qr}


def fit_matrix(matrix: Matrix, options: Options) -> Model:
    with matrix.scope():
        plan = choose(matrix, options)
        attempts: list[Attempt] = []
        ruled_out: set[Products] = set()  # What fails on one route would fail on the next.
        best, slow_route, last_route = None, None, plan.steps[-1][0]
        for route, tier in plan.steps:
            # QR never squares the data, and Krylov can find float64 components in stages.
            outdoes_squares = route == "qr" or (
                route == "krylov" and not matrix.precision.is_narrow
            )
            if route == slow_route or (tier.products in ruled_out and not outdoes_squares):
                continue
            try:
                with _sharing(matrix, route, options):
                    if route == "krylov":
                        outcome = fit_krylov(tier, options, plan.passes, route != last_route)
                    else:
                        outcome = DIRECT_ROUTES[route](tier, options)
            except PassRefused as refusal:
                attempts.append(tier.attempt(route, str(refusal)))
                continue
            best = outcome.model or best
            attempts.append(tier.attempt(route, outcome.reason))
            if outcome.failure is None:
                break
            slow_route = route if outcome.failure is Failure.SLOW else slow_route
            ruled_out |= outcome.failure.rules_out(tier.products)
        return finished(best, options, attempts)


def _sharing(matrix: Matrix, route: str, options: Options) -> AbstractContextManager[Any]:
    """Keep the threads for the passes over the data, if the route's own algebra is small."""
    if route == "krylov":
        kept = options.most_components(matrix.weight, matrix.count, matrix.width)
        side = block_size(kept, matrix.width)
        is_small = side <= THIN or matrix.is_sparse
    else:
        side = matrix.rows if route == "gram" else matrix.width
        is_small = side <= LARGEST_SERIAL_EIGH and route != "qr"
    passes = matrix.float64_passes()
    return passes.sharing(matrix, side, route == "gram") if is_small else nullcontext()


def finished(model: Model | None, options: Options, attempts: Sequence[Attempt]) -> Model:
    """Record the attempts and choose k for "mle". Without a model, every route has failed."""
    if model is None:
        raise ValueError(
            "The squares of the data overflow or vanish in float64, and the QR route, which needs "
            "none, does not fit in memory. Scale the data toward 1."
        )
    # A last attempt that is within the contract stands, even if a safer one could have told more.
    model = replace(model, attempts=(*attempts[:-1], replace(attempts[-1], failure="")))
    if options.n_components == "mle":
        spectrum = np.where(model.is_signal, model.singular_values, 0.0)
        model = model.truncate(most_likely_count(spectrum, model.columns.samples))
    model.refuse_overflow()
    return model
