"""Tests of scikit-learn's protocol, the package's conventions and `to_pca`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils import estimator_checks as checks

import gpupca
from gpupca import PCA, LinearAutoencoder
from tests.autoencoder.judge import KINDS
from tests.support.reference import reference, with_spectrum

WINE = load_wine().data
ESTIMATORS = [LinearAutoencoder(2), LinearAutoencoder(2, ordered=False)]
EXPECTED = {"check_array_api_same_namespace": "on purpose: any library's array can be transformed"}


@checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=lambda _: EXPECTED)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        checks.check_dataframe_column_names_consistency,
        checks.check_get_feature_names_out_error,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_set_output_transform_pandas,
        checks.check_set_output_transform_polars,
    ],
)
def test_feature_name_checks(check):
    check("LinearAutoencoder", LinearAutoencoder(2))


@KINDS
def test_to_pca_is_the_pca(library, kind):
    X = WINE.astype(np.float32)
    pca, expected = LinearAutoencoder(4, **kind).fit(library.array(X)).to_pca(), reference(X)
    assert type(pca) is PCA
    assert library.owns(pca.components_)
    assert_allclose(library.host(pca.components_), expected.components[:4], atol=1e-5)
    assert_allclose(library.host(pca.explained_variance_), expected.variances[:4], rtol=1e-6)
    shares = expected.variances[:4] / expected.variances.sum()
    assert_allclose(library.host(pca.explained_variance_ratio_), shares, rtol=1e-6)
    assert pca.noise_variance_ == pytest.approx(expected.variances[4:].mean(), rel=1e-6)
    assert_allclose(pca.transform(X), expected.scores(X, 4), atol=1e-3)


@KINDS
@pytest.mark.parametrize("count", [29, 30])
def test_to_pca_keeps_small_variances(kind, count):
    X = load_breast_cancer().data
    pca = LinearAutoencoder(count, **kind).fit(X).to_pca()
    assert_allclose(pca.explained_variance_, reference(X).variances[:count], rtol=1e-6)


@KINDS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_to_pca_counts_no_noise_past_the_rank(kind, dtype):
    X = with_spectrum(100, 12, [4, 2, 1]).astype(dtype)
    assert LinearAutoencoder(6, **kind).fit(X).to_pca().rank_ == 3


def test_to_pca_takes_ddof():
    weights = np.full(len(WINE), 1 / 256)
    model = LinearAutoencoder(2).fit(WINE, sample_weight=weights)
    with pytest.raises(ValueError, match="ddof=0"):
        model.to_pca()
    expected = reference(WINE, ddof=0).variances[:2]
    assert_allclose(model.to_pca(ddof=0).explained_variance_, expected, rtol=1e-9)


def test_a_model_and_its_pca_are_saved_with_their_column_names(tmp_path):
    frame, path = load_wine(as_frame=True).data, tmp_path / "model.safetensors"
    model = LinearAutoencoder(np.int64(3), ordered=False, batch_size=32).fit(frame)
    model.save(path)
    loaded = gpupca.load(path)
    assert loaded.get_params() == model.get_params()
    assert_array_equal(loaded.transform(frame), model.transform(frame))
    loaded.to_pca().save(path)
    pca = gpupca.load(path)
    assert list(pca.feature_names_in_) == list(frame.columns)
    assert_array_equal(pca.score_samples(frame), model.to_pca().score_samples(frame))


@pytest.mark.parametrize("random_state", [None, 3, check_random_state(None)])
def test_results_repeat_and_global_random_state_is_left_alone(random_state):
    before = np.random.get_state()
    model = LinearAutoencoder(3, ordered=False, batch_size=16, random_state=random_state)
    assert_array_equal(model.fit(WINE).decoder_, model.fit(WINE).decoder_)
    np.testing.assert_equal(np.random.get_state(), before)


def test_the_seed_picks_the_mixing():
    first, second = (LinearAutoencoder(3, ordered=False, random_state=s).fit(WINE) for s in (1, 2))
    assert not np.allclose(first.decoder_, second.decoder_, atol=0.01)
    assert_allclose(first.decoder_ @ first.encoder_, second.decoder_ @ second.encoder_, atol=1e-5)


def test_gradients_reach_the_input_and_torchs_generator_is_left_alone():
    torch = pytest.importorskip("torch")
    X, before = torch.tensor(WINE, requires_grad=True), torch.get_rng_state()
    model = LinearAutoencoder(3, ordered=False, batch_size=64)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        model.fit_transform(X).sum().backward()
    assert_allclose(X.grad, model.encoder_.sum(0).expand_as(X), atol=1e-12)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("X", "parameters", "error", "message"),
    [
        (WINE, {"n_components": 14}, ValueError, "Ask for fewer"),
        (WINE, {"n_components": 0.9}, ValueError, "n_components"),
        (WINE, {"n_components": True}, TypeError, "not a count"),
        (WINE, {"learning_rate": 2}, ValueError, "learning_rate"),
        (WINE, {"device": "tpu"}, ValueError, "not known"),
        (WINE * 1e200, {}, ValueError, "overflow float64"),
        (WINE * 1e-310, {}, ValueError, "Scale the data up"),
        (pd.DataFrame({"a": [1, 2, 3], "b": [1, np.inf, 3]}), {}, ValueError, r"column 1 \('b'\)"),
        (iter([WINE]), {}, TypeError, "partial_fit"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(X, parameters, error, message):
    model = LinearAutoencoder(2).fit(WINE[:, :5])
    before = model.encoder_
    with pytest.raises(error, match=message):
        model.set_params(**parameters).fit(X)
    assert_array_equal(model.encoder_, before)


def test_fit_transform_passes_over_padding_that_is_not_finite():
    X, weights = WINE.copy(), np.arange(len(WINE))
    X[0] = np.nan
    model = LinearAutoencoder(2)
    codes = model.fit_transform(X, sample_weight=weights)
    assert not codes[0].any()
    np.testing.assert_allclose(codes[1:], (X[1:] - model.mean_) @ model.encoder_.T, atol=1e-9)


def test_a_failed_fit_transform_leaves_the_model_unfitted():
    X, model = np.float32([[3e38, 3e38], [-3e38, -3e38], [0, 1]]), LinearAutoencoder(1)
    with pytest.raises(ValueError, match="overflow float32"):
        model.fit_transform(X)
    with pytest.raises(NotFittedError):
        model.to_pca()
