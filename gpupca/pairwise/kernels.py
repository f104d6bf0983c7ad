"""scikit-learn's kernels, in forms that keep their digits far from the origin."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics.pairwise import pairwise_kernels

from gpupca.backends import HOST, Array, HostArray
from gpupca.data.matrix import Matrix
from gpupca.pairwise.pairs import OUTSIDE_CODE, Points, origin_of, products, squared_distances


@dataclass(frozen=True)
class Kernel:
    """A kernel. If the points have an origin, it omits terms `f(x) + f(y)` that centring drops."""

    name: str | Callable[..., float]
    gamma: float
    degree: float
    coef0: float
    parameters: dict[str, Any] | None = None  # These are passed to a callable.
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
            rows, others = left.on_host(), None if right is left else right.on_host()
            extra = self.parameters or {}
            with OUTSIDE_CODE:
                values = pairwise_kernels(rows, others, self.name, n_jobs=self.jobs, **extra)
            return left.backend.put(values, "float64")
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
