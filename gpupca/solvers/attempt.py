"""From the eigenpairs of squared data to a model, with a verdict on its accuracy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpupca.backends import Array, Backend, HostArray, Products
from gpupca.core.accuracy import Rounding, allowed_errors, in_range, meets_contract
from gpupca.core.columns import Columns
from gpupca.core.counts import count_to_keep
from gpupca.core.matrix import Source
from gpupca.core.model import Model
from gpupca.core.moments import Moments
from gpupca.core.options import Options
from gpupca.solvers.eigen import Eigenpairs, Tolerance, top_eigenpairs


@dataclass(frozen=True)
class Attempt:
    """No model means that a safer route is needed."""

    model: Model | None = None
    # Within the contract, a safer route can still tell more: whether a tiny variance is noise.
    is_final: bool = False


def usable_columns(
    source: Source, moments: Moments, options: Options, products: Products
) -> Columns | None:
    """The column statistics, unless the squares left their dtype's range. NaN is refused."""
    _, sums, diagonal = moments.on_host()
    if not np.isfinite(diagonal).all():
        for part in source.parts():
            part.refuse_non_finite()
    columns = moments.columns(options)
    return columns if in_range(sums, diagonal, moments.count, products, columns) else None


def rounding_of(moments: Moments, columns: Columns, products: Products) -> Rounding:
    _, sums, diagonal = moments.on_host()
    offset = sums / np.sqrt(moments.weight) / columns.scale
    return Rounding(products, diagonal / columns.scale**2, offset, moments.count)


def singular_values(values: HostArray) -> HostArray:
    return np.asarray(np.sqrt(np.maximum(values, 0)))


def contract_tolerance(columns: Columns, options: Options) -> Tolerance:
    """Half the contract goes to the iteration, which leaves half for rounding."""

    def tolerance(values: HostArray) -> HostArray:
        roots = singular_values(values)
        return np.asarray(roots * allowed_errors(roots, columns, options) / 2)

    return tolerance


def enough_pairs(
    solve: Callable[[int], Eigenpairs], size: int, at_once: bool, columns: Columns, options: Options
) -> tuple[Eigenpairs, int]:
    """The eigenpairs, and how many to keep. A share takes all `at_once`, or more and more."""
    count = options.most_components(columns.weight, columns.count, columns.width)
    if isinstance(options.n_components, float) and not at_once:
        count = min(count, 32)
    count = min(max(count, 1), size)
    while True:
        pairs = solve(count)
        exact = len(pairs.values) if pairs.asymmetry is None else count
        kept = count_to_keep(singular_values(pairs.values[:exact]), columns, options)
        if kept <= exact or exact == size:
            return pairs, kept
        count = min(2 * exact, size)


def pairs_of_matrix(
    backend: Backend, matrix: Array, columns: Columns, options: Options
) -> tuple[Eigenpairs, int]:
    """`enough_pairs` of a formed scatter or Gram matrix."""
    size, tolerance = matrix.shape[0], contract_tolerance(columns, options)
    solve = partial(top_eigenpairs, backend, matrix, tolerance=tolerance)
    return enough_pairs(solve, size, size <= backend.largest_dense, columns, options)


def judged(
    backend: Backend,
    pairs: Eigenpairs,
    kept: int,
    rounding: Rounding,
    columns: Columns,
    options: Options,
    route: str,
    components_of: Callable[[], HostArray] | None = None,
) -> Attempt:
    """The model, if the estimated errors allow it. By default the vectors are its components."""
    # Past a margin after the cut, one bound serves for all the dropped directions.
    values = np.maximum(pairs.values[: 2 * kept + 64], 0)
    vectors = backend.to_host(pairs.vectors[:, : len(values)])
    errors = rounding.errors(values, vectors)
    always_enough = rounding.products is Products.DOUBLE and columns.precision.is_narrow
    if not (always_enough or meets_contract(values, errors, kept, columns, options)):
        return Attempt()
    roots = np.sqrt(values)
    values, errors = (np.append(a, np.zeros(kept))[:kept] for a in (values, errors))
    components = vectors[:, :kept].T if components_of is None else components_of()
    dropped = max(columns.total_norm**2 - values.sum(), 0)
    model = Model.of(columns, components, roots, 2 * np.sqrt(errors), np.sqrt(dropped), route)

    live = slice(0, columns.rank_bound)
    clear = values[live] >= 1000 * errors[live]
    is_noise = values[live] + errors[live] <= columns.noise_along(components[live]) ** 2
    is_final = np.all(clear | is_noise) and dropped_is_known(model, rounding, options)
    return Attempt(model, bool(is_final))


def dropped_is_known(model: Model, rounding: Rounding, options: Options) -> bool:
    """Whether the dropped variance, which is the total less the kept, outweighs their errors."""
    dropped, columns = model.dropped_norm**2, model.columns
    outside = np.maximum(1 - np.einsum("ij,ij->j", model.components, model.components), 0)
    return bool(
        model.size >= columns.rank_bound
        or rounding.trace_error <= max(1e-4, options.tol) * dropped
        or rounding.trace_error + dropped <= outside @ columns.noise**2
    )
