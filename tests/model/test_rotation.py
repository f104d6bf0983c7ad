"""Rotated and aligned models, against the plain formulas."""

import pickle

import numpy as np
import pytest
import scipy.linalg
from safetensors import safe_open

import gpupca
from gpupca import PCA, IncrementalPCA
from tests.support.search import decaying, embeddings, neighbours, recall

X = decaying(300, 12, dtype=np.float64) * np.linspace(1, 3, 12) + 2
METHODS = ["random", "itq", "varimax"]
WAYS = [{}, {"whiten": True}, {"standardize": True}, {"center": False, "normalize": True}]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_scores_are_the_old_ones_times_an_orthogonal_matrix(method, way, tmp_path):
    plain = PCA(5, **way).fit(X)
    rotated = plain.rotate(method, X)
    turn, scores = rotated.rotation_, rotated.transform(X)
    assert plain.rotation_ is None
    assert np.allclose(turn.T @ turn, np.eye(5), atol=1e-13)
    assert np.abs(turn - np.eye(5)).max() > 0.1
    assert np.allclose(scores, plain.transform(X) @ turn, atol=1e-12)
    assert np.allclose(gpupca.export.to_sklearn(rotated).transform(X), scores, atol=1e-11)
    rotated.save(tmp_path / "m")
    for copy in gpupca.load(tmp_path / "m"), pickle.loads(pickle.dumps(rotated)):
        assert np.array_equal(copy.transform(X), scores)
    with safe_open(tmp_path / "m", "numpy") as file:
        assert file.metadata()["version"] == "2"
    if not plain.normalize:
        rebuilt = plain.inverse_transform(plain.transform(X))
        assert np.allclose(rotated.inverse_transform(scores), rebuilt, atol=1e-11)
        matrix, bias = gpupca.export.to_affine(rotated)
        assert np.allclose(X @ matrix.T + bias, scores, atol=1e-11)


def test_rotation_stays_in_the_library_of_the_data(library):
    rows = library.array(X.astype(np.float32))
    plain = PCA(4).fit(rows)
    rotated = plain.rotate("itq", rows)
    assert library.owns(rotated.rotation_)
    assert library.owns(rotated.components_)
    expected = library.host(plain.transform(rows)) @ library.host(rotated.rotation_)
    assert np.allclose(library.host(rotated.transform(rows)), expected, atol=1e-4)


def test_attributes_describe_the_rotated_scores():
    plain = PCA(5).fit(X)
    rotated = plain.rotate("random")
    scores = rotated.transform(X)
    assert np.allclose(scores, (X - X.mean(0)) @ rotated.components_.T)
    assert np.allclose(rotated.explained_variance_, scores.var(axis=0, ddof=1))
    assert np.allclose(rotated.explained_variance_ratio_, scores.var(0) / X.var(0).sum())
    assert np.allclose(rotated.transform(rotated.remove(X, [1]))[:, 1], 0)
    for method in "reconstruction_error", "hotelling_t2", "score_samples":
        assert np.allclose(getattr(rotated, method)(X), getattr(plain, method)(X))


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("method", ["varimax", "random"])
def test_loadings_are_the_correlations_with_the_rotated_scores(method, whiten):
    rotated = PCA(4, standardize=True, whiten=whiten).fit(X).rotate(method)
    correlations = np.corrcoef(X.T, rotated.transform(X).T)[:-4, -4:]
    assert np.allclose(rotated.loadings_, correlations)


def test_what_a_rotation_leaves_meaningless_is_refused():
    rotated, whitened = (PCA(5, whiten=w).fit(X).rotate("random") for w in (False, True))
    for use in [
        lambda: rotated.truncate(2),
        lambda: rotated.singular_values_,
        lambda: whitened.components_,
        lambda: whitened.remove(X, [0]),
    ]:
        with pytest.raises(ValueError, match="no meaning for this rotated model"):
            use()
    assert not hasattr(rotated, "singular_values_")
    assert rotated.fit(X).rotation_ is None


