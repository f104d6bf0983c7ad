"""Fitted attributes, whose edits act or raise, and the containers of results."""

import pickle
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpupca import (
    PCA,
    ClassicalMDS,
    Compressor,
    IncrementalPCA,
    KernelPCA,
    LinearAutoencoder,
    Whitening,
)
from gpupca.backends import backend_of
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


def test_an_attribute_is_watched_while_it_is_held(writable):
    pca = PCA(2).fit(writable.array(X))
    components, mean = pca.components_, pca.mean_
    for signs in [-1, 1], [1, 1]:
        pca.transform(X)
        assert pca.components_ is components
        components[0, :] *= -1
        assert_allclose(pca.transform(X), SCORES * signs, atol=1e-5)
    mean += 1
    with pytest.raises(ValueError, match="mean_ was changed in place"):
        pca.transform(X)


def test_a_view_of_a_tensor_is_watched():
    torch = pytest.importorskip("torch")
    pca = PCA(2).fit(torch.from_numpy(X))
    with torch.inference_mode():
        held = pca.mean_
    assert not held.is_inference()
    second = pca.components_[1]
    pca.transform(X)
    second.data.neg_()
    assert_allclose(pca.transform(X), SCORES * [1, -1], atol=1e-5)


def test_an_attribute_that_nobody_holds_is_released(writable):
    pca = PCA(2).fit(writable.array(X))
    reference = weakref.ref(pca.components_)
    pca.transform(X)
    assert reference() is None


def test_an_attribute_of_an_earlier_fit_is_the_callers_own(writable):
    model = IncrementalPCA(2).fit(writable.array(X[:20]))
    earlier = model.components_
    model.partial_fit(writable.array(X[20:]))
    earlier *= 2
    assert_allclose(model.transform(X), SCORES, atol=1e-5)
    model.components_[0, :] *= 2
    with pytest.raises(ValueError, match="changed in place"):
        model.partial_fit(X)


def test_attributes_are_copied_and_compared_on_their_own_device(monkeypatch):
    """CuPy raises unless an array's device is current, which only the backend's scope ensures."""
    strict = pytest.importorskip("array_api_strict")
    rows = strict.asarray(X, device=strict.Device("device1"))
    pca, backend, scopes, calls = PCA(2).fit(rows), backend_of(rows), [], []
    asarray, not_equal = strict.asarray, type(rows).__ne__

    @contextmanager
    def scope():
        scopes.append(None)
        yield
        scopes.pop()

    def copying(array, **options):
        if isinstance(array, type(rows)):
            calls.append(("copy", bool(scopes)))
        return asarray(array, **options)

    def comparing(first, second):
        calls.append(("compare", bool(scopes)))
        return not_equal(first, second)

    monkeypatch.setattr(backend, "scope", scope)
    monkeypatch.setattr(strict, "asarray", copying)
    monkeypatch.setattr(type(rows), "__ne__", comparing)
    assert pca.components_.shape == (2, 3)
    pca.transform(X)
    assert set(calls) == {("copy", True), ("compare", True)}


@pytest.mark.parametrize(
    "kind", [PCA, IncrementalPCA, Whitening, KernelPCA, ClassicalMDS, LinearAutoencoder, Compressor]
)
def test_set_output_gives_a_frame_for_any_device(library, kind):
    model, rows = Whitening() if kind is Whitening else kind(2), library.array(X)
    expected = library.host(model.fit_transform(rows))
    model.set_output(transform="pandas")
    for frame in model.fit_transform(rows), model.transform(rows):
        assert list(frame.columns) == list(model.get_feature_names_out())
        assert_allclose(frame.to_numpy(), expected, atol=1e-4)


def test_set_output_gives_a_frame_for_a_tensor_that_requires_grad():
    rows = pytest.importorskip("torch").tensor(X, requires_grad=True)
    frame = PCA(2).set_output(transform="pandas").fit_transform(rows)
    assert_allclose(frame.to_numpy(), SCORES, atol=1e-5)
