"""An edit of a fitted attribute acts or raises."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import PCA, IncrementalPCA, KernelPCA, Whitening
from tests.support.reference import reference, with_deviations

X = with_deviations(50, [3, 2, 1]).astype(np.float32)
SCORES = reference(X).scores(X, 2)


@pytest.fixture
def writable(library):
    if library.name == "numpy" or not library.is_mutable:
        pytest.skip("its attributes cannot be written into")
    return library


def test_numpy_attributes_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        PCA(2).fit(X).components_[0] *= -1


@pytest.mark.parametrize("model", [PCA(2), IncrementalPCA(2), Whitening()])
def test_assignment_says_what_to_do(model):
    with pytest.raises(AttributeError, match=r"mean_ cannot be assigned.*to_affine"):
        model.fit(X).mean_ = 0


@pytest.mark.parametrize("then", [lambda pca: pca, lambda pca: pickle.loads(pickle.dumps(pca))])
def test_a_flipped_component_flips_its_scores(writable, then):
    pca = PCA(2).fit(writable.array(X))
    pca.components_[0, :] *= -1
    assert_allclose(then(pca).transform(X), SCORES * [-1, 1], atol=1e-5)
    assert_allclose(writable.host(pca.components_)[0], -reference(X).components[0], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "name"),
    [(PCA(2), "components_"), (IncrementalPCA(2), "mean_"), (KernelPCA(2), "eigenvalues_")],
)
def test_any_other_edit_raises_once_and_changes_nothing(writable, model, name):
    values = getattr(model.fit(writable.array(X)), name)
    values *= 2
    with pytest.raises(ValueError, match=f"{name} was changed in place"):
        model.transform(X)
    assert_allclose(abs(model.transform(X)), abs(SCORES), atol=1e-5)
