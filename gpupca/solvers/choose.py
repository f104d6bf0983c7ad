"""Which routes to take, in which order and arithmetic, by the device's own costs."""

from dataclasses import dataclass
from functools import cache

from gpupca.backends import Backend
from gpupca.backends.arithmetic import PACKED
from gpupca.backends.base import NARROW_PRODUCT_COLUMNS
from gpupca.backends.passes import Passes
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits, too_large
from gpupca.data.options import Options
from gpupca.solvers.eigen.choose import eigen_prices
from gpupca.solvers.eigen.krylov import MOST_PASSES, block_size, krylov_entries, krylov_step_seconds
from gpupca.solvers.forecast import Forecast
from gpupca.solvers.survey import survey, survey_seconds
from gpupca.solvers.tier import Tier

# An iteration is worth taking for a count of components up to one in this many columns.
COLUMNS_PER_COMPONENT = 20
NAMED_PASSES = 60  # that a caller who names the Krylov route is given at least
# Krylov goes first if it can afford the usual passes. A share is found by several solves, and
# up to FEW components start from a good guess.
USUAL_PASSES, SHARE_PASSES, FEW_PASSES, FEW = 7, 40, 5, 4
# A card's memory is scarce. Where a square matrix would take more than this share of a large
# input's size, Krylov goes first even at up to this many times the price.
LARGE_BYTES, MEMORY_SHARE, MEMORY_PREMIUM = 2**30, 0.15, 3


@dataclass(frozen=True)
class Plan:
    # The routes are "krylov", "covariance", "gram" and "qr". The cheapest step comes first.
    steps: list[tuple[str, Tier]]
    passes: int = MOST_PASSES  # after which Krylov has cost as much as the next route


def entries_needed(route: str, rows: int, width: int, kept: int) -> int:
    """The float64 entries that a route holds at its peak, with the model's components."""
    if route == "krylov":
        return krylov_entries(width, block_size(kept, width))
    side = {"covariance": width, "gram": rows, "qr": min(rows, width)}[route]
    return (12 if route == "qr" else 7) * side**2 + 5 * kept * width


def route_fits(backend: Backend, route: str, rows: int, width: int, kept: int) -> bool:
    side = {"covariance": width, "gram": rows, "qr": min(rows, width)}.get(route, 0)
    solvable = side <= backend.largest_dense or (
        route != "qr" and COLUMNS_PER_COMPONENT * kept <= side
    )
    return solvable and fits(backend, entries_needed(route, rows, width, kept))


def choose(matrix: Matrix, options: Options) -> Plan:
    """Call it in the matrix's scope. It refuses what cannot be fitted to so few rows."""
    rows, width, f64 = matrix.rows, matrix.width, matrix.backend.f64
    offered = _worthwhile_passes(matrix, options)
    # The survey comes first, as the totals of the weights are read back with it.
    for_float16 = any(passes.products in PACKED for passes in offered)
    surveyed = None
    if offered:
        with matrix.storage.sparing_threads():
            surveyed = survey(matrix, options, for_float16)
    options.check_size(matrix.weight, matrix.count, width)
    kept = options.most_components(matrix.weight, matrix.count, width)
    square = "covariance" if rows >= width else "gram"
    if matrix.is_small and kept <= rows and not matrix.is_sparse:
        routes = [square, "qr"] if matrix.precision.is_narrow else ["qr"]
        return Plan([(route, Tier(matrix)) for route in routes])

    forecast = surveyed and Forecast(matrix, options, surveyed)

    @cache
    def tiers_of(route: str) -> list[Tier]:
        found = [forecast.tier(route, passes) for passes in offered if forecast and route != "qr"]
        return [*filter(None, found), Tier(matrix)]

    is_share = isinstance(options.n_components, float)
    least = min(kept, 32) if is_share else kept
    first_passes = tiers_of(square)[0].passes, tiers_of("krylov")[0].passes
    affordable = _affordable_passes(matrix, least, options, *first_passes)
    routes = [square, "qr"]
    if options.route == "qr":
        routes = ["qr", square]
    elif options.route in ("covariance", "gram"):
        routes.insert(0, options.route)
    elif options.route == "krylov":
        routes.insert(0, "krylov")
        affordable = max(affordable, NAMED_PASSES)
    elif affordable >= (SHARE_PASSES if is_share else FEW_PASSES if kept <= FEW else USUAL_PASSES):
        routes.insert(0, "krylov")
    elif matrix.is_sparse and 10 * least <= min(rows, width):
        routes.insert(1, "krylov")  # it can deflate, which is cheaper than dense blocks for QR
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
    """The narrow passes that save more over float64 than a survey costs, cheapest first."""
    side = min(matrix.rows, matrix.width)
    if matrix.is_small or side < NARROW_PRODUCT_COLUMNS or not matrix.precision.is_narrow:
        return []
    bar = matrix.float64_passes().square_seconds(matrix) - survey_seconds(matrix, options)
    prices = {passes: passes.square_seconds(matrix) for passes in matrix.narrow_passes()}
    return sorted((passes for passes in prices if prices[passes] < bar), key=prices.__getitem__)


def _affordable_passes(
    matrix: Matrix, count: int, options: Options, of_square: Passes, of_krylov: Passes
) -> int:
    """The Krylov passes that cost as much as forming and solving the smaller square matrix."""
    (side, other), f64 = sorted((matrix.rows, matrix.width)), matrix.backend.f64
    block = block_size(count, matrix.width, options.oversamples)
    square, one_pass = of_square.square_seconds(matrix), of_krylov.seconds(matrix, 2 * block)
    square += min(eigen_prices(f64, side, count).values())
    one_pass += krylov_step_seconds(f64.costs, matrix.width, block)
    size = 4 * side * other
    if f64.is_card and size >= LARGE_BYTES and 3 * 8 * side**2 > MEMORY_SHARE * size:
        square *= MEMORY_PREMIUM
    return int(square / one_pass)
