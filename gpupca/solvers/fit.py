"""A fit: follow the plan's steps, cheapest first, until one is within the accuracy contract."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from gpupca.backends.arithmetic import PACKED
from gpupca.backends.base import THIN
from gpupca.backends.checks import AccuracyError
from gpupca.backends.host import LARGEST_SERIAL_EIGH
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.model.attempts import Attempt
from gpupca.model.diagnostics import most_likely_count
from gpupca.model.fitted import Model
from gpupca.moments.moments import Moments
from gpupca.passes.stream import Summary
from gpupca.solvers import accuracy
from gpupca.solvers.covariance import fit_covariance
from gpupca.solvers.eigen.subspace import block_size
from gpupca.solvers.gram import fit_gram
from gpupca.solvers.krylov import fit_krylov
from gpupca.solvers.plan import plan
from gpupca.solvers.qr import fit_qr
from gpupca.solvers.step import Parts, Scan, Step
from gpupca.solvers.stream import solve_summary, stream_of


def fit_pca(data: Matrix | Parts, options: Options) -> Model:
    """Fit one matrix, batches or Dask chunks."""
    attempts: list[Attempt] = []
    model = None
    # Batches may come from the caller's own model, which must run under the caller's settings.
    with data.scope() if isinstance(data, Matrix) else nullcontext():
        steps = plan(data, options)
        while steps:
            scan = Scan(data, steps.pop(0))
            try:
                with _solver_context(scan, options):
                    model = SOLVERS[scan.step.solver](scan, options)
                if model.attempts:  # A nested `fit_pca` has fitted a short stream as one matrix.
                    return model
                return _finished(model, options, [*attempts, scan.attempt()])
            except AccuracyError as error:
                attempts.append(scan.attempt(error.reason))
                model = error.model or model
                steps = [each for each in steps if _may_do_better(each, scan, error.reason)]
        if model is None:
            cause = attempts[-1].failure
            problem = f"In float64 {cause}, and the QR solver does not fit in memory."
            if cause == accuracy.RANGE:
                raise ValueError(f"{problem} Scale the data toward 1.")
            raise ValueError(f"{problem} Ask for fewer components, or a tol.")
        # No safer step is left, so return the last usable model and clear its failure note.
        return _finished(model, options, [*attempts[:-1], replace(attempts[-1], failure="")])


def _may_do_better(step: Step, failed: Scan, reason: str) -> bool:
    """Tell whether a step could succeed, now that another has failed for this reason."""
    if reason == accuracy.SLOW:
        return step.solver != "krylov"
    # QR and the exact stream never square float64 data, and Krylov can deflate it.
    can_deflate = step.solver == "krylov" and not failed.matrix.precision.is_low
    if can_deflate or step.solver == "qr" or not isinstance(failed.data, Matrix):
        return True
    if reason == accuracy.FLOAT16_RANGE:
        return step.matmul not in PACKED
    if reason == accuracy.STOCHASTIC:
        return step.matmul is not failed.step.matmul
    if reason in (accuracy.RANGE, accuracy.ROUNDING, accuracy.UNRESOLVED):
        return failed.step.matmul.is_low and not step.matmul.is_low
    return True  # A kernel failed its self-test, which says nothing of the others.


def _solver_context(scan: Scan, options: Options) -> AbstractContextManager[Any]:
    """Hold the BLAS to one thread if the solver's algebra is small: the passes need the cores."""
    matrix, solver = scan.matrix, scan.step.solver
    if matrix is not scan.data:
        return matrix.scope() if solver == "krylov" else nullcontext()
    if matrix.is_small:
        return nullcontext()
    if solver == "krylov":
        kept = options.most_components(matrix.weight, matrix.count, matrix.width)
        side = block_size(kept, matrix.width)
        is_serial = side <= THIN or matrix.is_sparse
    else:
        side = matrix.rows if solver == "gram" else matrix.width
        is_serial = side <= LARGEST_SERIAL_EIGH and solver != "qr"
    return scan.passes.serial_blas(matrix, side, solver == "gram") if is_serial else nullcontext()


def _finished(model: Model, options: Options, attempts: Sequence[Attempt]) -> Model:
    """Record the attempts, choose k for "mle", and refuse variances that overflow."""
    model = replace(model, attempts=tuple(attempts))
    if options.n_components == "mle":
        model = model.truncate(most_likely_count(model))
    model.check_no_overflow()
    return model


class StreamState(Protocol):
    """The state of a stream: its few rows themselves, or else their summary."""

    def all_rows(self) -> Matrix | None: ...

    def summary(self) -> Summary | None: ...


def solve_stream(stream: StreamState, options: Options) -> Model:
    """Solve a stream. Rows that it still holds are fitted as one matrix, which needs no p x p."""
    if (rows := stream.all_rows()) is not None:
        return fit_pca(rows, options)
    model = solve_summary(summary := stream.summary(), options)
    solver, arithmetic, library = _method(summary)
    return _finished(model, options, [Attempt(solver, arithmetic, library=library)])


def _method(summary: Summary | None) -> tuple[str, str, str]:
    if isinstance(summary, Moments):
        return "covariance", summary.arithmetic, summary.library
    return "qr", "float64", ""


def _fit_stream(scan: Scan, options: Options) -> Model:
    stream = stream_of(scan, options)
    if (rows := stream.all_rows()) is not None:
        return fit_pca(rows, options)
    scan.method = _method(summary := stream.summary())
    return solve_summary(summary, options)


SOLVERS = {
    "covariance": fit_covariance,
    "gram": fit_gram,
    "krylov": fit_krylov,
    "qr": fit_qr,
    **dict.fromkeys(["stream", "exact stream", "held rows"], _fit_stream),
}
