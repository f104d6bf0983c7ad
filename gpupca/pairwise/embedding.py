"""Coordinates from the eigenpairs of a centred n x n matrix, and which of them are only noise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.backends import HOST, Array, HostArray, MatmulPrecision
from gpupca.backends.base import column_norms, norm
from gpupca.backends.integers import LARGEST_EXACT
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import Precision, column_noise, overflow, precision_from
from gpupca.model.attempts import Attempt, attempts_from, stored_attempts
from gpupca.model.fitted import sign_flips
from gpupca.model.projection import map_rows
from gpupca.pairwise.pairs import KeptRows, Pairs, Pairwise
from gpupca.passes.blocks import Affine
from gpupca.passes.stream import exact_moments

_ARRAYS = ("roots", "vectors", "linear", "centre", "deviation")
MOVED_ROWS = 64  # a cheap sample, whose standard error is about a tenth


@dataclass(frozen=True)
class Embedding:
    """The coordinates of a fit, which are immutable and held on the host in float64.

    A column without a positive eigenvalue is all zeros. A new row is placed at
    `(features - centre) @ linear.T + bias`. Its features are its own columns where the embedding
    is a PCA, and otherwise its n entries of the matrix before centring.
    """

    precision: Precision
    roots: HostArray  # (k,), the square roots of the eigenvalues
    vectors: HostArray  # (n, k)
    linear: HostArray  # (k, features)
    centre: HostArray
    deviation: HostArray
    is_signal: HostArray  # False where a column is only the rounding noise of the input
    is_tied: bool = False  # The last eigenvalue ties with the next. Files do not keep this.
    attempts: tuple[Attempt, ...] = ()
    bias: HostArray | float = 0.0

    @property
    def size(self) -> int:
        return len(self.roots)

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.is_signal))

    @property
    def values(self) -> HostArray:
        return self.roots**2

    @property
    def scores(self) -> HostArray:
        return self.vectors * self.roots

    @cached_property
    def affine(self) -> Affine:
        return Affine(self.linear, self.centre, self.deviation, self.bias)

    def with_signal(self, is_signal: HostArray, erases_noise: bool = False) -> "Embedding":
        """Return a copy that marks which columns are more than noise. The eigenvalues stay.

        `erases_noise` zeroes the other columns. `transform` divides by their tiny roots, which
        would magnify the rounding of a precomputed matrix.
        """
        kept = is_signal | (not erases_noise)
        return replace(
            self,
            vectors=self.vectors * kept,
            linear=self.linear * kept[:, None],
            is_signal=is_signal,
            is_tied=self.is_tied and bool(is_signal[-1]),
        )

    def finished(self, size: int | None) -> "Embedding":
        """Fix the signs, and cut or pad to `size` columns. None cuts after the last signal."""
        dtype = self.precision.result
        if not self.roots.max(initial=0) <= np.sqrt(np.finfo(dtype).max):
            raise overflow("The eigenvalues", dtype)
        if size is None:
            size = int(np.flatnonzero(self.is_signal).max(initial=-1)) + 1
        flips, extra = sign_flips(np, self.vectors.T), (0, max(size - self.size, 0))
        return replace(
            self,
            roots=np.pad(self.roots[:size], extra),
            vectors=np.pad((self.vectors * flips.T)[:, :size], ((0, 0), extra)),
            linear=np.pad(np.ascontiguousarray(self.linear * flips)[:size], (extra, (0, 0))),
            is_signal=np.pad(self.is_signal[:size], extra),
            bias=np.pad((self.bias * flips[:, 0])[:size], extra),
        )

    def stored(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in (*_ARRAYS, "is_signal")}
        bias = {"bias": self.bias} if np.any(self.bias) else {}
        return {**self.precision.stored(), **arrays, **bias, **stored_attempts(self.attempts)}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Embedding":
        arrays = {name: stored[name] for name in _ARRAYS}
        return cls(
            precision_from(stored),
            **arrays,
            is_signal=stored.get("is_signal", stored["roots"] > 0),
            attempts=attempts_from(stored),
            bias=stored.get("bias", 0.0),
        )


def project_pairs(
    matrix: Matrix, kept: KeptRows, function: Pairwise, origin: HostArray | None, affine: Affine
) -> Array:
    """Map each row's `function` with the kept rows by `affine`, one tile at a time."""
    f64 = matrix.backend.f64
    with matrix.scope():
        matrix.check_finite()  # a kernel can turn infinity into a number
        pairs = Pairs(f64, kept.checked(), function, origin)
        weights = f64.asarray(np.ascontiguousarray(affine.linear.T))
        bias = f64.asarray(affine.linear @ affine.centre)
        return map_rows(
            matrix, lambda block: pairs.times(block, weights) - bias, len(affine.linear)
        )


def signal_of_points(matrix: Matrix, pairs: Pairs, embedding: Embedding) -> HostArray:
    """Tell whether each column of scores is larger than the rows' rounding could make it.

    A direction in the kernel's feature space is no vector of columns, so the noise rule has no
    formula there. The noise is measured instead, by perturbing a sample of rows by their rounding.
    """
    if embedding.size == 0:
        return embedding.is_signal
    f64, levels, sample = pairs.backend, matrix.precision.noise, matrix.sample(MOVED_ROWS)
    rows = HOST.asarray(sample.block(slice(0, MOVED_ROWS), MatmulPrecision.FLOAT64))
    deviations = column_norms(rows - rows.mean(axis=0)) / MOVED_ROWS**0.5
    noise = column_noise(np, levels, rows, deviations)
    # Rounding moves a zero or a small entry less than the others, and a cosine would show that.
    noise = np.minimum(noise, (levels.of_mean + levels.of_spread) * np.abs(rows))
    moved = rows + noise * np.random.default_rng(0).choice([-1.0, 1.0], rows.shape)
    weights = f64.asarray(np.ascontiguousarray(embedding.linear.T))
    scores = f64.to_host(pairs.times(f64.asarray(np.vstack([rows, moved])), weights))
    moves = np.nan_to_num(scores[:MOVED_ROWS] - scores[MOVED_ROWS:])
    # The top singular value of n x p noise is `sqrt(n) + sqrt(p)` deviations, as in `noise_along`.
    sizes = noise.max(axis=0)
    edge = matrix.rows**0.5 + sizes.sum() / (norm(sizes) or 1.0)
    return np.asarray(embedding.roots > edge * column_norms(moves) / MOVED_ROWS**0.5)


def check_exact_integers(matrix: Matrix) -> None:
    """Refuse integers whose differences float64 would blur, since pairs are computed in it."""
    if not any(matrix.precision.long_integers):
        return
    columns = exact_moments(matrix, diagonal=True).columns(Options(ddof=0))
    is_rounded = (np.abs(columns.mean) >= LARGEST_EXACT) & matrix.precision.long_integers
    steps = np.spacing(np.abs(columns.mean)) * is_rounded * (columns.norms > 0)
    if steps.max() > matrix.precision.rtol * norm(columns.deviation):
        raise ValueError(
            f"Column {int(steps.argmax())} of {matrix.name} holds integers too large for float64 "
            "to tell them apart accurately. Subtract one of its values from it first."
        )
