"""Which routes to take, in which order and arithmetic, from the data's shape alone."""

from dataclasses import dataclass

from gpupca.backends import Backend, Products
from gpupca.backends.base import NARROW_PRODUCT_COLUMNS
from gpupca.backends.sparse import Sparse
from gpupca.core.matrix import Matrix
from gpupca.core.memory import fits, too_large
from gpupca.core.options import Options
from gpupca.solvers.eigen import MOST_PASSES, block_size, krylov_entries

# Costs are in float32 multiply-adds of a large matrix product.
READ_COST = 40  # of bringing one entry from memory
SPARSE_COST = 30  # of one multiply-add in a sparse product
NAMED_PASSES = 60  # that a caller who names the Krylov route is given at least


@dataclass(frozen=True)
class Plan:
    routes: tuple[str, ...]  # of "krylov", "covariance", "gram" and "qr", cheapest first
    tiers: tuple[Products, ...]
    passes: int = MOST_PASSES  # after which Krylov has cost as much as the next route


def entries_needed(route: str, rows: int, width: int, kept: int) -> int:
    """The float64 entries that a route holds at its peak, with the model's components."""
    if route == "krylov":
        return krylov_entries(width, block_size(kept, width))
    side = {"covariance": width, "gram": rows, "qr": min(rows, width)}[route]
    return (12 if route == "qr" else 7) * side**2 + 5 * kept * width


def route_fits(backend: Backend, route: str, rows: int, width: int, kept: int) -> bool:
    side = {"covariance": width, "gram": rows, "qr": min(rows, width)}.get(route, 0)
    solvable = side <= backend.largest_dense or (route != "qr" and 20 * kept <= side)
    return solvable and fits(backend, entries_needed(route, rows, width, kept))


def choose(matrix: Matrix, options: Options) -> Plan:
    rows, width, wide = matrix.rows, matrix.width, matrix.backend.wide
    kept = options.most_components(matrix.weight, matrix.count, width)
    square = "covariance" if rows >= width else "gram"
    if matrix.is_small and kept <= rows and not isinstance(matrix.backend, Sparse):
        return Plan((square, "qr") if matrix.precision.is_narrow else ("qr",), (Products.DOUBLE,))

    is_share = isinstance(options.n_components, float)
    least = min(kept, 32) if is_share else kept
    affordable = _affordable_passes(matrix, block_size(least, width, options.oversamples))
    routes = [square, "qr"]
    if options.route == "qr":
        routes = ["qr", square]
    elif options.route in ("covariance", "gram"):
        routes.insert(0, options.route)
    elif options.route == "krylov":
        routes.insert(0, "krylov")
        affordable = max(affordable, NAMED_PASSES)
    elif affordable >= (40 if is_share else 5 if kept <= 4 else 8):
        routes.insert(0, "krylov")
    elif isinstance(matrix.backend, Sparse) and 10 * least <= min(rows, width):
        routes.insert(1, "krylov")  # it can deflate, which is cheaper than dense blocks for QR
        affordable = NAMED_PASSES
    routes = [r for r in dict.fromkeys(routes) if route_fits(wide, r, rows, width, least)]
    if not {"covariance", "gram", "qr"} & set(routes):
        if not route_fits(wide, "krylov", rows, width, least):
            entries = min(entries_needed(r, rows, width, least) for r in (square, "krylov"))
            what = f"Fitting {least} components of {rows:,} x {width:,} data"
            raise too_large(wide, entries, what, "Ask for fewer with n_components.")
        routes, affordable = ["krylov"], MOST_PASSES
    return Plan(tuple(routes), _tiers(matrix, options, kept), min(affordable, MOST_PASSES))


def _affordable_passes(matrix: Matrix, block: int) -> int:
    """The Krylov passes that cost as much as forming and solving the smaller square matrix."""
    side, other = sorted((matrix.rows, matrix.width))
    entries = side * other
    square, one_pass = entries * side / 2, float(entries * (2 * block + READ_COST))
    if isinstance(matrix.backend, Sparse):
        stored = matrix.backend.stored
        square = 10 * SPARSE_COST * (stored**2 / other + side**2)
        one_pass = SPARSE_COST * stored * 2 * block
    square += min(10 * side**3, 100 * block * side**2)
    one_pass += 100 * matrix.width * block**2 + 2000 * block**3 + 1e7
    return int(square / one_pass)


def _tiers(matrix: Matrix, options: Options, kept: int) -> tuple[Products, ...]:
    side = min(matrix.rows, matrix.width)
    # The tail of a spectrum is rarely within float32's reach, and trying would waste a pass.
    wants_tail = not isinstance(options.n_components, float) and kept > 0.75 * side
    if side < NARROW_PRODUCT_COLUMNS or wants_tail:
        return (Products.DOUBLE,)
    tiers = matrix.backend.tiers(matrix.precision.name)
    return tuple(tier for tier in tiers if tier is not Products.HALF or matrix.weights is None)
