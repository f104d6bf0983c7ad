"""Textbook formulas in float64, written with the centring matrix itself."""

import numpy as np
from scipy.spatial.distance import cdist

from tests.support.reference import with_deviations


def points(rows=60, dtype=np.float64, seed=0):
    return with_deviations(rows, [2.0, 1.3, 0.8, 0.4], seed).astype(dtype)


def centred(matrix):
    H = np.eye(len(matrix)) - 1 / len(matrix)
    return H @ np.asarray(matrix, np.float64) @ H


def products_of(distances):
    return -0.5 * np.asarray(distances, np.float64) ** 2


def embed(matrix, k, new=None):
    """The k largest eigenvalues after centring, and the scores of the rows or of `new` ones."""
    matrix = np.asarray(matrix, np.float64)
    values, vectors = np.linalg.eigh(centred(matrix))
    values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k]
    for column in vectors.T:
        column *= np.sign(column[np.abs(column) >= (1 - 1e-4) * np.abs(column).max()][0])
    if new is None:
        return values, vectors * np.sqrt(values)
    new = new - matrix.mean(axis=0)
    return values, (new - new.mean(axis=1, keepdims=True)) @ vectors / np.sqrt(values)


def rbf(X, Y, gamma):
    return np.exp(-gamma * cdist(X, Y, "sqeuclidean"))


def assert_near(found, expected, tolerance=None):
    """Within `tolerance` of the largest entry: by default, the contract's for that dtype."""
    found = np.asarray(found)
    tolerance = tolerance or (1e-5 if found.dtype == np.float32 else 1e-9)
    assert found.shape == np.shape(expected)
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()
