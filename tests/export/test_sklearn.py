import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.decomposition
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from gpupca import PCA, export
from tests.export.models import (
    OPTIONS,
    SIZE,
    WIDTH,
    assert_near,
    every_option,
    expected_rows,
    expected_scores,
    fitted,
    rows,
    unnormalised,
)

SERVE = """
import pickle, sys
sys.modules["gpupca"] = None
transformers, X = pickle.load(sys.stdin.buffer)
pickle.dump([transformer.transform(X) for transformer in transformers], sys.stdout.buffer)
"""


@every_option
@pytest.mark.parametrize(
    ("dtype", "size", "tolerance"),
    [(np.float32, 1, 1e-5), (np.float32, 1e-12, 1e-5), (np.float64, 1, 1e-12)],
)
def test_the_transformer_computes_the_scores(options, dtype, size, tolerance):
    X = rows(dtype) * dtype(size)
    transformer = export.to_sklearn(fitted(options, X))
    for data in (X, scipy.sparse.csr_array(X)):
        scores = transformer.transform(data)
        assert scores.dtype == dtype
        assert_near(scores, expected_scores(options, X), tolerance)


@unnormalised
def test_it_inverts(options):
    X = rows(np.float64)
    transformer = export.to_sklearn(fitted(options, X))
    rebuilt = transformer.inverse_transform(transformer.transform(X))
    assert_near(rebuilt, expected_rows(options, X), 1e-12)


def test_a_plain_model_is_scikit_learns_own_pca():
    X = rows(np.float64)
    ours = export.to_sklearn(PCA(SIZE).fit(X)).estimator
    theirs = sklearn.decomposition.PCA(SIZE, svd_solver="full").fit(X)
    assert type(ours) is type(theirs)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        assert_near(getattr(ours, name), getattr(theirs, name), 1e-12)
    assert_near(ours.score(X), theirs.score(X), 1e-12)


def test_it_unpickles_without_gpupca():
    X = rows()
    sent = pickle.dumps(([export.to_sklearn(fitted(options, X)) for options in OPTIONS], X))
    served = subprocess.run(
        [sys.executable, "-c", SERVE], input=sent, capture_output=True, check=True
    )
    for options, scores in zip(OPTIONS, pickle.loads(served.stdout), strict=True):
        assert_near(scores, expected_scores(options, X))


@every_option
def test_a_cloned_pipeline_keeps_the_map_and_the_column_names(options):
    X = rows()
    frame = pd.DataFrame(X, columns=[f"x{index}" for index in range(WIDTH)])
    pipeline = make_pipeline(export.to_sklearn(fitted(options, frame)), LinearRegression())
    transformer = clone(pipeline).fit(frame[:20], X[:20, 0])[0]
    assert_near(transformer.transform(frame), expected_scores(options, X))
    assert list(transformer.get_feature_names_out()) == [f"pca{index}" for index in range(SIZE)]
    with pytest.raises(ValueError, match="same order"):
        transformer.transform(frame.iloc[:, ::-1])


def test_noise_whitens_to_zero():
    X = rows()[:, :2] @ rows()[:2]
    scores = export.to_sklearn(PCA(SIZE, whiten=True).fit(X)).transform(X)
    assert_near(scores.var(axis=0, ddof=1), [1, 1, 0, 0], 1e-4)
    assert not scores[:, 2:].any()


@every_option
def test_a_rotated_model_takes_sparse_rows_and_inverts(options):
    X = rows(np.float64)
    rotated = fitted(options, X).rotate("varimax")
    transformer = pickle.loads(pickle.dumps(export.to_sklearn(rotated)))
    scores = transformer.transform(scipy.sparse.csr_array(X))
    assert_near(scores, expected_scores(options, X) @ rotated.rotation_, 1e-12)
    if not options["normalize"]:
        assert_near(transformer.inverse_transform(scores), expected_rows(options, X), 1e-12)


@every_option
@pytest.mark.parametrize("container", ["pandas", "polars"])
@pytest.mark.filterwarnings("ignore:X has feature names, but PCA")  # It follows a scaler.
def test_a_frame_of_scores_has_the_models_names(options, container):
    frame = pd.DataFrame(rows()).add_prefix("column").iloc[::-1]
    for model in (plain := fitted(options, frame)), plain.rotate("random"):
        scores = export.to_sklearn(model).set_output(transform=container).transform(frame)
        assert list(scores.columns) == list(model.get_feature_names_out())
        assert_near(scores.to_numpy(), model.transform(frame))
        assert container == "polars" or scores.index.equals(frame.index)
