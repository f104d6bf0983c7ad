import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from gpupca import PCA, Compressor, compare
from gpupca.select import effective_rank
from tests.support.search import decaying

X, Y = decaying(60, 10, 0, np.float64), decaying(60, 10, 1, np.float64)


@pytest.mark.parametrize("sizes", [(3, 3), (2, 5), (7, 6)])
def test_angles_and_overlap(sizes):
    a, b = PCA(sizes[0]).fit(X), PCA(sizes[1]).fit(Y)
    found = compare(a, b.rotate("random"))
    expected = scipy.linalg.subspace_angles(a.components_.T, b.components_.T)[::-1]
    assert np.allclose(found.angles, expected, atol=1e-7)
    kept = a.transform(X) @ a.components_
    assert found.overlap == pytest.approx((kept @ b.components_.T).var(0).sum() / kept.var(0).sum())


def test_a_tiny_angle_is_resolved():
    line = np.array([[0.0, 0], [1, 0]])
    found = compare(PCA(1).fit(line), PCA(1).fit(line @ [[1, 1e-10], [0, 1]]))
    assert found.angles == pytest.approx([1e-10], rel=1e-4, abs=0)


def test_noise_components_and_units_change_nothing():
    flat = X[:, :3] @ Y[:3] * np.logspace(0, 2, 10)
    found = compare(PCA(6).fit(flat), PCA(5, standardize=True).fit(flat))
    assert np.allclose(found.angles, [0, 0, 0], atol=1e-9)
    assert found.overlap == pytest.approx(1)


def test_a_compressor_is_compared_by_its_pca():
    found = compare(Compressor(3, dtype="int8", metric="euclidean").fit(X), PCA(3).fit(X))
    assert np.allclose(found.angles, 0, atol=1e-9)


def test_what_cannot_be_compared():
    with pytest.raises(ValueError, match="9 features"):
        compare(PCA(2).fit(X), PCA(2).fit(X[:, 1:]))
    with pytest.raises(TypeError, match="no principal subspace"):
        compare(PCA(2).fit(X), X)
    with pytest.raises(ValueError, match="no component with any variance"):
        compare(PCA(2).fit(X), PCA(2).fit(np.ones((5, 10))))


def test_effective_rank_is_the_exponential_of_the_entropy():
    variances = np.linalg.eigvalsh(np.cov(X.T))
    expected = np.exp(scipy.stats.entropy(variances))
    for source in variances, PCA().fit(X), PCA().fit(X).rotate("random"):
        assert effective_rank(source) == pytest.approx(expected)
    assert effective_rank([0.0, 0.0]) == 0
    with pytest.raises(ValueError, match=r"every variance.*n_components=None"):
        effective_rank(PCA(3).fit(X))
