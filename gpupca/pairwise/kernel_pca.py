"""Kernel PCA: the largest eigenpairs of the centred kernel."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.backends.arithmetic import FLOAT32_BOUND, SMALLEST_NORMAL
from gpupca.backends.base import PRODUCT_ROWS
from gpupca.data.matrix import Matrix
from gpupca.data.precision import FLOAT64
from gpupca.model.attempts import Attempt
from gpupca.model.projection import map_rows, project
from gpupca.pairwise import spectral
from gpupca.pairwise.embedding import (
    Embedding,
    check_exact_integers,
    project_pairs,
    signal_of_points,
)
from gpupca.pairwise.functions import Kernel
from gpupca.pairwise.pairs import KeptRows, Pairs, Points
from gpupca.pairwise.precomputed import kernel_tiles, storage_noise
from gpupca.pairwise.spectral import EigenOptions
from gpupca.pairwise.tiles import Tiles
from gpupca.passes.blocks import Affine
from gpupca.solvers import accuracy

# Float32 products move an eigenvalue by up to this fraction of the Frobenius norm.
SINGLE_ERROR = FLOAT32_BOUND.value_factor * FLOAT32_BOUND.unit
MOST_IN_FLOAT32 = 8  # components: float32 rarely resolves later eigenvalues


@dataclass(frozen=True)
class KernelModel:
    embedding: Embedding
    rows: KeptRows  # points, or their kernel if kernel="precomputed"
    kernel: Kernel
    origin: HostArray | None = None
    dual_coef: HostArray | None = None  # (n, p), if pre-images were learned

    def place(self, matrix: Matrix) -> Array:
        if self.origin is None and self.kernel.name in ("linear", "precomputed"):
            return project(matrix, self.embedding.affine)
        # The cosine kernel reduces to a dense p x k map, which costs k kernel rows to make.
        repays_map = matrix.rows > self.embedding.size and not self.rows.is_sparse
        if self.kernel.name == "cosine" and repays_map:
            return self._place_by_directions(matrix)
        return project_pairs(matrix, self.rows, self.kernel, self.origin, self.embedding.affine)

    def _place_by_directions(self, matrix: Matrix) -> Array:
        """The cosine kernel is linear in the rows' directions, so no entry of it is needed."""
        f64, affine = matrix.backend.f64, self.embedding.affine
        with matrix.scope():
            matrix.check_finite()
            pairs = Pairs(f64, self.rows.checked(), self.kernel, self.origin)
            linear = pairs.mixed_directions(f64.asarray(np.ascontiguousarray(affine.linear.T)))
            bias = f64.asarray(affine.linear @ affine.centre)

            def placed(block: Array) -> Array:
                return Points(f64, block, pairs.origin).directions.shifted @ linear - bias

            return map_rows(matrix, placed, len(affine.linear))

    def preimages(self, matrix: Matrix) -> Array:
        assert self.dual_coef is not None
        scores = KeptRows(self.embedding.scores, FLOAT64)
        affine = Affine.to_rows(self.dual_coef.T, np.zeros(self.rows.width))
        return project_pairs(matrix, scores, self.kernel, None, affine)

    def stored(self) -> dict[str, Any]:
        settings = {name: getattr(self.kernel, name) for name in ("gamma", "degree", "coef0")}
        kernel = {"kernel": self.kernel.name, **settings}
        optional = {"origin": self.origin, "dual_coef": self.dual_coef}
        arrays = {name: array for name, array in optional.items() if array is not None}
        return {**self.embedding.stored(), **self.rows.stored("rows"), **kernel, **arrays}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "KernelModel":
        parts = Embedding.restored(stored), KeptRows.restored(stored, "rows")
        settings = stored["kernel"], stored["gamma"], stored["degree"], stored["coef0"]
        kernel = Kernel(*settings, stored.get("kernel_params"), stored.get("n_jobs"))
        return cls(*parts, kernel, stored.get("origin"), stored.get("dual_coef"))