def test_bad_requests_are_refused():
    pca = PCA(3).fit(X)
    with pytest.raises(ValueError, match="'random', 'itq' or 'varimax'"):
        pca.rotate("promax")
    with pytest.raises(ValueError, match="learns from rows"):
        pca.rotate("itq")
    with pytest.raises(ValueError, match="11 features"):
        pca.rotate("itq", X[:, 1:])
    with pytest.raises(ValueError, match="n_components=4"):
        pca.align(PCA(4).fit(X))
    with pytest.raises(ValueError, match="11 features"):
        pca.align(PCA(3).fit(X[:, 1:]))
    with pytest.raises(TypeError, match="Pass a fitted gpupca PCA"):
        pca.align(X)


def test_varimax_finds_the_best_angle():
    pca = PCA(2, whiten=True).fit(X)
    angles = np.linspace(0, np.pi / 2, 20_001)
    turns = np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]])
    best = (np.einsum("pi,ija->apj", pca.loadings_, turns) ** 2).var(axis=1).sum(axis=1).max()
    assert (pca.rotate("varimax").loadings_ ** 2).var(axis=0).sum() == pytest.approx(best, 1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_varimax_ends_where_no_turn_of_two_components_gains(seed):
    rng = np.random.default_rng(seed)
    width = 2 + seed % 7
    rows = rng.normal(size=(60, width)) @ (np.eye(width) + rng.random())
    loadings = PCA(max(2, width - seed % 3), whiten=True).fit(rows).rotate("varimax").loadings_
    slopes = loadings.T @ (loadings**3 - loadings * (loadings**2).mean(axis=0))
    assert np.abs(slopes - slopes.T).max() < 1e-4 * np.abs(slopes).max()


def test_varimax_separates_groups_of_columns():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(2000, 3)) @ (np.eye(3) + 0.1)
    rows = np.repeat(factors, 4, axis=1) + 0.1 * rng.normal(size=(2000, 12))
    heavy = PCA(3).fit(rows).rotate("varimax").loadings_ > 0.5
    assert sorted(np.flatnonzero(column).tolist() for column in heavy.T) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9, 10, 11],
    ]


def test_itq_makes_better_bits_than_a_random_rotation_or_none():
    rows, queries = embeddings()
    plain, true = PCA(128, center=False, normalize=True).fit(rows), neighbours(queries, rows)
    found = [
        recall(neighbours(pca.transform(queries) > 0, pca.transform(rows) > 0, "hamming"), true)
        for pca in (plain, plain.rotate("random"), plain.rotate("itq", rows))
    ]
    assert found[0] + 0.03 < found[1] < found[2] - 0.03


@pytest.mark.parametrize("own", [{}, {"whiten": True}, {"standardize": True}, {"center": False}])
@pytest.mark.parametrize("other", [{}, {"whiten": True, "standardize": True}, {"center": False}])
def test_alignment_solves_procrustes_problem_on_the_fitted_rows(own, other):
    reference, new = PCA(5, **other).fit(X[:100] + 0.3).rotate("random"), PCA(5, **own).fit(X)
    expected = scipy.linalg.orthogonal_procrustes(new.transform(X), reference.transform(X))[0]
    assert np.allclose(new.align(reference).rotation_, expected, atol=1e-8)


def test_alignment_lets_a_refit_serve_the_old_index():
    rows, queries = embeddings()
    old, new = (PCA(128, center=False, normalize=True).fit(rows[:n]) for n in (900, 1000))
    index, true = old.transform(rows), neighbours(queries, rows)
    before, after, aligned = (
        recall(neighbours(pca.transform(queries), index), true)
        for pca in (old, new, new.align(old))
    )
    assert after < 0.5 < 0.85 < before
    assert aligned > before - 0.01


def test_a_stream_rotates_and_aligns_as_its_pca():
    stream, pca = IncrementalPCA(4).fit(X), PCA(4).fit(X).rotate("varimax")
    for rotated in stream.rotate("varimax"), stream.align(pca):
        assert type(rotated) is PCA
        assert np.allclose(rotated.transform(X), pca.transform(X), atol=1e-6)


def test_components_without_variance_are_aligned_too():
    flat = X * (np.arange(12) < 6)
    old = PCA().fit(flat[:200]).rotate("random")
    aligned = PCA().fit(flat[:200]).align(old)
    assert np.allclose(aligned.transform(X), old.transform(X), atol=1e-4)
