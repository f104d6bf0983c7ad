"""Cosine search of held-out queries, before and after a reduction."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from gpupca.backends import Array
from gpupca.select.arguments import as_count
from gpupca.select.cosines import Cosines, blocks_of
from gpupca.select.curve import Curve, usual_counts
from gpupca.select.sample import Sample
from gpupca.select.spectrum import Spectrum

MOST_QUERIES = 1000  # This was chosen to bound the cost, and leaves a sampling error near 0.01.
_PATIENCE = 16  # This many misses end a search. It was chosen to bound the cost of a plateau.
_TIE = 1e-13  # Cosines this close are equal, allowing for float64's rounding of a long sum.


class Search:
    """A sample, split into queries and the rows that are fitted and searched.

    The true neighbours are those of the rows as given. With `standardize` the columns' units are
    not meant to matter, so the true neighbours are those of the standardised rows.
    """

    def __init__(
        self, sample: Sample, neighbors: int, *, standardize: bool = False, center: bool = True
    ) -> None:
        self.standardize = standardize
        self.neighbors = as_count(neighbors, "neighbors")
        self.backend = sample.backend
        with self.backend.scope():
            has_direction = self.backend.to_host(self.backend.xp.any(sample.rows != 0, axis=1))
            usable = np.flatnonzero(has_direction)
            held = min(MOST_QUERIES, -(-len(usable) // 5))
            if len(usable) - held <= self.neighbors:
                raise ValueError(
                    f"{len(usable)} rows that are not all zero are too few to hold out queries "
                    f"and find neighbors={neighbors} among the rest. Pass more rows, or ask for "
                    "fewer neighbours."
                )
            self.queries, self.rows = sample.take(usable[:held]), sample.take(usable[held:])
            self.trials = held * self.neighbors
            self.fit = cache(self.rows.fit)  # A whitened reduction shares the plain one's fit.
            queries, rows = self.queries.rows, self.rows.rows
            if standardize:
                columns = self.fit(center, standardize).columns
                centre, scale = self.backend.put(columns.centre), self.backend.put(columns.scale)
                queries, rows = (queries - centre) / scale, (rows - centre) / scale
            whole = Cosines(self.backend, queries, rows, reused=False)
            self._unit = whole.queries, whole.rows
            true = self._true_cosines(whole.nearest(self.neighbors, sample.rows.shape[1]))
            self._least = self.backend.xp.min(true, axis=1, keepdims=True) - _TIE

    def recall(self, reduced: Cosines, k: int) -> float:
        """Return the share of the true neighbours that k columns find, counting ties as found."""
        found = reduced.nearest(self.neighbors, k)
        hits = self.backend.xp.count_nonzero(self._true_cosines(found) >= self._least)
        return int(hits) / self.trials

    def _true_cosines(self, found: Array) -> Array:
        xp, (queries, rows) = self.backend.xp, self._unit
        cosines = []
        for block in blocks_of(queries.shape[0], self.neighbors * rows.shape[1]):
            chosen = xp.take(rows, xp.reshape(found[block, :], (-1,)), axis=0)
            chosen = xp.reshape(chosen, (-1, self.neighbors, rows.shape[1]))
            cosines.append((chosen @ queries[block, :][:, :, None])[:, :, 0])
        return xp.concat(cosines)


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
            queries, rows = (part.scores(model) * factors for part in (search.queries, search.rows))
            self._cosines = Cosines(backend, queries, rows, reused=True)
        self.measured: dict[int, float] = {}

    def recall(self, k: int) -> float:
        if k not in self.measured:
            with self.search.backend.scope():
                self.measured[k] = self.search.recall(self._cosines, k)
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
