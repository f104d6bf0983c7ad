"""Kernel PCA: the largest eigenpairs of the centred kernel."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.backends.arithmetic import SMALLEST_NORMAL, UNIT
from gpupca.backends.base import PRODUCT_ROWS
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import Precision
from gpupca.model.attempts import Attempt
from gpupca.model.projection import project
from gpupca.pairwise import spectral
from gpupca.pairwise.embedding import Embedding, project_pairs
from gpupca.pairwise.given import kernel_tiles, storage_noise
from gpupca.pairwise.kept_rows import KeptRows
from gpupca.pairwise.kernels import Kernel
from gpupca.pairwise.noise import refuse_rounded_integers, signal_of_points
from gpupca.pairwise.pairs import Pairs
from gpupca.pairwise.tiles import Tiles
from gpupca.solvers.outcome import Failure

# What float32 products can move an eigenvalue by, over the Frobenius norm: `ErrorBound.of_value`.
SINGLE_ERROR = 64 * UNIT["float32"]
MOST_IN_FLOAT32 = 8  # later eigenvalues are rarely within its reach, and trying would waste time
UNDERFLOW = SMALLEST_NORMAL["float32"]


@dataclass(frozen=True)
class KernelModel:
    embedding: Embedding
    rows: KeptRows  # points, or with kernel="precomputed" their kernel
    kernel: Kernel
    origin: HostArray | None = None

    def place(self, matrix: Matrix) -> Array:
        if self.origin is None and self.kernel.name in ("linear", "precomputed"):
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


@dataclass(frozen=True)
class Request:
    """Up to `count` components of rows that have this precision."""

    count: int
    precision: Precision
    options: Options
    most_passes: int | None

    def pairs(self, tiles: Tiles, least: float) -> tuple[HostArray, HostArray, tuple[Attempt, ...]]:
        settings = self.options, self.most_passes
        return spectral.largest_pairs(tiles, self.count, self.precision, least, *settings)


def fit_kernel(matrix: Matrix, rows: KeptRows, kernel: Kernel, request: Request) -> KernelModel:
    """A model whose embedding is not yet finished. `rows` are the matrix's."""
    # The components of wide sparse rows would be dense, and far larger than their kernel.
    if kernel.name == "linear" and not (rows.is_sparse and rows.width > rows.count):
        embedding = spectral.linear_embedding(matrix, request.count, request.options)
        return KernelModel(embedding, rows, kernel)
    with matrix.scope():
        matrix.refuse_non_finite()
        if kernel.name == "precomputed":
            return KernelModel(_of_given(matrix, rows, request), rows, kernel)
        refuse_rounded_integers(matrix)
        origin = kernel.origin(matrix)
        pairs = Pairs(matrix.backend.f64, rows, kernel, origin)
        narrow, failed = (None, []) if callable(kernel.name) else _in_float32(pairs, request)
        embedding = narrow or _in_float64(pairs, request)
        embedding = replace(embedding, attempts=(*failed, *embedding.attempts))
        if not callable(kernel.name):  # it need not be smooth
            embedding = embedding.judged(signal_of_points(matrix, pairs, embedding))
    return KernelModel(embedding, rows, kernel, origin)


def _of_given(matrix: Matrix, rows: KeptRows, request: Request) -> Embedding:
    tiles, means, norm = kernel_tiles(matrix.backend.f64, rows, matrix)
    require_finite_kernel(norm)
    noise = norm * (spectral.ARITHMETIC_NOISE + storage_noise(rows.precision, rows.count))
    tiles = spectral.prepared(tiles, request.count)
    embedding = _solved(tiles, means, spectral.ARITHMETIC_NOISE * norm, noise, request)
    return embedding.judged(embedding.values > noise, erases_noise=True)


def _in_float64(pairs: Pairs, request: Request) -> Embedding:
    tiles = spectral.prepared(pairs.tiles(), request.count)
    require_finite_kernel(tiles.norm)
    resolution = spectral.ARITHMETIC_NOISE * tiles.norm
    return _solved(tiles, tiles.means, resolution, resolution, request)


def _in_float32(pairs: Pairs, request: Request) -> tuple[Embedding | None, list[Attempt]]:
    """From tiles that are rounded to float32 once made, or else the attempts that fell short."""
    f64, precision, size = pairs.backend, request.precision, pairs.kept.count
    exact = pairs.tiles()
    is_short = f64.tile_side <= PRODUCT_ROWS  # A longer float32 sum would err by more.
    suits = precision.is_narrow and is_short and request.count <= MOST_IN_FLOAT32
    if not (suits and spectral.prefers_krylov(exact, request.count, request.options)):
        return None, []
    level = float(np.mean(pairs.tile(exact.spans[0], exact.spans[-1])))

    def tile(rows: slice, columns: slice) -> Array:
        entries = pairs.tile(rows, columns)
        entries -= level  # which centring removes, so that it need not be rounded
        return entries.astype(np.float32)

    tiles = spectral.prepared(Tiles(f64, size, tile, pairs.width, "float32"), request.count)
    error = SINGLE_ERROR * tiles.norm + size * (spectral.ARITHMETIC_NOISE * abs(level) + UNDERFLOW)
    if not tiles.norm < np.finfo(np.float32).max / size:
        return None, [Attempt("krylov", "float32", failure=Failure.RANGE.value)]
    least = error / (2 * precision.rtol)
    values, vectors, attempts = request.pairs(tiles, least)
    if not values[request.count - 1] > least:
        return None, [*attempts[:-1], replace(attempts[-1], failure=Failure.ROUNDING.value)]
    return Embedding.of_pairs(precision, values, vectors, least, tiles.means + level, attempts), []


def _solved(
    tiles: Tiles, means: HostArray, resolution: float, noise: float, request: Request
) -> Embedding:
    """The eigenpairs above `resolution`. A negative eigenvalue within `noise` is no fault."""
    values, vectors, attempts = request.pairs(tiles, resolution)
    _refuse_negative(values[: request.count], noise, request.precision)
    return Embedding.of_pairs(request.precision, values, vectors, resolution, means, attempts)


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
