"""Each row counts once, whichever copies and threads it passes through."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpupca import IncrementalPCA, LinearAutoencoder, load
from gpupca.distributed.copies import parts_to_add
from tests.support.reference import assert_contract, with_deviations

X = with_deviations(160, [3, 2, 1, 0.5])


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.fixture(params=["copy", "deepcopy", "pickle", "file", "truncate"])
def copied(request, tmp_path):
    def through_a_file(model):
        model.save(tmp_path / "model")
        return load(tmp_path / "model")

    ways = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": pickled, "file": through_a_file}
    return ways.get(request.param, lambda model: model.truncate(3))


def started():
    return IncrementalPCA(3).partial_fit(X[:100])


def assert_holds(model, rows):
    assert model.n_samples_seen_ == len(rows)
    assert_contract(model, rows)


def test_two_copies(copied):
    start = started()
    first, second = copied(start).partial_fit(X[100:110]), copied(start).partial_fit(X[110:120])
    assert_holds(pickled(first).merge(pickled(second)), X[:120])
    assert_holds(start, X[:100])


@pytest.mark.parametrize("order", [1, -1])
def test_an_original_that_went_on(copied, order):
    original = started()
    models = original, copied(original).partial_fit(X[110:])
    original.partial_fit(X[100:110])
    first, second = models[::order]
    assert_holds(first.merge(second), X)


def test_a_model_and_its_own_past(copied):
    model = started()
    past = copied(model)
    assert_holds(model.merge(model).merge(past).partial_fit(X[100:]).merge(past), X)
    assert_holds(past.merge(model), X)


def test_a_copy_and_its_own_past(copied):
    model = pickled(started()).partial_fit(X[100:130])
    past = copied(model)
    assert_holds(model.partial_fit(X[130:]).merge(past), X)
    assert_holds(past.merge(model), X)


def test_rounds_of_copies_that_are_merged_in_a_tree(copied):
    model = started()
    for rows in np.split(X[100:], 3):
        a, b, c, d = (pickled(copied(model).partial_fit(part)) for part in np.split(rows, 4))
        model = a.merge(b).merge(c.merge(d))
    assert_holds(model, X)


def test_a_stranger_with_no_recent_rows(copied):
    other = copied(IncrementalPCA(3).fit(X[100:]))
    assert_holds(started().merge(other).merge(IncrementalPCA(3).partial_fit(X[:0])), X)


def test_the_same_values_given_twice_count_twice():
    assert_holds(started().merge(started()), np.vstack([X[:100]] * 2))


def test_a_new_fit_shares_nothing_with_an_old_copy():
    model = started()
    assert_holds(pickled(model).merge(model.fit(X[100:])), X)


def test_rows_that_cannot_be_told_apart_are_refused(tmp_path):
    start, files = started(), [tmp_path / "a", tmp_path / "b"]
    for file, rows in zip(files, np.split(X[100:], 2), strict=True):
        pickled(start).partial_fit(rows).save(file)
    model = load(files[0])
    with pytest.raises(ValueError, match="counted twice"):
        model.merge(load(files[1]))
    assert_holds(model, X[:130])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork():
    model, context = started(), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(model.partial_fit(X[130:])))
    child.start()
    assert_holds(model.partial_fit(X[100:130]).merge(results.get()), X)
    child.join()


def test_shared_rows_are_taken_from_one_holder():
    left, right, none = (("left", 0, 5),), (("right", 0, 7),), ()
    chosen = parts_to_add([(left, none), (left, none), (none, none), (right, none)])
    assert [rank for rank, parts in enumerate(chosen) if any(parts)] == [0, 3]
    assert parts_to_add([(left, none), (left + right, none)]) == [(False, False), (True, True)]
    with pytest.raises(ValueError, match="counted twice"):
        parts_to_add([(left + right, none), ((*left, ("other", 0, 1)), none)])


def test_threads_lose_no_rows_and_a_reader_keeps_nothing_stale():
    rows = with_deviations(60_000, np.linspace(3, 1, 8)).astype(np.float32)
    model = IncrementalPCA(3).partial_fit(rows[:1500])

    def add_and_read(batch):
        return model.partial_fit(batch).transform(batch)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_and_read, np.split(rows[1500:], 39)))
    assert_holds(model, rows)


def test_threads_lose_no_steps_of_an_autoencoder():
    model = LinearAutoencoder(2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.partial_fit, np.split(X, 40)))
    assert model.to_pca().n_samples_ == len(X)
    np.testing.assert_allclose(model.mean_, X.mean(axis=0))


def test_a_copy_of_an_autoencoder_has_its_own_loss_curve():
    model = LinearAutoencoder(2).partial_fit(X)
    assert len(copy.copy(model).partial_fit(X).loss_curve_) == 2
    assert len(model.loss_curve_) == 1
