"""Tests of every export of Whitening and LinearAutoencoder."""

import numpy as np
import pytest

from gpupca import ClassicalMDS, KernelPCA, LinearAutoencoder, Whitening, export
from tests.export.models import SIZE, assert_near, rows
from tests.support.reference import reference

X = rows()
TRUTH = reference(X)


@pytest.fixture(scope="module", params=["whitening", "autoencoder"])
def case(request):
    """Return a model, the scores that it should give, and the rows that they rebuild."""
    if request.param == "whitening":
        white = TRUTH.scores(X, X.shape[1]) / np.sqrt(TRUTH.variances) @ TRUTH.components
        return Whitening().fit(X), white, X
    model = LinearAutoencoder(SIZE, ordered=False).fit(X)
    codes = (X - TRUTH.mean) @ model.encoder_.T
    return model, codes, codes @ model.decoder_.T + TRUTH.mean


def test_affine(case):
    model, scores, rebuilt = case
    (A, b), (B, c) = export.to_affine(model), export.to_affine(model, inverse=True)
    assert_near(X @ A.T + b, scores)
    assert_near(scores @ B.T + c, rebuilt)


def test_torch(case):
    torch, (model, scores, rebuilt) = pytest.importorskip("torch"), case
    encoder, decoder = export.to_torch(model), export.to_torch(model, inverse=True)
    codes = encoder(torch.from_numpy(X))
    assert_near(codes.detach(), scores)
    assert_near(decoder(codes).detach(), rebuilt)
    decoder(codes).square().sum().backward()
    assert all(weight.grad.any() for layer in (encoder, decoder) for weight in layer.parameters())


def test_faiss(case):
    pytest.importorskip("faiss")
    assert_near(export.to_faiss(case[0]).apply(X), case[1])


def test_sentence_transformers(case):
    pytest.importorskip("sentence_transformers")
    features = {"sentence_embedding": pytest.importorskip("torch").from_numpy(X)}
    dense = export.to_sentence_transformers(case[0])
    assert_near(dense(features)["sentence_embedding"].detach(), case[1])


def test_sklearn(case):
    model, scores, rebuilt = case
    transformer = export.to_sklearn(model)
    assert_near(transformer.transform(X), scores)
    assert_near(transformer.inverse_transform(scores), rebuilt)
    np.testing.assert_array_equal(X, rows())


@pytest.mark.parametrize("estimator", [KernelPCA, ClassicalMDS])
def test_a_map_that_is_not_linear_is_refused(estimator):
    with pytest.raises(TypeError, match=f"{estimator.__name__}, which cannot be exported"):
        export.to_sklearn(estimator(2).fit(X))
