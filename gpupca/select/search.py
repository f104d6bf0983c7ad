"""Exact top-k search by held-out queries, and the recall of a reduced search against it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from math import frexp, inf, sqrt
from typing import Any, Generic, NamedTuple, TypeVar

import array_api_extra as xpx
import numpy as np
from scipy.sparse import issparse
from scipy.spatial.distance import cdist

from gpupca.backends import HOST, Array, Backend, HostArray, Products
from gpupca.backends.norms import unit_vectors
from gpupca.data.arguments import as_count
from gpupca.data.matrix import Matrix
from gpupca.data.sparse import sparse_array
from gpupca.estimators.sample import LEAST_ROWS, Sample, Sampler
from gpupca.model.fitted import Model

METRICS = ("cosine", "euclidean", "dot")
MOST_QUERIES = 1000
_FIRST_QUERIES, _QUERIES_FOR_TARGET = 160, 400  # in a pass over all the rows
_LARGEST_ERROR, _GOOD_ERROR = (
    0.012,
    0.008,
)  # Past one standard error, queries are added for the other.
# With 150 MiniLM rows and 64 components, recall was 0.86 among them and 0.74 among other rows.
_ROWS_PER_COMPONENT, _ROWS_PER_COLUMN = 5, 2
UNBIASED_ROWS = 15  # With this many a component, queries that the PCA saw gain about 0.01.
_SKETCH_COLUMNS = 32
# Three ratios of squared distances:
_COPY = 1e-6  # copies, to the closest tenth of all pairs. It covers an encoder run in float16.
_TIE = 1e-5  # the gap between tied neighbours, to their distance
_RESOLVED = 1e-2  # the closest neighbours that float32 products can rank, to a row's length

Spec = TypeVar("Spec", bound=tuple[Any, ...])  # (kind, size, ...) names one reduction
Ranker = Callable[[Array], Array]  # scores (n, k) -> distances (queries, n)
Top = tuple[Array, Array]  # (queries, count) each: the least distances, and the true ones there


class NoRecall(ValueError):
    """The input allows no true figure of recall."""


class Recall(NamedTuple):
    value: float
    error: float  # the standard error over the queries

    def less(self, errors: float) -> float:
        return self.value - errors * self.error


class Distances:
    """Distances from fixed queries to dense or sparse rows, each less its query's `offsets`."""

    def __init__(self, backend: Backend, queries: Array, metric: str) -> None:
        self._backend, self._metric = backend, metric
        exponent = frexp(backend.number(backend.peak(queries)))[1]
        self.unit = 2.0**exponent if abs(exponent) > 20 else 1.0  # keeps the squares in range
        queries = unit_vectors(backend.xp, queries, 1)[0] if metric == "cosine" else queries
        queries = queries if metric == "cosine" else queries / self.unit
        self._doubled = -2 * queries
        self.offsets = backend.row_squares(queries)[:, None] + (metric == "cosine")

    def __call__(self, rows: Array) -> Array:
        """Return (queries, n): `|x|**2 - 2 q.x`, `-2 q.x / |x|` or `-2 q.x`, by the metric."""
        xp, products = self._backend.xp, self._doubled @ self._in_units(rows).T
        if self._metric == "euclidean":
            products += self.squares(rows)
        elif self._metric == "cosine":
            squares = self.squares(rows)
            products *= 1 / xp.sqrt(xp.where(squares > 0, squares, 1.0))
        return products

    def squares(self, rows: Array) -> Array:
        rows = self._in_units(rows)
        return (rows * rows).sum(axis=1) if issparse(rows) else self._backend.row_squares(rows)

    def _in_units(self, rows: Array) -> Array:
        return rows if self.unit == 1 else rows / self.unit


