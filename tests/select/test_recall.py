import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.preprocessing import StandardScaler

from gpupca.cli.commands import SAMPLE
from gpupca.estimators.sample import Sample, Sampler
from gpupca.select import by_recall, recall_curve
from gpupca.select.recall import Reduction
from gpupca.select.search import Search
from tests.support.reference import reference, with_deviations
from tests.support.search import clustered

pytestmark = pytest.mark.filterwarnings("error")

ROWS = (with_deviations(250, np.geomspace(1, 0.1, 24)) + 0.1).astype("f4")


def brute_force(X, ks, center=True, whiten=False, neighbors=10, standardize=False):
    rows = Sample.of(X, None, 0).rows
    if standardize:
        rows = StandardScaler(with_mean=center).fit_transform(rows)
    queries, fitted = np.split(rows, [min(len(X) // 5, 200)])

    def nearest(queries, rows):
        """The queries are the first rows, and none finds itself."""
        distances = cdist(queries, rows, "cosine")
        np.fill_diagonal(distances, np.inf)
        return np.argsort(distances, axis=1)[:, :neighbors]

    if standardize:  # The fit has the deviations of its own rows.
        scale = fitted.std(axis=0)
        true, rows, fitted = nearest(queries, rows), rows / scale, fitted / scale
        queries = queries / scale
    else:
        true = nearest(queries, rows)
    fit, recalls = reference(fitted, center=center), []
    for k in ks:
        divisor = np.sqrt(fit.variances[:k]) if whiten else 1
        found = nearest(fit.scores(queries, k) / divisor, fit.scores(rows, k) / divisor)
        recalls.append((true[:, :, None] == found[:, None, :]).sum() / true.size)
    return np.array(recalls)


@pytest.mark.parametrize("way", [{}, {"center": False}, {"whiten": True}, {"neighbors": 3}])
def test_recall_is_that_of_a_brute_force_search(library, way):
    curve = recall_curve(library.array(ROWS), [2, 7, 24], **way)
    np.testing.assert_array_equal(curve.values, brute_force(ROWS, [2, 7, 24], **way))


@pytest.mark.parametrize("way", [{}, {"center": False}, {"whiten": True}])
def test_the_least_k_for_every_target(way):
    ks = np.arange(2, 25)
    recalls = brute_force(ROWS, ks, **way)
    for target in np.unique(recalls):
        k = by_recall(ROWS, target, **way)
        assert (k, type(k)) == (ks[np.argmax(recalls >= target)], int)


def test_on_real_embeddings_centring_costs_neighbours_and_whitening_more():
    X = np.load(SAMPLE)
    ways = {"center": False}, {}, {"whiten": True}
    uncentred, centred, whitened = (recall_curve(X, [128], **way).values[0] for way in ways)
    assert uncentred > centred + 0.02 > whitened + 0.15
    assert centred == pytest.approx(brute_force(X, [128])[0], abs=0.002)


def test_repeated_rows_tie_and_zero_rows_are_left_out():
    repeated = np.repeat(ROWS, 7, axis=0)
    assert recall_curve(repeated, [24], center=False).values[0] == 1
    padded = np.vstack([ROWS, np.zeros((2000, 24), "f4")])
    low, full = recall_curve(padded, [2, 24], center=False).values
    assert low < 0.4
    assert full == 1


def test_rows_far_from_the_origin_keep_their_angles():
    X = ROWS + np.float32(1000)
    curve = recall_curve(X, [8, 24], center=False)
    np.testing.assert_allclose(curve.values, brute_force(X, [8, 24], center=False), atol=0.005)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: by_recall(ROWS + 1, 0.99), "best measured is 0.*center=False"),
        (lambda: by_recall(ROWS, 90), "fraction such as 0.9"),
        (lambda: by_recall(ROWS, 0), "fraction such as 0.9"),
        (lambda: by_recall(ROWS[:12], 0.9), "12 rows.* too few"),
        (lambda: by_recall(ROWS, 0.9, neighbors=0), "neighbors=0"),
        (lambda: recall_curve(ROWS, [25]), "more than the 24"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_wide_rows_have_the_same_recall_in_any_order_of_k(library):
    X, ks = with_deviations(300, np.geomspace(1, 0.3, 110)) + 0.1, [33, 100, 64, 65, 8, 97, 96]
    curve = recall_curve(library.array(X.astype("f4")), ks)
    np.testing.assert_allclose(curve.values, brute_force(X.astype("f4"), ks), atol=1e-12)


@pytest.mark.parametrize("way", [{}, {"center": False}, {"whiten": True}])
def test_a_standardised_reduction_is_judged_against_standardised_rows(library, way):
    X = ROWS * np.geomspace(1, 1000, 24, dtype="f4")
    curve = recall_curve(library.array(X), [2, 7, 24], standardize=True, **way)
    np.testing.assert_array_equal(curve.values, brute_force(X, [2, 7, 24], standardize=True, **way))
    k = by_recall(X, curve.values[1], standardize=True, **way)
    assert brute_force(X, [k], standardize=True, **way)[0] >= curve.values[1]


@pytest.mark.parametrize("k", [4, 8, 12, 16, 20])
def test_enough_queries_search_all_the_rows_for_a_standard_error_of_a_hundredth(k):
    search = Search(Sampler(clustered(8000, 24), max_rows=5000).sample(), 10)
    recalls = Reduction(search, False, False)._recalls
    mean, lowered = (recalls.of_all([("uncentred", k)], margin)[0] for margin in (0, 1))
    assert 0 < mean - lowered <= 0.01
