"""64-bit integers under a mean that float64 cannot hold exactly."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from gpupca import PCA, ClassicalMDS, IncrementalPCA, KernelPCA, LinearAutoencoder, Whitening, load
from tests.support.reference import assert_contract, reference

BASE = 1_700_000_000_000_000_077
SMALL = np.random.default_rng(0).integers(0, [1001, 300, 5], (400, 3))
X = SMALL + BASE
EXPECTED = reference(SMALL)
SCORES = EXPECTED.scores(SMALL, 3)

FORMS = {
    "unsigned": X.astype(np.uint64) + np.uint64(2**63),
    "negative": SMALL - BASE,
    "largest": SMALL - 1000 + (2**63 - 1),
    "list": X.tolist(),
    "sparse": scipy.sparse.csr_array(X),
    "pandas": pd.DataFrame({"a": X[:, 0], "b": SMALL[:, 1] * 1.0, "c": pd.array(X[:, 2])}),
    "big-endian": pd.DataFrame(
        {"a": X[:, 0].astype(">i8"), "b": SMALL[:, 1].astype(">f8"), "c": X[:, 2]}
    ),
}
with suppress(ImportError):  # `ci/gpu` does not install Polars.
    import polars as pl

    FORMS["polars"] = pl.DataFrame({"a": X[:, 0], "b": SMALL[:, 1] * 1.0, "c": X[:, 2]})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("standardize", [False, True])
def test_every_form(form, standardize):
    pca = PCA(standardize=standardize).fit(FORMS[form])
    assert_allclose(
        pca.transform(FORMS[form]), assert_contract(pca, SMALL).scores(SMALL, 3), atol=1e-8
    )
    assert pca.rank_ == 3


def test_every_library(library):
    if not library.has_float64:
        pytest.skip("it has no 64-bit integers")
    pca = PCA()
    assert_allclose(library.host(pca.fit_transform(library.array(X))), SCORES, atol=1e-8)


@pytest.mark.parametrize("route", ["covariance", "gram", "krylov", "qr"])
def test_every_solver(route):
    small = np.random.default_rng(0).integers(0, 10_000 // np.arange(1, 401), (300, 400))
    assert_contract(PCA(4, svd_solver=route).fit(small + BASE), small)


def test_streams_and_files(tmp_path):
    first = IncrementalPCA()
    for batch in np.array_split(X[:300], 40):
        first.partial_fit(batch)
    first.save(tmp_path / "stream")
    PCA().fit(X).save(tmp_path / "model")
    for pca in (load(tmp_path / "stream").partial_fit(X[300:]), load(tmp_path / "model")):
        assert_allclose(pca.transform(X), SCORES, atol=1e-8)
        assert_allclose(pca.hotelling_t2(X), (SCORES**2 / EXPECTED.variances).sum(axis=1))


def test_dask():
    frames = pytest.importorskip("dask.dataframe")
    assert_contract(PCA().fit(frames.from_pandas(pd.DataFrame(X), 3)), SMALL)


def test_integers_that_must_become_floats_are_refused():
    frames = pytest.importorskip("dask.dataframe")
    for given in (frames.from_pandas(FORMS["pandas"], 2), [[big, 0.5] for big in X[:, 0].tolist()]):
        with pytest.raises(ValueError, match=r"Column .* Subtract"):
            PCA().fit(given)
    for given in (X, FORMS["pandas"]):
        with pytest.raises(ValueError, match="Subtract"):
            _ = ClassicalMDS(3).fit(given).stress_


def test_a_constant_has_no_variance():
    pca = PCA(standardize=True).fit(np.array_split(np.full((3000, 3), BASE), 7))
    assert not pca.explained_variance_.any()


@pytest.mark.parametrize("model", [ClassicalMDS(3), KernelPCA(3), LinearAutoencoder(3)])
def test_the_other_linear_models(model, tmp_path):
    model.fit(X).save(tmp_path / "model")
    assert_allclose(abs(load(tmp_path / "model").transform(X)), abs(SCORES), atol=1e-2)
    assert_allclose(np.cov(Whitening().fit_transform(X).T), np.eye(3), atol=1e-9)


@pytest.mark.parametrize("model", [KernelPCA(2, kernel="rbf"), ClassicalMDS(metric="manhattan")])
def test_pairs_that_would_be_rounded_are_refused(model):
    with pytest.raises(ValueError, match=r"Column 0 .* Subtract"):
        model.fit(X)
