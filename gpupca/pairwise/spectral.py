"""The two ends of the spectrum of `H @ M @ H`, for a symmetric M that is given as tiles."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.backends.base import fits, too_large, unit_vectors
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, Precision
from gpupca.model.attempts import Attempt
from gpupca.model.fitted import are_tied
from gpupca.model.projection import project
from gpupca.moments.moments import double_centred
from gpupca.pairwise.embedding import Embedding
from gpupca.pairwise.tiles import Tiles
from gpupca.passes.blocks import Affine
from gpupca.solvers import accuracy
from gpupca.solvers.eigen.krylov import MOST_PASSES, NotConverged, krylov_eigenpairs, krylov_entries
from gpupca.solvers.eigen.subspace import (
    Eigenpairs,
    Tolerance,
    block_size,
    filtered_eigenpairs,
    gains_from_float32,
)
from gpupca.solvers.fit import fit_pca

# Float64 arithmetic is taken to move an eigenvalue by this fraction of the Frobenius norm of M.
ARITHMETIC_NOISE = 16 * FLOAT64.eps
# The fitted rows' scores differ from their `transform` by the residual, so it must stay under
# the 1e-5 that `transform` promises.
LOOSEST_RESIDUAL = 2e-6
LOWEST_RESIDUAL = 1e-7  # of the largest eigenvalue. The error is second order in it.
PROBE_PASSES = 32  # enough to find a clearly negative eigenvalue
FILTER_PASSES = 60  # Subspace iteration took 39 products on white noise.


@dataclass(frozen=True)
class EigenOptions:
    """What a fit asks for: up to `count` components of rows that have this precision."""

    count: int
    precision: Precision
    options: Options
    most_passes: int | None = None


def _centred_product(tiles: Tiles, vectors: Array) -> Array:
    xp = tiles.backend.xp
    images = tiles.times(vectors - xp.mean(vectors, axis=0))
    return images - xp.mean(images, axis=0)


def _dense_entries(tiles: Tiles) -> int:
    return 6 * tiles.size**2


def _solves_densely(tiles: Tiles, beside: int = 0) -> bool:
    backend = tiles.backend
    return tiles.size <= backend.largest_dense and fits(backend, _dense_entries(tiles) + beside)


def _dense_centred(tiles: Tiles) -> Array:
    direction = tiles.backend.zeros((tiles.size,)) + tiles.size**-0.5
    return double_centred(tiles.backend.xp, tiles.dense(), direction)


def prepared(tiles: Tiles, count: int) -> Tiles:
    """Keep as many tiles as memory allows, or refuse the fit before any tile is made."""
    entries = krylov_entries(tiles.size, block_size(count, tiles.size))
    iterates = 4 * count <= tiles.size and fits(tiles.backend, entries)
    if not (iterates or _solves_densely(tiles, beside=tiles.size**2)):
        what = f"Finding {count:,} components of {tiles.size:,} rows"
        needed = entries if 4 * count <= tiles.size else _dense_entries(tiles) + tiles.size**2
        raise too_large(tiles.backend, needed, what, "Ask for fewer with n_components.")
    return tiles.keep(entries if iterates else _dense_entries(tiles))


def prefers_krylov(tiles: Tiles, count: int, options: Options) -> bool:
    least = max(tiles.backend.dense_eigh_below, 20 * block_size(count, tiles.size))
    return options.solver == "krylov" or (options.solver == "auto" and tiles.size >= least)


def embed(
    tiles: Tiles, wanted: EigenOptions, resolution: float, means: HostArray
) -> tuple[Embedding, HostArray]:
    """Embed by the eigenpairs above `resolution`, given the column `means` before centring.

    Also return the `wanted.count` largest eigenvalues, which may be negative.
    """
    values, vectors, attempts = _largest_pairs(tiles, wanted, resolution)
    count, precision, roots = wanted.count, wanted.precision, np.sqrt(values[values > resolution])
    is_tied = len(roots) > count and are_tied(roots[count - 1], roots[count], precision)
    roots, vectors = roots[:count], vectors[:, : len(roots)]
    vectors = vectors - vectors.mean(axis=0)
    placing = (vectors / roots).T, means, np.zeros_like(means)
    embedding = Embedding(precision, roots, vectors, *placing, roots > 0, is_tied, attempts)
    return embedding, values[:count]


def _largest_pairs(
    tiles: Tiles, wanted: EigenOptions, resolution: float
) -> tuple[HostArray, HostArray, tuple[Attempt, ...]]:
    """Return `count` eigenvalues, their vectors, and the record of how they were found.

    The values end with a lower bound on the next one, if there is one. An eigenvalue under
    `resolution` cannot be told from 0. `options.solver` is "auto", "krylov" or "dense", and each
    solver falls back to the other where it must.
    """
    backend, size, count, options = tiles.backend, tiles.size, wanted.count, wanted.options
    block = block_size(count, size)
    relative = max(min(wanted.precision.rtol, LOOSEST_RESIDUAL), options.tol) / 2
    has_dense = _solves_densely(tiles)
    pairs, attempts, passes_before = None, [], tiles.passes

    def tolerance(values: HostArray) -> HostArray:
        # An unresolved value need not converge. It must only be shown to hide no larger one.
        allowed = np.where(values > resolution, relative * values, resolution / (8 * size**0.5))
        allowed += relative * np.maximum(-values, 0)
        return np.asarray(allowed + ARITHMETIC_NOISE * tiles.norm / 4)

    iterates = not has_dense or prefers_krylov(tiles, count, options)
    given_passes = options.fixed_passes or wanted.most_passes
    if iterates and options.solver == "auto" and not given_passes and backend.is_gpu:
        pairs = _filtered(tiles, count, tolerance)
        failure = "" if pairs else "negative or nearly tied eigenvalues stopped the iteration"
        attempts.append(Attempt("subspace", passes=tiles.passes - passes_before, failure=failure))
        passes_before = tiles.passes
    if iterates and pairs is None:
        passes = given_passes or (size // block if has_dense else MOST_PASSES)
        try:
            pairs = krylov_eigenpairs(
                backend, lambda vectors: _centred_product(tiles, vectors), size, count, tolerance,
                passes, block=block, seed=options.seed, settle=options.fixed_passes is not None,
            )  # fmt: skip
        except NotConverged:
            if not has_dense:
                raise
        failure = "" if pairs else accuracy.SLOW
        taken = tiles.passes - passes_before
        attempts.append(Attempt("krylov", tiles.dtype, taken, failure=failure))
    if pairs is None:
        pairs = Eigenpairs(*backend.eigh(_dense_centred(tiles), block))
        attempts.append(Attempt("dense", tiles.dtype))
    return pairs.values[: count + 1], backend.to_host(pairs.vectors[:, :count]), tuple(attempts)


def _filtered(tiles: Tiles, count: int, tolerance: Tolerance) -> Eigenpairs | None:
    """Find positive pairs by subspace iteration, which waits for a GPU far less than Krylov."""
    backend, size, norm, rough = tiles.backend, tiles.size, tiles.norm, None
    if not norm > 0:
        return None
    if gains_from_float32(backend, size, count, norm):
        rough = partial(_centred_product, tiles.rounded())
    exact = partial(_centred_product, tiles)
    found = filtered_eigenpairs(backend, exact, rough, size, norm, count, tolerance, FILTER_PASSES)
    return found and Eigenpairs(*found, are_exact=False)


def _lowest_ritz_value(tiles: Tiles, residual: float, passes: int, block: int | None) -> float:
    pairs = krylov_eigenpairs(
        tiles.backend, lambda vectors: -_centred_product(tiles, vectors), tiles.size, 1,
        lambda values: np.full_like(values, residual), passes, block=block, settle=block == 1,
    )  # fmt: skip
    return -float(pairs.values[0])


def lowest_value_bound(tiles: Tiles, largest: float) -> float:
    """Return a quick Lanczos upper bound on the lowest value, close if that is well below 0."""
    if tiles.size < tiles.backend.dense_eigh_below:
        return lowest_value(tiles, largest)  # The exact value costs less.
    return _lowest_ritz_value(tiles, LOWEST_RESIDUAL * largest, PROBE_PASSES, 1)


def lowest_value(tiles: Tiles, largest: float) -> float:
    backend, has_dense = tiles.backend, _solves_densely(tiles)
    if not has_dense or tiles.size >= backend.dense_eigh_below:
        passes = tiles.size // 32 if has_dense else MOST_PASSES
        try:
            return _lowest_ritz_value(tiles, LOWEST_RESIDUAL * largest, passes, None)
        except NotConverged:
            if not has_dense:
                raise NotConverged(
                    f"The lowest eigenvalue did not converge in {passes} passes, as others lie "
                    "very near it. Measure it on a sample of the points."
                ) from None
    return float(backend.to_host(backend.xp.linalg.eigvalsh(_dense_centred(tiles)))[0])


def linear_embedding(matrix: Matrix, count: int | None, options: Options) -> Embedding:
    """Find the linear kernel's eigenpairs by a PCA of the rows, with no n x n matrix."""
    most = min(matrix.rows, matrix.width)
    solver = "auto" if options.fixed_passes is None else "krylov"
    options = replace(options, n_components=min(count or most, most), ddof=0, solver=solver)
    model = fit_pca(matrix, options)
    # Below the contract's absolute term, noise scores are too inexact to normalise.
    floor = matrix.precision.atol / 2 * model.singular_values[0]
    is_kept = model.is_signal | (model.singular_values > floor)
    count_kept = int(np.flatnonzero(is_kept).max(initial=-1)) + 1
    roots, is_signal = model.singular_values[:count_kept], model.is_signal[:count_kept]
    affine = Affine.about(model.columns, model.components[:count_kept] * is_kept[:count_kept, None])
    is_tied = count_kept == count and is_signal[-1]
    is_tied = is_tied and are_tied(roots[-1], model.first_dropped, matrix.precision)
    scores = np.zeros((matrix.rows, count_kept))
    if count_kept:  # These scores must not be rounded to the input's dtype.
        f64 = matrix.backend.f64
        storage = matrix.storage if matrix.storage.has_float64 else f64
        exact = replace(matrix, precision=FLOAT64, output_backend=f64, storage=storage)
        scores = f64.to_host(project(exact, affine)).reshape(scores.shape)
    vectors = unit_vectors(np, scores, 0)[0]
    placing = affine.linear, affine.centre, affine.deviation
    record = bool(is_tied), model.attempts, affine.bias
    return Embedding(matrix.precision, roots, vectors, *placing, is_signal, *record)
