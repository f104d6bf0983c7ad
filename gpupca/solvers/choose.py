"""Choosing the routes of a fit, their order and their arithmetic, by the device's prices."""

from dataclasses import dataclass
from functools import cache

from gpupca.backends import Backend
from gpupca.backends.arithmetic import PACKED
from gpupca.backends.base import NARROW_PRODUCT_COLUMNS
from gpupca.backends.passes import Passes
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits, too_large
from gpupca.data.options import Options
from gpupca.data.sparse import has_even_columns
from gpupca.solvers.eigen.choose import eigen_prices
from gpupca.solvers.eigen.krylov import MOST_PASSES, block_size, krylov_entries, krylov_step_seconds
from gpupca.solvers.forecast import Forecast
from gpupca.solvers.outcome import FIRST_COUNT
from gpupca.solvers.survey import survey, survey_seconds
from gpupca.solvers.tier import Tier

# A matrix that is too large for a dense solver is iterated on, if it has 20 columns a component.
# With fewer, the iteration's basis would be nearly as large as the matrix.
COLUMNS_PER_COMPONENT = 20
NAMED_PASSES = 60  # Krylov gets 60 passes if it is asked for. A flat spectrum took 22.
# Krylov goes first if it can afford the passes that it usually needs. Variances 1/i took 7, and
# took 5 for a few components, which start from a good guess. A share needs several solves.
USUAL_PASSES, FEW_PASSES, SHARE_PASSES = 7, 5, 40
FEW_COMPONENTS = 4
LEAST_SQUARED = 24  # On a shorter side, QR and an SVD cost no more than judging the squares does.
# With its narrow blocks, sparse text took the work of 4 or 5 passes, and gets room for twice that.
# Entries in random places, whose spectrum is flat, took 13.
TEXT_PASSES, TEXT_ROOM, FLAT_PASSES = 4, 10, 13
# With 10 columns a component, deflation was chosen over making a sparse matrix dense for QR.
COLUMNS_PER_DEFLATED = 10
# A card's memory is scarce. Where a square matrix would take more than this share of a large
# input's size, which is the limit in docs/gpu.md, Krylov goes first even at this premium.
LARGE_BYTES, MEMORY_SHARE, MEMORY_PREMIUM = 2**30, 0.15, 3
# With LAPACK's workspace, a route holds about so many copies of its square and of the components.
SQUARE_COPIES, COMPONENT_COPIES = {"covariance": 7, "gram": 7, "qr": 12}, 5


@dataclass(frozen=True)
class Plan:
    steps: list[tuple[str, Tier]]  # Each is a route and its arithmetic. The cheapest is first.
    passes: int = MOST_PASSES  # After these, Krylov has cost as much as the next route.


def _side(route: str, rows: int, width: int) -> int:
    """Return the side of the square matrix that a route forms."""
    return {"covariance": width, "gram": rows, "qr": min(rows, width), "krylov": 0}[route]


def entries_needed(route: str, rows: int, width: int, kept: int) -> int:
    """Return the float64 entries that a route holds at its peak, with the model's components."""
    if route == "krylov":
        return krylov_entries(width, block_size(kept, width))
    return SQUARE_COPIES[route] * _side(route, rows, width) ** 2 + COMPONENT_COPIES * kept * width


def route_fits(backend: Backend, route: str, rows: int, width: int, kept: int) -> bool:
    side = _side(route, rows, width)
    can_iterate = route != "qr" and COLUMNS_PER_COMPONENT * kept <= side
    is_solvable = side <= backend.largest_dense or can_iterate
    return is_solvable and fits(backend, entries_needed(route, rows, width, kept))


