import gc

import numpy as np
import pytest

from gpupca import PCA, export
from tests.export.models import (
    SIZE,
    WIDTH,
    assert_near,
    every_option,
    expected_rows,
    expected_scores,
    fitted,
    normalised,
    rows,
    unnormalised,
)

faiss = pytest.importorskip("faiss")


@unnormalised
def test_the_transform_computes_the_scores(options):
    X = rows()
    transform = export.to_faiss(fitted(options, X))
    assert type(transform) is faiss.LinearTransform
    assert_near(transform.apply(X), expected_scores(options, X))


@normalised
def test_a_lone_transform_refuses_to_normalise(options):
    with pytest.raises(ValueError, match=r"normalize=True.*IndexFlatIP\(4\)"):
        export.to_faiss(fitted(options, rows()))


@every_option
def test_a_saved_index_stores_and_searches_the_scores(options, tmp_path):
    X = rows()
    index = export.to_faiss(fitted(options, X), faiss.IndexFlatIP(SIZE))
    gc.collect(1)  # The index has to keep its parts alive.
    index.add(X)
    faiss.write_index(index, str(tmp_path / "index"))
    index, scores = faiss.read_index(str(tmp_path / "index")), expected_scores(options, X)
    assert index.d == WIDTH
    assert_near(index.index.reconstruct_n(0, len(X)), scores)
    assert_near(index.search(X[:9], 5)[0], -np.sort(-scores[:9] @ scores.T)[:, :5])


@unnormalised
def test_the_first_transform_of_an_index_gives_the_scores(options):
    X = rows() + 5
    index = export.to_faiss(fitted(options, X), faiss.IndexFlatL2(SIZE))
    assert_near(index.chain.at(0).apply(X), expected_scores(options, X))


def test_training_an_index_keeps_the_map():
    options = {"whiten": True, "standardize": False, "normalize": True, "center": True}
    X = rows()
    inner = faiss.index_factory(SIZE, "IVF2,Flat")
    index = export.to_faiss(fitted(options, X), inner)
    assert not index.is_trained
    index.train(X[:100])
    index.add(X)
    inner.make_direct_map()
    assert_near(inner.reconstruct_n(0, len(X)), expected_scores(options, X))


def test_an_index_of_another_size_is_refused():
    with pytest.raises(ValueError, match=r"12 dimensions.*d=4"):
        export.to_faiss(PCA(SIZE).fit(rows()), faiss.IndexFlatL2(WIDTH))


def test_weights_past_float32_are_refused():
    with pytest.raises(ValueError, match="overflows float32"):
        export.to_faiss(PCA(SIZE, whiten=True).fit(rows(np.float64) * 1e-60))


@every_option
def test_reconstruct_is_right_or_refused_also_after_saving(options):
    X = rows() + 5
    index = export.to_faiss(fitted(options, X), faiss.IndexFlatL2(SIZE))
    index.add(X)
    saved = faiss.deserialize_index(faiss.serialize_index(index))
    if any(options.values()):
        with pytest.raises(RuntimeError, match="reverse transform not implemented"):
            index.reconstruct(0)
        assert not np.isfinite(saved.reconstruct_n(0, len(X))).any()
    else:
        assert_near(index.reconstruct_n(0, len(X)), expected_rows(options, X))
        assert_near(saved.reconstruct_n(0, len(X)), expected_rows(options, X))


@unnormalised
def test_an_index_can_be_cloned_and_merged(options):
    X = rows()
    index = export.to_faiss(fitted(options, X), faiss.IndexFlatL2(SIZE))
    other = faiss.clone_index(index)
    index.add(X[:50])
    other.add(X[50:])
    index.merge_from(other)
    assert_near(index.index.reconstruct_n(0, len(X)), expected_scores(options, X))


def test_a_lone_transform_is_undone_only_where_no_mean_is_lost():
    X = rows() + 5
    with pytest.raises(RuntimeError, match="reverse transform not implemented"):
        export.to_faiss(PCA(SIZE).fit(X)).reverse_transform(X[:, :SIZE])
    whole = export.to_faiss(PCA().fit(X))
    assert_near(whole.reverse_transform(whole.apply(X)), X)
