"""The two ends of the spectrum of `H @ M @ H`, for a symmetric M that is given as tiles."""

from dataclasses import replace

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.backends.norms import unit_vectors
from gpupca.data.matrix import Matrix
from gpupca.data.memory import fits, too_large
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, Precision
from gpupca.model.affine import Affine
from gpupca.model.attempts import Attempt
from gpupca.model.projection import project
from gpupca.model.ties import are_tied
from gpupca.moments.centring import double_centred
from gpupca.pairwise.embedding import Embedding
from gpupca.pairwise.tiles import Tiles
from gpupca.solvers.eigen.krylov import (
    MOST_PASSES,
    RANDOM_VECTORS,
    Eigenpairs,
    NotConverged,
    block_size,
    krylov_eigenpairs,
    krylov_entries,
)
from gpupca.solvers.fit import fit_matrix
from gpupca.solvers.outcome import Failure

ARITHMETIC_NOISE = 16 * FLOAT64.eps  # of an eigenvalue, over the Frobenius norm of M
# The fitted rows' scores and their `transform` differ by the residual, so keep it small.
LOOSEST_RESIDUAL = 2e-6
LOWEST_RESIDUAL = 1e-7  # of the largest eigenvalue. The error of the lowest is second order in it.
PROBE_PASSES = 32
SHORT_BLOCK = 12  # for very few components, where it takes about the passes that 16 would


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
    """Keep what memory allows of the tiles, or refuse before any is made."""
    entries = krylov_entries(tiles.size, block_size(count, tiles.size))
    iterates = 4 * count <= tiles.size and fits(tiles.backend, entries)
    if not (iterates or _solves_densely(tiles, beside=tiles.size**2)):
        what = f"Finding {count:,} components of {tiles.size:,} rows"
        needed = entries if 4 * count <= tiles.size else _dense_entries(tiles) + tiles.size**2
        raise too_large(tiles.backend, needed, what, "Ask for fewer with n_components.")
    return tiles.keep(entries if iterates else _dense_entries(tiles))


def prefers_krylov(tiles: Tiles, count: int, options: Options) -> bool:
    least = max(tiles.backend.takes_whole_spectrum, 20 * block_size(count, tiles.size))
    return options.route == "krylov" or (options.route == "auto" and tiles.size >= least)


def largest_pairs(
    tiles: Tiles,
    count: int,
    precision: Precision,
    resolution: float,
    options: Options,
    most_passes: int | None,
) -> tuple[HostArray, HostArray, tuple[Attempt, ...]]:
    """`count` eigenvalues and their vectors, and the record of how they were found.

    The values end with a bound from below on the next one, if there is any.
    Under `resolution`, an eigenvalue cannot be told from 0.
    `options.route` is "auto", "krylov" or "dense". Each gives way to the other where it must.
    """
    backend, size = tiles.backend, tiles.size
    block = (
        min(size, SHORT_BLOCK) if count + RANDOM_VECTORS <= SHORT_BLOCK else block_size(count, size)
    )
    relative = max(min(precision.rtol, LOOSEST_RESIDUAL), options.tol) / 2
    has_dense = _solves_densely(tiles)
    pairs, attempts, passes_before = None, [], tiles.passes
    if not has_dense or prefers_krylov(tiles, count, options):
        passes = options.passes or most_passes or (size // block if has_dense else MOST_PASSES)

        def tolerance(values: HostArray) -> HostArray:
            # What is not resolved need not converge, only show that it hides no larger eigenvalue.
            allowed = np.where(values > resolution, relative * values, resolution / (8 * size**0.5))
            return np.asarray(
                allowed + relative * np.maximum(-values, 0) + ARITHMETIC_NOISE * tiles.norm / 4
            )

        try:
            pairs = krylov_eigenpairs(
                backend, lambda vectors: _centred_product(tiles, vectors), size, count, tolerance,
                passes, block=block, seed=options.seed, settle=options.passes is not None,
            )  # fmt: skip
        except NotConverged:
            if not has_dense:
                raise
        failure = "" if pairs else Failure.SLOW.value
        attempts.append(
            Attempt("krylov", tiles.dtype, tiles.passes - passes_before, failure=failure)
        )
    if pairs is None:
        pairs = Eigenpairs(*backend.eigh(_dense_centred(tiles), block))
        attempts.append(Attempt("dense", tiles.dtype))
    return pairs.values[: count + 1], backend.to_host(pairs.vectors[:, :count]), tuple(attempts)


def _lowest_ritz_value(tiles: Tiles, residual: float, passes: int, block: int | None) -> float:
    pairs = krylov_eigenpairs(
        tiles.backend, lambda vectors: -_centred_product(tiles, vectors), tiles.size, 1,
        lambda values: np.full_like(values, residual), passes, block=block, settle=block == 1,
    )  # fmt: skip
    return -float(pairs.values[0])


def lowest_value_bound(tiles: Tiles, largest: float) -> float:
    """A quick bound from above, by Lanczos: near the lowest value if that is well below 0."""
    return _lowest_ritz_value(tiles, LOWEST_RESIDUAL * largest, PROBE_PASSES, 1)


def lowest_value(tiles: Tiles, largest: float) -> float:
    backend, has_dense = tiles.backend, _solves_densely(tiles)
    if not has_dense or tiles.size >= backend.takes_whole_spectrum:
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
    """The eigenpairs of the centred rows' products are their PCA, so no n x n is formed."""
    most = min(matrix.rows, matrix.width)
    route = "auto" if options.passes is None else "krylov"
    options = replace(options, n_components=min(count or most, most), ddof=0, route=route)
    model = fit_matrix(matrix, options)
    # Under the contract's own floor, the scores of noise are too inexact to be made a unit vector.
    floor = matrix.precision.atol / 2 * model.singular_values[0]
    is_kept = model.is_signal | (model.singular_values > floor)
    count_kept = int(np.flatnonzero(is_kept).max(initial=-1)) + 1
    roots, is_signal = model.singular_values[:count_kept], model.is_signal[:count_kept]
    affine = Affine.about(model.columns, model.components[:count_kept] * is_kept[:count_kept, None])
    placing = affine.linear, affine.centre, affine.deviation
    is_tied = count_kept == count and is_signal[-1]
    is_tied = is_tied and are_tied(roots[-1], model.first_dropped, matrix.precision)
    vectors = unit_vectors(np, _float64_scores(matrix, affine), 0)[0]
    record = bool(is_tied), model.attempts, affine.bias
    return Embedding(matrix.precision, roots, vectors, *placing, is_signal, *record)


def _float64_scores(matrix: Matrix, affine: Affine) -> HostArray:
    """On the host, and not rounded to the input's dtype."""
    f64, shape = matrix.backend.f64, (matrix.rows, len(affine.linear))
    if len(affine.linear) == 0:
        return np.zeros(shape)
    storage = matrix.storage if matrix.storage.has_float64 else f64
    scores = project(replace(matrix, precision=FLOAT64, home=f64, storage=storage), affine)
    return f64.to_host(scores).reshape(shape)
