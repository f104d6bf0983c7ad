"""Coordinates for the fitted rows, from the eigenpairs of a centred n x n matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.core.affine import Affine
from gpupca.core.attempts import Attempt, attempts_from, stored_attempts
from gpupca.core.kept_rows import KeptRows
from gpupca.core.matrix import Matrix
from gpupca.core.model import overflow
from gpupca.core.pairs import Pairs, Pairwise
from gpupca.core.precision import PRECISIONS, Precision
from gpupca.core.projection import map_rows
from gpupca.core.signs import sign_flips
from gpupca.core.ties import are_tied

_ARRAYS = ("roots", "vectors", "linear", "centre", "deviation")


@dataclass(frozen=True)
class Embedding:
    """Immutable, on the host, in float64. A column that is not a component is all zeros.

    A new row is placed at `(features - centre) @ linear.T`. Its features are its own columns
    where the embedding is a PCA, and otherwise its n entries of the matrix before centring.
    """

    precision: Precision
    roots: HostArray  # of the k eigenvalues
    vectors: HostArray  # n x k
    linear: HostArray
    centre: HostArray
    deviation: HostArray
    is_tied: bool = False  # the last eigenvalue with the next. Only a fresh fit knows.
    attempts: tuple[Attempt, ...] = ()

    @classmethod
    def of_pairs(
        cls,
        precision: Precision,
        values: HostArray,
        vectors: HostArray,
        noise: float,
        means: HostArray,
        attempts: tuple[Attempt, ...],
    ) -> "Embedding":
        """From the eigenpairs above `noise`, and the column means of the matrix before centring.

        There may be one more value than vectors, which shows whether the cut is through a tie.
        """
        count, roots = vectors.shape[1], np.sqrt(values[values > noise])
        is_tied = len(roots) > count and are_tied(roots[count - 1], roots[count], precision)
        roots, vectors = roots[:count], vectors[:, : len(roots)]
        vectors = vectors - vectors.mean(axis=0)
        linear = (vectors / roots).T
        return cls(
            precision, roots, vectors, linear, means, np.zeros_like(means), is_tied, attempts
        )

    @property
    def size(self) -> int:
        return len(self.roots)

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.roots))

    @property
    def values(self) -> HostArray:
        return self.roots**2

    @property
    def scores(self) -> HostArray:
        return self.vectors * self.roots

    @cached_property
    def affine(self) -> Affine:
        return Affine(self.linear, self.centre, self.deviation)

    def keeping(self, is_signal: HostArray) -> "Embedding":
        roots, vectors = self.roots[is_signal], self.vectors[:, is_signal]
        linear, is_tied = self.linear[is_signal], self.is_tied and bool(is_signal[-1])
        return replace(self, roots=roots, vectors=vectors, linear=linear, is_tied=is_tied)

    def finished(self, size: int | None) -> "Embedding":
        """With the sign convention, and made up to `size` with zero columns."""
        dtype = self.precision.result
        if not self.roots.max(initial=0) <= np.sqrt(np.finfo(dtype).max):
            raise overflow("The eigenvalues", dtype)
        flips, extra = sign_flips(np, self.vectors.T), (0, (size or self.size) - self.size)
        return replace(
            self,
            roots=np.pad(self.roots, extra),
            vectors=np.pad(self.vectors * flips.T, ((0, 0), extra)),
            linear=np.pad(self.linear * flips, (extra, (0, 0))),
        )

    def stored(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return {"precision": self.precision.name, **arrays, **stored_attempts(self.attempts)}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Embedding":
        arrays = (stored[name] for name in _ARRAYS)
        embedding = cls(PRECISIONS[stored["precision"]], *arrays)
        return replace(embedding, attempts=attempts_from(stored))


def project_pairs(
    matrix: Matrix, kept: KeptRows, function: Pairwise, origin: HostArray | None, affine: Affine
) -> Array:
    """The affine map of each row's `function` with the kept rows, which is never held whole."""
    wide = matrix.backend.wide
    with matrix.scope():
        matrix.refuse_non_finite()  # a kernel can turn infinity into a number
        pairs = Pairs(wide, kept, function, origin)
        weights = wide.put(np.ascontiguousarray(affine.linear.T))
        bias = wide.put(affine.linear @ affine.centre)
        return map_rows(
            matrix, lambda block: pairs.times(block, weights) - bias, len(affine.linear)
        )
