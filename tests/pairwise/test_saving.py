import pickle

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone

import gpupca
from gpupca import ClassicalMDS, KernelPCA, Whitening
from tests.support.pairwise import assert_near, points, rbf

pytestmark = pytest.mark.filterwarnings("ignore:The distances are not Euclidean")
X = points(30, np.float32)
CASES = [
    (ClassicalMDS(), X),
    (ClassicalMDS(metric="minkowski", metric_params={"p": 3}), X),
    (ClassicalMDS(metric="seuclidean"), X),
    (ClassicalMDS(metric="precomputed"), cdist(X, X, "cityblock").astype(np.float32)),
    (KernelPCA(), X),
    (KernelPCA(3, kernel="rbf", fit_inverse_transform=True), X),
    (KernelPCA(3, kernel="precomputed"), rbf(X, X, 0.1).astype(np.float32)),
    (Whitening("pca", standardize=True, shrinkage=0.1), X),
]


def reloaded(model, folder):
    model.save(folder / "model.safetensors")
    return gpupca.load(folder / "model.safetensors")


@pytest.mark.parametrize(("model", "given"), CASES, ids=[repr(model) for model, _ in CASES])
def test_a_saved_or_pickled_model_is_the_same(library, model, given, tmp_path):
    model = clone(model).fit(library.array(given))
    loaded, unpickled = reloaded(model, tmp_path), pickle.loads(pickle.dumps(model))
    assert loaded.get_params() == model.get_params()
    names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    names = [name for name in names if hasattr(model, name) and name not in ("model_", "schema_")]
    if isinstance(model, ClassicalMDS):
        names += ["dissimilarity_matrix_", "min_eigenvalue_", "strain_", "stress_"]
    for name in names:
        value, again = getattr(model, name), getattr(loaded, name)
        if isinstance(value, int | float):
            assert again == pytest.approx(value)
        else:
            assert isinstance(again, np.ndarray)
            assert_near(again, library.host(value))
            assert_near(library.host(getattr(unpickled, name)), library.host(value))
    scores = model.transform(given)
    for copy in (loaded, unpickled):
        np.testing.assert_array_equal(copy.transform(given), scores)
        if hasattr(model, "inverse_transform"):
            assert_near(copy.inverse_transform(scores), model.inverse_transform(scores))


@pytest.mark.parametrize(
    "given",
    [
        scipy.sparse.csr_matrix(np.maximum(X, 0)),
        X.astype(ml_dtypes.bfloat16),
        X.astype(np.int8),
        X > 0,
        np.asfortranarray(X.astype(">f8")),
        np.ones((5, 4)),
    ],
    ids=["sparse", "bfloat16", "int8", "bool", "big-endian", "no components"],
)
def test_any_fitted_rows_can_be_saved(given, tmp_path):
    model = KernelPCA(kernel="rbf").fit(given)
    np.testing.assert_array_equal(reloaded(model, tmp_path).transform(X), model.transform(X))


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (KernelPCA(2, kernel="rbf"), {"kernel": "poly", "gamma": 3}),
        (ClassicalMDS(), {"metric": "cosine"}),
        (Whitening(), {"method": "pca", "shrinkage": 0.5}),
    ],
)
def test_new_parameters_wait_for_the_next_fit(model, change, tmp_path):
    scores = model.fit(X).transform(X)
    np.testing.assert_array_equal(
        reloaded(model.set_params(**change), tmp_path).transform(X), scores
    )


def test_a_callable_is_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match=r"kernel=.*cannot be saved"):
        reloaded(KernelPCA(2, kernel=np.dot).fit(X), tmp_path)
