"""Fitting Dask data: only p x p summaries, or products with a few vectors, leave the workers."""

import operator
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from gpupca.backends import HOST, HostArray, Products
from gpupca.core.columns import Columns
from gpupca.core.distances import mean_log_likelihood
from gpupca.core.matrix import Matrix
from gpupca.core.model import Model
from gpupca.core.moments import Moments
from gpupca.core.options import Options
from gpupca.core.stream import Summary, merge, summarise
from gpupca.distributed.dask_rows import DaskRows, Reduced
from gpupca.solvers.attempt import (
    Attempt,
    usable_columns,
)
from gpupca.solvers.choose import NAMED_PASSES
from gpupca.solvers.eigen import (
    MOST_PASSES,
    NotConverged,
)
from gpupca.solvers.fit import finished
from gpupca.solvers.krylov import Scatter, column_moments, solve_scatter
from gpupca.solvers.streamed import one_pass_refusal, solve_summary

T = TypeVar("T")

DOUBLE = Products.DOUBLE
# Every running task holds summaries, and past this width one outgrows Dask's default chunk.
WIDEST_CHEAP_SUMMARY = 4096


def summarise_chunks(rows: DaskRows) -> Reduced[Summary] | None:
    """The summary of all the rows, on the host. None if no row carries weight."""
    return rows.reduce(_summary, merge)


def fit_chunks(rows: DaskRows, options: Options) -> Reduced[Model]:
    if rows.weights is None and rows.count is not None:
        options.check_size(rows.count, rows.count, rows.empty.width)  # before a pass is spent
    has_one_pass = one_pass_refusal(rows.empty, options) is None
    if not has_one_pass or _prefers_krylov(rows.empty.width, options):
        forgiven = [NotConverged] if has_one_pass else []
        with suppress(*forgiven), HOST.scope():
            krylov = _fit_krylov(rows, options, NAMED_PASSES if has_one_pass else MOST_PASSES)
            if krylov.value.is_final or not has_one_pass:
                return Reduced(finished(krylov.value.model, options), krylov.device)
    summary = _with_rows(summarise_chunks(rows))
    return Reduced(solve_summary(summary.value, options), summary.device)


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


def _fit_krylov(rows: DaskRows, options: Options, passes: int) -> Reduced[Attempt]:
    """The iteration runs here, and each of its products is one reduction over the chunks."""
    found = _with_rows(rows.reduce(_column_moments, Moments.merge))
    moments = found.value
    options.check_size(moments.weight, moments.count, rows.empty.width)
    columns = usable_columns(rows.empty, moments, options, DOUBLE)
    if columns is None:
        return Reduced(Attempt(), found.device)

    def scatter(vectors: HostArray) -> HostArray:
        images = rows.reduce(partial(_images, moments, columns, vectors), operator.add)
        return np.asarray(_with_rows(images).value)

    return Reduced(solve_scatter(scatter, moments, columns, options, DOUBLE, passes), found.device)


# What the workers compute from one chunk


def _summary(chunk: Matrix) -> Summary:
    chunk.refuse_non_finite()
    return summarise(chunk).to(HOST)


def _column_moments(chunk: Matrix) -> Moments:
    chunk.refuse_non_finite()
    return column_moments(chunk, DOUBLE).to(HOST)


def _images(moments: Moments, columns: Columns, vectors: HostArray, chunk: Matrix) -> HostArray:
    return np.asarray(Scatter(chunk, moments, columns, DOUBLE)(vectors))


def _likelihood(model: Model, chunk: Matrix) -> HostArray:
    return np.array([chunk.weight * mean_log_likelihood(chunk, model), chunk.weight])
