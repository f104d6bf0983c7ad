"""A search by held-out queries, before and after a reduction."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from gpupca.backends import HostArray
from gpupca.data.matrix import Matrix
from gpupca.data.validation import as_count
from gpupca.estimators.sample import Sample
from gpupca.select.curve import Curve, usual_counts
from gpupca.select.nearest import Nearest
from gpupca.select.rivals import RIVALS, rivals
from gpupca.select.spectrum import Spectrum

MOST_QUERIES = 1000  # This was chosen to bound the cost, and leaves a sampling error near 0.01.
_LEAST_QUERIES = 100  # With fewer, a recall would be too uncertain to choose by.
_PATIENCE = 16  # This many misses end a search. It was chosen to bound the cost of a plateau.
_TIE = 1e-13  # Rows this close are tied, allowing for float64's rounding of a long sum.


class TooFewRows(ValueError):
    """There are not enough rows to measure a recall."""


def sampled_queries(queries: Any, device: Any = None) -> Sample | None:
    if queries is None:
        return None
    try:
        return Sample.of(queries, MOST_QUERIES, device=device)
    except (TypeError, ValueError) as error:
        raise type(error)(f"The queries cannot be used. {error}") from None


class Search:
    """Queries, the rows that are fitted, and those that are searched.

    The searched rows are the last `most` of the fitted ones, or else the queries' rivals among the
    `whole` input that the sample came from.

    Without `queries`, some rows of the sample are held out as such, and their copies are dropped.
    The true neighbours are those of the rows as given. With `standardize` the columns' units are
    not meant to matter, so they are those of the standardised rows. A row of zeros is never a
    query, and is searched only `with_zeros`.
    """

    def __init__(
        self,
        sample: Sample,
        neighbors: int,
        *,
        standardize: bool = False,
        center: bool = True,
        metric: str = "cosine",
        queries: Sample | None = None,
        most: int | None = None,
        with_zeros: bool = False,
        whole: Iterable[Matrix] | None = None,
    ) -> None:
        self.standardize = standardize
        self.neighbors = as_count(neighbors, "neighbors")
        self.backend, xp = sample.backend, sample.backend.xp
        with self.backend.scope():
            self.queries, self.rows = self._split(sample, queries, with_zeros)
            self.searched = self.rows.part(slice(-(most or len(self.rows)), None))
            if whole is not None:  # With so many queries, the rivals take the sample's memory.
                fewer = self.queries.part(slice(max(len(sample) // RIVALS, _LEAST_QUERIES)))
                found = rivals(whole, metric, fewer, self.neighbors, drops_copies=queries is None)
                if len(found) >= self.neighbors:  # A source that gives its rows once has none left.
                    self.queries, self.searched = fewer, found
            self.trials = len(self.queries) * self.neighbors
            self.fit = cache(self.rows.fit)  # A whitened reduction shares the plain one's fit.
            asking, rows = self.queries.rows, self.searched.rows
            if standardize:
                columns = self.fit(center, standardize).columns
                centre, scale = self.backend.put(columns.centre), self.backend.put(columns.scale)
                asking, rows = (asking - centre) / scale, (rows - centre) / scale
            self._whole = Nearest(self.backend, asking, rows, metric)
            true = self._whole.closeness(self._whole.nearest(self.neighbors, rows.shape[1]))
            least = xp.min(true, axis=1, keepdims=True)
            self._least = least - _TIE * (1.0 if metric == "cosine" else xp.abs(least))

    def _split(
        self, sample: Sample, queries: Sample | None, with_zeros: bool
    ) -> tuple[Sample, Sample]:
        is_usable, is_kept = self._is_not_zero(sample), np.ones(len(sample), bool)
        if queries is None:
            keys, usable = sample.fingerprints(), np.flatnonzero(is_usable)
            distinct = usable[np.sort(np.unique(keys[usable], return_index=True)[1])]
            asking = distinct[: min(MOST_QUERIES, -(-len(distinct) // 5))]
            is_kept = ~np.isin(keys, keys[asking])  # Any reduction would find a query's copies.
        if np.count_nonzero(is_kept & is_usable) <= self.neighbors:
            raise TooFewRows(
                f"{is_usable.sum()} rows that are not all zero are too few to hold out queries and "
                f"find {self.neighbors} neighbours among the rest. Pass more rows that differ."
            )
        rows = sample.take(np.flatnonzero(is_kept & (is_usable | with_zeros)))
        if queries is None:
            return sample.take(asking), rows
        sample.schema.check(queries.schema, "a search of X", "queries")
        queries = replace(queries, rows=self.backend.put(queries.rows), backend=self.backend)
        if len(asking := np.flatnonzero(self._is_not_zero(queries))) == 0:
            raise ValueError("The queries are all zero, so they have no neighbours. Pass others.")
        return queries.take(asking), rows

    def _is_not_zero(self, sample: Sample) -> HostArray:
        return self.backend.to_host(self.backend.xp.any(sample.rows != 0, axis=1)).astype(bool)

    def recall(self, reduced: Nearest, k: int) -> float:
        """Return the share of the true neighbours that k columns find, counting ties as found."""
        found = self._whole.closeness(reduced.nearest(self.neighbors, k))
        return int(self.backend.xp.count_nonzero(found >= self._least)) / self.trials


class Reduction:
    """One way to reduce a search's rows. Its recall at each k is measured at most once."""

    def __init__(self, search: Search, center: bool, whiten: bool) -> None:
        self.search, backend = search, search.backend
        model = search.fit(center, search.standardize)
        self.spectrum, self.most = Spectrum.of_model(model), model.size
        plain = "centred" if center else "uncentred"
        self.name = plain if not whiten else "whitened" if center else "uncentred, whitened"
        with backend.scope():
            factors = backend.put(model.whitening) if whiten else 1.0
            queries, rows = (
                part.scores(model) * factors for part in (search.queries, search.searched)
            )
            self._nearest = Nearest(backend, queries, rows, reused=True)
        self.measured: dict[int, float] = {}

    def recall(self, k: int) -> float:
        if k not in self.measured:
            with self.search.backend.scope():
                self.measured[k] = self.search.recall(self._nearest, k)
        return self.measured[k]

    def curve(self, ks: Iterable[int] | None) -> Curve:
        counts = usual_counts(self.most) if ks is None else [as_count(k, "k") for k in ks]
        if max(counts, default=0) > self.most:
            raise ValueError(
                f"k={max(counts)} is more than the {self.most} components that the "
                f"{len(self.search.rows)} searched rows have. Ask for fewer."
            )
        values = np.array([self.recall(k) for k in counts])
        return Curve(np.array(counts), values, f"recall@{self.search.neighbors}", self.name)

    def least_reaching(self, target: float) -> int | None:
        """Return the least k whose recall reaches `target`, or None if none is found."""
        failed = 0
        for k in usual_counts(self.most):
            if self.recall(k) >= target:
                between = range(failed + 1, k)
                k = failed + 1 + bisect_left(between, target, key=self.recall)
                return self._least_near(k, target)
            failed = k
        # Centred and whitened recall can peak between two of those counts.
        return self._least_near(max(self.measured, key=self.recall), target)

    def _least_near(self, k: int, target: float) -> int | None:
        """Search below k and then above it, since recall does not rise steadily with k."""
        below = self._reaching(range(k, 0, -1), target)
        above = self._reaching(range(k + 1, self.most + 1), target)
        return min(below, default=None) or next(above, None)

    def _reaching(self, ks: range, target: float) -> Iterator[int]:
        """Yield the ks that reach `target`, until recall is far short of it or stays short."""
        # This is twice the binomial standard error, with a floor for targets near 1.
        wobble = 2 * np.sqrt((target * (1 - target) + 0.01) / self.search.trials)
        misses = 0
        for k in ks:
            if self.recall(k) >= target:
                misses = 0
                yield k
            elif self.recall(k) < target - wobble or (misses := misses + 1) == _PATIENCE:
                return
