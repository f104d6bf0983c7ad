"""Fitted models with every mix of options, and what they should compute."""

from itertools import product

import numpy as np
import pytest

from gpupca import PCA
from tests.support.reference import reference, with_deviations

WIDTH, SIZE = 12, 4
FLAGS = ("whiten", "standardize", "normalize", "center")
OPTIONS = [dict(zip(FLAGS, values, strict=True)) for values in product([False, True], repeat=4)]


def each(options):
    names = ["+".join(flag for flag in FLAGS if option[flag]) or "plain" for option in options]
    return pytest.mark.parametrize("options", options, ids=names)


every_option = each(OPTIONS)
unnormalised = each([options for options in OPTIONS if not options["normalize"]])
normalised = each([options for options in OPTIONS if options["normalize"]])


def rows(dtype=np.float32, count=200):
    X = with_deviations(count, np.geomspace(4, 0.2, WIDTH)) * np.linspace(0.5, 3, WIDTH) + 2
    return X.astype(dtype)


def fitted(options, X):
    return PCA(SIZE, **options).fit(X)


def expected_scores(options, X, size=SIZE):
    truth = reference(X, center=options["center"], standardize=options["standardize"])
    scores = truth.scores(X, size)
    if options["whiten"]:
        scores /= np.sqrt(truth.variances[:size])
    if options["normalize"]:
        scores /= np.linalg.norm(scores, axis=1, keepdims=True)
    return scores


def expected_rows(options, X):
    """Return X rebuilt from its first components."""
    truth = reference(X, center=options["center"], standardize=options["standardize"])
    return truth.scores(X, SIZE) @ truth.components[:SIZE] * truth.scale + truth.mean


def assert_near(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
