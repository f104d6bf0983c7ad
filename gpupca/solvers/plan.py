"""The plan of a fit: its solvers and their precisions, cheapest first."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from gpupca.backends import Backend
from gpupca.backends.arithmetic import PACKED
from gpupca.backends.base import LEAST_FLOAT32_COLUMNS, fits, too_large
from gpupca.backends.host import serial_blas
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.passes.blocks import Passes
from gpupca.passes.dispatch import exact_passes, low_precision_passes
from gpupca.passes.sparse import has_even_columns
from gpupca.solvers.accuracy import FIRST_COUNT
from gpupca.solvers.eigen.choose import eigen_seconds, krylov_step_seconds
from gpupca.solvers.eigen.krylov import MOST_PASSES, krylov_entries
from gpupca.solvers.eigen.subspace import block_size
from gpupca.solvers.sample import predict_step, sample_seconds, sample_stats
from gpupca.solvers.step import Parts, Step

# Iterating needs this many columns a component, or its basis is nearly as large as the matrix.
COLUMNS_PER_COMPONENT = 20
REQUESTED_PASSES = 60  # for Krylov when the caller asks for it. A flat spectrum takes 22.
# Krylov goes first if it can afford the passes that it usually needs: 7 on variances 1/i, and 5 for
# a few components, which start from a good guess. A fraction of the variance needs several solves.
USUAL_PASSES, FEW_PASSES, FRACTION_PASSES = 7, 5, 40
FEW_COMPONENTS = 4
MIN_SQUARED_SIDE = 24  # On a shorter side, QR and an SVD cost no more than checking the squares.
# In its narrower blocks, sparse text takes the work of 4 or 5 passes, and is allowed twice that.
# Entries in random places, whose spectrum is flat, take 13.
TEXT_PASSES, TEXT_ALLOWANCE, FLAT_PASSES = 4, 10, 13
COLUMNS_PER_DEFLATED = 10  # From here, deflation beats making a sparse matrix dense for QR.
# Where a square matrix would take over 15% of a large input's GPU memory, Krylov goes first even
# at 3 times the cost.
LARGE_BYTES, MEMORY_RATIO, MEMORY_PREMIUM = 2**30, 0.15, 3
# Copies of its square matrix and of the components that a solver holds, with LAPACK's workspace.
SQUARE_COPIES, COMPONENT_COPIES = {"covariance": 7, "gram": 7, "qr": 12}, 5
WIDEST_CHEAP_SUMMARY = 4096  # A wider p x p summary outgrows Dask's default 128 MiB chunk.


def plan(data: Matrix | Parts, options: Options) -> list[Step]:
    """Return the steps to try in turn, or refuse a fit with too few rows or too little memory."""
    if not isinstance(data, Matrix):
        return _plan_parts(data, options)
    rows, width, f64 = data.rows, data.width, data.backend.f64
    steps_of = steps_by_solver(data, options)  # It reads the weights' totals with the sample.
    options.check_size(data.weight, data.count, width)
    kept = options.most_components(data.weight, data.count, width)
    direct = "covariance" if rows >= width else "gram"
    if data.is_small and kept <= rows and not data.is_sparse:
        prefers_qr = options.solver == "qr" or min(rows, width) < MIN_SQUARED_SIDE
        is_qr_only = prefers_qr and not data.precision.is_low
        return [Step("qr")] if is_qr_only else [Step(direct), Step("qr")]

    is_fraction = isinstance(options.n_components, float)
    first_k = min(kept, FIRST_COUNT) if is_fraction else kept
    cheapest = (steps_of(name)[0].passes or exact_passes(data) for name in (direct, "krylov"))
    affordable = _affordable_passes(data, first_k, options, *cheapest)
    usual = FEW_PASSES if kept <= FEW_COMPONENTS else USUAL_PASSES
    if data.is_sparse and first_k > FEW_COMPONENTS:
        usual = FLAT_PASSES if has_even_columns(data, first_k) else TEXT_PASSES
        affordable = max(affordable, TEXT_ALLOWANCE) if affordable >= usual else affordable
    solvers = [direct, "qr"]
    if options.solver != "auto":
        solvers.insert(0, options.solver)
        affordable = max(affordable, REQUESTED_PASSES)
    elif affordable >= (FRACTION_PASSES if is_fraction else usual):
        solvers.insert(0, "krylov")
    elif data.is_sparse and COLUMNS_PER_DEFLATED * first_k <= min(rows, width):
        solvers.insert(1, "krylov")
        affordable = REQUESTED_PASSES
    solvers = [
        name for name in dict.fromkeys(solvers) if solver_fits(f64, name, rows, width, first_k)
    ]
    if not set(solvers) - {"krylov"}:
        if not solver_fits(f64, "krylov", rows, width, first_k):
            entries = min(entries_needed(name, rows, width, first_k) for name in (direct, "krylov"))
            what = f"Fitting {first_k} components of {rows:,} x {width:,} data"
            raise too_large(f64, entries, what, "Ask for fewer with n_components.")
        solvers, affordable = ["krylov"], MOST_PASSES
    return [
        replace(step, max_passes=min(affordable, MOST_PASSES), is_last=name == solvers[-1])
        for name in solvers
        for step in steps_of(name)
    ]


def _plan_parts(data: Parts, options: Options) -> list[Step]:
    """Plan batches or Dask chunks: one pass for their summary where p x p fits, and else Krylov."""
    head, count = data.head, options.n_components
    if (refusal := one_pass_refusal(head, options)) is not None:
        if not data.can_reread:
            raise refusal
        krylov = Step("krylov", max_passes=MOST_PASSES, is_last=True)
        return [krylov] if data.is_distributed else [Step("held rows"), krylov]
    steps = [Step("exact stream")]
    if data.is_stored and head.precision.is_low:
        steps.insert(0, Step("stream"))
    is_few = isinstance(count, int) and COLUMNS_PER_COMPONENT * count <= head.width
    is_too_wide = options.solver == "auto" and is_few and head.width > WIDEST_CHEAP_SUMMARY
    if data.is_distributed and (is_too_wide or options.solver == "krylov"):
        steps.insert(0, Step("krylov", max_passes=REQUESTED_PASSES))
    return steps


def steps_by_solver(matrix: Matrix, options: Options) -> Callable[[str], list[Step]]:
    """Sample the rows if that can pay, and return a function that gives a solver's steps.

    Those are in the low precisions that are predicted to do, cheapest first, and then in float64.
    """
    side = min(matrix.rows, matrix.width)
    if matrix.is_small or side < LEAST_FLOAT32_COLUMNS or not matrix.precision.is_low:
        return lambda solver: [Step(solver)]
    budget = exact_passes(matrix).syrk_seconds(matrix) - sample_seconds(matrix, options)
    seconds = {passes: passes.syrk_seconds(matrix) for passes in low_precision_passes(matrix)}
    offered = sorted((each for each in seconds if seconds[each] < budget), key=seconds.__getitem__)
    if not offered:
        return lambda solver: [Step(solver)]
    with serial_blas(matrix.storage):
        stats = sample_stats(matrix, options, any(each.matmul in PACKED for each in offered))

    @cache
    def steps_of(solver: str) -> list[Step]:
        usable = [] if solver == "qr" else offered
        steps = (predict_step(matrix, options, stats, solver, passes) for passes in usable)
        return [*filter(None, steps), Step(solver)]

    return steps_of


def _affordable_passes(
    matrix: Matrix, count: int, options: Options, for_direct: Passes, for_krylov: Passes
) -> int:
    """Return the Krylov passes that cost as much as forming and solving the square matrix."""
    (side, other), f64 = sorted((matrix.rows, matrix.width)), matrix.backend.f64
    block = block_size(count, matrix.width, options.oversamples)
    direct, one_pass = for_direct.syrk_seconds(matrix), for_krylov.seconds(matrix, 2 * block)
    direct += min(eigen_seconds(f64, side, count).values())
    one_pass += krylov_step_seconds(f64.costs, matrix.width, block)
    size, square_bytes = 4 * side * other, 3 * 8 * side**2  # bytes
    if f64.is_gpu and size >= LARGE_BYTES and square_bytes > MEMORY_RATIO * size:
        direct *= MEMORY_PREMIUM
    return int(direct / one_pass)


# Memory


def _side(solver: str, rows: int, width: int) -> int:
    """Return the side of the square matrix that a solver forms."""
    return {"covariance": width, "gram": rows, "qr": min(rows, width), "krylov": 0}[solver]


def entries_needed(solver: str, rows: int, width: int, kept: int) -> int:
    """Return the float64 entries that a solver holds at its peak, with the model's components."""
    if solver == "krylov":
        return krylov_entries(width, block_size(kept, width))
    return SQUARE_COPIES[solver] * _side(solver, rows, width) ** 2 + COMPONENT_COPIES * kept * width


def solver_fits(backend: Backend, solver: str, rows: int, width: int, kept: int) -> bool:
    side = _side(solver, rows, width)
    can_iterate = solver != "qr" and COLUMNS_PER_COMPONENT * kept <= side
    is_solvable = side <= backend.largest_dense or can_iterate
    return is_solvable and fits(backend, entries_needed(solver, rows, width, kept))


def qr_fits(backend: Backend, width: int) -> bool:
    return solver_fits(backend, "qr", width, width, width)


def one_pass_refusal(matrix: Matrix, options: Options) -> ValueError | None:
    """Return the error for rows like these if one pass cannot summarise them, and else None."""
    solver = "covariance" if matrix.precision.is_low else "qr"
    f64, width = matrix.backend.f64, matrix.width
    kept = options.most_components(width, width, width)
    if solver_fits(f64, solver, width, width, kept):
        return None
    return too_large(
        f64,
        entries_needed(solver, width, width, kept),
        f"One pass over batches of {width:,} columns",
        "Give PCA.fit a count as n_components and batches that can be read again, such as a list "
        "or gpupca.read(files).",
    )
