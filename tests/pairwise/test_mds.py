import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import sklearn.manifold
from scipy.spatial.distance import cdist
from sklearn.utils import estimator_html_repr

from gpupca import ClassicalMDS
from tests.support.pairwise import assert_near, centred, embed, points, products_of
from tests.support.reference import reference, with_deviations

pytestmark = pytest.mark.filterwarnings("error")
not_euclidean = pytest.mark.usefixtures("without_the_warning")


@pytest.fixture
def without_the_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The distances are not Euclidean")
        yield


def from_distances(D, k=2):
    return ClassicalMDS(k, metric="precomputed").fit(D)


def assert_measures(mds, D, k):
    B, (_, Z) = centred(products_of(D)), embed(products_of(D), k)
    spectrum, norm = np.linalg.eigvalsh(B), np.linalg.norm
    assert mds.strain_ == pytest.approx(norm(B - Z @ Z.T) / norm(B), rel=1e-5)
    assert mds.stress_ == pytest.approx(norm(D - cdist(Z, Z)) / norm(D), rel=1e-5)
    assert mds.min_eigenvalue_ == pytest.approx(spectrum[0], abs=1e-7 * spectrum[-1])


@not_euclidean
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("metric", ["euclidean", "precomputed", "cosine", "cityblock", "chebyshev"])
def test_every_backend_matches_the_formula(library, metric, dtype):
    X, new = points(70, dtype), points(9, dtype, seed=1)
    D, to_new = (cdist(rows, X, metric.replace("precomputed", "euclidean")) for rows in (X, new))
    if metric == "precomputed":
        X, new = D, to_new = D.astype(dtype), to_new.astype(dtype)
    mds = ClassicalMDS(3, metric=metric)
    values, scores = embed(products_of(D), 3)
    results = [
        (mds.fit_transform(library.array(X)), scores),
        (mds.embedding_, scores),
        (mds.eigenvalues_, values),
        (mds.dissimilarity_matrix_, D),
        (mds.transform(library.array(X)), scores),
        (mds.transform(library.array(new)), embed(products_of(D), 3, products_of(to_new))[1]),
    ]
    for found, expected in results:
        assert library.owns(found)
        assert library.host(found).dtype == dtype
        assert_near(library.host(found), expected)
    assert_near(mds.transform(X), scores)
    assert_measures(mds, D.astype(np.float64), 3)


@not_euclidean
@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_the_iterative_solver_finds_both_ends_of_the_spectrum(metric):
    X = with_deviations(600, np.arange(1, 41) ** -0.5)
    D = cdist(X, X, metric)
    mds, (values, scores) = from_distances(D), embed(products_of(D), 2)
    assert_near(mds.eigenvalues_, values)
    assert_near(mds.embedding_, scores)
    assert_measures(mds, D, 2)


def test_euclidean_distances_give_the_scores_of_pca():
    X = points()
    assert_near(abs(from_distances(cdist(X, X), 3).embedding_), abs(reference(X).scores(X, 3)))


def test_takes_positive_eigenvalues_over_larger_negative_ones():
    X = points(600)
    D = cdist(X, X) ** 6
    spectrum = np.linalg.eigvalsh(centred(products_of(D)))
    assert -spectrum[0] > spectrum[-6]
    with pytest.warns(UserWarning, match="not Euclidean"):
        assert_near(from_distances(D, 6).eigenvalues_, spectrum[:-7:-1])


def test_a_star_is_not_euclidean():
    star = [[0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]]
    with pytest.warns(UserWarning, match=r"not Euclidean.* 12\.5%"):
        mds = from_distances(star, 4)
    assert_near(mds.eigenvalues_, [2, 2, 0, 0])
    assert mds.min_eigenvalue_ == pytest.approx(-0.25)
    assert not mds.embedding_[:, 2:].any()


def test_one_wrong_distance_among_many_is_warned_of():
    X = with_deviations(800, np.arange(1, 101) ** -0.5)
    D = cdist(X, X)
    D[3, 700] = D[700, 3] = 8
    spectrum = np.linalg.eigvalsh(centred(products_of(D)))
    assert -0.04 < spectrum[0] / spectrum[-1] < -0.015
    with pytest.warns(UserWarning, match="not Euclidean"):
        from_distances(D)


