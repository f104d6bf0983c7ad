"""Bad input gets its cause, place and remedy, and changes nothing."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError

from gpupca import PCA, IncrementalPCA, Whitening
from gpupca.backends import Backend

X = np.random.default_rng(0).standard_normal((12, 4))
FRAME = pd.DataFrame(X, columns=list("abcd"))


def spoilt(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize("route", ["auto", "krylov", "qr"])
@pytest.mark.parametrize("shape", [(30, 5), (7000, 20), (30, 4000)])
@pytest.mark.parametrize(("value", "kind"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_values_are_located(library, shape, value, kind, route):
    clean = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    bad = library.array(spoilt(clean, (shape[0] - 2, 3), value))
    message = f"{kind} at row {shape[0] - 2}, column 3"
    with pytest.raises(ValueError, match=message):
        PCA(2, svd_solver=route).fit(bad)
    pca = PCA(2, normalize=route == "qr").fit(clean)
    for method in [pca.transform, pca.score_samples, pca.hotelling_t2]:
        with pytest.raises(ValueError, match=message):
            method(bad)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (spoilt(X.reshape(3, 4, 4), (2, 1, 3), np.nan), {}, r"NaN at row \(2, 1\), column 3"),
        (scipy.sparse.csc_array(spoilt(X, (5, 1), np.inf)), {}, "infinity at row 5, column 1"),
        (FRAME.astype("Float64").mask(X[2, 1] == FRAME), {}, r"NaN at row 2, column 1 \('b'\)"),
        (np.ma.masked_equal(X, X[4, 2]), {}, "masked entry at row 4, column 2"),
        (X + 1j, {}, "Complex data"),
        (X.astype(str), {}, "text .* at row 0, column 0"),
        (FRAME.assign(name="iris"), {}, r"text .* column 4 \('name'\).*'iris'"),
        (FRAME.assign(day=pd.Timestamp("2020")), {}, r"column 4 \('day'\)"),
        ("rows.npy", {}, "gpupca.read"),
        ([[1, 2], [3]], {}, "differ in length"),
        (X[0], {}, "Reshape your data"),
        (X[:1], {}, "1 sample.*ddof=0"),
        (X[:0], {}, "0 sample"),
        (X[:, :1], {}, "n_components=2 must be between"),
        (X, {"sample_weight": spoilt(np.ones(12), 7, -1)}, "-1.0 at row 7. Negative"),
        (X, {"sample_weight": spoilt(np.ones(12), 7, np.nan)}, "nan at row 7"),
        (X, {"sample_weight": np.ones(11)}, r"shape \(12,\)"),
        (X, {"sample_weight": np.full(12, 1 / 12)}, "total weight of 1.*ddof=0"),
        (X.reshape(3, 4, 4), {"y": np.ones((3, 4), bool)}, "sample_weight=mask"),
        ((X * 1e30).astype(np.float32), {}, "overflow float32.*convert it to float64"),
        (X * 1e200, {}, "overflow float64"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(data, arguments, message):
    pca = PCA(2).fit(FRAME)
    before = pca.transform(FRAME)
    with pytest.raises((ValueError, TypeError), match=message):
        pca.fit(data, **arguments)
    assert_array_equal(pca.transform(FRAME), before)
    assert list(pca.feature_names_in_) == list("abcd")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_components": True}, "not a count"),
        ({"n_components": 1.0}, "n_components"),
        ({"device": "gpu"}, "not known"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PCA(**parameters).fit(X)


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (X, X[:, :3], "has 3 features, but PCA is expecting 4"),
        (X, np.ones((2, 4, 5)), "has 5 features"),
        (FRAME, FRAME[list("bacd")], "same order"),
        (pd.DataFrame(X), pd.DataFrame(X)[[1, 0, 2, 3]], "same order"),
    ],
)
def test_other_columns_are_refused(fitted, given, message):
    with pytest.raises(ValueError, match=message):
        PCA(2).fit(fitted).transform(given)


def test_scores_that_overflow_are_refused(library):
    pca = PCA(2, whiten=True).fit(X * 1e-6)
    with pytest.raises(ValueError, match="overflow float32"):
        pca.transform(library.array((X * 1e36).astype(np.float32)))


def test_misused_methods():
    with pytest.raises(NotFittedError):
        PCA().transform(X)
    pca = PCA(2).fit(X)
    with pytest.raises(ValueError, match="expecting 2 features"):
        pca.inverse_transform(X)
    with pytest.raises(ValueError, match="out of range"):
        pca.remove(X, [2])
    with pytest.raises(TypeError, match="not indices"):
        pca.remove(X, [True, False])
    with pytest.raises(ValueError, match="fit again"):
        pca.truncate(3)


def test_a_fit_too_large_for_memory_is_refused_before_it_starts():
    endless = np.broadcast_to(np.float32(1), (3_000_000, 2_000_000))
    with pytest.raises(ValueError, match=r"needs [\d,.]+ GB .* Ask for fewer"):
        PCA().fit(endless)


def test_little_memory_takes_the_krylov_solver(monkeypatch):
    monkeypatch.setattr(Backend, "free_memory", lambda _: 2**26)
    data = np.random.default_rng(0).standard_normal((1300, 1200)) / np.arange(1, 1201)
    assert PCA(3, svd_solver="covariance_eigh").fit(data).solver_ == "krylov"


@pytest.mark.parametrize("total", [1, 1 + 1e-9, 1.5])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_weights_that_leave_less_than_one_row_name_ddof_0(total, dtype):
    rows = np.random.default_rng(0).standard_normal((1000, 4))
    weights = np.full(1000, total / 1000, dtype)
    for fit in (PCA().fit, Whitening().fit, IncrementalPCA().fit):
        with pytest.raises(ValueError, match="ddof=0"):
            fit(rows, sample_weight=weights)
    variances = PCA().fit(rows, sample_weight=2 * weights / total).explained_variance_
    assert variances.sum() == pytest.approx(2 * rows.var(axis=0).sum(), 1e-5)
