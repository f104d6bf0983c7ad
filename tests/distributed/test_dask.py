"""Dask arrays and DataFrames, on the local schedulers."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition
from threadpoolctl import threadpool_limits

from gpupca import PCA, ClassicalMDS, IncrementalPCA, KernelPCA, LinearAutoencoder, Whitening
from gpupca.backends import base
from tests.support.reference import assert_contract, reference, with_deviations, with_spectrum

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

both = pytest.mark.parametrize("estimator", [PCA, IncrementalPCA])
CHUNKS = {
    "rows": (64, -1),
    "one": (-1, -1),
    "columns": (-1, 3),
    "grid": (70, 5),
    "empty and single": ((0, 1, 150, 0, 0, 149, 0), -1),
    "empty in a grid": ((0, 100, 0, 200), (5, 0, 7)),
}


def rows(dtype=np.float32):
    """Sorted, so that each chunk has a mean of its own, and far from the origin."""
    X = with_deviations(300, np.geomspace(10, 0.01, 12)) + 1000
    return X[np.argsort(X[:, 0])].astype(dtype)


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def lazily():
    def refuse(*_, **__):
        pytest.fail("Something was computed.")

    return dask.config.set(scheduler=refuse)


def unknown(array):
    return array[da.ones(len(array), dtype=bool, chunks=array.chunks[:1])]


@both
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
@pytest.mark.parametrize("chunks", CHUNKS.values(), ids=CHUNKS)
def test_any_chunks_meet_the_contract(estimator, dtype, chunks):
    X = rows(dtype)
    model = estimator(5).fit(da.from_array(X, chunks))
    assert_contract(model, X)
    assert (model.n_samples_, model.device_) == (300, "cpu")
    assert_near(model.transform(da.from_array(X, chunks)).compute(), model.transform(X))


def test_float64_keeps_a_spectrum_that_squaring_would_lose():
    X = with_spectrum(400, 10, np.geomspace(1, 1e-11, 10))
    assert_contract(PCA().fit(da.from_array(X, (37, -1))), X)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
@pytest.mark.parametrize(
    "options", [{"center": False}, {"standardize": True, "ddof": 0}, {"n_components": 0.9}]
)
def test_options(options, solver):
    X = with_deviations(300, np.geomspace(10, 0.01, 60)).astype(np.float32) + 1
    model = PCA(**{"n_components": 3, **options}, svd_solver=solver)
    assert_contract(model.fit(da.from_array(X, (70, -1))), X)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_chunks_of_any_library_give_a_numpy_model(library, solver):
    if library.name not in ("numpy", "gpu-cupy"):
        chunk_type = np.empty((0, 0), np.float32)  # Dask cannot describe them, but carries them
    else:
        chunk_type = library.array(np.empty((0, 0), np.float32))
    X = rows()
    lazy = da.from_array(X, (100, -1)).map_blocks(library.array, meta=chunk_type)
    model = PCA(3, svd_solver=solver).fit(lazy)
    assert type(model.components_) is np.ndarray
    expected = assert_contract(model, X)
    first = model.transform(lazy).to_delayed()[0, 0].compute()
    assert library.owns(first)
    assert_near(library.host(first), expected.scores(X[:100], 3))


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_sparse_chunks(solver):
    X = rows() * (np.random.default_rng(0).random((300, 12)) < np.linspace(0.1, 0.9, 12))
    lazy = da.from_array(X, (70, -1)).map_blocks(scipy.sparse.csr_matrix)
    model = PCA(3, svd_solver=solver).fit(lazy)
    assert_near(model.transform(lazy).compute(), assert_contract(model, X).scores(X, 3))


@both
@pytest.mark.parametrize("form", ["numpy", "list", "dask", "unknown", "number"])
def test_weights(estimator, form):
    X, weights = rows(), np.random.default_rng(0).integers(0, 4, 300)
    weights[:64] = 0
    if form == "number":
        weights[:] = 2
    X[weights == 0] = np.nan
    lazy, other_chunks = da.from_array(X, (64, 5)), da.from_array(weights, 50)
    given = {"numpy": weights, "list": list(weights), "dask": other_chunks, "number": 2}
    lazy = unknown(lazy) if form == "unknown" else lazy
    model = estimator(4).fit(lazy, sample_weight=given.get(form, unknown(other_chunks)))
    assert_contract(model, X, weights)
    assert model.n_samples_ == weights.sum()
    assert np.isnan(lazy.shape[0]) == (form == "unknown")


def test_leading_axes_with_a_mask():
    X, mask = rows().reshape(20, 15, 12), np.random.default_rng(0).random((20, 15)) < 0.7
    lazy = da.from_array(X, (7, 4, 5))
    model = PCA(3)
    scores = model.fit_transform(lazy, sample_weight=da.from_array(mask, 9))
    assert scores.shape == (20, 15, 3)
    assert_near(scores.compute(), assert_contract(model, X, mask).scores(X, 3))
    assert_near(model.hotelling_t2(lazy).compute(), model.hotelling_t2(X))
    with pytest.raises(ValueError, match="sample_weight=mask"):
        model.fit(lazy, mask)


def test_partial_fit_mixes_dask_and_other_batches():
    X = rows()
    lazy = da.from_array(X, (40, -1))
    model = IncrementalPCA(4).partial_fit(lazy[:0]).partial_fit(X[:5]).partial_fit(lazy[5:200])
    assert_contract(model.partial_fit(X[200:]), X)
    assert_contract(model.fit(lazy[:100]), X[:100])


@pytest.mark.parametrize("sizes", [lambda array: array, unknown], ids=["known", "unknown"])
@pytest.mark.parametrize(
    "method",
    [
        "transform",
        "inverse_transform",
        "remove",
        "reconstruction_error",
        "hotelling_t2",
        "score_samples",
    ],
)
def test_row_methods_are_lazy(method, sizes):
    X = rows()
    model = PCA(4, whiten=True).fit(X)
    given = model.transform(X) if method == "inverse_transform" else X
    arguments = [[0, 2]] if method == "remove" else []
    expected = getattr(model, method)(given, *arguments)
    with lazily():
        result = getattr(model, method)(sizes(da.from_array(given, ((0, 100, 200), 3))), *arguments)
    model.fit(X[:20] ** 2)  # a later fit must not reach it
    assert (result.dtype, result.shape[1:]) == (expected.dtype, expected.shape[1:])
    assert result.compute().dtype == expected.dtype
    assert_near(result.compute(), expected)


def test_whitening_is_fitted():
    X = rows(np.float64)
    white = Whitening().fit(da.from_array(X, (70, -1))).transform(X)
    assert_near(np.cov(white.T), np.eye(12))


def test_score():
    X, weights = rows(np.float64), np.arange(300) % 3
    each = sklearn.decomposition.PCA(3, svd_solver="full").fit(X).score_samples(X)
    score = PCA(3).fit(X).score(da.from_array(X, (70, 5)), sample_weight=weights)
    assert score == pytest.approx(np.average(each, weights=weights), rel=1e-9)


def test_joining_columns_keeps_chunks_small():
    X = rows()
    with dask.config.set({"array.chunk-size": X.nbytes // 5}):
        scores = PCA(2).fit(X).transform(da.from_array(X, (-1, 1)))
    assert max(scores.chunks[0]) <= 60


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_data_too_wide_for_one_pass_takes_the_krylov_solver(dtype, monkeypatch):
    monkeypatch.setattr(base, "ALWAYS_FITS", 2**25)
    monkeypatch.setattr("gpupca.backends.base.Backend.free_memory", lambda _: 0)
    X = (with_spectrum(90, 2000, np.geomspace(100, 1, 30)) + 50).astype(dtype)
    weights = np.arange(90) % 4
    model = PCA(3).fit(da.from_array(X, (25, 700)), sample_weight=weights)
    assert model.solver_ == "krylov"
    assert_contract(model, X, weights)
    with lazily(), pytest.raises(ValueError, match=r"One pass.*PCA\.fit"):
        IncrementalPCA(3).fit(da.from_array(X))


def test_large_summaries_are_avoided_for_few_components():
    X = with_spectrum(60, 5000, np.geomspace(100, 1, 20)).astype(np.float32)
    model = PCA(2).fit(da.from_array(X, (25, -1)))
    assert model.solver_ == "krylov"
    assert_contract(model, X)


def test_a_krylov_fit_that_falls_short_moves_to_one_pass():
    X = with_spectrum(200, 40, np.geomspace(1, 1e-11, 6))
    model = PCA(6, svd_solver="krylov").fit(da.from_array(X, (70, -1)))
    assert model.solver_ == "qr"
    assert_contract(model, X)


def test_the_bits_do_not_depend_on_scheduler_or_threads():
    X = with_deviations(21_000, np.geomspace(5, 0.1, 40)).astype(np.float32)
    lazy, models = da.from_array(X, (10_500, -1)), []
    for scheduler, threads in [("synchronous", 1), ("synchronous", 2), ("threads", 2)]:
        with dask.config.set(scheduler=scheduler), threadpool_limits(threads):
            models.append(IncrementalPCA(4).partial_fit(lazy))
    for model in models[1:]:
        np.testing.assert_array_equal(model._stored()["squares"], models[0]._stored()["squares"])


@pytest.mark.parametrize(
    "model", [PCA(2), PCA(2, svd_solver="krylov"), IncrementalPCA(2)], ids=repr
)
@pytest.mark.parametrize("sizes", [lambda array: array, unknown], ids=["known", "unknown"])
def test_nan_names_the_global_row_and_loses_nothing(model, sizes):
    X, bad = rows(), rows()
    bad[217, 7] = np.nan
    model.fit(X)
    for fit in (model.fit, getattr(model, "partial_fit", model.fit)):
        with pytest.raises(ValueError, match="X contains NaN at row 217, column 7"):
            fit(sizes(da.from_array(bad, (50, 5))))
    assert_contract(model, X)


def test_other_errors_name_their_place():
    X, model = rows(), PCA(2).fit(rows())
    X[217, 7] = np.inf
    lazy = da.from_array(X, (50, -1))
    with pytest.raises(ValueError, match="infinity at row 217, column 7"):
        model.transform(lazy).compute()
    with pytest.raises(ValueError, match="chunk 4 of X contains infinity at row 17,"):
        model.transform(unknown(lazy)).compute()
    with pytest.raises(ValueError, match=r"row \(14, 7\), column 7"):
        model.fit(da.from_array(X.reshape(20, 15, 12), (6, 4, 5)))
    with pytest.raises(ValueError, match=r"-1\.0 at row 123\."):
        model.fit(lazy[:200], sample_weight=da.from_array(1 - 2 * (np.arange(200) == 123), 30))
    with pytest.raises(ValueError, match="0 sample"):
        model.fit(lazy, sample_weight=np.zeros(300))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model, X: model.fit(X[:, 0]), ValueError, "Reshape your data"),
        (lambda model, X: model.fit(X[:0]), ValueError, "0 sample"),
        (lambda model, X: model.fit(X * 1j), ValueError, "Complex"),
        (lambda model, X: PCA(13).fit(X), ValueError, "n_components=13"),
        (lambda model, X: model.fit(X[:, X[0] > 0]), ValueError, "compute_chunk_sizes"),
        (lambda model, X: model.fit(X, sample_weight=X[1:, 0]), ValueError, "one weight a row"),
        (lambda model, X: model.fit(X, sample_weight=[1, 2]), ValueError, "one weight a row"),
        (lambda model, X: model.fit(rows(), sample_weight=X[:, 0]), TypeError, "compute"),
        (lambda model, X: model.fit([X, X]), TypeError, "concatenate"),
        (lambda model, X: model.fit([X[0], X[1]]), TypeError, "computed whole"),
        (lambda model, X: model.fit(dask.delayed(rows)()), TypeError, "from_delayed"),
        (lambda _, X: KernelPCA(2).fit(X), TypeError, "computed whole"),
        (lambda _, X: ClassicalMDS(2).fit(X), TypeError, "computed whole"),
        (lambda _, X: LinearAutoencoder(2).fit(X), TypeError, "computed whole"),
        (lambda model, X: model.transform(X[:, :5]), ValueError, "5 features"),
        (lambda model, X: model.inverse_transform(X), ValueError, "12 features"),
        (lambda model, X: model.set_output(transform="pandas").transform(X), ValueError, "whole"),
        (
            lambda model, X: model.set_output(transform="pandas").fit_transform(X),
            ValueError,
            "whole",
        ),
    ],
)
def test_refusals_compute_nothing(call, error, message):
    model = PCA(2).fit(rows())
    with lazily(), pytest.raises(error, match=message):
        call(model, da.from_array(rows(), (50, -1)))


@both
def test_a_dataframe_keeps_its_column_names(estimator):
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    frame = pd.DataFrame(rows(np.float64), columns=list("abcdefghijkl"))
    frame = frame.assign(k=frame.k > 1000, l=frame.l.round().astype("Int64"))
    X, lazy = frame.to_numpy(np.float64), dd.from_pandas(frame, npartitions=4)
    model = estimator(3).fit(lazy, sample_weight=lazy.k + 1)
    expected = assert_contract(model, X, frame.k + 1)
    assert list(model.feature_names_in_) == list(frame)
    with lazily():
        scores = model.transform(lazy)
        with pytest.raises(ValueError, match="same order"):
            model.transform(lazy[list(frame)[::-1]])
    assert_near(scores.compute(), expected.scores(X, 3))
    frame.loc[217, "c"] = None
    with pytest.raises(ValueError, match=r"row 217, column 2 \('c'\)"):
        model.fit(dd.from_pandas(frame, npartitions=4))
    with lazily(), pytest.raises(TypeError, match="Column 'b'"):
        model.fit(lazy.assign(b="text"))


def test_normalised_scores_of_a_model_fitted_elsewhere():
    X = rows()
    scores = reference(X).scores(X, 3)
    lazy = PCA(3, normalize=True).fit(X).transform(da.from_array(X, (70, -1)))
    assert_near(lazy[100:].compute(), (scores / np.linalg.norm(scores, axis=1)[:, None])[100:])
