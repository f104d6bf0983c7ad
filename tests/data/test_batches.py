"""Iterables of batches: laziness, memory, and what a bad batch does."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from gpupca import PCA, IncrementalPCA, LinearAutoencoder
from gpupca.backends import backend_of
from gpupca.data.batches import check_no_mask
from gpupca.data.inputs import as_matrix
from tests.support.reference import assert_contract, with_deviations

X = with_deviations(3000, np.linspace(3, 1, 6)).astype(np.float32)
BATCHES = np.split(X, 10)


def test_a_data_loader():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.arange(len(X)))
    loader = torch.utils.data.DataLoader(data, batch_size=128)
    pca = PCA(3)
    scores = torch.cat(list(pca.fit_transform(loader)))
    assert isinstance(pca.components_, torch.Tensor)
    assert_allclose(scores, assert_contract(pca, X).scores(X, 3), atol=1e-5)


def test_transform_is_lazy_and_keeps_the_model_it_was_called_on():
    pca, batches = PCA(3).fit(X), iter(BATCHES)
    expected, scores = pca.transform(BATCHES[0]), pca.transform(batches)
    pca.fit(X[:, :4])
    assert_array_equal(next(scores), expected)
    assert len(list(batches)) == 9


def test_a_lazy_transform_names_the_batch_at_fault():
    spoilt = BATCHES[1].copy()
    spoilt[2, 3] = np.nan
    with pytest.raises(ValueError, match="batch 1 contains NaN at row 2, column 3"):
        list(PCA(3).fit(X).transform([BATCHES[0], spoilt]))


def test_fit_transform_of_a_generator_is_refused_unread():
    batches = iter(BATCHES)
    with pytest.raises(ValueError, match="only once"):
        PCA(3).fit_transform(batches)
    assert len(list(batches)) == 10


@pytest.mark.parametrize("rows", [7, 5000])
def test_memory_does_not_depend_on_the_rows(rows):
    def peak(count):
        tracemalloc.start()
        PCA(2).fit(np.resize(X, (rows, 6)) + index for index in range(count))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    few = 400 if rows < 1000 else 10
    peak(few)  # imports and caches
    assert peak(4 * few) < 1.2 * peak(few)


@pytest.mark.parametrize("rows", [10, 2000])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda batch: np.where(np.arange(len(batch))[:, None] == 9, np.nan, batch),
            "NaN at row 9",
        ),
        (lambda batch: batch[:, :5], "has 5 features"),
        (lambda batch: batch[0], "Reshape your data"),
        (lambda batch: batch + 1j, "Complex"),
        (lambda batch: batch.astype(np.float64) * 1e300, "overflow"),
    ],
)
def test_a_bad_batch_is_refused_and_loses_nothing(spoil, message, rows):
    pca = IncrementalPCA(3).partial_fit(X[:1500]).partial_fit(X[1500:1600])
    with pytest.raises(ValueError, match=message):
        pca.partial_fit(spoil(X[:rows]))
    assert_contract(pca.partial_fit(X[1600:]), X)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([X, X[:, :5]], "batch 1 has 5 features"),
        ([X, X, X * np.inf], "batch 2 contains infinity at row 0"),
        ([pd.DataFrame(X, columns=list(c)) for c in ("abcdef", "bacdef")], "same order"),
        (iter([{"x": X}]), "mapping"),
        (iter([]), "no batches"),
        ([X[:0], X[:0]], "0 sample"),
    ],
)
def test_errors_name_the_batch(batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PCA(2).fit(batches)


def test_weights_cannot_go_with_batches():
    for batches in [BATCHES, BATCHES[:1]]:
        with pytest.raises(ValueError, match="sample_weight"):
            PCA(2).fit(batches, sample_weight=np.ones(len(X)))


def test_results_wait_for_enough_rows():
    pca = IncrementalPCA(3).partial_fit(X[:0])
    with pytest.raises(NotFittedError):
        pca.transform(X)
    assert_array_equal(pca.partial_fit(X[:1]).mean_, X[0])
    with pytest.raises(ValueError, match="1 sample"):
        pca.transform(X)
    assert_contract(pca.partial_fit(X[1:]), X)


def test_merging_checks_the_columns_and_leaves_the_other_alone():
    first, second = IncrementalPCA(2).fit(X[:1000]), IncrementalPCA(2).fit(X[1000:])
    with pytest.raises(ValueError, match="other model has 5 features"):
        first.merge(IncrementalPCA(2).fit(X[:, :5]))
    with pytest.raises(TypeError, match="IncrementalPCA"):
        first.merge(PCA(2).fit(X))
    assert_contract(first.merge(second), X)
    assert_contract(second, X[1000:])


@pytest.mark.parametrize("rows", [1, 2000])
def test_a_fill_value_does_not_spoil_a_float32_stream(rows):
    pca = IncrementalPCA(3).partial_fit(X[:100])
    with pytest.raises(ValueError, match="overflow float32"):
        pca.partial_fit(np.full((rows, 6), 9.97e36, np.float32))
    assert_contract(pca.partial_fit(X[100:]), X)


def test_methods_for_one_array_say_so():
    pca = IncrementalPCA(2).partial_fit([X, np.arange(len(X))])  # a DataLoader's data and labels
    assert pca.n_samples_seen_ == len(X)
    for method in [pca.score, pca.inverse_transform, pca.hotelling_t2]:
        with pytest.raises(TypeError, match="got batches"):
            method(BATCHES)
    with pytest.raises(ValueError, match="polars table"):
        pca.set_output(transform="polars").transform(BATCHES)


def test_an_iterable_that_turns_out_to_be_readable_once():
    batches = iter(BATCHES)
    once = type("Once", (), {"__iter__": lambda _: batches})()
    with pytest.raises(ValueError, match="no batches"):
        list(PCA(2).fit_transform(once))


def test_a_model_with_too_few_rows_can_be_inspected(library):
    pca = IncrementalPCA(3).partial_fit(library.array(X[:1] > 0))
    assert not hasattr(pca, "components_")
    assert "IncrementalPCA" in pca._repr_html_()


@pytest.mark.parametrize("size", [6, 10])
def test_a_data_loader_of_lists_is_refused(size):
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(X[:60].tolist(), batch_size=size)
    labelled = torch.utils.data.DataLoader([(row, 1) for row in X[:60].tolist()], batch_size=size)
    calls = [
        lambda: PCA(2).fit(loader),
        lambda: PCA(2).fit(list(loader)),
        lambda: IncrementalPCA(2).fit(labelled),
        lambda: IncrementalPCA(2).partial_fit(next(iter(loader))),
        lambda: LinearAutoencoder(2).partial_fit(next(iter(loader))),
        lambda: list(PCA(2).fit(X).transform(loader)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"torch\.stack\(batch, dim=-1\)"):
            call()
    assert_contract(PCA(2).fit(torch.stack(batch, dim=-1) for batch in loader), X[:60])


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_a_mask_beside_the_data_is_not_ignored(dtype):
    hidden = X.reshape(-1, 6, 6)
    mask = (hidden[..., 0] > 0).astype(dtype)
    for given in [iter([(hidden, mask)]), [[hidden, mask]], [(hidden, mask)] * 2, (hidden, mask)]:
        with pytest.raises(ValueError, match="sample_weight=mask"):
            PCA(2).fit(given)
    with pytest.raises(ValueError, match="sample_weight=mask"):
        IncrementalPCA(2).partial_fit((hidden, mask))
    additive = np.where(mask, 0, -np.inf)
    for beside in [mask.tolist(), {"attention_mask": mask}, additive, np.dstack([mask] * 6)]:
        with pytest.raises(ValueError, match="sample_weight=mask"):
            PCA(2).fit(iter([(hidden, beside)]))
    labels = np.arange(mask.size).reshape(mask.shape) % 7
    assert_contract(PCA(2).fit(iter([(hidden, labels), (hidden[:0], mask[:0])])), X)


def test_a_caller_s_arrays_are_touched_only_inside_their_backend_s_scope(monkeypatch):
    """CuPy works on an array only while its GPU is the current one, which `scope` sees to."""
    xp = pytest.importorskip("array_api_strict")
    backend, depth, seen = backend_of(xp.asarray(X)), [], []

    @contextmanager
    def scope(_):
        depth.append(1)
        yield
        depth.pop()

    def watched(function):
        return lambda *args, **kwargs: seen.append(bool(depth)) or function(*args, **kwargs)

    monkeypatch.setattr(type(backend), "scope", scope)
    monkeypatch.setattr(type(backend), "is_contiguous", lambda *_: True)
    for name in "stack", "astype", "reshape":
        monkeypatch.setattr(backend.xp, name, watched(getattr(backend.xp, name)))
    hidden = xp.asarray(X.reshape(-1, 6, 6))
    as_matrix([xp.asarray(row) for row in X[:3]])
    as_matrix(hidden)
    check_no_mask((hidden, xp.asarray(np.full((500, 6), 7))), "X")
    assert seen == [True] * 3
