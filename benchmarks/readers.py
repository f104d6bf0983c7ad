"""Time `gpupca.read` on each format, against the format's own library.

    python benchmarks/readers.py [--rows 100 20000] [--only parquet jsonl]

The library loads the whole file as one NumPy array, and checks nothing. gpupca opens the file and
goes through its batches, checking every value. Files are in the page cache.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import safetensors.numpy
import torch
from faiss.contrib import vecs_io
from measure import describe_machine, measure

import gpupca

WIDTH = 384
NARROW = 8  # A narrow format holds the same values in this many columns.


def vectors(rows):
    starts = np.arange(0, rows.size + 1, WIDTH, dtype=np.int32)
    return pa.table({"emb": pa.ListArray.from_arrays(starts, rows.ravel())})


def columns(rows):
    return pa.table({f"x{index}": column for index, column in enumerate(rows.T)})


def from_vectors(table):
    return table["emb"].combine_chunks().flatten().to_numpy().reshape(-1, WIDTH)


def from_columns(table):
    return np.stack([column.to_numpy() for column in table.columns]).T


def write_arrow(new, rows, path):
    with new(path, vectors(rows).schema) as writer:
        writer.write_table(vectors(rows), max_chunksize=1000)


def write_lines(rows, path):
    with open(path, "w") as file:
        file.writelines(json.dumps({"emb": row.tolist()}) + "\n" for row in rows)


def write_csv(rows, path):
    pa.csv.write_csv(columns(rows), path)


def read_csv(path):
    return from_columns(pa.csv.read_csv(path))


def write_pgvector(rows, path):
    texts = pc.binary_join(vectors(rows)["emb"].cast(pa.list_(pa.string())), ",")
    pa.csv.write_csv(pa.table({"emb": pc.binary_join_element_wise("[", texts, "]", "")}), path)


def read_pgvector(path):
    cells = pc.split_pattern(pc.ascii_trim(pa.csv.read_csv(path)["emb"], "[]"), ",")
    return from_vectors({"emb": cells.cast(pa.list_(pa.float64()))})


def write_words(rows, path):
    with open(path, "w") as file:
        file.write(f"{len(rows)} {WIDTH}\n")
        file.writelines(f"word{n} {' '.join(map(str, row))}\n" for n, row in enumerate(rows))


def read_words(path):
    reading = pa.csv.ReadOptions(skip_rows=1, autogenerate_column_names=True)
    table = pa.csv.read_csv(path, reading, pa.csv.ParseOptions(delimiter=" "))
    return from_columns(table.remove_column(0))


def write_fbin(rows, path):
    Path(path).write_bytes(np.uint32(rows.shape).tobytes() + rows.tobytes())


# Each format has its file's name, its library, and that library's writer and reader.
FORMATS = {
    "npy": ("a.npy", "NumPy", lambda rows, path: np.save(path, rows), np.load),
    "npz": (
        "a.npz",
        "NumPy",
        lambda rows, path: np.savez(path, emb=rows),
        lambda path: np.load(path)["emb"],
    ),
    "safetensors": (
        "a.safetensors",
        "safetensors",
        lambda rows, path: safetensors.numpy.save_file({"emb": rows}, path),
        lambda path: safetensors.numpy.load_file(path)["emb"],
    ),
    "pt": (
        "a.pt",
        "torch",
        lambda rows, path: torch.save(torch.from_numpy(rows), path),
        lambda path: torch.load(path).numpy(),
    ),
    "fvecs": (
        "a.fvecs",
        "faiss",
        lambda rows, path: vecs_io.fvecs_write(path, rows),
        vecs_io.fvecs_read,
    ),
    "fbin": (
        "a.fbin",
        "NumPy",
        write_fbin,
        lambda path: np.fromfile(path, np.float32, offset=8).reshape(-1, WIDTH),
    ),
    "parquet": (
        "a.parquet",
        "pyarrow",
        lambda rows, path: pq.write_table(vectors(rows), path),
        lambda path: from_vectors(pq.read_table(path)),
    ),
    "parquet-table": (
        "a.parquet",
        "pyarrow",
        lambda rows, path: pq.write_table(columns(rows), path),
        lambda path: from_columns(pq.read_table(path)),
    ),
    "arrow": (
        "a.arrow",
        "pyarrow",
        partial(write_arrow, pa.ipc.new_file),
        lambda path: from_vectors(pa.ipc.open_file(pa.memory_map(path)).read_all()),
    ),
    "arrow-stream": (
        "a.arrow",
        "pyarrow",
        partial(write_arrow, pa.ipc.new_stream),
        lambda path: from_vectors(pa.ipc.open_stream(pa.memory_map(path)).read_all()),
    ),
    "jsonl": (
        "a.jsonl",
        "pyarrow",
        write_lines,
        lambda path: from_vectors(pa.json.read_json(path)),
    ),
    "csv": ("a.csv", "pyarrow", write_csv, read_csv),
    "csv-narrow": ("a.csv", "pyarrow", write_csv, read_csv),
    "csv-vectors": ("a.csv", "pyarrow", write_pgvector, read_pgvector),
    "vec": ("a.vec", "pyarrow", write_words, read_words),
}


def count_rows(path):
    return sum(map(len, gpupca.read(path)))


def time_format(name, n_rows, folder, rounds):
    """Return gpupca's seconds, its speed against the library, and the extra bytes of each."""
    file_name, _, write, read = FORMATS[name]
    rows = np.random.default_rng(0).standard_normal((n_rows, WIDTH), np.float32)
    rows = rows.reshape(-1, NARROW) if name.endswith("narrow") else rows
    path = str(Path(folder, file_name))
    write(rows, path)
    for found in (read(path), np.concatenate(list(gpupca.read(path)))):
        np.testing.assert_array_equal(found.astype(np.float32), rows)
    del found
    pa.default_memory_pool().release_unused()
    # gpupca goes first, so that it finds no memory that the library has left in Arrow's pool.
    ours, theirs = measure([partial(count_rows, path), lambda: len(read(path))], rounds)
    return ours[0], theirs[0] / ours[0], ours[1], theirs[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 20_000])
    parser.add_argument("--only", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    describe_machine("numpy", "pyarrow", "safetensors", "torch", "faiss-cpu")
    sizes = "".join(f" {n_rows:,} rows (ms) | Speed |" for n_rows in args.rows)
    print(f"| Format | Library |{sizes} Extra memory (MB) | The library's (MB) |")
    print("|---|---|" + "--:|--:|" * (len(args.rows) + 1))
    for name in args.only:
        cells = [name, FORMATS[name][1]]
        for n_rows in args.rows:
            with tempfile.TemporaryDirectory() as folder:
                seconds, speed, *memory = time_format(name, n_rows, folder, args.rounds)
            cells += f"{1e3 * seconds:,.1f}", f"{speed:.2f}"
        cells += (f"{size / 1e6:,.0f}" for size in memory)  # These are of the last size.
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
