"""scikit-learn's kernels and distances, in forms that keep their digits far from the origin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances
from sklearn.metrics.pairwise import pairwise_kernels

from gpupca.backends import HOST, Array, HostArray
from gpupca.data.matrix import Matrix
from gpupca.data.sparse import dense
from gpupca.pairwise.pairs import (
    OUTSIDE_CODE,
    KeptRows,
    Points,
    on_host,
    origin_of,
    products,
    squared_distances,
)

MANHATTAN = ("manhattan", "cityblock", "l1")
BOOLEAN = ("dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule")
DISCRETE = (*BOOLEAN, "hamming", "matching")
UNDEFINED = {
    "braycurtis": "Rows of zeros have none",
    "correlation": "Rows whose entries are all equal have none",
    "dice": "Rows of zeros have none",
    "seuclidean": "Columns that never change have no deviation to divide by",
}
WORST_CONDITION = 1e12  # leaves an inverse covariance four of float64's digits


@dataclass(frozen=True)
class Kernel:
    """A kernel. If the points have an origin, it omits terms `f(x) + f(y)` that centring drops."""

    name: str | Callable[..., float]
    gamma: float
    degree: float
    coef0: float
    parameters: dict[str, Any] | None = None  # for a callable
    jobs: int | None = None

    def origin(self, matrix: Matrix) -> HostArray | None:
        if callable(self.name) or self.name == "sigmoid":
            return None
        origin = origin_of(matrix)
        if self.name == "cosine":
            return np.asarray(Points(HOST, origin[None, :]).directions.rows[0])
        return origin

    def __call__(self, left: Points, right: Points) -> Array:
        xp = left.backend.xp
        if callable(self.name):
            rows, others = on_host(left.rows), None if right is left else on_host(right.rows)
            extra = self.parameters or {}
            with OUTSIDE_CODE:
                values = pairwise_kernels(rows, others, self.name, n_jobs=self.jobs, **extra)
            return left.backend.asarray(values, "float64")
        if self.name == "linear":
            return products(left, right)
        if self.name == "cosine":
            return products(left.directions, right.directions)
        if self.name == "sigmoid":
            return xp.tanh(self.gamma * products(left, right) + self.coef0)
        if self.name == "poly":
            return self._polynomial(left, right)
        exponents = squared_distances(left, right)
        exponents *= -self.gamma
        return xp.exp(exponents) if left.origin is None else xp.expm1(exponents)

    def _polynomial(self, left: Points, right: Points) -> Array:
        """Return `(base + steps) ** degree`, less `base ** degree` if there is an origin."""
        backend, xp, origin = left.backend, left.backend.xp, left.origin
        steps = products(left, right)
        if origin is None:
            return (self.gamma * steps + self.coef0) ** self.degree
        steps = self.gamma * (steps + (left.shifted @ origin)[:, None] + right.shifted @ origin)
        base = self.gamma * backend.to_host(origin @ origin) + self.coef0
        at_origin = float(base**self.degree)
        if backend.to_host(xp.max(xp.abs(steps))) < abs(base) / 2:
            return at_origin * xp.expm1(self.degree * xp.log1p(steps / float(base)))
        return (steps + float(base)) ** self.degree - at_origin


@dataclass(frozen=True)
class Metric:
    name: str | Callable[..., float]
    parameters: dict[str, Any]

    @property
    def is_euclidean(self) -> bool:
        return self.name in ("euclidean", "l2") and not self.parameters

    def measured_on(self, points: KeptRows) -> "Metric":
        """Return this metric with any variances that it needs taken from the fitted points."""
        missing = {"seuclidean": "V", "mahalanobis": "VI"}.get(str(self.name))
        if missing is None or missing in self.parameters:
            return self
        rows = points.block(HOST, slice(0, points.count))
        if missing == "V":
            return replace(self, parameters={**self.parameters, "V": rows.var(axis=0, ddof=1)})
        covariance = np.atleast_2d(np.cov(rows.T))
        scale = np.sqrt(covariance.diagonal())
        if not scale.all() or np.linalg.cond(covariance / scale / scale[:, None]) > WORST_CONDITION:
            raise ValueError(
                "The covariance of X is singular, so it has no Mahalanobis distance. Drop the "
                "dependent columns, or use the Euclidean distance after gpupca.Whitening."
            )
        return replace(self, parameters={**self.parameters, "VI": np.linalg.inv(covariance)})

    def __call__(self, left: Points, right: Points) -> Array:
        backend, xp = left.backend, left.backend.xp
        if not self.parameters:
            if self.is_euclidean:
                return xp.sqrt(squared_distances(left, right))
            if self.name == "cosine":
                return _cosine(left, right)
            if self.name == "sqeuclidean":
                return squared_distances(left, right)
            if self.name in MANHATTAN and xp is not np:  # On the host, SciPy is faster.
                columns = range(left.rows.shape[1])
                return sum(xp.abs(left.rows[:, j : j + 1] - right.rows[:, j]) for j in columns)
        # SciPy's metrics take only dense rows, and some only booleans.
        rows, others = (backend.to_host(dense(points.rows)) for points in (left, right))
        if self.name in BOOLEAN:
            rows, others = rows != 0, others != 0
        with OUTSIDE_CODE:
            pair = rows, None if right is left else others
            distances = pairwise_distances(*pair, self.name, **self.parameters)
        if not np.isfinite(distances).all():
            cause = UNDEFINED.get(str(self.name), "It gave NaN or infinity")
            raise ValueError(
                f"The {getattr(self.name, '__name__', self.name)} distance is undefined between "
                f"some rows of X. {cause}: leave those out, or choose another metric."
            )
        return backend.asarray(distances)


def _cosine(left: Points, right: Points) -> Array:
    """Return half the squared distance between directions, which cancels less than `1 - cos`."""
    backend, xp = left.backend, left.backend.xp
    ours, theirs = left.directions, right.directions
    distances = squared_distances(ours, theirs) / 2
    # A zero row is at distance 1 from any row that has a direction.
    ours_zero, theirs_zero = (one.squared_lengths(one.rows) == 0 for one in (ours, theirs))
    return backend.asarray(xp.where(ours_zero[:, None] != theirs_zero, 1.0, distances))
