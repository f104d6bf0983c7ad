"""Take the cheapest route, and move to a safer one until the result is within the contract."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from gpupca.backends import Products
from gpupca.backends.base import THIN
from gpupca.backends.host import LARGEST_SERIAL_EIGH
from gpupca.core.counts import most_likely_count
from gpupca.core.matrix import Matrix
from gpupca.core.model import Model
from gpupca.core.options import Options
from gpupca.solvers.attempt import Attempt
from gpupca.solvers.choose import choose
from gpupca.solvers.covariance import fit_covariance
from gpupca.solvers.eigen import NotConverged, block_size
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
                with _sharing(matrix, route, options):
                    attempt = solvers[route](matrix, options, products)
                if attempt.is_final:
                    return attempt.model
                best = attempt.model or best
                tiers = [tier for tier in tiers if tier.value > products.value]
        except NotConverged:
            if route == plan.routes[-1]:
                raise
    return best


def _sharing(matrix: Matrix, route: str, options: Options) -> AbstractContextManager[Any]:
    """A route whose own algebra is small leaves the threads to its passes over the data."""
    if route == "krylov":
        kept = options.most_components(matrix.weight, matrix.count, matrix.width)
        side = block_size(kept, matrix.width)
        is_small = side <= THIN
    else:
        side = matrix.rows if route == "gram" else matrix.width
        is_small = side <= LARGEST_SERIAL_EIGH
    return matrix.sharing(side, transposed=route == "gram") if is_small else nullcontext()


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
