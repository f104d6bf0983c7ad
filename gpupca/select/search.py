"""Exact top-k search by held-out queries, and the recall of a reduced search against it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from math import frexp, inf, sqrt
from typing import Any, Generic, TypeVar

import array_api_extra as xpx
import numpy as np
from scipy.sparse import issparse

from gpupca.backends import HOST, Array, Backend, HostArray, MatmulPrecision
from gpupca.backends.base import unit_vectors
from gpupca.backends.host import serial_blas
from gpupca.data.matrix import Matrix
from gpupca.data.sparse import sparse_array
from gpupca.data.validation import as_count
from gpupca.estimators.sample import LEAST_ROWS, Sample, Sampler, find_duplicates
from gpupca.model.fitted import Model
from gpupca.passes.blocks import Affine

MOST_QUERIES = 1000
_FIRST_QUERIES, _FIRST_QUERIES_FOR_TARGET = 160, 400  # in a first pass over all the rows
_MAX_ERROR, _AIMED_ERROR = 0.01, 0.009  # A standard error over the first is cut to the second.
# A PCA overfits few rows: at k = 64, recall was 0.86 among 150 MiniLM rows, and 0.74 among others.
_ROWS_PER_COMPONENT, _ROWS_PER_COLUMN = 5, 2  # Under both, there is no figure.
_AMPLE_PER_COMPONENT, _AMPLE_PER_COLUMN = 15, 100  # Overfitting is negligible.
_STEEP = 1.8  # variance[k / 2] / variance[k], past which a spectrum leaves little to overfit
_FLOAT32_RESOLUTION = 1e-2  # the least squared distance / squared length that float32 can rank
_TIE = 1e-5  # Squared distances are tied within this fraction.

Spec = TypeVar("Spec", bound=tuple[Any, ...])  # (kind, size, ...) names one reduction
Ranker = Callable[[Array], Array]  # scores (n, k) -> distances (queries, n)
Top = Sequence[Array]  # each query's least distances, and the true distances of those rows


class NoRecall(ValueError):
    """The input allows no true figure of recall."""


def may_overfit(model: Model, is_final_size: bool) -> bool:
    """Tell whether fitted rows, as queries, could overstate recall by 0.02. Noise gained 0.11."""
    rows, width, variances = model.columns.count, model.columns.width, model.variances
    if is_final_size and variances[(model.size - 1) // 2] >= _STEEP * variances[-1]:
        return rows < max(_AMPLE_PER_COMPONENT * model.size, _ROWS_PER_COLUMN * width)
    return rows < _AMPLE_PER_COLUMN * width


class Search:
    """The queries for a search of all the rows that a sample came from.

    Without `queries`, up to a fifth of the sample's distinct, nonzero rows are held out. They and
    their duplicates are left out of `training`, and no query finds its own duplicates.
    With `standardize`, the true neighbours are those of the standardised rows.
    """

    def __init__(
        self,
        sample: Sample,
        neighbors: int,
        metric: str = "cosine",
        queries: Any = None,
        center: bool = True,
        standardize: bool = False,
    ) -> None:
        self.sample, self.metric, self.standardize = sample, metric, standardize
        self.neighbors, self.is_held_out = as_count(neighbors, "neighbors"), queries is None
        self.backend, self.dtype = sample.backend, sample.precision.result
        self.origin, self.scale = np.zeros(sample.schema.width), np.ones(sample.schema.width)
        self.is_tall = sample.total >= _ROWS_PER_COLUMN * sample.schema.width
        with sample.backend.scope():
            if standardize:
                columns = sample.fit(center, True, 1).columns
                self.origin, self.scale = columns.centre, columns.scale
            elif metric == "euclidean":  # Squares about a distant origin would cancel.
                self.origin = np.median(HOST.asarray(sample.rows[: min(len(sample), 31), :]), 0)
            rows = self.read(sample.matrix, slice(0, len(sample)))
            groups, self.radius, nearest = find_duplicates(self.backend, rows, metric == "cosine")
        if nearest < _FLOAT32_RESOLUTION:
            self.backend, self.dtype = self.backend.f64, "float64"
        nonzero = sample.nonzero()
        distinct = nonzero[np.sort(np.unique(groups[nonzero], return_index=True)[1])]
        self.max_size = self._max_size(len(distinct))
        if len(distinct) < 2 * neighbors + 4:  # Then codes cannot even be compared.
            self.check_size(1)
        # Holding out over a tenth of the rows would change the search.
        count = min(MOST_QUERIES, len(distinct) // 5, max(sample.total // 10, LEAST_ROWS))
        held = distinct[: count if self.is_held_out else 0]
        self.queries = sample.take(held) if self.is_held_out else self._given(queries)
        self.searched, self._training = sample, np.flatnonzero(~np.isin(groups, groups[held]))

    def _max_size(self, distinct: int) -> int:
        """Return the most components whose recall would hold for rows that were not fitted."""
        sample = self.sample
        least = LEAST_ROWS if sample.is_complete else min(LEAST_ROWS, len(sample) // 2)
        if distinct < max(least, 2 * self.neighbors + 4):
            return 0
        if self.is_tall:
            return sample.schema.width
        return sample.total // (_ROWS_PER_COMPONENT if sample.is_complete else _AMPLE_PER_COMPONENT)

    def check_size(self, size: int) -> None:
        if size <= self.max_size:
            return
        least = min(_ROWS_PER_COLUMN * self.sample.schema.width, _AMPLE_PER_COMPONENT * size)
        raise NoRecall(
            f"{self.sample.total:,} rows, less copies and zero rows, are too few to measure a "
            f"recall@{self.neighbors} at k={size} that would hold for other rows. Pass "
            f"{max(least, LEAST_ROWS, 2 * self.neighbors + 4):,} or more that differ."
        )

    def _given(self, queries: Any) -> Sample:
        try:
            sampler = Sampler(queries, max_rows=MOST_QUERIES, unit_length=self.sample.is_unit)
            given = sampler.sample()
        except (TypeError, ValueError) as error:
            raise type(error)(f"The queries cannot be used. {error}") from None
        self.sample.schema.check(given.schema, "a search of X", "queries")
        if len(nonzero := given.nonzero()) == 0:
            raise ValueError("The queries are all zero, so they have no neighbours. Pass others.")
        return given.take(nonzero)

    def training(self, most: int | None = None) -> Sample:
        return self.sample.take(self._training[:most])

    def fit(self, center: bool, most: int | None = None) -> Model:
        """Return a PCA of the training rows.

        Held-out rows get shorter scores. Where that would make them hubs, they are not searched.
        """
        if self.sample.is_complete and (self.metric == "euclidean" or not self.is_tall):
            self.searched = self.training()
        return self.training().fit(center, self.standardize, most)

    def read(self, matrix: Matrix, part: slice) -> Array:
        """Return `(rows - origin) / scale`, but leave sparse rows sparse if that is the same."""
        asarray = partial(self.backend.asarray, dtype=self.dtype)
        if matrix.is_sparse and not (self.origin.any() or self.standardize):
            return sparse_array(matrix)[part].astype(self.dtype)
        rows = asarray(matrix.block(part, MatmulPrecision(self.dtype)))
        rows = rows - asarray(self.origin) if self.origin.any() else rows
        return rows / asarray(self.scale) if self.standardize else rows


class Distances:
    """Distances from fixed queries to dense or sparse rows, each less its query's `offsets`."""

    def __init__(self, backend: Backend, queries: Array, metric: str) -> None:
        self._backend, self._metric, is_cosine = backend, metric, metric == "cosine"
        exponent = frexp(backend.number(backend.absmax(queries)))[1]
        self._unit = 2.0**exponent if abs(exponent) > 20 else 1.0  # keeps the squares in range
        queries = unit_vectors(backend.xp, queries, 1)[0] if is_cosine else queries / self._unit
        self._doubled = -2 * queries
        self.offsets = backend.row_squares(queries)[:, None] + float(is_cosine)

    def __call__(self, rows: Array) -> Array:
        """Return (queries, n): `|x|**2 - 2 q.x`, `-2 q.x / |x|` or `-2 q.x`, by the metric."""
        products = self._doubled @ (rows if self._unit == 1 else rows / self._unit).T
        if self._metric == "euclidean":
            products += self.squares(rows)
        elif self._metric == "cosine":
            squares = self.squares(rows)
            products *= self._backend.xp.where(squares > 0, squares, 1.0) ** -0.5
        return products

    def squares(self, rows: Array) -> Array:
        rows = rows if self._unit == 1 else rows / self._unit
        return (rows * rows).sum(axis=1) if issparse(rows) else self._backend.row_squares(rows)


