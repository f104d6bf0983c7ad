"""What is not rows is refused by its type's name, with code that works in its place."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, IncrementalPCA, KernelPCA
from tests.support.reference import assert_contract

need = pytest.importorskip
ROWS = np.random.default_rng(0).integers(0, 200, (12, 4)).astype(np.float32)
COLUMNS = dict(zip("abcd", ROWS.T, strict=True))


def saved():
    pa.parquet.write_table(pa.table({"emb": list(ROWS)}), "a.parquet")
    return "a.parquet"


def tensor():
    return need("torch").tensor(ROWS)


def data_set():
    return need("datasets").Dataset.from_dict({"emb": ROWS})


def transformed():
    halves = need("datasets").Dataset.from_dict({"emb": ROWS / 2})
    return halves.with_transform(lambda batch: {"emb": 2 * np.array(batch["emb"])})


def iterable_torch_data_set():
    pairs = {"__iter__": lambda _: ((row, 1) for row in tensor())}
    return type("Pairs", (need("torch").utils.data.IterableDataset,), pairs)()


def ragged_store():
    h5py = need("h5py")
    store = h5py.File("a.h5", "w").create_dataset("a", len(ROWS), h5py.vlen_dtype(ROWS.dtype))
    for index, row in enumerate(ROWS):
        store[index] = row
    return store


def nested(**options):
    return need("torch").nested.nested_tensor(list(tensor().split(5)), **options)


def image(pixels):
    return need("PIL.Image").fromarray(pixels.astype(np.uint8))


LOADER = "torch.utils.data.DataLoader(X, batch_size=1024)"
BATCHES = "(np.asarray(batch[key]) for batch in X.iter(1024))"
# Each case has a maker of the input, the name of its type, and the code that its error must give.
CASES = [
    (
        lambda: need("torch").utils.data.TensorDataset(tensor(), tensor()[:, 0]),
        "torch.TensorDataset",
        LOADER,
    ),
    (lambda: {"emb": ROWS}, "dict", "X[key]"),
    (lambda: COLUMNS, "dict", "pandas.DataFrame(X)"),
    (lambda: need("datasets").DatasetDict(emb=data_set()), "DatasetDict", "X[key]"),
    (lambda: need("zarr").group().create_group("g"), "zarr.Group", None),
    (lambda: set(map(tuple, ROWS)), "set", None),
    (saved, "str", "gpupca.read(X)"),
    (lambda: Path(saved()), "Path", "gpupca.read(X)"),
    (lambda: [saved()], "str", "gpupca.read(X)"),
    (lambda: pl.LazyFrame(COLUMNS), "polars.LazyFrame", "X.collect()"),
    (lambda: pa.dataset.dataset(saved()), "FileSystemDataset", "X.to_table()"),
    (lambda: pa.parquet.ParquetFile(saved()), "ParquetFile", None),
    (lambda: image(ROWS[None]), "PIL.Image", None),
    (
        lambda: [image(row.reshape(2, 2)) for row in ROWS],
        "PIL.Image",
        None,
    ),
    (lambda: data_set().to_iterable_dataset(), "IterableDataset", BATCHES),
    (transformed, "datasets.Dataset", BATCHES),
    (lambda: transformed()["emb"], "datasets.Column", None),
    (
        lambda: need("datasets").Dataset.from_dict(COLUMNS),
        "datasets.Dataset",
        "X.to_pandas()",
    ),
    (nested, "It is nested", "torch.vstack(X.unbind())"),
    (
        lambda: need("torch").quantize_per_tensor(tensor(), 1, 0, need("torch").quint8),
        "torch.Tensor",
        "X.dequantize()",
    ),
    (
        lambda: pd.DataFrame(COLUMNS).to_records(),
        "recarray",
        None,
    ),
    (
        lambda: pd.Series(map(json.dumps, ROWS.tolist())),
        "pandas.Series",
        None,
    ),
    (
        lambda: pd.Series([row.tobytes() for row in ROWS.astype(np.float32)]),
        "bytes",
        None,
    ),
    (lambda: pa.array([["a"], ["b"]]), "ListArray", None),
    (lambda: None, "NoneType", None),
    (PCA, "gpupca.PCA", None),
    (ragged_store, "h5py.Dataset", "np.asarray(X)"),
]
STREAMS = [
    (iterable_torch_data_set, "Pairs", LOADER),
    (lambda: (row for row in ROWS), "generator", None),
    (lambda: dict(enumerate(ROWS.tolist())).values(), "dict_values", "np.stack(list(X))"),
    (lambda: [{"emb": ROWS}], "dict", "(batch[key] for batch in batches)"),
]


def assert_refused_with_advice(calls, X, kind, code):
    for call in calls:
        with pytest.raises((TypeError, ValueError), match=kind) as caught:
            list(call(X))  # What looks like batches is refused once they are read.
        assert (code or "") in str(caught.value)
    if code:
        names = {"np": np, "pandas": pd, "gpupca": gpupca}
        names |= {"X": X, "batches": X, "key": "emb"}
        pca = PCA(2).fit(eval(code, names | ({"torch": need("torch")} if "torch" in code else {})))
        assert_contract(pca, ROWS)


@pytest.mark.filterwarnings("ignore:.*(nested tensors is in prototype|quantize)")
@pytest.mark.parametrize(("make", "kind", "code"), CASES, ids=[case[1] for case in CASES])
def test_other_types(make, kind, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = [
        PCA(2).fit,
        PCA(2).fit(ROWS).transform,
        IncrementalPCA(2).partial_fit,
        KernelPCA(2).fit,
    ]
    assert_refused_with_advice(calls, make(), kind, code)


@pytest.mark.parametrize(("make", "kind", "code"), STREAMS, ids=[case[1] for case in STREAMS])
def test_iterables_of_what_is_no_batch(make, kind, code):
    calls = [PCA(2).fit, lambda X: list(PCA(2).fit(ROWS).transform(X))]
    assert_refused_with_advice(calls, make(), kind, code)


def test_a_dictionary_of_keys_is_a_sparse_matrix_and_no_mapping():
    sparse = scipy.sparse.dok_array(ROWS)
    for pca in (
        PCA(2).fit(sparse),
        PCA(2).fit(iter([sparse])),
        IncrementalPCA(2).partial_fit(sparse),
    ):
        assert_contract(pca, ROWS)
