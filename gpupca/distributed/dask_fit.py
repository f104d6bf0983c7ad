"""Fitting Dask data: only p x p summaries, or products with a few vectors, leave the workers."""

import operator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.distributed.dask_rows import DaskRows, Reduced
from gpupca.model.attempts import Attempt
from gpupca.model.diagnostics import mean_log_likelihood
from gpupca.model.fitted import Model
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.moments.stream import Summary, merge, summarise
from gpupca.solvers.choose import NAMED_PASSES
from gpupca.solvers.eigen.krylov import MOST_PASSES, NotConverged
from gpupca.solvers.fit import finished
from gpupca.solvers.krylov import Scatter, solve_scatter
from gpupca.solvers.outcome import Failure, Outcome, usable_columns
from gpupca.solvers.streamed import one_pass_refusal, solve_summary
from gpupca.solvers.tier import Tier

T = TypeVar("T")

# Every running task holds summaries, and past this width one outgrows Dask's default chunk.
WIDEST_CHEAP_SUMMARY = 4096


def summarise_chunks(rows: DaskRows) -> Reduced[Summary] | None:
    """The summary of all the rows, on the host. None if no row carries weight."""
    return rows.reduce(_summary, _merged)


def fit_chunks(rows: DaskRows, options: Options) -> Reduced[Model]:
    if rows.weights is None and rows.count is not None:
        options.check_size(rows.count, rows.count, rows.empty.width)  # before a pass is spent
    has_one_pass = one_pass_refusal(rows.empty, options) is None
    attempts: list[Attempt] = []
    if not has_one_pass or _prefers_krylov(rows.empty.width, options):
        with HOST.scope():
            krylov, passes = _fit_krylov(rows, options, has_one_pass)
            failure = krylov.value.failure
            attempts.append(
                Attempt("krylov", passes=passes, failure=failure.value if failure else "")
            )
            if failure is None or not has_one_pass:
                return Reduced(finished(krylov.value.model, options, attempts), krylov.device)
    summary = _with_rows(summarise_chunks(rows))
    model = solve_summary(summary.value, options)
    return Reduced(replace(model, attempts=(*attempts, *model.attempts)), summary.device)


def score_chunks(rows: DaskRows, model: Model) -> float:
    """The mean log-likelihood of the rows."""
    total, weight = _with_rows(rows.reduce(partial(_likelihood, model), operator.add)).value
    return float(total / weight)


def _with_rows(reduced: Reduced[T] | None) -> Reduced[T]:
    if reduced is None:
        raise ValueError("Found 0 sample(s): no chunk had a row with a non-zero weight. Pass rows.")
    return reduced


def _prefers_krylov(width: int, options: Options) -> bool:
    if options.route != "auto":
        return options.route == "krylov"
    count = options.n_components
    return width > WIDEST_CHEAP_SUMMARY and isinstance(count, int) and 20 * count <= width


def _fit_krylov(
    rows: DaskRows, options: Options, may_give_way: bool
) -> tuple[Reduced[Outcome], int]:
    """The outcome, and the passes that it took. Each product is one reduction over the chunks."""
    found, passes = _with_rows(rows.reduce(_column_moments, Moments.merge)), 1
    moments = found.value
    options.check_size(moments.weight, moments.count, rows.empty.width)
    columns = usable_columns(rows.empty, moments, options)
    if columns is None:
        return Reduced(Outcome(failure=Failure.RANGE), found.device), passes

    def scatter(vectors: HostArray) -> HostArray:
        nonlocal passes
        passes += 1
        images = rows.reduce(partial(_images, moments, columns, vectors), operator.add)
        return np.asarray(_with_rows(images).value)

    try:
        most_passes = NAMED_PASSES if may_give_way else MOST_PASSES
        outcome = solve_scatter(scatter, moments, columns, options, most_passes)
    except NotConverged:
        if not may_give_way:
            raise
        outcome = Outcome(failure=Failure.SLOW)
    return Reduced(outcome, found.device), passes


# What the workers compute from one chunk


def _summary(chunk: Matrix) -> Summary:
    chunk.refuse_non_finite()
    return summarise(chunk).to(HOST)


def _merged(first: Summary, second: Summary) -> Summary:
    return merge(first, second) or first


def _column_moments(chunk: Matrix) -> Moments:
    chunk.refuse_non_finite()
    return Moments.of(chunk, diagonal=True).to(HOST)


def _images(moments: Moments, columns: Columns, vectors: HostArray, chunk: Matrix) -> HostArray:
    return np.asarray(Scatter(Tier(chunk), moments, columns)(vectors))


def _likelihood(model: Model, chunk: Matrix) -> HostArray:
    return np.array([chunk.weight * mean_log_likelihood(chunk, model), chunk.weight])
