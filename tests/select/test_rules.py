import numpy as np
import pytest
from sklearn import decomposition
from sklearn.exceptions import NotFittedError

from gpupca import PCA, IncrementalPCA, Whitening
from gpupca.select import TiedVariancesWarning, by_elbow, by_error, by_gap
from tests.support.reference import with_spectrum

pytestmark = pytest.mark.filterwarnings("error")

VARIANCES = np.array([8.2, 3.1, 1.4, 0.9, 0.4])
ROWS = with_spectrum(50, 5, np.sqrt(49 * VARIANCES)) + 7
ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def test_the_textbook_variances(library):
    assert by_error(library.array(VARIANCES.astype("f4")), 1.5) == 3
    rows = library.array(ROWS.astype("f4"))
    model = PCA().fit(rows)
    cumulative = np.cumsum(library.host(model.explained_variance_ratio_))
    np.testing.assert_allclose(cumulative[:4], [0.586, 0.807, 0.907, 0.971], atol=5e-4)
    assert PCA(0.95).fit(rows).n_components_ == 4
    assert (by_error(model, 1.5), by_gap(model), by_elbow(model)) == (3, 1, 1)


@pytest.mark.parametrize(
    ("budget", "k"), [(0, 5), (0.39, 5), (0.4, 4), (1.29, 4), (1.3, 3), (14, 0), (np.inf, 0)]
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_budget_may_be_met_exactly(budget, k, dtype):
    found = by_error(VARIANCES.astype(dtype), budget)
    assert (found, type(found)) == (k, int)


def test_small_variances_are_not_lost_beside_a_large_one():
    assert by_error([1e20, 3, 2, 1], 3.5) == 2


def test_an_eigensolvers_output_is_taken_as_it_comes():
    assert by_error([-1e-16, 0.4, 0.9, 1.4, 3.1, 8.2], 1.5) == 3


@pytest.mark.parametrize("estimator", [PCA, IncrementalPCA, decomposition.PCA])
def test_what_a_model_dropped_counts_against_the_budget(estimator):
    model = estimator(3).fit(ROWS)
    assert by_error(model, 1.5) == 3
    with pytest.raises(ValueError, match=r"leave out a variance of 1\.3.*Fit more"):
        by_error(model, 1.0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_one_length_in_two_units_needs_one_component(dtype):
    lengths = np.random.default_rng(0).uniform(100, 200, 30)
    model = PCA().fit(np.column_stack([lengths, lengths / 2.54]).astype(dtype))
    assert (by_error(model, 0), by_gap(model), by_elbow(model)) == (1, 1, 1)


def test_gaps_and_elbows():
    assert by_gap([10, 9, 8, 1, 0.5]) == 3
    assert by_gap([100, 40, 20, 0.1, 0.09]) == 1
    assert by_gap([100, 40, 20, 0.1, 0.09], relative=True) == 3
    assert by_gap([9, 1, 0, 0], relative=True) == 2
    assert by_elbow([9, 7, 4, 0.3, 0.2, 0.2, 0.1]) == 3
    assert by_elbow(1e-30 * np.array([9, 7, 4, 0.3, 0.2, 0.2, 0.1])) == 3
    assert by_gap([2]) == by_elbow([2]) == by_elbow([2, 1]) == 1


def test_a_kernel_model_has_a_gap_but_no_known_error():
    model = decomposition.KernelPCA(4).fit(ROWS)
    assert by_gap(model) == 1
    with pytest.raises(ValueError, match="does not know how much it dropped"):
        by_error(model, 1)


@pytest.mark.parametrize("rule", [by_gap, by_elbow, lambda model: by_error(model, 0.6)])
def test_a_cut_through_a_circle_warns_at_the_caller(rule, library):
    model = PCA().fit(library.array(CIRCLE.astype("f4")))
    with pytest.warns(TiedVariancesWarning, match="subspace is not unique") as caught:
        assert rule(model) == 1
    assert caught[0].filename == __file__


def test_ties_on_one_side_of_the_cut_are_silent():
    assert by_error(PCA().fit(CIRCLE), 0.1) == 2
    assert by_gap([5, 5, 1, 1]) == 2
    assert by_error([1, 0.999, 0.1], 1.1) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: by_gap(ROWS), ValueError, "pass a fitted model"),
        (lambda: by_gap([]), ValueError, "shape"),
        (lambda: by_gap([2, np.nan]), ValueError, "Variance 1 .* nan"),
        (lambda: by_gap([2, -1]), ValueError, "Variance 1 .* -1"),
        (lambda: by_gap(["a"]), TypeError, "real numbers"),
        (lambda: by_gap(PCA()), NotFittedError, "not fitted"),
        (lambda: by_elbow(PCA(2).fit(ROWS)), ValueError, "Fit more"),
        (lambda: by_error([1], -1), ValueError, "budget=-1"),
        (lambda: by_error([1], np.nan), ValueError, "budget=nan"),
        (lambda: by_error([1], "1"), TypeError, "not a number"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_whitening_has_variances_too():
    assert by_error(Whitening().fit(ROWS), 1.5) == 3
