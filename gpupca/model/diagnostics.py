"""Diagnostics of each row (residuals and distances), and probabilistic PCA's likelihood."""

from collections.abc import Sequence

import numpy as np
from scipy.special import gammaln

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import norm, require
from gpupca.data.matrix import Matrix
from gpupca.model.fitted import Model
from gpupca.model.projection import map_rows


def _squared_distance(
    matrix: Matrix, model: Model, inside: HostArray, outside: float, constant: float = 0.0
) -> Array:
    """Return `|scores * inside|**2 + |residual * outside|**2 + constant` for each row."""
    f64, columns = matrix.backend.f64, model.columns
    has_rest, has_inside = columns.centre_rest.any(), inside.any() or not outside
    with matrix.scope():
        parts = columns.centre, columns.centre_rest, columns.scale, model.components, inside
        centre, rest, scale, components, factors = map(f64.asarray, parts)

        def distance(block: Array) -> Array:
            block = block - rest if has_rest else block
            block = block / scale if columns.standardize else block
            scores = f64.product(block, components.T)
            squares: Array = constant + (f64.row_squares(scores * factors) if has_inside else 0.0)
            if outside:
                # Subtracting squared norms instead would cancel, for rows near the subspace.
                left = scores @ components
                left -= block
                if outside != 1:
                    left *= outside
                squares = squares + f64.row_squares(left)
            return squares[:, None]

        return map_rows(matrix, distance, 1, shift=centre)[..., 0]


def reconstruction_error(matrix: Matrix, model: Model) -> Array:
    return _squared_distance(matrix, model, np.zeros(model.size), 1.0)


def hotelling_t2(matrix: Matrix, model: Model) -> Array:
    return _squared_distance(matrix, model, model.whitening, 0.0)


def _gaussian(model: Model) -> tuple[HostArray, float]:
    """Return probabilistic PCA's deviations along the components, (k,), and across them.

    One that is 0, or only noise, is raised to the input's rounding, so the density is finite.
    """
    columns = model.columns
    typical = norm(columns.noise) / np.sqrt(columns.divisor * columns.width)
    floor = typical or columns.precision.eps
    across = model.noise_deviation or floor
    along = np.where(model.is_signal, model.deviations, np.maximum(model.deviations, floor))
    return np.maximum(along, model.noise_deviation), float(across)


def log_likelihood(matrix: Matrix, model: Model) -> Array:
    along, across = _gaussian(model)
    width, outside = model.columns.width, model.columns.width - model.size
    log_volume = np.log(along).sum() + outside * np.log(across) + np.log(model.columns.scale).sum()
    constant = float(width * np.log(2 * np.pi) + 2 * log_volume)
    squares = _squared_distance(matrix, model, 1 / along, (outside > 0) / across, constant)
    with matrix.output_backend.scope():
        return -0.5 * squares


def mean_log_likelihood(matrix: Matrix, model: Model) -> float:
    if matrix.count == 0:
        raise ValueError("There is no row with a non-zero weight to score. Pass at least one.")
    each = matrix.output_backend.to_host(log_likelihood(matrix, model)).reshape(-1)
    return float(np.average(each.astype(np.float64), weights=matrix.host_weights()))


def model_covariance(model: Model, backend: Backend, inverse: bool = False) -> Array:
    """Return probabilistic PCA's covariance in the data's own units, or its inverse."""
    width, scale = model.columns.width, model.columns.scale
    require(backend, 3 * width**2, "A p x p matrix", "Work with components_ instead.")
    along, across = np.maximum(model.deviations, model.noise_deviation), model.noise_deviation
    if inverse:
        along, across = _gaussian(model)
        along, across, scale = 1 / along, 1 / across, 1 / scale
    rest = across * across if model.size < width else 0.0
    # The inverse subtracts from its diagonal, which would cancel in float32.
    dtype = "float64" if inverse else model.columns.precision.result
    gains = along**2 - rest
    roots = backend.asarray(model.components * scale * np.sqrt(np.abs(gains))[:, None], dtype)
    inside = (roots.T * backend.asarray(np.sign(gains), dtype)) @ roots
    return backend.plus_diagonal(inside, backend.asarray(rest * scale**2, dtype))


def remove(matrix: Matrix, model: Model, indices: Sequence[int], dtype: str) -> Array:
    with matrix.scope():
        chosen, columns = model.rotated(model.components)[list(indices)], model.columns
        parts = columns.centre, chosen / columns.scale, chosen * columns.scale
        centre, encoder, decoder = (matrix.backend.f64.asarray(part) for part in parts)

        def without(block: Array) -> Array:
            return block - ((block - centre) @ encoder.T) @ decoder

        return map_rows(matrix, without, matrix.width, dtype)


def most_likely_count(model: Model) -> int:
    """Return the count with the most evidence, by Minka's Laplace approximation.

    See "Automatic choice of dimensionality for PCA" (2000). Rounding noise counts as 0.
    """
    singular_values = model.singular_values * model.is_signal
    width, samples = model.size, model.columns.samples
    spectrum = np.sort(singular_values / (singular_values.max() or 1.0))[::-1] ** 2
    eps = np.finfo(np.float64).eps
    best, best_evidence = 1, -np.inf
    per_kept = 0.0  # the running sum of the terms that do not depend on the rank
    for rank in range(1, min(width - 1, int(np.count_nonzero(spectrum))) + 1):
        kept, dropped, newest = spectrum[:rank], spectrum[rank:], spectrum[rank - 1]
        noise = max(dropped.mean(), eps * newest)
        half = (width - rank + 1) / 2
        gaps = np.log(np.maximum(newest - dropped, eps * newest)).sum()
        inverse_gaps = np.log(np.maximum(1 / newest - 1 / kept[:-1], eps / newest)).sum()
        per_kept += gammaln(half) - half * np.log(np.pi) - np.log(2)
        per_kept -= (samples * np.log(newest) + gaps + inverse_gaps) / 2
        parameters = width * rank - rank * (rank + 1) / 2 + rank
        to_noise = np.log(np.maximum(1 / noise - 1 / kept, eps / noise)).sum()
        evidence = per_kept - len(dropped) * (samples * np.log(noise) + to_noise) / 2
        evidence += parameters * np.log(2 * np.pi / samples) / 2
        if evidence > best_evidence:
            best, best_evidence = rank, evidence
    return best
