"""A stream that forgets, against a full fit with the weights that it implies."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open

import gpupca
from gpupca import IncrementalPCA
from tests.support.reference import assert_contract, with_deviations

SIZES = [3, 40, 700, 1, 1500, 20, 900, 900, 5]
ENDS = np.cumsum(SIZES)


def drifting(dtype):
    X = with_deviations(ENDS[-1], np.geomspace(2, 0.1, 12))
    return (X + np.linspace(100, 103, len(X))[:, None]).astype(dtype)


def implied_weights(weights, half_life, ends=ENDS):
    result = np.zeros(0)
    for batch in np.split(weights[: ends[-1]], ends[:-1]):
        result = np.append(result * 0.5 ** (batch.sum() / half_life), batch)
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_it_equals_the_weighted_fit_after_every_batch(library, dtype, is_weighted):
    X, model = drifting(dtype), IncrementalPCA(3, half_life=600)
    weights = (np.arange(len(X)) + 1) % 3 if is_weighted else np.ones(len(X))
    for count, (size, end) in enumerate(zip(SIZES, ENDS, strict=True), 1):
        given = library.array(weights[end - size : end].astype(np.float32)) if is_weighted else None
        model.partial_fit(library.array(X[end - size : end]), sample_weight=given)
        if count > 1:
            expected = implied_weights(weights, 600, ENDS[:count])
            found = assert_contract(model, X[:end], expected, library.host)
            assert_allclose(library.host(model.explained_variance_), found.variances[:3], rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("stop", [2, 6])
def test_it_resumes_from_a_file_a_pickle_or_a_copy(tmp_path, dtype, stop):
    batches = np.split(X := drifting(dtype), ENDS[:-1])
    model = IncrementalPCA(3, half_life=600).fit(batches[:stop])
    model.save(tmp_path / "model")
    restored = gpupca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.copy(model)
    for resumed in (*restored, model):
        resumed.partial_fit(iter(batches[stop:]))
        assert_contract(resumed, X, implied_weights(np.ones(len(X)), 600))


def test_a_collapse_shows_and_old_rows_vanish():
    rng, model = np.random.default_rng(0), IncrementalPCA(half_life=64)
    for step in range(1500):
        batch = rng.normal(size=(64, 32)).astype(np.float32)
        model.partial_fit(batch if step < 300 else batch * (np.arange(32) < 2))
    assert gpupca.select.effective_rank(model) == pytest.approx(2, abs=0.05)
    assert np.isfinite(model.components_).all()


def test_merging_is_refused_unless_the_weights_are_taken_as_they_stand():
    X = drifting(np.float64)
    first, second = (
        IncrementalPCA(3, half_life=600).fit(np.split(x, 2)) for x in (X[:900], X[900:1800])
    )
    for pair in [(first, second), (IncrementalPCA(), first)]:
        with pytest.raises(ValueError, match="half_life"):
            pair[0].merge(pair[1])
    twins = [copy.copy(first).partial_fit(X[at : at + 99]) for at in (2000, 3000)]
    for model in (first, second, *twins):
        model.set_params(half_life=None)
    with pytest.raises(ValueError, match="rows in common"):
        twins[0].merge(twins[1])
    weights = np.tile(np.repeat([0.5 ** (450 / 600), 1], 450), 2)
    assert_contract(first.merge(second), X[:1800], weights)


def test_a_gpu_is_waited_for_no_more_often(monkeypatch):
    torch = pytest.importorskip("torch")
    from tests.support import simulated_card
    from tests.support.tally import Tally

    card = simulated_card.install(simulated_card.H100, monkeypatch)
    batches, model = torch.randn(40, 4096, 8), IncrementalPCA(half_life=1e4)
    with Tally(card, monkeypatch) as tally:
        for batch in batches:
            model.partial_fit(batch)
    assert tally.reads == len(batches)


@pytest.mark.parametrize(("half_life", "version"), [(None, "1"), (50.0, "3")])
def test_only_a_file_with_a_half_life_needs_format_version_3(half_life, version, tmp_path):
    path = tmp_path / "model.safetensors"
    gpupca.IncrementalPCA(1, half_life=half_life).fit([[0, 0], [3, 4], [1, 1]]).save(path)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == version
        assert ("half_life" in file.metadata()["description"]) == (half_life is not None)
    assert gpupca.load(path).half_life == half_life


def test_mle_is_refused():
    with pytest.raises(ValueError, match="forgotten rows"):
        IncrementalPCA("mle", half_life=100).partial_fit(with_deviations(50, [3, 2, 1]))


@pytest.mark.parametrize("half_lives", [2000, 2060, 2100, 2140, 2200])
def test_a_column_that_died_long_ago_can_be_standardised(half_lives):
    alive = with_deviations(1024, [4, 3, 2, 1])
    dead = alive * [1, 1, 1, 0]
    model = IncrementalPCA(3, standardize=True, half_life=10_240 / half_lives).partial_fit(alive)
    scores = model.partial_fit([dead] * 10).transform(dead)
    assert np.abs(scores).max() < 10
