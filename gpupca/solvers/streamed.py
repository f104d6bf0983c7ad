"""Fitting batches: in one pass where p x p fits, and by reading them again where it does not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol

from gpupca.backends.arithmetic import SQUARED_TRIANGLE_BOUND
from gpupca.backends.passes import Passes, Stated
from gpupca.data.batches import Batches, no_batches
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits, too_large
from gpupca.data.options import Options
from gpupca.model.attempts import Attempt
from gpupca.model.fitted import Model
from gpupca.moments.stream import Stream, Summary
from gpupca.moments.triangle import Triangle
from gpupca.solvers.accuracy import in_range
from gpupca.solvers.choose import LEAST_SQUARED, entries_needed, route_fits
from gpupca.solvers.covariance import solve_moments
from gpupca.solvers.fit import finished, fit_matrix
from gpupca.solvers.krylov import fit_krylov
from gpupca.solvers.qr import has_small_columns, solve_graded_moments, solve_triangle
from gpupca.solvers.tier import Tier

# Squares lose the digits of a component of small columns under this share of the largest.
SMALL_FOR_SQUARES = 2e-6
HELD_COPIES = 16  # Wide rows that are held, joined and solved take about so many float64 copies.


def solve_summary(summary: Summary | None, options: Options) -> Model:
    if summary is None:
        raise ValueError("Found 0 sample(s): no batch had a row with a non-zero weight. Pass rows.")
    options.check_size(summary.weight, summary.count, summary.shift.shape[0])
    with summary.backend.scope():
        if isinstance(summary, Triangle):
            solved = _solve_squared(summary, options) or solve_triangle(summary, options)
            return finished(solved, options, [Attempt("qr")])
        columns = summary.columns(options)
        model = solve_moments(summary, columns, options).model
        is_graded = model and has_small_columns(
            columns, model.singular_values, model.size, SMALL_FOR_SQUARES
        )
        if is_graded and route_fits(summary.backend, "qr", *[columns.width] * 3):
            model = solve_graded_moments(summary, columns, options)
        library = Passes.library if summary.backend.is_card else ""
        attempt = Attempt("covariance", summary.arithmetic, library=library)
        return finished(model, options, [attempt])


def _solve_squared(triangle: Triangle, options: Options) -> Model | None:
    """Return a few components from the triangle's square, if the error estimate accepts them.

    That takes a fifth of the time of its SVD.
    """
    width = triangle.shift.shape[0]
    kept = options.most_components(triangle.weight, triangle.count, width)
    if width < LEAST_SQUARED or 2 * kept > min(width, triangle.count):
        return None
    moments, columns = triangle.moments(), triangle.columns(options)
    if not in_range(*moments.on_host()[1:], "float64", columns, options):
        return None
    stated = Stated(SQUARED_TRIANGLE_BOUND, moments.diagonal, 0 * moments.sums)
    outcome = solve_moments(replace(moments, stated=stated), columns, options)
    return None if outcome.failure or not outcome.model else replace(outcome.model, route="qr")


class Seen(Protocol):
    def all_rows(self) -> Matrix | None: ...

    def summary(self) -> Summary | None: ...


def solve_stream(stream: Seen, options: Options) -> Model:
    """Solve a stream. Rows that it still holds are fitted as one matrix, which needs no p x p."""
    rows = stream.all_rows()
    return solve_summary(stream.summary(), options) if rows is None else fit_matrix(rows, options)


def can_hold(matrix: Matrix, rows: int) -> bool:
    """Tell whether that many rows like these can be kept, and then solved as one matrix."""
    is_few = not matrix.is_sparse and rows < matrix.width
    return is_few and fits(matrix.backend.f64, HELD_COPIES * rows * matrix.width)


def one_pass_refusal(matrix: Matrix, options: Options) -> ValueError | None:
    """Return the error for rows like these if one pass cannot summarise them, and else None."""
    route = "covariance" if matrix.precision.is_narrow else "qr"
    f64, width = matrix.backend.f64, matrix.width
    kept = options.most_components(width, width, width)
    if route_fits(f64, route, width, width, kept):
        return None
    return too_large(
        f64,
        entries_needed(route, width, width, kept),
        f"One pass over batches of {width:,} columns",
        "Give PCA.fit a count as n_components and batches that can be read again, such as a list "
        "or gpupca.read(files).",
    )


def extended(stream: Stream, matrix: Matrix, options: Options) -> Stream:
    """Return the stream with these rows too, unless it could not be solved for these options."""
    if isinstance(options.n_components, int) and options.n_components > matrix.width:
        raise ValueError(
            f"n_components={options.n_components} invalid for n_features={matrix.width}: there "
            "cannot be more components than columns. Ask for fewer."
        )
    if stream.count < matrix.width and (refusal := one_pass_refusal(matrix, options)) is not None:
        raise refusal
    return stream.with_batch(matrix)


@dataclass
class _Rereadable:
    batches: Batches
    width: int
    passes: Passes
    first_rows: int | None = None  # Each later pass must give as many rows as the first.

    def float64_passes(self) -> Passes:
        return self.passes

    def parts(self) -> Iterator[Matrix]:
        rows = 0
        for matrix in self.batches:
            rows += matrix.rows
            if matrix.count:
                yield matrix
        if self.first_rows is None:
            self.first_rows = rows
        if self.first_rows != rows or rows == 0:
            raise ValueError(
                f"The batches held {self.first_rows} rows when first read, and {rows} when read "
                "again. Data this wide takes several passes: pass batches that stay the same."
            )


def fit_batches(batches: Batches, options: Options) -> tuple[Model, Matrix]:
    """Return the model, and the first batch, whose library and device the results take."""
    matrices = iter(batches)
    first = next(matrices, None)
    if first is None:
        raise no_batches()
    refusal = one_pass_refusal(first, options)
    if refusal is not None and not batches.can_read_again:
        raise refusal
    stream = Stream()
    # Each batch is added before the next is read, which may reuse its memory.
    for matrix in chain([first], matrices):
        if refusal is not None and not can_hold(matrix, stream.count + matrix.rows):
            break
        stream = stream.with_batch(matrix)
    else:
        return solve_stream(stream, options), first
    del stream
    tier = Tier(_Rereadable(batches, first.width, first.float64_passes()))
    with first.scope():
        model = fit_krylov(tier, options).model
        return finished(model, options, [tier.attempt("krylov")]), first
