"""Take the cheapest route, and move to a safer one until the result is within the contract."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpupca.backends import Products
from gpupca.core.counts import most_likely_count
from gpupca.core.matrix import Matrix
from gpupca.core.model import Model
from gpupca.core.options import Options
from gpupca.solvers.attempt import Attempt
from gpupca.solvers.choose import choose
from gpupca.solvers.covariance import fit_covariance
from gpupca.solvers.eigen import NotConverged
from gpupca.solvers.gram import fit_gram
from gpupca.solvers.krylov import fit_krylov
from gpupca.solvers.qr import fit_qr


def fit_matrix(matrix: Matrix, options: Options) -> Model:
    options.check_size(matrix.weight, matrix.count, matrix.width)
    with matrix.scope():
        return finished(_climb(matrix, options), options)


def _climb(matrix: Matrix, options: Options) -> Model | None:
    plan = choose(matrix, options)
    solvers: dict[str, Callable[[Matrix, Options, Products], Attempt]] = {
        "krylov": partial(fit_krylov, passes=plan.passes),
        "covariance": fit_covariance,
        "gram": fit_gram,
    }
    tiers, best = list(plan.tiers), None  # arithmetic that fails one route would fail the next
    for route in plan.routes:
        if route == "qr":
            return fit_qr(matrix, options)
        try:
            deflates = route == "krylov" and not matrix.precision.is_narrow
            for products in list(tiers) or [Products.DOUBLE] * deflates:
                if products is Products.HALF and route != "covariance":
                    continue
                attempt = solvers[route](matrix, options, products)
                if attempt.is_final:
                    return attempt.model
                best = attempt.model or best
                tiers = [tier for tier in tiers if tier.value > products.value]
        except NotConverged:
            if route == plan.routes[-1]:
                raise
    return best


def finished(model: Model | None, options: Options) -> Model:
    """The last steps of every fit. No model means that no route that fits was accurate enough."""
    if model is None:
        raise ValueError(
            "The squares of the data overflow or vanish in float64, and the QR route, which needs "
            "none, does not fit in memory. Scale the data toward 1."
        )
    if options.n_components == "mle":
        spectrum = np.where(model.is_signal, model.singular_values, 0.0)
        model = model.truncate(most_likely_count(spectrum, model.columns.samples))
    model.refuse_overflow()
    return model
