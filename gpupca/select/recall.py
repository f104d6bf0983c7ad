"""Choosing k by how many cosine neighbours survive the reduction."""

from collections.abc import Iterable
from typing import Any

from gpupca.data.validation import as_real
from gpupca.estimators.sample import Sample
from gpupca.select.curve import Curve
from gpupca.select.neighbours import Reduction, Search, sampled_queries

# These pairs of (center, whiten) are the ones worth comparing for cosine search.
COMPARED = ((True, False), (False, False), (True, True))


def by_recall(
    X: Any,
    target: float,
    *,
    queries: Any = None,
    neighbors: int = 10,
    center: bool = True,
    whiten: bool = False,
    standardize: bool = False,
    max_rows: int | None = None,
    seed: int = 0,
) -> int:
    """Return the least k at which a share `target` of the cosine neighbours survive.

    A fifth of the sample, at most 1,000 rows, is held out as queries. The other rows are fitted
    and searched. The true neighbours are those by cosine between the rows as given, so centring
    and whitening lose some at any k. With `standardize` they are those of the standardised rows,
    which are centred unless `center` is False. A target that no k reaches is refused.

    Parameters
    ----------
    X : array of shape (..., p), DataFrame, sparse matrix or iterable of batches
    target : float
        The recall to reach, above 0 and at most 1.
    queries : optional
        Real queries, in any form that X may take. Up to 1,000 are used, and no row is held out.
    neighbors : int
        How many neighbours each query asks for.
    center, whiten, standardize : bool
        As in `PCA`.
    max_rows : int, optional
        The size of the sample. By default 20,000 rows, and fewer past 1,677 columns.
    seed : int
        It seeds the sample and the queries.
    """
    target = as_real(target, "target")
    if not 0 < target <= 1:
        raise ValueError(f"target={target:g} is not a recall. Pass a share such as 0.9.")
    asked, sample = sampled_queries(queries), Sample.of(X, max_rows, seed)
    search = Search(sample, neighbors, standardize=standardize, center=center, queries=asked)
    reduction = Reduction(search, center, whiten)
    k = reduction.least_reaching(target)
    if k is None:
        best = max(reduction.measured, key=reduction.recall)
        changes = {"center=False": center and not standardize, "whiten=False": whiten}
        remedy = ", ".join(change for change, applies in changes.items() if applies)
        raise ValueError(
            f"No k reaches a recall@{neighbors} of {target:g}: the best measured is "
            f"{reduction.recall(best):.3f}, at k={best}. Lower the target, or pass "
            + (f"{remedy} to keep the angles between rows." if remedy else "more rows.")
        )
    return reduction.spectrum.cut(k)


def recall_curve(
    X: Any,
    ks: Iterable[int] | None = None,
    *,
    queries: Any = None,
    neighbors: int = 10,
    center: bool = True,
    whiten: bool = False,
    standardize: bool = False,
    max_rows: int | None = None,
    seed: int = 0,
) -> Curve:
    """Return the recall that `by_recall` measures at each of `ks`, by default 1, 2, 3, 4, 6, ..."""
    asked, sample = sampled_queries(queries), Sample.of(X, max_rows, seed)
    search = Search(sample, neighbors, standardize=standardize, center=center, queries=asked)
    return Reduction(search, center, whiten).curve(ks)
