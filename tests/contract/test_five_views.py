"""Five views of one subspace, and the circles that it cannot part, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles
from scipy.optimize import minimize
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_iris, make_circles

from gpupca import PCA, ClassicalMDS, KernelPCA, LinearAutoencoder
from tests.support.reference import reference, with_deviations

DATA = {
    "iris": (load_iris().data, 2),
    "far-from-the-origin": (with_deviations(80, [5, 4, 3, 1, 0.8, 0.5]) + 1000, 3),
    "wide": (with_deviations(15, [9, 6, *np.full(38, 0.3)]), 2),
}


@pytest.fixture(params=DATA)
def case(request):
    """Rows that every backend can hold, and a k with a gap after it."""
    X, k = DATA[request.param]
    return X.astype(np.float32), k


def centred(X):
    return X.astype(np.float64) - X.mean(axis=0, dtype=np.float64)


def rival_bases(components, count=20):
    """Orthonormal bases of other subspaces, from near this one to far from it."""
    rng = np.random.default_rng(0)
    for distance in np.geomspace(0.02, 10, count):
        yield np.linalg.qr(components.T + distance * rng.standard_normal(components.T.shape))[0]


def rebuilt(library, model, X):
    return library.host(model.inverse_transform(model.transform(library.array(X))))


def test_variance(library, case):
    X, k = case
    pca, covariance = PCA(k).fit(library.array(X)), np.cov(X.T)
    components, variances = library.host(pca.components_), np.linalg.eigvalsh(covariance)[::-1][:k]
    atol = 1e-5 * variances[0]
    assert_allclose(components @ covariance, variances[:, None] * components, atol=atol)
    scores = library.host(pca.transform(library.array(X)))
    assert_allclose(np.cov(scores.T), np.diag(variances), atol=atol)
    for basis in rival_bases(components):
        assert np.trace(basis.T @ covariance @ basis) < np.trace(np.cov(scores.T))


def test_svd(library, case):
    X, k = case
    pca = PCA(k).fit(library.array(X))
    left, values, right = np.linalg.svd(centred(X), full_matrices=False)
    assert_allclose(np.abs(library.host(pca.components_) @ right[:k].T), np.eye(k), atol=1e-5)
    truncation = left[:, :k] * values[:k] @ right[:k] + (X - centred(X))
    assert_allclose(rebuilt(library, pca, X), truncation, atol=1e-6 * np.abs(X).max())
    dropped = library.host(PCA().fit(library.array(X)).explained_variance_)[k:]
    error = np.sum((X - rebuilt(library, pca, X)) ** 2)
    assert error == pytest.approx((len(X) - 1) * dropped.sum(), rel=1e-4)


def test_distances(library, case):
    X, k = case
    distances, expected = cdist(X, X).astype(np.float32), reference(X).scores(X, k)
    for metric, data in [("precomputed", distances), ("euclidean", X)]:
        mds = ClassicalMDS(k, metric=metric)
        found = library.host(mds.fit_transform(library.array(data)))
        found = found * np.sign(np.sum(found * expected, axis=0))
        assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
        assert mds.min_eigenvalue_ > -1e-6 * np.sum(expected**2)


def test_a_negative_eigenvalue_shows_distances_that_are_not_euclidean(library):
    """No space has three points that are 2 apart, and each 1 from a fourth."""
    distances = np.array([[0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]], np.float32)
    with pytest.warns(UserWarning, match="not Euclidean"):
        mds = ClassicalMDS(2, metric="precomputed").fit(library.array(distances))
    centring = np.eye(4) - 1 / 4
    lowest = np.linalg.eigvalsh(-centring @ distances**2 @ centring / 2)[0]
    assert mds.min_eigenvalue_ == pytest.approx(lowest, rel=1e-5)
    assert lowest < -0.2


def test_classical_mds_minimises_strain_and_not_stress(library, case):
    X, k = case
    mds = ClassicalMDS(k, metric="precomputed")
    found = library.host(mds.fit_transform(library.array(cdist(X, X).astype(np.float32))))

    def strain(points):
        return np.sum((centred(X) @ centred(X).T - points @ points.T) ** 2)

    def stress(points):
        return np.sum((pdist(X) - pdist(points)) ** 2)

    # Projection only shortens distances, so a slightly larger copy matches them better.
    assert stress(1.002 * found) < stress(found)
    rivals = [centred(X) @ basis for basis in rival_bases(reference(X).components[:k])]
    assert strain(found) < min(map(strain, [1.002 * found, 0.998 * found, *rivals]))


def test_affine_fit(library, case):
    X, k = case
    pca = PCA(k).fit(library.array(X))
    components = library.host(pca.components_).astype(np.float64)
    least = library.host(pca.reconstruction_error(library.array(X))).sum()

    def squared_distance(basis, shift=0):
        rows = centred(X) - shift
        return np.sum((rows - rows @ basis @ basis.T) ** 2)

    assert least == pytest.approx(squared_distance(components.T), rel=1e-4)
    assert least < min(map(squared_distance, rival_bases(components)))
    for shift in 0.1 * np.random.default_rng(0).standard_normal((10, X.shape[1])):
        assert least < squared_distance(components.T, shift)


def test_least_squares_gives_another_line(library):
    X = np.array([[2, 3], [3, 4], [4, 5], [5, 6], [6, 5]], np.float32)
    x, y = X.astype(np.float64).T
    pca = PCA(1).fit(library.array(X))
    (run, rise), (mean_x, mean_y) = library.host(pca.components_)[0], library.host(pca.mean_)
    orthogonal = rise / run, mean_y - rise / run * mean_x

    def vertical_distance(line):
        return np.sum((y - np.polyval(line, x)) ** 2)

    nearest = minimize(lambda line: vertical_distance(line) / (1 + line[0] ** 2), [0, 0], tol=1e-9)
    assert_allclose(orthogonal, nearest.x, atol=1e-4)
    least_squares = np.polyfit(x, y, 1)
    assert vertical_distance(least_squares) < vertical_distance(orthogonal)
    assert orthogonal[0] - least_squares[0] > 0.05


@pytest.mark.parametrize("tied", [True, False])
def test_autoencoder(library, case, tied):
    X, k = case
    model = LinearAutoencoder(k, tied=tied, ordered=False).fit(library.array(X))
    expected, decoder = reference(X), library.host(model.decoder_).astype(np.float64)
    assert subspace_angles(decoder, expected.components[:k].T).max() < 1e-4
    error = np.sum((X - rebuilt(library, model, X)) ** 2)
    assert error == pytest.approx(np.sum(expected.singular_values[k:] ** 2), rel=1e-3)

    mixing = expected.components[:k] @ decoder
    assert np.abs(mixing).max(axis=0).min() < 0.999
    assert np.allclose(mixing.T @ mixing, np.eye(k), atol=1e-4) == tied

    pca = model.to_pca()
    assert_allclose(library.host(pca.components_), expected.components[:k], atol=1e-4)
    assert_allclose(library.host(pca.explained_variance_), expected.variances[:k], rtol=1e-5)


def test_concentric_circles(library):
    X, ring = make_circles(400, factor=0.3, noise=0.05, random_state=0)
    X = library.array(X.astype(np.float32))

    def parts_the_rings(scores):
        outer, inner = scores[ring == 0], scores[ring == 1]
        return outer.max() < inner.min() or inner.max() < outer.min()

    plane, angles = library.host(PCA(2).fit_transform(X)), np.radians(np.arange(180))
    assert not any(
        map(parts_the_rings, np.column_stack([np.cos(angles), np.sin(angles)]) @ plane.T)
    )
    kernel_scores = library.host(KernelPCA(2, kernel="rbf", gamma=2).fit_transform(X))
    assert parts_the_rings(kernel_scores[:, 0])