@pytest.mark.parametrize("rows", [3, 40, 600])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_zero_columns_past_the_rank(rows, dtype):
    X = points(rows)[:, :2]
    for mds in (from_distances(cdist(X, X).astype(dtype), 5), ClassicalMDS(5).fit(X.astype(dtype))):
        assert mds.embedding_.shape == (rows, 5)
        assert mds.rank_ == 2
        assert not mds.embedding_[:, 2:].any()
        assert mds.eigenvalues_[2:].max() <= ml_dtypes.finfo(dtype).eps * mds.eigenvalues_[0]
        assert mds.min_eigenvalue_ == 0
        assert max(mds.strain_, mds.stress_) < 8 * ml_dtypes.finfo(dtype).eps + 1e-9


@pytest.mark.parametrize("rows", [1, 5, 600])
def test_coincident_points(library, rows):
    for metric, X in [("precomputed", np.zeros((rows, rows))), ("euclidean", np.ones((rows, 3)))]:
        given = library.array(X.astype("float32"))
        mds = ClassicalMDS(metric=metric).fit(given)
        assert not library.host(mds.embedding_).any()
        assert not library.host(mds.transform(given)).any()
        assert (mds.strain_, mds.stress_, mds.min_eigenvalue_) == (0, 0, 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64])
def test_integer_distances_do_not_overflow(dtype):
    line = np.array([0, 1, 5]) * (np.iinfo(dtype).max // 5)
    mds = from_distances(abs(line[:, None] - line).astype(dtype), 1)
    assert_near(mds.embedding_[:, 0], np.array([-2.0, -1, 3]) * line[1])


@pytest.mark.parametrize("size", [1e-200, 1e120])
def test_any_unit(size):
    D = cdist(points(), points())
    mds, plain = from_distances(D * size), from_distances(D)
    assert_near(mds.transform(D * size) / size, plain.embedding_)
    assert (mds.strain_, mds.stress_) == pytest.approx((plain.strain_, plain.stress_))


def test_float32_points_far_from_the_origin():
    X = (points(300) + 1e5).astype(np.float32)
    X[1] = X[0]
    mds, D = ClassicalMDS().fit(X), cdist(X, X)
    assert_near(mds.embedding_, embed(products_of(D), 2)[1])
    np.testing.assert_allclose(mds.dissimilarity_matrix_, D, rtol=1e-6)


def test_points_form_no_square_matrix():
    X = points(3000)
    tracemalloc.start()
    mds = ClassicalMDS().fit(X)
    measures = mds.strain_, mds.stress_, mds.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < min(measures[:2]) < 1
    assert peak < len(X) ** 2


def test_too_many_distances_are_refused_only_when_read(free_memory):
    free_memory(10**6)
    mds = ClassicalMDS().fit(points(1000))
    assert "embedding_" in dir(mds)
    assert "ClassicalMDS" in estimator_html_repr(mds)
    with pytest.raises(ValueError, match="between 1,000 points needs"):
        _ = mds.dissimilarity_matrix_


@not_euclidean
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "metric", ["seuclidean", "mahalanobis", "sqeuclidean", "jaccard", lambda a, b: max(abs(a - b))]
)
def test_other_metrics_match_scikit_learn_and_place_any_subset(metric):
    pytest.importorskip("sklearn", "1.8")  # The reference is new in that release.
    X = points(70) if metric != "jaccard" else np.random.default_rng(0).random((70, 20)) > 0.5
    k = X.shape[1] if metric == "mahalanobis" else 2  # It makes every variance the same.
    mds, theirs = (
        kind(k, metric=metric).fit(X) for kind in (ClassicalMDS, sklearn.manifold.ClassicalMDS)
    )
    assert_near(mds.dissimilarity_matrix_, theirs.dissimilarity_matrix_)
    assert_near(mds.eigenvalues_, theirs.eigenvalues_)
    assert_near(mds.transform(X[:5]), mds.embedding_[:5])


@not_euclidean
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_sparse_points_with_an_empty_row(metric):
    pytest.importorskip("sklearn", "1.8")  # The reference is new in that release.
    X = np.maximum(with_deviations(30, np.ones(50)) - 1, 0)
    X[4] = 0
    mds = ClassicalMDS(metric=metric).fit(scipy.sparse.csr_matrix(X))
    theirs = sklearn.manifold.ClassicalMDS(metric=metric).fit(X)
    assert_near(mds.transform(X), theirs.embedding_)
    assert_measures(mds, theirs.dissimilarity_matrix_, 2)


