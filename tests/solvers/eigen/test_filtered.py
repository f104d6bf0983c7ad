"""Filtered subspace iteration, on matrices whose eigenpairs are known by construction."""

import numpy as np
import pytest

from gpupca.backends import backend_of
from gpupca.solvers.eigen.choose import top_eigenpairs
from gpupca.solvers.eigen.filtered import filtered_eigenpairs

SIZE, PLACES = 200, np.arange(1.0, 201)
AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
SPECTRA = {
    "1/i": 1 / PLACES,
    "1/i**2": PLACES**-2,
    "nearly flat": 1 + 1 / np.sqrt(PLACES),
    "one giant": np.r_[2e4, 1 / PLACES[1:]],
    "one that fails a Cholesky": np.r_[1e7, 1 / PLACES[1:]],
    "twelve tied": np.r_[np.full(12, 5.0), 1 / PLACES[12:]],
    "huge": 1e250 / PLACES,
    "tiny": 1e-250 / PLACES,
}


def tolerance(values):
    return 2.5e-5 * np.abs(values)


def solve(solver, library, spectrum, count, *budget):
    matrix = library.array((AXES * spectrum) @ AXES.T)
    backend = backend_of(matrix)
    with backend.scope():
        return solver(backend, matrix, float(spectrum.sum()), count, tolerance, *budget)


def assert_pairs(spectrum, values, vectors, count):
    np.testing.assert_allclose(values[:count], spectrum[:count], rtol=1e-6)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(vectors.shape[1]), atol=1e-12)
    inside = AXES.T @ vectors[:, :count]
    residuals = np.linalg.norm((spectrum[:, None] / values[:count] - 1) * inside, axis=0)
    assert residuals.max() <= 2.6e-5


@pytest.mark.parametrize("name", SPECTRA)
def test_the_top_pairs(library, name):
    values, vectors = solve(filtered_eigenpairs, library, SPECTRA[name], 16, 80)
    assert_pairs(SPECTRA[name], values, library.host(vectors), 16)


@pytest.mark.parametrize(
    "spectrum",
    [np.r_[3, 2, 1, np.zeros(197)], 1 + 1e-3 * np.linspace(1, 0, SIZE)],
    ids=["low rank", "flat"],
)
def test_it_gives_way_to_the_dense_solver(library, spectrum):
    assert solve(filtered_eigenpairs, library, spectrum, 8, 20) is None
    found = solve(top_eigenpairs, library, spectrum, 8)
    np.testing.assert_allclose(found.values[:8], spectrum[:8], atol=1e-6)
