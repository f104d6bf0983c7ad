"""`fit` reaches PCA's loss with its default settings, or says that it did not."""

import warnings
from itertools import product

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning

from gpupca import LinearAutoencoder
from gpupca.autoencoder.gradient import Config, Gradient
from gpupca.backends import HOST
from tests.autoencoder.judge import KINDS, excess, loss_of
from tests.support import hard_inputs
from tests.support.reference import reference, with_deviations, with_spectrum

pytestmark = pytest.mark.filterwarnings("error")

WINE, CANCER, DIGITS = load_wine().data, load_breast_cancer().data, load_digits().data
RANK_4 = with_spectrum(200, 20, [9, 5, 2, 1])
CASES = {
    "wine": (WINE, [1, 5, 12, 13]),
    "cancer": (CANCER, [2, 10, 29]),
    "cancer-float32": (CANCER.astype(np.float32), [29]),
    "digits": (DIGITS, [10, 62]),
    "low-rank": (RANK_4, [3, 4, 7]),
    "low-rank-float32": (RANK_4.astype(np.float32), [4, 7]),
    "noise": (np.random.default_rng(1).standard_normal((500, 30)), [1, 10]),
    "tied-variances": (with_spectrum(100, 20, np.ones(20)), [5]),
    "nearly-tied": (with_spectrum(100, 20, 1 + 1e-3 * np.arange(20)), [5, 19]),
    "one-spike": (with_spectrum(320, 300, [1.5, *np.ones(299)]), [1]),
    "ten-orders": (with_spectrum(100, 20, np.logspace(0, -10, 20)), [5, 18]),
    "steep-then-flat": (with_spectrum(100, 20, [1e8, 1e4, *np.linspace(1.2, 1, 18)]), [2, 6]),
    "wide": (np.random.default_rng(2).standard_normal((20, 200)), [5, 19, 20]),
}


@KINDS
@pytest.mark.parametrize("batch_size", [None, 64])
@pytest.mark.parametrize("name", CASES)
def test_defaults_reach_the_optimum(name, batch_size, kind):
    X, counts = CASES[name]
    for count in counts:
        assert excess(LinearAutoencoder(count, batch_size=batch_size, **kind).fit(X), X) < 1e-3


@pytest.mark.parametrize(
    "make",
    [
        hard_inputs.mean_far_above_spread,
        hard_inputs.seconds_since_1970,
        hard_inputs.rare_column,
        hard_inputs.squares_overflow,
        hard_inputs.wide_float64_squares_underflow,
        hard_inputs.brain_float_with_a_mean,
        hard_inputs.sentence_embeddings,
        hard_inputs.massive_first_token,
    ],
)
def test_inputs_that_are_hard_for_pca(make):
    X, count = make()
    X = X.reshape(-1, X.shape[-1])
    assert excess(LinearAutoencoder(min(count, 8)).fit(X), X) < 1e-3


@KINDS
@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-290, 0), (1e-8, 1), (1, 1e10), (1e8, -1e15), (1e150, 0)]
)
def test_any_scale_and_offset(scale, offset, kind):
    X = WINE * scale + offset
    assert excess(LinearAutoencoder(5, **kind).fit(X), X) < 1e-3


@KINDS
@pytest.mark.parametrize("batch_size", [None, 50])
@pytest.mark.parametrize("rows", [20, 178])
def test_every_backend(library, kind, batch_size, rows):
    X = (WINE[:rows] + 1000).astype(np.float32)
    model = LinearAutoencoder(4, batch_size=batch_size, **kind).fit(library.array(X))
    codes = model.transform(library.array(X))
    rebuilt = model.inverse_transform(codes)
    results = [model.encoder_, model.decoder_, model.mean_, codes, rebuilt]
    assert all(map(library.owns, results))
    encoder, decoder, mean, codes, rebuilt = map(library.host, results)
    assert (encoder.shape, decoder.shape, codes.dtype) == ((4, 13), (13, 4), np.float32)
    assert_allclose(codes, (X - mean) @ encoder.T, atol=1e-5 * np.abs(codes).max())
    least = np.sum(reference(X).singular_values[4:] ** 2)
    assert np.sum((X - rebuilt) ** 2) == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("batch_size", [None, 100])
