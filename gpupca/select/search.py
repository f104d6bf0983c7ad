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
from gpupca.estimators.sample import LEAST_ROWS, Sample, Sampler, copy_groups
from gpupca.model.fitted import Model

MOST_QUERIES, _FIRST_QUERIES, _QUERIES_FOR_TARGET = 1000, 160, 400
_LARGEST_ERROR, _GOOD_ERROR = 0.012, 0.009  # Past the first standard error, aim for the second.
# With 150 MiniLM rows and 64 components, recall was 0.86 among them and 0.74 among other rows.
_ROWS_PER_COMPONENT, _ROWS_PER_COLUMN = 5, 2
# Rows that make a PCA's own queries fair, and the fall in variance from component k / 2 to k
_MANY_PER_COMPONENT, _MANY_PER_COLUMN, _STEEP = 15, 100, 1.8
_TIE = 1e-5  # Squared distances are tied within this fraction.
_RESOLVED = 1e-2  # float32 ranks squared distances down to this fraction of a squared length.

Spec = TypeVar("Spec", bound=tuple[Any, ...])  # (kind, size, ...) names one reduction
Ranker = Callable[[Array], Array]  # scores (n, k) -> distances (queries, n)
Top = tuple[Array, Array]  # the least distances in each row, and the true distances there


class NoRecall(ValueError):
    """The input allows no true figure of recall."""


