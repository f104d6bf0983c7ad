"""A compressor's codes in real faiss indexes."""

import numpy as np
import pytest

from gpupca import Compressor, export
from tests.support.search import (
    decaying,
    embeddings,
    nearly_parallel,
    neighbours,
    recall,
    recall_of,
)

faiss = pytest.importorskip("faiss")
X, QUERIES = decaying(600, 32), decaying(100, 32, seed=1)


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int4", "int2", "binary"])
@pytest.mark.parametrize("size", [20, 19])
def test_the_exported_index_holds_the_codes(metric, dtype, size):
    compressor = Compressor(size, dtype=dtype, metric=metric).fit(X)
    index = faiss.deserialize_index(faiss.serialize_index(export.to_faiss(compressor)))
    index.add(X)
    held = faiss.vector_to_array(faiss.downcast_index(index.index).codes).reshape(600, -1)
    assert held.shape[1] == compressor.bytes_per_row_
    codes = compressor.transform(X)
    if dtype == "binary":
        assert np.mean(np.unpackbits(held, 1, bitorder="little") != np.unpackbits(codes, 1)) < 1e-3
    elif dtype == "int8":
        assert np.mean(held.astype(int) - 128 != codes) < 1e-3
    elif dtype in ("int4", "int2"):
        assert np.mean(held != codes) < 1e-3
    else:
        assert np.allclose(held.view(dtype), codes, rtol=1e-3, atol=1e-5)
    found = recall(index.search(QUERIES, 10)[1], neighbours(QUERIES, X, metric))
    assert found > recall_of(compressor, QUERIES, X) - (0.04 if dtype == "int2" else 0.02)


@pytest.mark.parametrize(("size", "dtype"), [(128, "int2"), (192, "int4")])
def test_few_bits_find_about_their_recall_and_take_stored_codes(size, dtype):
    rows, queries = embeddings()
    compressor = Compressor(size, dtype=dtype).fit(rows)
    index = export.to_faiss(compressor)
    stored = faiss.downcast_index(index.index)
    faiss.copy_array_to_vector(compressor.transform(rows).ravel(), stored.codes)
    stored.ntotal = len(rows)
    found = recall(
        index.index.search(compressor.project(queries), 10)[1], neighbours(queries, rows)
    )
    assert found == pytest.approx(compressor.recall_, abs=0.04)


def test_nearly_parallel_rows_of_any_length_are_searched_by_dot():
    rows = nearly_parallel(2000, 96) * np.random.default_rng(0).uniform(0.1, 10, (2000, 1))
    compressor = Compressor(32, dtype="int8").fit(rows[100:], queries=rows[:100])
    assert compressor.distance_ == "dot"
    index = export.to_faiss(compressor)
    index.add(rows[100:])
    found = recall(index.search(rows[:100], 10)[1], neighbours(rows[:100], rows[100:]))
    assert found == pytest.approx(compressor.recall_, abs=0.02)


def test_a_mean_that_float32_would_blur_is_refused():
    with pytest.raises(ValueError, match="mean is so far above the spread"):
        export.to_faiss(Compressor(20, dtype="int8", metric="euclidean").fit(X + np.float32(1e5)))
    compressor = Compressor(20, dtype="int8", metric="euclidean").fit(X + 1000)
    index = export.to_faiss(compressor)
    index.add(X + 1000)
    found = recall(index.search(QUERIES + 1000, 10)[1], neighbours(QUERIES, X, "euclidean"))
    assert found == pytest.approx(compressor.recall_, abs=0.02)


def test_bits_serve_a_binary_index_and_rescoring():
    rows, queries = embeddings()
    compressor, true = Compressor(128, dtype="binary").fit(rows), neighbours(queries, rows)
    index = faiss.IndexBinaryFlat(128)
    index.add(compressor.transform(rows))
    found = index.search(compressor.transform(queries), 50)[1]
    assert recall(found[:, :10], true) == pytest.approx(compressor.recall_, abs=0.03)
    order = np.argsort(-np.einsum("qp,qnp->qn", queries, rows[found]))[:, :10]
    assert recall(np.take_along_axis(found, order, 1), true) > 0.9
    with pytest.raises(TypeError, match=r"compressor\.transform"):
        export.to_faiss(compressor, index)


def test_another_index_takes_the_projection():
    compressor = Compressor(16, dtype="int8").fit(X)
    index = export.to_faiss(compressor, faiss.IndexFlatIP(16))
    index.add(X)
    assert np.allclose(index.index.reconstruct_n(), compressor.project(X), atol=1e-5)


def test_other_exports_point_to_the_pca():
    compressor = Compressor(16, dtype="int8").fit(X)
    with pytest.raises(TypeError, match="Export its pca_"):
        export.to_sklearn(compressor)
    assert np.allclose(
        export.to_sklearn(compressor.pca_).transform(X), compressor.project(X), atol=1e-5
    )


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_the_reported_recall_holds_in_an_index_with_rows_of_zeros(metric, dtype):
    rows, queries = embeddings()
    rows = rows * (np.arange(1000) % 25 > 0)[:, None]
    compressor = Compressor(96, dtype=dtype, metric=metric).fit(rows, queries=queries)
    index = export.to_faiss(compressor)
    index.add(rows)
    found = index.search(queries, 10)[1]
    exact = -queries @ rows.T + (metric == "euclidean") * (rows * rows).sum(axis=1) / 2
    is_true = np.take_along_axis(exact, found, 1) <= np.sort(exact)[:, 9:10]
    assert compressor.recall_ == pytest.approx(is_true.mean(), abs=0.01)
    if metric == "cosine":
        assert is_true.mean() > 0.8
