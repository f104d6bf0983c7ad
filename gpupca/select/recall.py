"""Choosing k by how many cosine neighbours survive the reduction."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import sqrt
from typing import Any

import numpy as np

from gpupca.backends import Array, HostArray, backend_of
from gpupca.data.validation import as_count, as_real
from gpupca.estimators.sample import Sampler
from gpupca.select.search import Distances, Ranker, Recalls, Search
from gpupca.select.spectrum import Curve, Spectrum

COMPARED = ((True, False), (False, False), (True, True))  # (center, whiten) for cosine search
_PATIENCE = 16  # misses in a row that end a search along a plateau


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

    Up to 1,000 rows of a sample are held out as queries, and the others are fitted. The k that is
    chosen on the sample is checked against all the rows, so a longer generator is refused. The
    true neighbours are those of the rows as given, or standardised with `standardize`, so centring
    and whitening lose some at any k. A target that no k reaches is refused.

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
    sample = Sampler(X, max_rows=max_rows, seed=seed).sample()
    search = Search(sample, neighbors, "cosine", queries, center, standardize)
    reduction = Reduction(search, center, whiten)
    k, recall = reduction.least_reaching(target)
    if recall < target:
        changes = {"center=False": center and not standardize, "whiten=False": whiten}
        remedy = ", ".join(change for change, applies in changes.items() if applies)
        raise ValueError(
            f"No k reaches a recall@{neighbors} of {target:g}: the best measured is "
            f"{recall:.3f}, at k={k}. Lower the target, or pass "
            + (f"{remedy} to keep the angles between rows." if remedy else "more rows.")
        )
    return Spectrum.of_model(reduction.model).cut(k)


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
    """Return the recall among all the rows at each of `ks`, by default 1, 2, 3, 4, 6, ..."""
    sample = Sampler(X, max_rows=max_rows, seed=seed).sample()
    search = Search(sample, neighbors, "cosine", queries, center, standardize)
    return Reduction(search, center, whiten).curve(ks)


class Reduction:
    """A cosine search of the first k scores of one PCA. Its specs are `(name, k)`."""

    def __init__(self, search: Search, center: bool, whiten: bool) -> None:
        search.check_size(1)
        self.search, self.model = search, search.fit(center)
        self.most = min(self.model.size, search.most)
        plain = "centred" if center else "uncentred"
        self.name = plain if not whiten else "whitened" if center else "uncentred, whitened"
        factors = self.model.whitening if whiten else None
        self._recalls = Recalls[tuple[str, int]](search, self.model, partial(_ranker, factors))

    def curve(self, ks: Iterable[int] | None) -> Curve:
        counts = usual_counts(self.most) if ks is None else [as_count(k, "k") for k in ks]
        if (k := max(counts, default=0)) > self.model.size:
            raise ValueError(f"k={k} is more than the {self.model.size} components. Ask for fewer.")
        self.search.check_size(k)
        values = np.array(self._recalls.of_all([(self.name, k) for k in counts]))
        return Curve(np.array(counts), values, f"recall@{self.search.neighbors}", self.name)

    def least_reaching(self, target: float) -> tuple[int, float]:
        """Return the least k whose recall reaches `target`, or else the best, with its recall."""
        spec = self._recalls.confirmed(partial(self._propose, target), target, errors=0)
        spec = spec or max(self._recalls.in_sample, key=self._recalls.of_sample)
        return spec[1], self._recalls.of_all([spec])[0]

    def _propose(self, target: float, estimate: Callable[[Any], float]) -> tuple[str, int] | None:
        """Bisect, and then look nearby, since recall does not rise steadily with k."""
        trials = len(self.search.queries) * self.search.neighbors
        noise = 2 * sqrt((target * (1 - target) + 0.01) / trials)  # 2 binomial standard errors

        def recall(k: int) -> float:
            return estimate((self.name, k))

        def reaching(ks: range) -> Iterator[int]:
            misses = 0
            for k in ks:
                misses = 0 if recall(k) >= target else misses + 1
                if misses == 0:
                    yield k
                elif recall(k) < target - noise or misses == _PATIENCE:
                    return

        failed, counts = 0, usual_counts(self.most)
        for k in counts:
            if recall(k) >= target:
                k = failed + 1 + bisect_left(range(failed + 1, k), target, key=recall)
                break
            failed = k
        else:  # Centred and whitened recall can peak between two of those counts.
            k = max(counts, key=recall)
        least = min(reaching(range(k, 0, -1)), default=None)
        least = least or next(reaching(range(k + 1, self.most + 1)), None)
        return None if least is None else (self.name, least)


def _ranker(factors: HostArray | None, spec: tuple[str, int], queries: Array) -> Ranker:
    backend, k = backend_of(queries), spec[1]
    gains = None if factors is None else backend.asarray(factors[:k], backend.dtype_name(queries))
    distances = Distances(backend, queries[:, :k] * (1.0 if gains is None else gains), "cosine")
    return lambda scores: distances(scores[:, :k] if gains is None else scores[:, :k] * gains)


def usual_counts(most: int) -> list[int]:
    """Return 1, 2, 3, 4, 6, 8, 12, 16 and so on, ending in `most`."""
    counts = sorted(base << power for base in (1, 3) for power in range(most.bit_length()))
    return [*(count for count in counts if count < most), most]