def choose(matrix: Matrix, options: Options) -> Plan:
    """Plan a fit, or refuse one that has too few rows or too little memory. Call it in scope."""
    rows, width, f64 = matrix.rows, matrix.width, matrix.backend.f64
    offered = _worthwhile_passes(matrix, options)
    # The survey comes first, as the totals of the weights are read back with it.
    surveyed = None
    if offered:
        with matrix.storage.sparing_threads():
            surveyed = survey(matrix, options, any(p.products in PACKED for p in offered))
    options.check_size(matrix.weight, matrix.count, width)
    kept = options.most_components(matrix.weight, matrix.count, width)
    square = "covariance" if rows >= width else "gram"
    if matrix.is_small and kept <= rows and not matrix.is_sparse:
        prefers_qr = options.route == "qr" or min(rows, width) < LEAST_SQUARED
        routes = ["qr"] if prefers_qr and not matrix.precision.is_narrow else [square, "qr"]
        return Plan([(route, Tier(matrix)) for route in routes])

    forecast = surveyed and Forecast(matrix, options, surveyed)

    @cache
    def tiers_of(route: str) -> list[Tier]:
        found = [forecast.tier(route, passes) for passes in offered if forecast and route != "qr"]
        return [*filter(None, found), Tier(matrix)]

    is_share = isinstance(options.n_components, float)
    least = min(kept, FIRST_COUNT) if is_share else kept
    first_passes = tiers_of(square)[0].passes, tiers_of("krylov")[0].passes
    affordable = _affordable_passes(matrix, least, options, *first_passes)
    usual = FEW_PASSES if kept <= FEW_COMPONENTS else USUAL_PASSES
    if matrix.is_sparse and least > FEW_COMPONENTS:
        usual = FLAT_PASSES if has_even_columns(matrix, least) else TEXT_PASSES
        affordable = max(affordable, TEXT_ROOM) if affordable >= usual else affordable
    routes = [square, "qr"]
    if options.route != "auto":
        routes.insert(0, options.route)
        affordable = max(affordable, NAMED_PASSES)
    elif affordable >= (SHARE_PASSES if is_share else usual):
        routes.insert(0, "krylov")
    elif matrix.is_sparse and COLUMNS_PER_DEFLATED * least <= min(rows, width):
        routes.insert(1, "krylov")
        affordable = NAMED_PASSES
    routes = [r for r in dict.fromkeys(routes) if route_fits(f64, r, rows, width, least)]
    if not {"covariance", "gram", "qr"} & set(routes):
        if not route_fits(f64, "krylov", rows, width, least):
            entries = min(entries_needed(r, rows, width, least) for r in (square, "krylov"))
            what = f"Fitting {least} components of {rows:,} x {width:,} data"
            raise too_large(f64, entries, what, "Ask for fewer with n_components.")
        routes, affordable = ["krylov"], MOST_PASSES
    steps = [(route, tier) for route in routes for tier in tiers_of(route)]
    return Plan(steps, min(affordable, MOST_PASSES))


def _worthwhile_passes(matrix: Matrix, options: Options) -> list[Passes]:
    """Return the narrow passes that save more over float64 than a survey costs, by price."""
    side = min(matrix.rows, matrix.width)
    if matrix.is_small or side < NARROW_PRODUCT_COLUMNS or not matrix.precision.is_narrow:
        return []
    bar = matrix.float64_passes().square_seconds(matrix) - survey_seconds(matrix, options)
    prices = {passes: passes.square_seconds(matrix) for passes in matrix.narrow_passes()}
    return sorted((passes for passes in prices if prices[passes] < bar), key=prices.__getitem__)


def _affordable_passes(
    matrix: Matrix, count: int, options: Options, of_square: Passes, of_krylov: Passes
) -> int:
    """Return the Krylov passes that cost as much as forming and solving the square matrix."""
    (side, other), f64 = sorted((matrix.rows, matrix.width)), matrix.backend.f64
    block = block_size(count, matrix.width, options.oversamples)
    square, one_pass = of_square.square_seconds(matrix), of_krylov.seconds(matrix, 2 * block)
    square += min(eigen_prices(f64, side, count).values())
    one_pass += krylov_step_seconds(f64.costs, matrix.width, block)
    size, of_square_route = 4 * side * other, 3 * 8 * side**2  # Both are in bytes.
    if f64.is_card and size >= LARGE_BYTES and of_square_route > MEMORY_SHARE * size:
        square *= MEMORY_PREMIUM
    return int(square / one_pass)
