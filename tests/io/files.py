"""Write test files with each format's own library."""

import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

import gpupca

ROWS = np.random.default_rng(0).standard_normal((50, 6)).astype(np.float32)
SUFFIXES = [".npy", ".npz", ".safetensors", ".pt", ".parquet", ".csv", ".tsv"]
SUFFIXES += [".arrow", ".jsonl", ".fvecs", ".fbin"]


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
        case ".arrow":
            save_arrow(path, pa.table({"emb": list(values)}))
        case ".jsonl":
            save_lines(path, [{"emb": row} for row in values.tolist()])
        case ".fvecs" | ".bvecs":
            path.write_bytes(b"".join(struct.pack("<i", len(r)) + r.tobytes() for r in values))
        case ".fbin" | ".u8bin" | ".i8bin":
            path.write_bytes(struct.pack("<II", *values.shape) + values.tobytes())
        case suffix:
            np.savetxt(path, values, delimiter="," if suffix == ".csv" else "\t")
    return path


def save_parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=23)
    return path


def save_arrow(path, table, new=pa.ipc.new_file):
    with new(path, table.schema) as writer:
        writer.write_table(table)
    return path


def save_lines(path, objects):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in objects))
    return path


def read_all(paths, **options):
    return np.concatenate(list(gpupca.read(paths, **options)))


def kept_of(dataset, name):
    return [value for batch in dataset.batches() for value in batch.kept[name].tolist()]
