"""A compressor's codes in real faiss indexes."""

import numpy as np
import pytest

from gpupca import Compressor, export
from tests.support.search import decaying, embeddings, neighbours, recall, recall_of

faiss = pytest.importorskip("faiss")
X, QUERIES = decaying(600, 32), decaying(100, 32, seed=1)


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "binary"])
def test_the_exported_index_holds_the_codes(metric, dtype):
    compressor = Compressor(20, dtype=dtype, metric=metric).fit(X)
    index = faiss.deserialize_index(faiss.serialize_index(export.to_faiss(compressor)))
    index.add(X)
    held = faiss.vector_to_array(faiss.downcast_index(index.index).codes).reshape(600, -1)
    assert held.shape[1] == compressor.bytes_per_row_
    codes = compressor.transform(X)
    if dtype == "binary":
        assert np.mean(np.unpackbits(held, 1, bitorder="little") != np.unpackbits(codes, 1)) < 1e-3
    elif dtype == "int8":
        assert np.mean(held.astype(int) - 128 != codes) < 1e-3
    else:
        assert np.allclose(held.view(dtype), codes, rtol=1e-3, atol=1e-5)
    found = recall(index.search(QUERIES, 10)[1], neighbours(QUERIES, X, metric))
    assert found > recall_of(compressor, QUERIES, X) - 0.02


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
    rows = rows[:500] * (np.arange(500) % 25 > 0)[:, None]
    compressor = Compressor(96, dtype=dtype, metric=metric).fit(rows, queries=queries)
    index = export.to_faiss(compressor)
    index.add(rows)
    found = index.search(queries, 10)[1]
    exact = -queries @ rows.T + (metric == "euclidean") * (rows * rows).sum(axis=1) / 2
    is_true = np.take_along_axis(exact, found, 1) <= np.sort(exact)[:, 9:10]
    assert compressor.recall_ == pytest.approx(is_true.mean(), abs=0.01)
    if (metric, dtype) == ("cosine", "float16"):
        assert is_true.mean() > 0.8
