import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.pipeline import make_pipeline

from gpupca import PCA, ClassicalMDS, KernelPCA
from gpupca.select import TiedVariancesWarning

pytestmark = pytest.mark.filterwarnings("error")

VIEWS = {
    "points": lambda k, X: ClassicalMDS(k).fit(X),
    "distances": lambda k, X: ClassicalMDS(k, metric="precomputed").fit(
        cdist(X, X).astype(X.dtype)
    ),
    "linear": lambda k, X: KernelPCA(k).fit(X),
    "dense": lambda k, X: KernelPCA(k, kernel="rbf", eigen_solver="dense").fit(X),
    "krylov": lambda k, X: KernelPCA(k, kernel="rbf", eigen_solver="arpack").fit(X),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_circle_has_no_one_best_axis(view, dtype):
    angles = np.linspace(0, 2 * np.pi, 300, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)]).astype(dtype)
    with pytest.warns(TiedVariancesWarning, match="k=1 cuts") as caught:
        VIEWS[view](1, circle)
    assert [warning.filename for warning in caught] == [__file__]
    assert VIEWS[view](2, circle).rank_ == 2
    assert VIEWS[view](1, circle * np.array([1.01, 1], dtype)).rank_ == 1


def test_the_warning_names_the_line_that_called():
    square = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    with pytest.warns(TiedVariancesWarning) as caught:
        make_pipeline(PCA(1)).fit_transform(square)
    assert caught[0].filename == __file__
