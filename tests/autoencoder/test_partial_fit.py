"""Tests of training one step at a time, and of resuming from a file."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_digits

import gpupca
from gpupca import LinearAutoencoder
from tests.autoencoder.judge import KINDS, excess, loss_of
from tests.support.reference import reference, with_spectrum

pytestmark = pytest.mark.filterwarnings("error")

CANCER, DIGITS = load_breast_cancer().data, load_digits().data


def trained(model, X, batch_size, epochs, convert=np.asarray):
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(X), -(-len(X) // batch_size)):
            model.partial_fit(convert(batch))
    return model


@KINDS
@pytest.mark.parametrize(
    "X",
    [DIGITS, CANCER, CANCER * 1e-200, CANCER * 1e100, DIGITS + 1e9],
    ids=["digits", "cancer", "tiny", "huge", "offset"],
)
def test_epochs_of_batches_reach_the_optimum(X, kind):
    model = trained(LinearAutoencoder(8, **kind), X, 128, 15)
    assert excess(model, X) < 1e-3
    assert_allclose(model.mean_, X.mean(axis=0), rtol=1e-12)


def test_every_backend(library):
    X = CANCER.astype(np.float32)
    model = trained(LinearAutoencoder(3), X, 200, 10, library.array)
    assert library.owns(model.encoder_)
    assert excess(model, X) < 1e-3
    assert_allclose(library.host(model.encoder_), reference(X).components[:3], atol=1e-2)


@KINDS
def test_one_row_at_a_time(kind):
    X = with_spectrum(60, 10, [5, 3, 1]) + 7
    model = trained(LinearAutoencoder(4, **kind), X, 1, 1)
    assert loss_of(model, X) < 1e-20
    assert model.n_iter_ == len(model.loss_curve_) == 60
    assert model.to_pca().rank_ == 3


def test_it_goes_on_from_fit_and_fit_starts_again():
    model = LinearAutoencoder(5).fit(DIGITS)
    first, epochs = model.encoder_, model.n_iter_
    model.partial_fit(DIGITS)
    assert model.n_iter_ == epochs + 1
    assert model.loss_curve_[-1] == pytest.approx(model.loss_curve_[-2], rel=1e-9)
    assert_allclose(model.encoder_, first, atol=1e-5)
    assert_array_equal(model.partial_fit(DIGITS[:9] * 50).fit(DIGITS).encoder_, first)


def test_the_recorded_loss_is_the_batchs_before_its_step():
    first, second = (half - half.mean(axis=0) + 5 for half in np.array_split(DIGITS, 2))
    model = LinearAutoencoder(5, ordered=False).partial_fit(first)
    expected = loss_of(model, second) / len(second)
    assert model.partial_fit(second).loss_curve_[-1] == pytest.approx(expected, rel=1e-10)


def test_weights_count_repeats_and_an_empty_batch_changes_nothing():
    weighted, repeated, weights = LinearAutoencoder(3), LinearAutoencoder(3), np.arange(100) % 3
    for batch in np.split(DIGITS[:400], 4):
        weighted.partial_fit(batch, sample_weight=weights)
        weighted.partial_fit(batch, sample_weight=0 * weights).partial_fit(batch[:0])
        repeated.partial_fit(np.repeat(batch, weights, axis=0))
    assert_allclose(weighted.encoder_, repeated.encoder_, atol=1e-10)
    assert_allclose(weighted.loss_curve_, repeated.loss_curve_)


def test_to_pca_estimates_the_variances():
    pca, expected = trained(LinearAutoencoder(5), DIGITS, 128, 20).to_pca(), reference(DIGITS)
    assert_allclose(pca.explained_variance_, expected.variances[:5], rtol=1e-2)


@pytest.mark.parametrize("X", [DIGITS, CANCER], ids=["digits", "cancer"])
def test_one_pass_over_sorted_rows_forgets_none_of_them(X):
    model, expected = LinearAutoencoder(5), reference(X)
    for batch in np.array_split(X[np.argsort(expected.scores(X, 1)[:, 0])], 50):
        model.partial_fit(batch)
    assert excess(model, X) < 1e-2
    assert_allclose(model.to_pca().explained_variance_, expected.variances[:5], rtol=2e-2)


def test_columns_that_only_vary_in_later_batches_are_learnt():
    early = np.pad(with_spectrum(50, 40, np.ones(40)), [(0, 0), (0, 20)])
    late = np.pad(with_spectrum(50, 20, [9, 7]), [(0, 0), (40, 0)])
    model = LinearAutoencoder(2)
    for batch in [early] * 3 + [late] * 40:
        model.partial_fit(batch)
    assert loss_of(model, late) < 1e-3 * np.sum(late**2)


@KINDS
def test_training_resumes_from_a_file_or_a_pickle(library, kind, tmp_path):
    first, second, third = map(library.array, np.split(DIGITS[:300].astype(np.float32), 3))
    model = LinearAutoencoder(4, **kind).partial_fit(first).partial_fit(second)
    model.save(tmp_path / "model.safetensors")
    copies = [gpupca.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))]
    model.partial_fit(third)
    for copy in copies:
        assert_array_equal(copy.partial_fit(third).transform(DIGITS), model.transform(DIGITS))
        assert (copy.loss_curve_, copy.n_iter_) == (model.loss_curve_, 3)


@pytest.mark.parametrize(
    ("batch", "parameters", "message"),
    [
        (np.full((2, 64), np.nan), {}, "NaN at row 0, column 0"),
        (DIGITS[:5, :10], {}, "has 10 features"),
        (DIGITS[:5] * 1e200, {}, "overflow float64"),
        (DIGITS[:5], {"n_components": 4}, "the weights have 3 codes"),
        (DIGITS[:5], {"n_components": 65}, "invalid for n_features=64"),
    ],
)
def test_a_refused_batch_loses_nothing(batch, parameters, message):
    model = LinearAutoencoder(3).partial_fit(DIGITS[:50])
    before = model.transform(DIGITS)
    with pytest.raises(ValueError, match=message):
        model.set_params(**parameters).partial_fit(batch)
    assert_array_equal(model.transform(DIGITS), before)
    assert len(model.loss_curve_) == 1
