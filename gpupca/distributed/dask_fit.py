"""Fitting Dask data. Only p x p summaries, or products with a few vectors, leave the workers."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.passes import Passes
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.distributed.dask_rows import DaskRows, Reduced
from gpupca.model.attempts import Attempt
from gpupca.model.diagnostics import mean_log_likelihood
from gpupca.model.fitted import Model
from gpupca.moments.moments import Moments
from gpupca.moments.stream import Summary, merge, summarise
from gpupca.moments.triangle import Triangle
from gpupca.solvers.choose import COLUMNS_PER_COMPONENT, NAMED_PASSES
from gpupca.solvers.eigen.krylov import MOST_PASSES
from gpupca.solvers.fit import finished
from gpupca.solvers.krylov import fit_krylov
from gpupca.solvers.streamed import one_pass_refusal, solve_summary
from gpupca.solvers.tier import Tier

T = TypeVar("T")

# Each task holds summaries, and past this width one outgrows Dask's default 128 MiB chunk.
WIDEST_CHEAP_SUMMARY = 4096


class ChunkTier(Tier):
    """Float64 passes that the workers make. Each pass is one reduction over the chunks."""

    def __init__(self, rows: DaskRows) -> None:
        super().__init__(rows.empty)
        self.rows, self.device = rows, "cpu"

    def reduce(self, function: Callable[[Matrix, Passes], T], combine: Callable[[T, T], T]) -> T:
        found = self.rows.reduce(partial(_of_chunk, function, self.passes_made == 0), combine)
        if found is None:
            raise ValueError("Found 0 sample(s): no chunk had a row with a weight. Pass rows.")
        self.passes_made, self.device = self.passes_made + 1, found.device
        return found.value


def summarise_chunks(rows: DaskRows) -> Reduced[Summary] | None:
    """Return the summary of all the rows on the host, or None if no row carries weight."""
    return rows.reduce(partial(_of_chunk, _summary, True), _merged)


def fit_chunks(rows: DaskRows, options: Options) -> tuple[Model, str]:
    """Return the model, and the name of the device that read the rows."""
    width, count = rows.empty.width, options.n_components
    if rows.weights is None and rows.count is not None:
        options.check_size(rows.count, rows.count, width)  # This refuses before a pass is spent.
    has_one_pass = one_pass_refusal(rows.empty, options) is None
    is_few = isinstance(count, int) and COLUMNS_PER_COMPONENT * count <= width
    prefers_krylov = options.route == "auto" and is_few and width > WIDEST_CHEAP_SUMMARY
    attempts: list[Attempt] = []
    if prefers_krylov or options.route == "krylov" or not has_one_pass:
        tier, passes = ChunkTier(rows), NAMED_PASSES if has_one_pass else MOST_PASSES
        with HOST.scope():
            outcome = fit_krylov(tier, options, passes, may_give_way=has_one_pass)
            attempts.append(tier.attempt("krylov", outcome.reason))
            if outcome.failure is None or not has_one_pass:
                return finished(outcome.model, options, attempts), tier.device
    tier = ChunkTier(rows)
    model = solve_summary(tier.reduce(_summary, _merged), options)
    return replace(model, attempts=(*attempts, *model.attempts)), tier.device


def score_chunks(rows: DaskRows, model: Model) -> float:
    """Return the mean log-likelihood of the rows."""
    total, weight = ChunkTier(rows).reduce(partial(_likelihood, model), operator.add)
    return float(total / weight)


# The workers run the functions below.


def _of_chunk(function: Callable[[Matrix, Passes], Any], is_first: bool, chunk: Matrix) -> Any:
    if is_first:  # The client cannot search the chunks for the place of a NaN.
        chunk.refuse_non_finite()
    result = function(chunk, chunk.float64_passes())
    return result.to(HOST) if isinstance(result, Moments | Triangle) else result


def _summary(chunk: Matrix, passes: Passes) -> Summary:
    return summarise(chunk)


def _merged(first: Summary, second: Summary) -> Summary:
    return merge(first, second) or first


def _likelihood(model: Model, chunk: Matrix, passes: Passes) -> HostArray:
    return np.array([chunk.weight * mean_log_likelihood(chunk, model), chunk.weight])
