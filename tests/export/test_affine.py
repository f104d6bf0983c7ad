import sys

import numpy as np
import pytest
import sklearn.decomposition
from sklearn.exceptions import NotFittedError

from gpupca import PCA, IncrementalPCA, export, load
from tests.export.models import (
    SIZE,
    assert_near,
    expected_rows,
    expected_scores,
    fitted,
    normalised,
    rows,
    unnormalised,
)
from tests.support.reference import reference


@unnormalised
def test_matrix_and_bias_go_there_and_back(options):
    X = rows(np.float64)
    model = fitted(options, X)
    (A, b), (B, c) = export.to_affine(model), export.to_affine(model, inverse=True)
    assert_near(X @ A.T + b, expected_scores(options, X), 1e-12)
    assert_near((X @ A.T + b) @ B.T + c, expected_rows(options, X), 1e-12)


@normalised
@pytest.mark.parametrize("inverse", [False, True])
def test_normalising_is_refused(options, inverse):
    with pytest.raises(ValueError, match="normalize=True"):
        export.to_affine(fitted(options, rows()), inverse=inverse)


def test_any_library_gives_numpy_and_a_large_mean_keeps_its_precision(library):
    X = rows() + np.float32(1e5)
    A, b = export.to_affine(PCA(SIZE).fit(library.array(X)))
    assert type(A) is type(b) is np.ndarray
    assert_near(X @ A.T + b, reference(X).scores(X, SIZE))


def test_streamed_and_loaded_models(tmp_path):
    X = rows()
    IncrementalPCA(SIZE).partial_fit(X[:7]).partial_fit(X[7:]).save(tmp_path / "model")
    A, b = export.to_affine(load(tmp_path / "model"))
    assert_near(X @ A.T + b, reference(X).scores(X, SIZE))


def test_the_arrays_are_copies():
    X = rows(np.float64)
    model = PCA(SIZE).fit(X)
    for array in (*export.to_affine(model), *export.to_affine(model, inverse=True)):
        array[...] = 0
    assert_near(model.transform(X), reference(X).scores(X, SIZE))


def test_what_cannot_be_exported():
    with pytest.raises(NotFittedError):
        export.to_affine(PCA(2))
    with pytest.raises(TypeError, match=r"sklearn.*PCA, which cannot be exported"):
        export.to_affine(sklearn.decomposition.PCA(2).fit(rows()))
    with pytest.raises(ValueError, match="0 components"):
        export.to_affine(PCA(0).fit(rows()))


@pytest.mark.parametrize(
    ("function", "module", "extra"),
    [
        (export.to_torch, "torch", "torch"),
        (export.to_faiss, "faiss", "faiss"),
        (
            export.to_sentence_transformers,
            "sentence_transformers.sentence_transformer.modules",
            "sentence-transformers",
        ),
    ],
)
def test_a_missing_extra_is_named(function, module, extra, monkeypatch):
    model = PCA(2).fit(rows())
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install ".\[{extra}\]"'):
        function(model)