class Search:
    """The queries for a search of all the rows that a sample came from.

    Without `queries`, up to a fifth of the sample's distinct rows serve. They and their copies
    are left out of `training`, and no query finds its own copies. A zero row is never a query.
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
        self.neighbors, self.hides_copies = as_count(neighbors, "neighbors"), queries is None
        self.is_complete, width = len(sample) == sample.total, sample.schema.width
        self.backend, self.dtype = sample.backend, sample.precision.result
        self.origin, self.scale = np.zeros(width), np.ones(width)
        with sample.backend.scope(), sample.backend.sparing_threads():
            if standardize:
                columns = sample.fit(center, True, 1).columns
                self.origin, self.scale = columns.centre, columns.scale
            elif metric == "euclidean":  # Squares about a distant origin would cancel.
                self.origin = np.median(HOST.put(sample.rows[: min(len(sample), 31), :]), axis=0)
            groups, nonzero = self._copy_groups(), _nonzero_rows(sample)
            distinct = nonzero[np.sort(np.unique(groups[nonzero], return_index=True)[1])]
            self._too_few = NoRecall(
                f"{len(distinct)} rows that differ are too few to measure a recall@{neighbors}. "
                f"Pass at least {max(LEAST_ROWS, 2 * neighbors)}."
            )
            if len(distinct) < max(2 * neighbors, 5):
                raise self._too_few
            held = distinct[: min(MOST_QUERIES, len(distinct) // 5) * self.hides_copies]
            self.queries = sample.take(held) if self.hides_copies else self._given(queries)
            self._is_training = ~np.isin(groups, groups[held])
        self.fit = cache(lambda *options: self.training().fit(*options))
        # The most components whose recall says anything about rows that were not fitted:
        self.is_tall = sample.total >= _ROWS_PER_COLUMN * width
        per_component = _ROWS_PER_COMPONENT if self.is_complete else UNBIASED_ROWS
        self.most = width if self.is_tall else sample.total // per_component
        self.most *= len(distinct) >= LEAST_ROWS or not self.is_complete
        # A fit of so few rows suits them far better than it does the held-out ones.
        self.searched = self.training() if self.is_complete and not self.is_tall else sample

    def training(self, most: int | None = None) -> Sample:
        with self.sample.backend.scope():
            return self.sample.take(np.flatnonzero(self._is_training)[:most])

    def check_size(self, size: int) -> None:
        if self.most == 0:
            raise self._too_few
        if size > self.most:
            raise NoRecall(
                f"{self.sample.total:,} rows are too few to measure the recall of more than "
                f"{self.most} components, since other rows would keep far less. Pass more rows."
            )

    def read(self, matrix: Matrix, span: slice) -> Array:
        """Return `(rows - origin) / scale`, but leave sparse rows sparse if that is the same."""
        put = partial(self.backend.put, dtype=self.dtype)
        if matrix.is_sparse and not (self.origin.any() or self.standardize):
            return sparse_array(matrix)[span].astype(self.dtype)
        products = Products.SINGLE if self.dtype == "float32" else Products.DOUBLE
        rows = put(matrix.block(span, products))
        rows = rows - put(self.origin) if self.origin.any() else rows
        return rows / put(self.scale) if self.standardize else rows

    def _copy_groups(self) -> HostArray:
        """Number the sample's rows so that copies share a number, from a random projection.

        Its distances also set the radius of a copy, and whether float32 can rank neighbours.
        """
        sample, random = self.sample, np.random.default_rng(0)
        mixing = random.standard_normal((sample.schema.width, _SKETCH_COLUMNS), np.float32)
        rows = self.read(sample.matrix, slice(0, len(sample)))
        sketch = HOST.put(rows @ self.backend.put(mixing, self.dtype), "float64")
        unit, lengths = unit_vectors(np, sketch, 1)
        sketch = unit if self.metric == "cosine" else sketch / (np.median(lengths) or 1.0)
        probe = sketch[lengths > 0] if lengths.any() else sketch
        apart = cdist(probe[:32], probe[:1024], "sqeuclidean")
        # The radius is relative to a query's squared length, which is about 1 in the sketch.
        self.radius = _COPY * float(np.quantile(apart, 0.1))
        if np.quantile(np.where(apart > self.radius, apart, 4).min(axis=1), 0.1) < _RESOLVED:
            self.backend, self.dtype = self.backend.f64, "float64"
        order = np.argsort(sketch[:, 0], kind="stable")
        steps = np.diff(sketch[order], axis=0, prepend=inf)
        return np.cumsum(HOST.row_squares(steps) > max(self.radius, 1e-12))[np.argsort(order)]

    def _given(self, queries: Any) -> Sample:
        try:
            given = Sampler(queries, max_rows=MOST_QUERIES).sample()
        except (TypeError, ValueError) as error:
            raise type(error)(f"The queries cannot be used. {error}") from None
        self.sample.schema.check(given.schema, "a search of X", "queries")
        given = replace(given, rows=self.backend.put(given.rows), backend=self.backend)
        if len(nonzero := _nonzero_rows(given)) == 0:
            raise ValueError("The queries are all zero, so they have no neighbours. Pass others.")
        return given.take(nonzero)


def _nonzero_rows(sample: Sample) -> HostArray:
    return np.flatnonzero(sample.backend.to_host(sample.backend.xp.any(sample.rows != 0, axis=1)))


class Recalls(Generic[Spec]):
    """The recall of reductions of one model's scores. Each is measured at most once.

    `ranker(spec, query_scores)` gives the distances of a reduced search. Its best `rescore` rows
    are ranked again by their true distances. A row that ties with a true neighbour counts as one.
    """

    def __init__(
        self,
        search: Search,
        model: Model,
        ranker: Callable[[Spec, Array], Ranker],
        rescore: int | None = None,
    ) -> None:
        self.search, self._ranker, self._count = search, ranker, rescore or search.neighbors
        linear, put = model.affine().linear, partial(search.backend.put, dtype=search.dtype)
        with search.backend.scope():
            self._linear = put((linear * search.scale).T)
            self._bias = put(linear @ (search.origin - model.columns.centre))
        self.in_sample: dict[Spec, Recall] = {}
        self._in_all = self.in_sample if search.is_complete else {}
        self._sample_blocks: dict[int, Any] = {}  # kept by their first row, for each next spec

    def scores(self, rows: Array) -> Array:
        """Return the scores of rows that `Search.read` gave."""
        return rows @ self._linear + self._bias

    def of_sample(self, spec: Spec) -> Recall:
        """Return the recall among the sampled rows, which is as a rule above that among all."""
        if spec not in self.in_sample:
            hits = self._hits([spec], slice(0, len(self.search.queries)), self._sample_blocks)
            self.in_sample[spec] = _recall(hits[0])
        return self.in_sample[spec]

    def of_all(self, specs: Sequence[Spec], first: int = _FIRST_QUERIES) -> list[Recall]:
        """Return the recalls among all the rows, from one pass, or two if they are uncertain."""
        if self.search.is_complete:
            return list(map(self.of_sample, specs))
        if new := [spec for spec in dict.fromkeys(specs) if spec not in self._in_all]:
            first = min(first, most := len(self.search.queries))
            hits = dict(zip(new, self._hits(new, slice(0, first)), strict=True))
            unsure = [spec for spec in new if _recall(hits[spec]).error > _LARGEST_ERROR]
            if unsure and first < most:
                needed = max(hits[spec].var() for spec in unsure) / _GOOD_ERROR**2
                more = self._hits(unsure, slice(first, min(int(needed) + 2, most)))
                hits |= {s: np.append(hits[s], h) for s, h in zip(unsure, more, strict=True)}
            self._in_all |= {spec: _recall(each) for spec, each in hits.items()}
        return [self._in_all[spec] for spec in specs]

    def confirmed(
        self, propose: Callable[[Callable[[Spec], float]], Spec | None], target: float, errors: int
    ) -> Spec | None:
        """Return the first proposal whose recall among all the rows exceeds `target` by `errors`.

        `propose` chooses by estimates from the sample. After a miss, that kind's estimates are
        scaled by the ratio of the misses, and its sizes must grow by a step that doubles.
        """
        corrections: dict[Any, tuple[float, float, float]] = {}  # kind: ratio, least size, step

        def estimate(spec: Spec) -> float:
            ratio, least, _ = corrections.get(spec[0], (1.0, 0.0, 0.0))
            sampled = self.of_sample(spec).less(errors) if spec[1] > least else -inf
            return sampled - (ratio - 1) * (1 - sampled) if ratio > 1 else sampled

        while (spec := propose(estimate)) is not None:
            if (found := self.of_all([spec], _QUERIES_FOR_TARGET)[0].less(errors)) >= target:
                return spec
            ratio = (1 - found) / max(1 - self.of_sample(spec).less(errors), 1e-4)
            step = 2 * corrections.get(spec[0], (0, 0, 0.005))[2]
            corrections[spec[0]] = ratio, spec[1] * (1 + step), step
        return None

    def _hits(
        self, specs: Sequence[Spec], asked: slice, kept: dict[int, Any] | None = None
    ) -> HostArray:
        """Return (specs, queries): the share of true neighbours found among all rows, or `kept`."""
        search, backend, xp = self.search, self.search.backend, self.search.backend.xp
        counts = [search.neighbors, *[self._count] * len(specs)]

        def block_of(matrix: Matrix, span: slice, weights: HostArray | None) -> Any:
            rows = search.read(matrix, span)
            if weights is not None:
                rows = backend.take_rows(rows, np.flatnonzero(weights[span]))
            true, copies = truth(rows), None
            if search.hides_copies:
                apart = true + truth.squares(rows) if search.metric == "dot" else true
                true = xpx.at(true, copies := apart <= copy_limit).set(inf)
            return self.scores(rows), copies, true, _top(backend, true, true, counts[0])

        def tops_of(matrix: Matrix, weights: HostArray | None, span: slice) -> list[Top]:
            block = (kept or {}).get(span.start) or block_of(matrix, span, weights)
            scores, copies, true, nearest = block
            if kept is not None:
                kept[span.start] = block
            found = (rank(scores) for rank in rankers)
            found = (each if copies is None else xpx.at(each, copies).set(inf) for each in found)
            return [nearest, *(_top(backend, each, true, self._count) for each in found)]

        def merged(left: list[Top], right: list[Top]) -> list[Top]:
            pairs = (zip(one, other, strict=True) for one, other in zip(left, right, strict=True))
            joined = ([xp.concat(parts, axis=1) for parts in pair] for pair in pairs)
            return [_top(backend, d, t, n) for (d, t), n in zip(joined, counts, strict=True)]

        def scan(matrix: Matrix, weights: HostArray | None, spans: Iterable[slice]) -> list[Top]:
            return reduce(merged, map(partial(tops_of, matrix, weights), spans), empty)

        with backend.scope():
            queries = search.read(search.queries.matrix, asked)
            with backend.sparing_threads():
                truth, scores = Distances(backend, queries, search.metric), self.scores(queries)
                rankers = [self._ranker(spec, scores) for spec in specs]
            rounding = 4 * float(np.finfo(search.dtype).eps)
            copy_limit = (search.radius + 32 * rounding - 1) * truth.offsets
            best = empty = [(queries[:, :0], queries[:, :0])] * len(counts)
            total, count = 0, queries.shape[0]
            for matrix in search.sample.read_all() if kept is None else [search.searched.matrix]:
                total += matrix.count
                weights = matrix.weights and matrix.host_weights()
                with matrix.scope():
                    spans = backend.spans(matrix.rows, max(matrix.width, count), count)
                    shares = backend.share_out(partial(scan, matrix, weights), spans, 0)
                    best = reduce(merged, shares, best)
            if kept is None and total != search.sample.total:
                raise NoRecall(
                    f"Recall is checked against all {search.sample.total:,} rows, and a second "
                    f"reading gave {total:,}. Pass an array, or batches that can be read again, "
                    "such as a list or gpupca.read(files)."
                )
            last = xp.max(best[0][0], axis=1, keepdims=True)
            distance = last if search.metric == "dot" else last + truth.offsets
            limit = last + _TIE * xp.abs(distance) + rounding * truth.offsets
            found = xp.stack([xp.count_nonzero(true <= limit, axis=1) for _, true in best[1:]])
            return np.minimum(backend.to_host(found) / search.neighbors, 1.0)


def _top(backend: Backend, distances: Array, true: Array, count: int) -> Top:
    if distances.shape[1] <= count:
        return distances, true
    best, take = backend.smallest(distances, count), backend.xp.take_along_axis
    return take(distances, best, axis=1), take(true, best, axis=1)


def _recall(hits: HostArray) -> Recall:
    return Recall(round(float(hits.mean()), 12), float(hits.std()) / sqrt(len(hits)))