def fit_kernel(matrix: Matrix, rows: KeptRows, kernel: Kernel, wanted: EigenOptions) -> KernelModel:
    """Fit `matrix`, whose kept copy is `rows`. The caller still has to finish the embedding."""
    # The components of wide sparse rows would be dense, and far larger than their kernel.
    if kernel.name == "linear" and not (rows.is_sparse and rows.width > rows.count):
        embedding = spectral.linear_embedding(matrix, wanted.count, wanted.options)
        return KernelModel(embedding, rows, kernel)
    with matrix.scope():
        matrix.check_finite()
        if kernel.name == "precomputed":
            tiles, means, norm = kernel_tiles(matrix.backend.f64, rows, matrix)
            require_finite_kernel(norm)
            noise = norm * (spectral.ARITHMETIC_NOISE + storage_noise(rows.precision, rows.count))
            embedding = _solved(spectral.prepared(tiles, wanted.count), means, norm, noise, wanted)
            embedding = embedding.with_signal(embedding.values > noise, erases_noise=True)
            return KernelModel(embedding, rows, kernel)
        check_exact_integers(matrix)
        origin = kernel.origin(matrix)
        pairs = Pairs(matrix.backend.f64, rows, kernel, origin)
        cheap, failed = (None, []) if callable(kernel.name) else _in_float32(pairs, wanted)
        embedding = cheap or _in_float64(pairs, wanted)
        embedding = replace(embedding, attempts=(*failed, *embedding.attempts))
        if not callable(kernel.name):  # A callable may not be smooth, as the noise rule needs.
            embedding = embedding.with_signal(signal_of_points(matrix, pairs, embedding))
    return KernelModel(embedding, rows, kernel, origin)


def _in_float64(pairs: Pairs, wanted: EigenOptions) -> Embedding:
    tiles = spectral.prepared(pairs.tiles(), wanted.count)
    require_finite_kernel(tiles.norm)
    return _solved(tiles, tiles.means, tiles.norm, spectral.ARITHMETIC_NOISE * tiles.norm, wanted)


def _in_float32(pairs: Pairs, wanted: EigenOptions) -> tuple[Embedding | None, list[Attempt]]:
    """Solve with tiles rounded to float32. Return the embedding, or None and what was attempted."""
    f64, precision, size = pairs.backend, wanted.precision, pairs.kept.count
    exact = pairs.tiles()
    is_short = f64.tile_side <= PRODUCT_ROWS  # A longer float32 sum would err by more.
    suits = precision.is_low and is_short and wanted.count <= MOST_IN_FLOAT32
    if not (suits and spectral.prefers_krylov(exact, wanted.count, wanted.options)):
        return None, []
    level = float(np.mean(pairs.tile(exact.slices[0], exact.slices[-1])))

    def tile(rows: slice, columns: slice) -> Array:
        entries = pairs.tile(rows, columns)
        entries -= level  # Centring removes a constant anyway, and without it less is rounded.
        return entries.astype(np.float32)

    tiles = spectral.prepared(Tiles(f64, size, tile, pairs.width, "float32"), wanted.count)
    underflow = SMALLEST_NORMAL["float32"]
    error = SINGLE_ERROR * tiles.norm + size * (spectral.ARITHMETIC_NOISE * abs(level) + underflow)
    if not tiles.norm < np.finfo(np.float32).max / size:
        return None, [Attempt("krylov", "float32", failure=accuracy.RANGE)]
    least = error / (2 * precision.rtol)
    embedding, _ = spectral.embed(tiles, wanted, least, tiles.means + level)
    if embedding.size < wanted.count:
        *earlier, last = embedding.attempts
        return None, [*earlier, replace(last, failure=accuracy.ROUNDING)]
    return embedding, []


def _solved(
    tiles: Tiles, means: HostArray, norm: float, noise: float, wanted: EigenOptions
) -> Embedding:
    """Embed a kernel that had this `norm`, and refuse a negative eigenvalue beyond `noise`."""
    embedding, kept = spectral.embed(tiles, wanted, spectral.ARITHMETIC_NOISE * norm, means)
    significant = 5e-3 if wanted.precision.is_low else 1e-5  # as in scikit-learn
    if kept[-1] < -max(noise, significant * kept[0]):
        raise ValueError(
            f"There are significant negative eigenvalues among the {len(kept)} largest, down to "
            f"{kept[-1]:.3g}: the kernel is not positive semi-definite. Pass "
            f"n_components={max(np.count_nonzero(kept > noise), 1)} or fewer, or another kernel."
        )
    return embedding


def require_finite_kernel(norm: float) -> None:
    if not np.isfinite(norm):
        raise ValueError(
            "The kernel of these rows has NaN or infinite entries: it overflows float64, or "
            "raises a negative number to a fractional degree. Scale the data, or change the "
            "kernel's parameters."
        )