class Recalls(Generic[Spec]):
    """The recall of reductions of the scores that `affine` gives. Each is measured at most once.

    `ranker(spec, query_scores)` gives the distances of a reduced search. Its best `rescore` rows
    are ranked again by their true distances. A row that ties with a true neighbour counts as one.
    A `margin` lowers a recall by that many standard errors.
    """

    def __init__(
        self,
        search: Search,
        affine: Affine,
        ranker: Callable[[Spec, Array], Ranker],
        rescore: int | None = None,
    ) -> None:
        self.search, self._ranker, self._top_k = search, ranker, max(rescore or 0, search.neighbors)
        asarray = partial(search.backend.asarray, dtype=search.dtype)
        with search.backend.scope():  # the same map, of the rows that `search.read` gives
            self._linear = asarray((affine.linear * search.scale).T)
            self._bias = asarray(affine.linear @ (search.origin - affine.centre))
        self.sample_hits: dict[Spec, HostArray] = {}  # the true neighbours that each query found
        self._all_hits: dict[Spec, HostArray] = {}
        self._sample_blocks: dict[tuple[int, int], Any] = {}  # its exact search serves every spec

    def of_sample(self, spec: Spec, margin: int = 0) -> float:
        """Return the recall among the sampled rows."""
        if spec not in self.sample_hits:
            every = slice(0, len(self.search.queries))
            self.sample_hits[spec] = self._hits([spec], every, self._sample_blocks)[0]
        return self._recall(self.sample_hits[spec], margin)

    def of_all(self, specs: Sequence[Spec], margin: int = 0) -> list[float]:
        """Return the recalls among all the rows, from one pass, or two if they are uncertain."""
        if self.search.sample.is_complete:
            return [self.of_sample(spec, margin) for spec in specs]
        if new := [spec for spec in dict.fromkeys(specs) if spec not in self._all_hits]:
            total = len(self.search.queries)
            first = min(_FIRST_QUERIES_FOR_TARGET if margin else _FIRST_QUERIES, total)
            hits = self._hits(new, slice(0, first))
            deviation = hits.std(axis=1).max() / self.search.neighbors
            if deviation > _MAX_ERROR * sqrt(first) and first < total:
                more = slice(first, min(int((deviation / _AIMED_ERROR) ** 2), total))
                hits = np.hstack([hits, self._hits(new, more)])
            self._all_hits.update(zip(new, hits, strict=True))
        return [self._recall(self._all_hits[spec], margin) for spec in specs]

    def _recall(self, hits: HostArray, margin: int) -> float:
        total = hits.sum() - margin * hits.std() * sqrt(len(hits))
        return float(total / (len(hits) * self.search.neighbors))

    def confirm(
        self, propose: Callable[[Callable[[Spec], float]], Spec | None], target: float, margin: int
    ) -> Spec | None:
        """Return the first of `propose(estimate)` whose recall among all the rows reaches `target`.

        Estimates come from the sample. Once a spec falls short, the sample's miss rate for its
        kind is scaled to match, and the size must grow by a step that doubles each time.
        """
        corrections: dict[Any, tuple[float, float, float]] = {}  # kind: ratio, least size, step

        def estimate(spec: Spec) -> float:
            ratio, least, _ = corrections.get(spec[0], (1.0, 0.0, 0.0))
            sampled = self.of_sample(spec, margin) if spec[1] > least else 0.0
            return sampled - (ratio - 1) * (1 - sampled)

        while (spec := propose(estimate)) is not None:
            if (found := self.of_all([spec], margin)[0]) >= target:
                return spec
            ratio = max((1 - found) / max(1 - self.of_sample(spec, margin), 1e-4), 1.0)
            step = 2 * corrections.get(spec[0], (0, 0, 0.005))[2]
            corrections[spec[0]] = ratio, spec[1] * (1 + step), step
        return None

    def _hits(
        self, specs: Sequence[Spec], asked: slice, cache: dict[tuple[int, int], Any] | None = None
    ) -> HostArray:
        """Return (specs, queries): the true neighbours found in all rows, or the cached sample."""
        search, backend, xp = self.search, self.search.backend, self.search.backend.xp

        def exact_search(matrix: Matrix, part: slice, weights: HostArray | None) -> Any:
            rows = search.read(matrix, part)
            if weights is not None:
                rows = backend.take_rows(rows, np.flatnonzero(weights[part]))
            true = exact(rows)
            is_duplicate = (true + exact.squares(rows) if search.metric == "dot" else true) <= near
            true = xpx.at(true, is_duplicate).set(inf)
            return rows @ self._linear + self._bias, is_duplicate, true, self._top(true, true)

        def scan(matrix: Matrix, weights: HostArray | None, parts: Iterable[slice]) -> Top:
            """Return the top of the exact search, stacked on those of the reduced ones."""
            best = empty
            for part in parts:
                key = part.start, part.stop
                block = (cache or {}).get(key) or exact_search(matrix, part, weights)
                if cache is not None:
                    cache[key] = block
                scores, is_duplicate, true, top = block
                reduced = (xpx.at(ranker(scores), is_duplicate).set(inf) for ranker in rankers)
                tops = [top, *(self._top(distances, true) for distances in reduced)]
                best = merge(best, [xp.concat(each) for each in zip(*tops, strict=True)])
            return best

        def merge(left: Top, right: Top) -> Top:
            return self._top(*(xp.concat(each, axis=1) for each in zip(left, right, strict=True)))

        with backend.scope():
            queries = search.read(search.queries.matrix, asked)
            with serial_blas(backend):
                exact, scores = Distances(backend, queries, search.metric), queries @ self._linear
                rankers = [self._ranker(spec, scores + self._bias) for spec in specs]
            rounding, count = 4 * float(np.finfo(search.dtype).eps), queries.shape[0]
            radius = search.radius + 32 * rounding if search.is_held_out else -inf
            near = (radius - 1) * exact.offsets  # distance + offset <= radius * offset
            empty: Top = [backend.zeros(((len(specs) + 1) * count, 0), search.dtype)] * 2
            best, total = empty, 0
            for matrix in search.sample.read_all() if cache is None else [search.searched.matrix]:
                total += matrix.count
                work = partial(scan, matrix, matrix.host_weights() if matrix.weights else None)
                with matrix.scope():
                    parts = backend.row_blocks(matrix.rows, max(matrix.width, count), count)
                    best = reduce(merge, backend.map_blocks(work, parts), best)
            if cache is None and total != search.sample.total:
                raise NoRecall(
                    f"Recall is checked against all {search.sample.total:,} rows, and a second "
                    f"reading gave {total:,}. Pass an array, or batches that can be read again, "
                    "such as a list or gpupca.read(files)."
                )
            true = HOST.asarray(best[1]).reshape(len(specs) + 1, count, -1)
            offsets = HOST.asarray(exact.offsets)
        last = np.sort(true[0])[:, search.neighbors - 1, None]  # the furthest true neighbour
        limit = last + _TIE * abs(last + offsets * (search.metric != "dot")) + rounding * offsets
        return np.asarray(np.count_nonzero(true[1:] <= limit, axis=2).clip(max=search.neighbors))

    def _top(self, distances: Array, true: Array) -> Top:
        if distances.shape[1] <= self._top_k:
            return distances, true
        xp, best = self.search.backend.xp, self.search.backend.smallest(distances, self._top_k)
        return xp.take_along_axis(distances, best, axis=1), xp.take_along_axis(true, best, axis=1)
