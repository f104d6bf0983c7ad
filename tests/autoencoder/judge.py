"""The comparison of an autoencoder's loss with the least possible, which a float64 SVD gives."""

import numpy as np
import pytest

from tests.support.reference import reference

KINDS = pytest.mark.parametrize(
    "kind",
    [{}, {"tied": True}, {"ordered": False}, {"tied": True, "ordered": False}],
    ids=["ordered", "ordered-tied", "plain", "plain-tied"],
)


def loss_of(model, X):
    """Return the summed squared error in float64, whatever dtype the model was trained on."""
    X = np.asarray(X).astype(np.float64)
    return np.sum((X - model.inverse_transform(model.transform(X))) ** 2)


def excess(model, X):
    """Return the share by which the loss exceeds the least, allowing for float64's rounding."""
    X = np.asarray(X).astype(np.float64)
    values = reference(X).singular_values
    centred = (X - reference(X).mean) / values[0]
    encoder, decoder = model.affine_map().linear, model.affine_map(inverse=True).linear
    loss = np.sum((centred - centred @ encoder.T @ decoder.T) ** 2)
    least = np.sum((values[model.n_components :] / values[0]) ** 2)
    return (loss - least) / (least + 1e-21)