def favours_fitted_rows(model: Model, is_cut: bool) -> bool:
    """Tell whether queries that this PCA has seen could overstate recall by over 0.02.

    White noise, 2,000 x 384, gained 0.11. A steep spectrum at the cut leaves little to overfit.
    """
    rows, width, variances = model.columns.count, model.columns.width, model.variances
    is_steep = is_cut and variances[(model.size - 1) // 2] >= _STEEP * variances[-1]
    enough = max(_MANY_PER_COMPONENT * model.size, _ROWS_PER_COLUMN * width)
    return rows < (enough if is_steep else _MANY_PER_COLUMN * width)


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
        with sample.backend.scope():
            if standardize:
                columns = sample.fit(center, True, 1).columns
                self.origin, self.scale = columns.centre, columns.scale
            elif metric == "euclidean":  # Squares about a distant origin would cancel.
                self.origin = np.median(
                    HOST.asarray(sample.rows[: min(len(sample), 31), :]), axis=0
                )
            rows = self.read(sample.matrix, slice(0, len(sample)))
            groups, self.radius, closest = copy_groups(self.backend, rows, metric == "cosine")
            if closest < _RESOLVED:
                self.backend, self.dtype = self.backend.f64, "float64"
            nonzero = sample.nonzero()
            distinct = nonzero[np.sort(np.unique(groups[nonzero], return_index=True)[1])]
            # `most` components have a recall that says something about rows that were not fitted.
            self.is_tall = sample.total >= _ROWS_PER_COLUMN * width
            rows_each = _ROWS_PER_COMPONENT if self.is_complete else _MANY_PER_COMPONENT
            self.most = width if self.is_tall else sample.total // rows_each
            enough = LEAST_ROWS if self.is_complete else min(LEAST_ROWS, len(sample) // 2)
            self.most *= len(distinct) >= max(enough, 2 * neighbors + 4)
            if len(distinct) < 2 * neighbors + 4:  # Not even a choice can be made.
                self.check_size(1)
            most = max(sample.total // 10, 200)  # Holding out more would change the search.
            held = distinct[: min(most, MOST_QUERIES, len(distinct) // 5) * self.hides_copies]
            self.queries = sample.take(held) if self.hides_copies else self._given(queries)
        self.searched, self._training = sample, np.flatnonzero(~np.isin(groups, groups[held]))

    def fit(self, center: bool, most: int | None = None) -> Model:
        """Return a PCA of the training rows.

        Held-out rows get shorter scores. Where that would make them hubs, they are not searched.
        """
        if self.is_complete and (self.metric == "euclidean" or not self.is_tall):
            self.searched = self.training()
        return self.training().fit(center, self.standardize, most)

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

    def check_size(self, size: int) -> None:
        if size <= self.most:
            return
        least = min(_ROWS_PER_COLUMN * self.sample.schema.width, _MANY_PER_COMPONENT * size)
        raise NoRecall(
            f"{self.sample.total:,} rows, less copies and zero rows, are too few to measure a "
            f"recall@{self.neighbors} at k={size} that would hold for other rows. Pass "
            f"{max(least, LEAST_ROWS, 2 * self.neighbors + 4):,} or more that differ."
        )

    def read(self, matrix: Matrix, part: slice) -> Array:
        """Return `(rows - origin) / scale`, but leave sparse rows sparse if that is the same."""
        put = partial(self.backend.asarray, dtype=self.dtype)
        if matrix.is_sparse and not (self.origin.any() or self.standardize):
            return sparse_array(matrix)[part].astype(self.dtype)
        rows = put(matrix.block(part, MatmulPrecision(self.dtype)))
        rows = rows - put(self.origin) if self.origin.any() else rows
        return rows / put(self.scale) if self.standardize else rows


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
        self.search, self._ranker, self._count = search, ranker, max(rescore or 0, search.neighbors)
        linear, put = model.affine().linear, partial(search.backend.asarray, dtype=search.dtype)
        with search.backend.scope():
            self._linear = put((linear * search.scale).T)
            self._bias = put(linear @ (search.origin - model.columns.centre))
        self.in_sample: dict[Spec, HostArray] = {}  # the true neighbours that each query found
        self._in_all = self.in_sample if search.is_complete else {}
        self._sample_blocks: dict[tuple[int, int], Any] = {}  # kept for each next spec

    def of_sample(self, spec: Spec, errors: int = 0) -> float:
        """Return the recall among the sampled rows, less so many standard errors."""
        if spec not in self.in_sample:
            every = slice(0, len(self.search.queries))
            self.in_sample[spec] = self._hits([spec], every, self._sample_blocks)[0]
        return self._recall(self.in_sample[spec], errors)

    def of_all(self, specs: Sequence[Spec], errors: int = 0) -> list[float]:
        """Return the recalls among all the rows, from one pass, or two if they are uncertain."""
        if self.search.is_complete:
            return [self.of_sample(spec, errors) for spec in specs]
        if new := [spec for spec in dict.fromkeys(specs) if spec not in self._in_all]:
            most = len(self.search.queries)
            first = min(_QUERIES_FOR_TARGET if errors else _FIRST_QUERIES, most)
            found = dict(zip(new, self._hits(new, slice(0, first)), strict=True))
            spreads = {spec: hits.std() / self.search.neighbors for spec, hits in found.items()}
            unsure = [spec for spec in new if spreads[spec] > _LARGEST_ERROR * sqrt(first)]
            if unsure and first < most:
                more = slice(first, min(int((max(spreads.values()) / _GOOD_ERROR) ** 2), most))
                for spec, hits in zip(unsure, self._hits(unsure, more), strict=True):
                    found[spec] = np.append(found[spec], hits)
            self._in_all.update(found)
        return [self._recall(self._in_all[spec], errors) for spec in specs]

    def _recall(self, hits: HostArray, errors: int) -> float:
        total = hits.sum() - errors * hits.std() * sqrt(len(hits))
        return float(total / (len(hits) * self.search.neighbors))

    def confirmed(
        self, propose: Callable[[Callable[[Spec], float]], Spec | None], target: float, errors: int
    ) -> Spec | None:
        """Return the first proposal whose recall among all the rows exceeds `target` by `errors`.

        `propose` chooses by estimates from the sample. After a miss, that kind's estimates are
        scaled by the ratio of the misses, and its size must grow by a step that doubles.
        """
        corrections: dict[Any, tuple[float, float, float]] = {}  # kind: ratio, least size, step

        def estimate(spec: Spec) -> float:
            ratio, least, _ = corrections.get(spec[0], (1.0, 0.0, 0.0))
            sampled = self.of_sample(spec, errors) if spec[1] > least else 0.0
            return sampled - (ratio - 1) * (1 - sampled)

        while (spec := propose(estimate)) is not None:
            if (found := self.of_all([spec], errors)[0]) >= target:
                return spec
            ratio = max((1 - found) / max(1 - self.of_sample(spec, errors), 1e-4), 1.0)
            step = 2 * corrections.get(spec[0], (0, 0, 0.005))[2]
            corrections[spec[0]] = ratio, spec[1] * (1 + step), step
        return None

    def _hits(
        self, specs: Sequence[Spec], asked: slice, kept: dict[tuple[int, int], Any] | None = None
    ) -> HostArray:
        """Return (specs, queries): the true neighbours found among all rows, or those `kept`."""
        search, backend, xp = self.search, self.search.backend, self.search.backend.xp

        def block_of(matrix: Matrix, part: slice, weights: HostArray | None) -> Any:
            rows = search.read(matrix, part)
            if weights is not None:
                rows = backend.take_rows(rows, np.flatnonzero(weights[part]))
            true = truth(rows)
            copies = (true + truth.squares(rows) if search.metric == "dot" else true) <= copy_limit
            true = xpx.at(true, copies).set(inf)
            return rows @ self._linear + self._bias, copies, true, self._top(true, true)

        def scan(matrix: Matrix, weights: HostArray | None, slices: Iterable[slice]) -> Top:
            """Return the best of the true search, and under them those of each reduced one."""
            best = empty
            for part in slices:
                block = (kept or {}).get((part.start, part.stop)) or block_of(matrix, part, weights)
                scores, copies, true, nearest = block
                if kept is not None:
                    kept[part.start, part.stop] = block
                tops = [self._top(xpx.at(rank(scores), copies).set(inf), true) for rank in rankers]
                best = merged(best, [xp.concat(each) for each in zip(nearest, *tops, strict=True)])
            return best

        def merged(left: Top, right: Sequence[Array]) -> Top:
            return self._top(*(xp.concat(each, axis=1) for each in zip(left, right, strict=True)))

        with backend.scope():
            queries = search.read(search.queries.matrix, asked)
            with serial_blas(backend):
                truth, scores = Distances(backend, queries, search.metric), queries @ self._linear
                rankers = [self._ranker(spec, scores + self._bias) for spec in specs]
            rounding, count = 4 * float(np.finfo(search.dtype).eps), queries.shape[0]
            radius = search.radius + 32 * rounding if search.hides_copies else -inf
            copy_limit, total = (radius - 1) * truth.offsets, 0
            nothing = backend.zeros(((len(specs) + 1) * count, 0), search.dtype)
            best = empty = nothing, nothing
            for matrix in search.sample.read_all() if kept is None else [search.searched.matrix]:
                total += matrix.count
                work = partial(scan, matrix, matrix.host_weights() if matrix.weights else None)
                with matrix.scope():
                    slices = backend.row_blocks(matrix.rows, max(matrix.width, count), count)
                    best = reduce(merged, backend.map_blocks(work, slices), best)
            if kept is None and total != search.sample.total:
                raise NoRecall(
                    f"Recall is checked against all {search.sample.total:,} rows, and a second "
                    f"reading gave {total:,}. Pass an array, or batches that can be read again, "
                    "such as a list or gpupca.read(files)."
                )
            true = HOST.asarray(best[1]).reshape(len(specs) + 1, count, -1)
            offsets = HOST.asarray(truth.offsets)
        last = np.sort(true[0])[:, search.neighbors - 1, None]
        limit = last + _TIE * abs(last + offsets * (search.metric != "dot")) + rounding * offsets
        return np.asarray(np.count_nonzero(true[1:] <= limit, axis=2).clip(max=search.neighbors))

    def _top(self, distances: Array, true: Array) -> Top:
        if distances.shape[1] <= self._count:
            return distances, true
        xp, best = self.search.backend.xp, self.search.backend.smallest(distances, self._count)
        return xp.take_along_axis(distances, best, axis=1), xp.take_along_axis(true, best, axis=1)
