"""A growing orthonormal Krylov basis, and a symmetric operator's projection onto it."""

from collections.abc import Callable

import array_api_extra as xpx
import numpy as np

from gpupca.backends import Array, Backend
from gpupca.data.precision import FLOAT64
from gpupca.solvers.eigen.orthonormal import orthonormalise


class Basis:
    """Block Lanczos with full reorthogonalisation.

    For the basis Q, `apply(Q) = Q @ projected + rest @ last`. That is because only the latest
    block's product has a part outside the basis.
    """

    def __init__(
        self, backend: Backend, apply: Callable[[Array], Array], start: Array, capacity: int
    ) -> None:
        self.backend, self.apply = backend, apply
        self._rows = backend.zeros((capacity, start.shape[0]))
        self.length = 0
        self.projected = backend.zeros((0, 0))
        self._append(orthonormalise(backend, start), backend.zeros((start.shape[1], 0)))

    @property
    def rows(self) -> Array:
        return self._rows[: self.length, :]

    def _split(self, vectors: Array) -> tuple[Array, Array]:
        """Return the vectors' coordinates in the basis, and what of them lies outside it."""
        inside = self.backend.square_product(self.rows, vectors)
        return inside, vectors - self.backend.square_product(self.rows.T, inside)

    def _append(self, fresh: Array, coupling: Array) -> None:
        xp, before, width = self.backend.xp, self.length, fresh.shape[1]
        self.length += width
        self._rows = xpx.at(self._rows)[before : self.length, :].set(fresh.T)
        images = self.apply(fresh)
        inside, self.rest = self._split(images)
        self.projected = xp.concat([xp.concat([self.projected, coupling]), inside], axis=1)
        self.last = self.backend.put(np.eye(width, self.length, before))

    def extend(self, noise: Array, size: float) -> None:
        """Add the next block, for an operator whose largest eigenvalue is about `size`.

        A trace of `noise` gives a direction to any column of the rest that has vanished.
        """
        room = min(noise.shape[0] - self.length, noise.shape[1])
        fresh = (self.rest / size + FLOAT64.eps * noise)[:, :room]
        fresh = orthonormalise(self.backend, fresh)
        for _ in range(2):
            inside, outside = self._split(fresh)
            fresh = orthonormalise(self.backend, outside)
            if self.backend.number(self.backend.xp.sum(inside**2)) < 0.5:
                break  # Little cancelled, so nothing of the basis is left.
        self._append(fresh, (fresh.T @ self.rest) @ self.last)

    def restart(self, mix: Array) -> None:
        """Keep only these combinations of the basis."""
        kept = self.backend.square_product(self.rows.T, mix).T
        self.length = kept.shape[0]
        self._rows = xpx.at(self._rows)[: self.length, :].set(kept)
        self.projected, self.last = mix.T @ self.projected @ mix, self.last @ mix
