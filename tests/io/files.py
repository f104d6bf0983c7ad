"""Write test files with each format's own library."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import gpupca

ROWS = np.random.default_rng(0).standard_normal((50, 6)).astype(np.float32)
SUFFIXES = [".npy", ".npz", ".safetensors", ".pt", ".parquet", ".csv", ".tsv"]


def save(path, values):
    match path.suffix:
        case ".npy":
            np.save(path, values)
        case ".npz":
            np.savez_compressed(path, emb=values)
        case ".safetensors":
            save_file({"emb": values}, path)
        case ".pt":
            torch = pytest.importorskip("torch")
            torch.save(torch.from_numpy(values.copy()), path)
        case ".parquet":
            save_parquet(path, emb=list(values))
        case suffix:
            np.savetxt(path, values, delimiter="," if suffix == ".csv" else "\t")
    return path


def save_parquet(path, **columns):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table(columns), path, row_group_size=23)
    return path


def read_all(paths, **options):
    return np.concatenate(list(gpupca.read(paths, **options)))


def kept_of(dataset, name):
    return [value for batch in dataset.batches() for value in batch.kept[name].tolist()]
