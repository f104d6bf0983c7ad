"""Filtered subspace iteration, on matrices whose eigenpairs are known by construction."""

import numpy as np
import pytest

from gpupca.backends import HOST, backend_of
from gpupca.solvers.eigen.choose import top_eigenpairs
from gpupca.solvers.eigen.subspace import filtered_eigenpairs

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


def filtered(backend, matrix, trace, *rest, rough=None):
    return filtered_eigenpairs(backend, lambda v: matrix @ v, rough, SIZE, trace, *rest)


def assert_pairs(spectrum, values, vectors, count):
    np.testing.assert_allclose(values[:count], spectrum[:count], rtol=1e-6)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(vectors.shape[1]), atol=1e-12)
    inside = AXES.T @ vectors[:, :count]
    residuals = np.linalg.norm((spectrum[:, None] / values[:count] - 1) * inside, axis=0)
    assert residuals.max() <= 2.6e-5


@pytest.mark.parametrize("name", SPECTRA)
def test_the_top_pairs(library, name):
    values, vectors = solve(filtered, library, SPECTRA[name], 16, 80)
    assert_pairs(SPECTRA[name], values, library.host(vectors), 16)


@pytest.mark.parametrize(
    "spectrum",
    [np.r_[3, 2, 1, np.zeros(197)], 1 + 1e-3 * np.linspace(1, 0, SIZE)],
    ids=["low rank", "flat"],
)
def test_it_gives_way_to_the_dense_solver(library, spectrum):
    assert solve(filtered, library, spectrum, 8, 20) is None
    found = solve(top_eigenpairs, library, spectrum, 8)
    np.testing.assert_allclose(found.values[:8], spectrum[:8], atol=1e-6)


def test_a_matrix_past_the_dense_solver_s_limit_goes_to_krylov(monkeypatch):
    monkeypatch.setattr(HOST, "largest_dense", SIZE - 1)
    spectrum = np.r_[3, 2, 1, np.zeros(197)]
    found = top_eigenpairs(HOST, (AXES * spectrum) @ AXES.T, 6.0, 3, tolerance)
    assert not found.are_exact
    assert_pairs(spectrum, found.values, found.vectors, 3)


@pytest.mark.parametrize("name", ["1/i", "1/i**2", "one giant", "twelve tied"])
@pytest.mark.parametrize("error", [1e-7, 1e-4])
def test_the_errors_of_rough_products_never_reach_the_result(name, error):
    spectrum = SPECTRA[name]
    matrix, noise = (AXES * spectrum) @ AXES.T, np.random.default_rng(1).normal(size=AXES.shape)
    wrong = matrix + error * spectrum[0] * (noise + noise.T) / SIZE
    found = filtered(HOST, matrix, spectrum.sum(), 16, tolerance, 200, rough=lambda v: wrong @ v)
    if found or name != "one giant":  # Errors beyond the wanted values may make it give way.
        assert_pairs(spectrum, *found, 16)


def test_large_negative_values_are_not_taken_for_the_top():
    spectrum = np.r_[3, 2, 1e-3 / PLACES[:138], -np.linspace(4, 9, 60)]
    matrix = (AXES * spectrum) @ AXES.T
    assert filtered(HOST, matrix, np.linalg.norm(spectrum), 2, tolerance, 80) is None
