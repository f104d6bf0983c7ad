"""Kernel PCA: the largest eigenpairs of the centred kernel that are more than rounding noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import Array, HostArray, Products
from gpupca.core.embedding import Embedding, project_pairs
from gpupca.core.given import kernel_tiles, storage_noise
from gpupca.core.kept_rows import KeptRows
from gpupca.core.kernels import Kernel
from gpupca.core.matrix import Matrix
from gpupca.core.options import Options
from gpupca.core.pairs import Pairs, origin_of
from gpupca.core.precision import Precision
from gpupca.core.projection import project
from gpupca.solvers import spectral

JITTERED_ROWS = 64


@dataclass(frozen=True)
class KernelModel:
    embedding: Embedding
    rows: KeptRows  # points, or with kernel="precomputed" their kernel
    kernel: Kernel
    origin: HostArray | None = None

    def place(self, matrix: Matrix) -> Array:
        if self.kernel.name in ("linear", "precomputed"):
            return project(matrix, self.embedding.affine)
        return project_pairs(matrix, self.rows, self.kernel, self.origin, self.embedding.affine)

    def stored(self) -> dict[str, Any]:
        settings = {name: getattr(self.kernel, name) for name in ("gamma", "degree", "coef0")}
        kernel = {"kernel": self.kernel.name, **settings}
        origin = {} if self.origin is None else {"origin": self.origin}
        return {**self.embedding.stored(), **self.rows.stored("rows"), **kernel, **origin}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "KernelModel":
        parts = Embedding.restored(stored), KeptRows.restored(stored, "rows")
        kernel = Kernel(stored["kernel"], stored["gamma"], stored["degree"], stored["coef0"])
        return cls(*parts, kernel, stored.get("origin"))


def fit_kernel(
    matrix: Matrix,
    rows: KeptRows,
    kernel: Kernel,
    count: int,
    options: Options,
    most_passes: int | None,
) -> KernelModel:
    """Up to `count` components, unfinished. `rows` are the matrix's."""
    if kernel.name == "linear":
        return KernelModel(spectral.linear_embedding(matrix, count, options), rows, kernel)
    wide, precision, pairs = matrix.backend.wide, matrix.precision, None
    with matrix.scope():
        matrix.refuse_non_finite()
        if kernel.name == "precomputed":
            tiles, means, norm = kernel_tiles(wide, rows, matrix)
            spectral.prepared(tiles, count)
            origin, noise = None, norm * storage_noise(precision, matrix.rows)
        else:
            origin = kernel.origin(matrix)
            pairs = Pairs(wide, rows, kernel, origin)
            tiles = spectral.prepared(pairs.tiles(), count)
            means, norm, noise = tiles.means, tiles.norm, 0.0
        require_finite_kernel(norm)
        noise += spectral.ARITHMETIC_NOISE * norm
        values, vectors = spectral.largest_pairs(
            tiles, count, precision, noise, options, most_passes
        )
        _refuse_negative(values, noise, precision)
        live = values > noise
        embedding = Embedding.of_pairs(precision, values[live], vectors[:, live], means)
        if pairs is not None and not callable(kernel.name) and embedding.size:
            embedding = embedding.keeping(embedding.roots > _input_noise(matrix, pairs, embedding))
    return KernelModel(embedding, rows, kernel, origin)


def require_finite_kernel(norm: float) -> None:
    if not np.isfinite(norm):
        raise ValueError(
            "The kernel of these rows has NaN or infinite entries: it overflows float64, or "
            "raises a negative number to a fractional degree. Scale the data, or change the "
            "kernel's parameters."
        )


def _refuse_negative(values: HostArray, noise: float, precision: Precision) -> None:
    significant = 5e-3 if precision.is_narrow else 1e-5  # of the largest, as in scikit-learn
    if values[-1] < -max(noise, significant * values[0]):
        raise ValueError(
            f"There are significant negative eigenvalues among the {len(values)} largest, down to "
            f"{values[-1]:.3g}: the kernel is not positive semi-definite. Pass "
            f"n_components={max(np.count_nonzero(values > noise), 1)} or fewer, or another kernel."
        )


def _input_noise(matrix: Matrix, pairs: Pairs, embedding: Embedding) -> HostArray:
    """The norm that rounding the input gives each column of scores.

    It is measured, by moving some rows as far as rounding could have.
    """
    wide, precision, origin = pairs.backend, matrix.precision, origin_of(matrix)
    sample = matrix.sample(JITTERED_ROWS)
    engine = sample.backend.engine(Products.DOUBLE)
    block = engine.dense(sample.block(slice(0, sample.rows), Products.DOUBLE))
    spread = precision.noise_of_spread * (block - wide.put(origin))
    sizes = precision.eps * wide.xp.hypot(precision.noise_of_mean * block, spread)
    signs = wide.put(np.random.default_rng(0).choice([-1.0, 1.0], tuple(block.shape)))
    both = wide.xp.concat([block, block + signs * sizes])
    scores = wide.to_host(pairs.times(both, wide.put(np.ascontiguousarray(embedding.linear.T))))
    moves = np.nan_to_num(scores[: sample.rows] - scores[sample.rows :])
    edge = matrix.rows**0.5 + matrix.width**0.5  # of a random matrix's spectrum
    return np.asarray(edge * np.sqrt(np.mean(moves**2, axis=0)))