def test_distances_by_float32_products_are_accepted():
    X = points(300, np.float32) + 3
    squares = np.sum(X * X, axis=1)
    D = np.sqrt(np.maximum(-2 * X @ X.T + squares[:, None] + squares, 0))
    assert (D != D.T).any()
    assert_near(from_distances(D).embedding_, embed(products_of(cdist(X, X)), 2)[1])


def test_later_changes_to_the_input_do_not_reach_the_model():
    D = cdist(points(), points())
    given = D.copy()
    mds = from_distances(given)
    given[:] = 0
    assert_measures(mds, D, 2)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("places", "value", "message"),
    [
        ([(50, 2)], 9, "symmetric.* row 2, column 50 and row 50, column 2"),
        ([(2, 50), (50, 2)], -0.1, "negative distance at row 2, column 50"),
        ([(50, 2)], np.nan, "NaN at row 50, column 2"),
        ([(50, 2)], np.inf, "infinity at row 50, column 2"),
        ([(40, 40)], 1, "diagonal, at row 40, column 40"),
    ],
)
def test_a_bad_matrix_is_refused_and_the_model_kept(library, places, value, message):
    D = cdist(points(), points()).astype(np.float32)
    mds = from_distances(D)
    before = mds.embedding_
    for place in places:
        D[place] = value
    with pytest.raises(ValueError, match=message):
        mds.fit(library.array(D))
    np.testing.assert_array_equal(mds.embedding_, before)


def test_other_refusals():
    D = cdist(points(), points())
    with pytest.raises(ValueError, match="negative distance at row 0, column 1"):
        from_distances(D).transform(-D[:2])
    with pytest.raises(TypeError, match="shortest_path"):
        from_distances(scipy.sparse.csr_array(D))
    with pytest.raises(ValueError, match="overflow float32"):
        from_distances(D.astype(np.float32) * 1e20)
    with pytest.raises(ValueError, match="entries are all equal"):
        ClassicalMDS(metric="correlation").fit([[1, 1], [1, 2], [3, 2]])
    with pytest.raises(ValueError, match="entries are all equal"):
        ClassicalMDS(metric="correlation").fit([[1, 2], [3, 2]]).transform([[1, 1]])
    with pytest.raises(ValueError, match="Columns that never change"):
        ClassicalMDS(metric="seuclidean").fit([[1, 1], [1, 2], [1, 4]])
    with pytest.raises(ValueError, match="squareform"):
        from_distances(D[np.triu_indices(len(D), 1)])
    with pytest.raises(ValueError, match="singular"):
        ClassicalMDS(metric="mahalanobis").fit(points()[:, [0, 1, 1]])
    with pytest.raises(TypeError, match="got batches"):
        ClassicalMDS().fit(iter([D]))


def test_stress_of_points_whose_squared_distances_vanish_is_refused():
    mds = ClassicalMDS(1).fit(np.random.default_rng(0).standard_normal((20, 3)) * 1e-200)
    with pytest.raises(ValueError, match="vanish"):
        _ = mds.stress_


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_cosine_distances_may_be_slightly_negative(dtype):
    rows = (np.random.default_rng(0).normal(size=(200, 768)) + 4).astype(np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    distances = (1 - rows @ rows.T).astype(dtype)
    assert distances.min() < -1e-7
    centring = np.eye(200) - 1 / 200
    values = np.linalg.eigvalsh(-centring @ distances.astype(float) ** 2 @ centring / 2)
    with pytest.warns(UserWarning, match="not Euclidean"):
        found = ClassicalMDS(3, metric="precomputed").fit(distances).eigenvalues_
    np.testing.assert_allclose(found, values[:-4:-1], rtol=1e-5)


def test_sparse_distances_that_carry_a_gradient_are_refused():
    torch = pytest.importorskip("torch")
    D = cdist(points(), points())
    mds = ClassicalMDS(metric="precomputed").fit(D)
    with pytest.raises(TypeError, match="Sparse distances"):
        mds.transform(torch.tensor(D).to_sparse().requires_grad_())


def test_the_fitted_metric_decides_whether_sparse_input_is_distances():
    D = cdist(points(), points())
    mds = ClassicalMDS(metric="precomputed").fit(D).set_params(metric="euclidean")
    with pytest.raises(TypeError, match="Sparse distances"):
        mds.transform(scipy.sparse.csr_array(D))
