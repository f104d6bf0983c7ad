"""Three gloo processes: two of them as a group of their own, and all for an uneven tree."""

import pickle

import numpy as np
import pandas as pd
import pytest

from gpupca import IncrementalPCA, load
from tests.support.ranks import run_ranks
from tests.support.reference import assert_contract, with_deviations

torch = pytest.importorskip("torch")
dist = torch.distributed

X64 = with_deviations(3000, np.geomspace(10, 1e-4, 8)) + 1000
X64 = X64[np.argsort(X64[:, 0])]
X = X64.astype(np.float32)
WEIGHTS = np.arange(3000) % 3


def part(rank, *cuts):
    return slice(*(0, *cuts)[rank : rank + 2])


def fed(rows, **options):
    return IncrementalPCA(3, **options).partial_fit(rows)


def refusal(model, group):
    """The message, and the rows that the model has afterwards."""
    with pytest.raises(ValueError, match=r".") as caught:
        model.all_reduce(group)
    return str(caught.value), model.n_samples_seen_


def in_a_pair(rank, pair, folder):
    """Each case's model, which should be that of all the rows."""
    mine = part(rank, 2300, 3000)
    yield "unequal", fed(X[mine]).all_reduce(pair)
    yield "float64", fed(X64[mine], standardize=True).all_reduce(pair)
    yield "one row", fed(X[part(rank, 1, 3000)]).all_reduce(pair)
    yield "empty batch", fed(X[part(rank, 3000, 3000)]).all_reduce(pair)
    yield "no batch", (fed(torch.from_numpy(X)) if rank else IncrementalPCA(3)).all_reduce(pair)
    weighted = IncrementalPCA(3).partial_fit(X[mine], sample_weight=WEIGHTS[mine])
    yield "weighted", weighted.all_reduce(pair)
    yield "twice", fed(X[mine]).all_reduce(pair).all_reduce(pair)

    model = IncrementalPCA(3).all_reduce(pair)
    for epoch in np.split(X, [2, 2, 500]):  # the first leaves too few rows to solve
        model = pickle.loads(pickle.dumps(model.partial_fit(epoch[rank::2]).all_reduce(pair)))
    yield "each epoch", model

    total = IncrementalPCA(3)
    for epoch in np.split(X, 3):
        total.merge(fed(epoch[rank::2]).all_reduce(pair))
    yield "merged epochs", total.all_reduce(pair)

    started = fed(X[:1000][rank::2]).all_reduce(pair)
    original = fed(X[:1000])
    if rank == 0:
        (folder / "pickled").write_bytes(pickle.dumps(original))
        started.save(folder / "reduced")
        fed(X[:1000]).save(folder / "alone")
    dist.barrier(pair)
    fed(X[:1000][rank::2]).save(folder / f"own{rank}")
    starts = {
        "resumed": load(folder / "reduced"),
        "one rank resumed": load(folder / "reduced") if rank else started,
        "pretrained": load(folder / "alone"),
        "own files": load(folder / f"own{rank}"),
        "pickled": pickle.loads((folder / "pickled").read_bytes()),
        "original and copy": pickle.loads((folder / "pickled").read_bytes()) if rank else original,
    }
    for case, model in starts.items():
        yield case, model.partial_fit(X[1000:][rank::2]).all_reduce(pair)


def refused_in_a_pair(rank, pair, folder):
    yield "width", refusal(fed(X[:10, : 5 + rank]), pair)
    yield "names", refusal(fed(pd.DataFrame(X[:10, :3], columns=["a", "b", f"c{rank}"])), pair)
    yield "parameter", refusal(fed(X[:10]).set_params(whiten=rank == 1 or "yes"), pair)
    yield "half_life", refusal(fed(X[:10]).set_params(half_life=5 if rank else None), pair)
    fed(X[:4]).all_reduce(pair).partial_fit(X[4 + 2 * rank :][:2]).save(folder / f"late{rank}")
    yield "late files", refusal(load(folder / f"late{rank}"), pair)


def run_rank(rank, folder):
    pair, results = dist.new_group([1, 2]), {}
    if rank > 0:
        results |= refused_in_a_pair(rank - 1, pair, folder)
        results |= in_a_pair(rank - 1, pair, folder)
    model = fed(X[part(rank, 100, 2000, 3000)]).all_reduce(pair)
    results["in the pair"] = model.n_samples_seen_
    results["nested"] = model.all_reduce().all_reduce(pair).all_reduce()
    results["three"] = fed(X64[part(rank, 100, 100, 3000)]).all_reduce()
    (folder / f"results{rank}").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(run_rank, 3, folder)
    return [pickle.loads((folder / f"results{rank}").read_bytes()) for rank in range(3)]


@pytest.mark.parametrize(
    "case",
    [
        *("unequal", "float64", "one row", "empty batch", "no batch", "weighted", "three"),
        *("twice", "each epoch", "merged epochs", "nested"),
        *("resumed", "one rank resumed", "pretrained", "own files"),
        *("pickled", "original and copy"),
    ],
)
def test_every_rank_holds_the_same_model_of_each_row_once(results, case):
    first, *others = (result[case] for result in results if case in result)
    assert len(others) == (2 if case in ("three", "nested") else 1)
    weights = WEIGHTS if case == "weighted" else None
    assert_contract(first, X64 if case in ("float64", "three") else X, weights)
    assert first.n_samples_seen_ == 3000
    for other in others:
        for name in ("components_", "singular_values_", "mean_", "var_", "n_samples_seen_"):
            assert type(getattr(other, name)) is type(getattr(first, name))
            np.testing.assert_array_equal(getattr(other, name), getattr(first, name))
        np.testing.assert_array_equal(other.transform(X64), first.transform(X64))


def test_a_rank_outside_the_group_is_unchanged(results):
    assert [result["in the pair"] for result in results] == [100, 2900, 2900]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("width", "Rank 1 has 6 features, but rank 0 is expecting 5"),
        ("names", "feature names should match"),
        ("parameter", "'whiten' parameter"),
        ("half_life", "half_life cannot be merged"),
        ("late files", "would be counted twice"),
    ],
)
def test_every_rank_refuses_and_loses_nothing(results, case, cause):
    for result in results[1:]:
        message, rows = result[case]
        assert cause in message
        assert rows == 10


def test_a_process_on_its_own(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    model = fed(X)
    assert model.all_reduce() is model
    assert_contract(model, X)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        model.all_reduce()


@pytest.fixture
def one_rank(tmp_path):
    def start(backend):
        store = dist.FileStore(str(tmp_path / "store"), 1)
        dist.init_process_group(backend, store=store, rank=0, world_size=1)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


def test_the_model_stays_in_its_library(library, one_rank):
    one_rank("gloo")
    model = fed(library.array(X[:2000])).all_reduce().partial_fit(library.array(X[2000:]))
    assert library.owns(model.all_reduce().components_)
    assert_contract(model, X, host=library.host)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL needs a GPU")
def test_gpu_nccl(one_rank):
    one_rank("nccl")
    model = fed(torch.from_numpy(X).cuda()).all_reduce().all_reduce()
    assert model.components_.is_cuda
    assert_contract(model, X, host=lambda tensor: tensor.numpy(force=True))