@pytest.mark.parametrize(("X", "count"), [(DIGITS, 12), (CANCER, 30), (RANK_4, 4)])
def test_ordered_weights_are_the_components(X, count, batch_size, tied):
    model = LinearAutoencoder(count, tied=tied, batch_size=batch_size).fit(X)
    components = reference(X).components[:count]
    assert_allclose(model.encoder_, components, atol=1e-4)
    assert_allclose(model.decoder_, components.T, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_plain_weights_are_a_mixing_of_the_components(tied):
    model = LinearAutoencoder(4, tied=tied, ordered=False).fit(DIGITS)
    components = reference(DIGITS).components[:4]
    mixing = components @ model.decoder_
    assert_allclose(model.decoder_, components.T @ mixing, atol=1e-4)
    assert_allclose(model.encoder_, np.linalg.solve(mixing, components), atol=1e-4)
    assert np.abs(mixing).max(axis=0).min() < 0.95
    assert np.allclose(mixing.T @ mixing, np.eye(4), atol=1e-2) == tied
    assert np.array_equal(model.encoder_, model.decoder_.T) == tied


def test_the_step_is_the_gradient_over_the_curvature():
    rng = np.random.default_rng(0)
    X, decoder = with_deviations(50, [3, 2, 1.5, 1, 0.5]), rng.standard_normal((5, 2))
    encoder, frame = np.linalg.pinv(decoder), np.linalg.qr(decoder)[0]

    def loss(decoder):
        return np.sum((X - X @ encoder.T @ decoder.T) ** 2)

    nudges = 1e-4 * np.eye(10).reshape(10, 5, 2)
    slope = np.reshape([(loss(decoder + h) - loss(decoder - h)) / 2e-4 for h in nudges], (5, 2))
    gradient = Gradient(HOST, decoder, frame, X.T @ X @ frame, frame.T @ X.T @ X @ frame)
    unused = {"seed": 0, "batch_size": None, "max_epochs": 1, "tol": 0}
    step = gradient.step(Config(2, tied=False, ordered=False, learning_rate=0.5, **unused))
    assert_allclose(step @ (2 * encoder @ X.T @ X @ encoder.T), -0.5 * slope, rtol=1e-6)


@KINDS
def test_no_eigensolver_is_called(kind, monkeypatch):
    def refuse(*args, **options):
        raise AssertionError("an eigensolver was called")

    with monkeypatch.context() as patch:
        for module in (np.linalg, scipy.linalg):
            for name in ("eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals", "pinv", "lstsq"):
                patch.setattr(module, name, refuse)
        model = LinearAutoencoder(3, **kind).fit(DIGITS).partial_fit(DIGITS)
    assert excess(model, DIGITS) < 1e-3


@KINDS
@pytest.mark.parametrize("X", [DIGITS, CANCER], ids=["digits", "cancer"])
def test_the_loss_curve_falls_from_random_weights_to_the_final_loss(X, kind):
    model = LinearAutoencoder(12, **kind).fit(X)
    curve = np.array(model.loss_curve_)
    assert len(curve) == model.n_iter_ + 1
    assert curve[0] > 2 * curve[-1]
    assert np.all(np.diff(curve) <= 1e-8 * curve[1:])
    assert curve[-1] == pytest.approx(loss_of(model, X) / len(X), rel=1e-8)


@pytest.mark.parametrize("name", ["cancer", "noise", "nearly-tied", "steep-then-flat"])
def test_it_warns_whenever_it_is_short(name):
    X, counts = CASES[name]
    short = []
    for batch_size, epochs in product([None, 64], [1, 2, 3, 5, 8, 13, 30, 100]):
        model = LinearAutoencoder(
            counts[1], ordered=False, batch_size=batch_size, max_iter=epochs, tol=1.0
        )
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            model.fit(X)
        assert model.n_iter_ <= epochs
        if excess(model, X) > 1e-3:
            short.append([warning.category for warning in warned])
    assert short
    assert all(categories == [ConvergenceWarning] for categories in short)


def test_a_small_learning_rate_is_not_taken_for_convergence():
    with pytest.warns(ConvergenceWarning, match="max_iter=50 .* 0.1%"):
        LinearAutoencoder(3, learning_rate=1e-9, max_iter=50).fit(WINE)
    assert excess(LinearAutoencoder(3, learning_rate=0.1).fit(WINE), WINE) < 1e-3


def test_a_loose_tol_does_not_stop_near_a_saddle():
    X = with_spectrum(420, 400, [1.5, *np.ones(399)])
    for seed in range(6):
        assert excess(LinearAutoencoder(1, tol=1.0, random_state=seed).fit(X), X) < 1e-3


@KINDS
def test_mini_batches_do_not_end_on_a_saddle(kind):
    """Batches without the last two rows zero the last column's weights, and so its gradient."""
    common = with_spectrum(400, 6, [5, 4, 1, 1, 1, 1])
    X = scipy.linalg.block_diag(common, [[3.5], [-3.5]])
    assert excess(LinearAutoencoder(2, batch_size=20, **kind).fit(X), X) < 1e-3


def test_an_epoch_of_mini_batches_gains_more_than_one_full_step():
    def first_epoch(batch_size):
        return LinearAutoencoder(10, batch_size=batch_size).fit(DIGITS).loss_curve_[1]

    least = np.sum(reference(DIGITS).singular_values[10:] ** 2) / len(DIGITS)
    assert first_epoch(64) < 1.02 * least < 1.1 * least < first_epoch(None)


@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize("rows", [20, 178])
def test_weights_count_repeats(library, rows, batch_size):
    X, weights = WINE[:rows].astype(np.float32), np.arange(rows) % 4
    expected = reference(np.repeat(X, weights, axis=0))
    X[weights == 0] = np.nan
    model = LinearAutoencoder(3, batch_size=batch_size)
    model.fit(library.array(X.reshape(2, -1, 13)), sample_weight=weights.reshape(2, -1))
    assert_allclose(library.host(model.encoder_), expected.components[:3], atol=1e-4)
    least = np.sum(expected.singular_values[3:] ** 2) / weights.sum()
    assert model.loss_curve_[-1] == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize("shape", [(60, 200), (200, 30)])
@pytest.mark.parametrize("layout", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_sparse_input(layout, shape, batch_size):
    rng = np.random.default_rng(0)
    X, weights = rng.random(shape) * (rng.random(shape) < 0.2), rng.random(shape[0])
    X[:, 0] += 1e6
    model = LinearAutoencoder(3, batch_size=batch_size).fit(layout(X), sample_weight=weights)
    expected = reference(X, weights)
    assert_allclose(model.encoder_, expected.components[:3], atol=1e-3)
    assert_allclose(model.transform(layout(X)), expected.scores(X, 3), atol=1e-3)


@KINDS
def test_constant_rows(kind):
    X = np.full((10, 4), 0.3)
    model = LinearAutoencoder(2, **kind).fit(X)
    assert_array_equal(model.inverse_transform(model.transform(X)), X)
    assert model.loss_curve_[-1] == 0
    assert model.to_pca().rank_ == 0
