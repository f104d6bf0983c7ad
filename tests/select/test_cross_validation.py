import numpy as np
import pytest
from scipy.stats import multivariate_normal

from gpupca.estimators.sample import Sample
from gpupca.select import by_cross_validation, cross_validation_curve
from tests.support.reference import reference

pytestmark = pytest.mark.filterwarnings("error")


def planted(rows, width, rank, noise, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((rows, rank)) @ rng.standard_normal((rank, width))
    return signal + noise * rng.standard_normal((rows, width)) + 5


def test_every_backend_finds_the_planted_rank(library):
    k = by_cross_validation(library.array(planted(200, 20, 5, 0.5).astype("f4")))
    assert (k, type(k)) == (5, int)


@pytest.mark.parametrize(
    ("rows", "width", "rank", "noise"),
    [
        (300, 50, 10, 1),
        (2000, 8, 2, 0.5),
        (60, 300, 4, 1),
        (200, 3, 2, 0.05),
        (200, 30, 0, 1),
        (200, 30, 0, 0),
        (200, 50, 5, 0),
        (200, 10, 8, 0),
        (30, 100, 3, 0),
    ],
)
def test_tall_wide_noisy_and_exact(rows, width, rank, noise):
    for seed, dtype in enumerate(["f4", "f8"] * 2):
        assert by_cross_validation(planted(rows, width, rank, noise, seed).astype(dtype)) == rank


def test_components_along_the_axes():
    X = np.random.default_rng(0).standard_normal((1000, 20))
    X[:, :3] *= 10
    assert by_cross_validation(X) == 3


def test_constant_and_dependent_columns_are_not_taken_for_the_noise():
    X = planted(500, 20, 4, 0.5)
    assert by_cross_validation(np.column_stack([X, np.ones(500)])) == 4
    assert by_cross_validation(X - X.mean(axis=1, keepdims=True)) == 4


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_units_do_not_matter(scale):
    assert by_cross_validation(planted(200, 20, 5, 0.5) * scale) == 5


def test_an_uncentred_mean_is_one_more_component():
    assert by_cross_validation(planted(300, 20, 3, 0.5), center=False) == 4


@pytest.mark.parametrize("standardize", [False, True])
def test_the_curve_is_the_held_out_gaussian_likelihood(standardize):
    X = planted(60, 6, 2, 0.5)
    rows, expected = Sample.of(X, None, 0).rows, np.zeros(6)
    for fold in range(3):
        fit = reference(np.delete(rows, np.s_[fold::3], axis=0), standardize=standardize)
        axes = fit.components * fit.scale
        for k in range(6):
            variances = np.where(np.arange(6) < k, fit.variances, fit.variances[k:].mean())
            gaussian = multivariate_normal(fit.mean, axes.T * variances @ axes)
            expected[k] += gaussian.logpdf(rows[fold::3]).sum() / 60
    curve = cross_validation_curve(X, folds=3, standardize=standardize)
    np.testing.assert_array_equal(curve.ks, range(6))
    np.testing.assert_allclose(curve.values, expected, rtol=1e-9)


def test_refusals():
    with pytest.raises(ValueError, match="needs 5 rows"):
        by_cross_validation(np.eye(4))
    with pytest.raises(ValueError, match="folds=1"):
        by_cross_validation(np.eye(9), folds=1)


@pytest.mark.parametrize("noise", [0, 0.5])
def test_constant_columns_change_nothing_however_many(noise):
    padded = np.column_stack([planted(300, 20, 4, noise), np.zeros((300, 44))])
    assert by_cross_validation(padded) == 4
