"""The independent reference, a float64 SVD, and the accuracy contract measured against it."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Reference:
    mean: np.ndarray
    scale: np.ndarray
    singular_values: np.ndarray
    components: np.ndarray
    variances: np.ndarray
    mean_rest: np.ndarray  # what float64 rounds off the mean

    def scores(self, X, k):
        return (np.asarray(X, np.float64) - self.mean) / self.scale @ self.components[:k].T


def reference(X, weights=None, center=True, standardize=False, ddof=1):
    A = np.asarray(X).astype(np.float64).reshape(-1, X.shape[-1])
    weights = np.ones(len(A)) if weights is None else np.asarray(weights, np.float64).ravel()
    A, weights = A[weights > 0], weights[weights > 0]
    rough = np.average(A, axis=0, weights=weights)
    rest = np.average(A - rough, axis=0, weights=weights)
    centred, divisor = A - rough - rest, weights.sum() - ddof
    scale = np.ones(A.shape[1])
    if standardize:
        scale = np.where(np.ptp(A, axis=0) > 0, np.sqrt(weights @ centred**2 / divisor), 1)
    A = (centred if center else A) / scale * np.sqrt(weights)[:, None]
    _, s, V = np.linalg.svd(A, full_matrices=False)
    for row in V:
        row *= np.sign(row[np.abs(row) >= (1 - 1e-4) * np.abs(row).max()][0])
    mean = rough + rest
    return Reference(mean * center, scale, s, V, s**2 / divisor, (rough - mean + rest) * center)


def excess(expected, singular_values, components, narrow):
    """The worst error as a multiple of what the contract allows."""
    relative, absolute, stored = (5e-5, 1e-7, 1e-6) if narrow else (5e-10, 1e-13, 1e-13)
    found, V = np.asarray(singular_values, np.float64), np.asarray(components, np.float64)
    if not np.isfinite(found).all() or not np.isfinite(V).all():
        return np.inf
    k, s = len(found), expected.singular_values
    worst = np.abs(V @ V.T - np.eye(k)).max() / (100 * stored)
    neighbours = np.append(s, 0.0) if len(s) < V.shape[1] else s
    for i in range(k):
        allowed = relative * s[i] + absolute * s[0]
        worst = max(worst, abs(found[i] - s[i]) / allowed)
        gap = np.abs(np.delete(neighbours, i) - s[i]).min(initial=np.inf)
        if gap > 0:
            true = expected.components[i]
            sine = np.linalg.norm(V[i] - (V[i] @ true) * true)
            worst = max(worst, sine / (allowed / gap + stored))
    return worst


def assert_contract(pca, X, weights=None, host=np.asarray):
    """`pca` was fitted on the values of the NumPy array X. `host` reads its arrays."""
    expected = reference(X, weights, pca.center, pca.standardize, pca.ddof)
    singular_values = host(pca.singular_values_)
    narrow = X.dtype.name in ("float16", "bfloat16", "float32") or singular_values.itemsize == 4
    assert excess(expected, singular_values, host(pca.components_), narrow) <= 1
    return expected


def with_deviations(rows, deviations, seed=0):
    """Gaussian rows that spread by `deviations` along random directions."""
    rng = np.random.default_rng(seed)
    deviations = np.asarray(deviations, np.float64)
    rotation = np.linalg.qr(rng.standard_normal((len(deviations), len(deviations))))[0]
    return (rng.standard_normal((rows, len(deviations))) * deviations) @ rotation


def with_spectrum(rows, width, singular_values, seed=0):
    """Centred rows with exactly these singular values."""
    rng = np.random.default_rng(seed)
    left = rng.standard_normal((rows, len(singular_values)))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    right = np.linalg.qr(rng.standard_normal((width, len(singular_values))))[0]
    return (left * singular_values) @ right.T
