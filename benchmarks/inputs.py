"""Fit the same rows from each kind of container, small and large, beside a NumPy array.

    python benchmarks/inputs.py                  # 1,000 and 400,000 rows; needs 2 GB of free disk
    python benchmarks/inputs.py --rows 100000 --only Arrow

It prints each fit's time, and the rise in resident memory that the fit causes.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import datasets
import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import zarr
from measure import median_seconds, peak_bytes

from gpupca import PCA

WIDTH, COMPONENTS, CHUNK_ROWS = 384, 64, 1000


def arrow_chunks(X):
    column = pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH)
    return pa.chunked_array(column[at : at + CHUNK_ROWS] for at in range(0, len(X), CHUNK_ROWS))


def data_set(X):
    return datasets.Dataset(pa.table({"emb": arrow_chunks(X)}), fingerprint="benchmark")


CONTAINERS = {
    "NumPy array": lambda X, _: X,
    "Arrow column, in chunks of 1,000": lambda X, _: arrow_chunks(X),
    "Polars column": lambda X, _: pl.Series(X),
    "pandas column of arrays": lambda X, _: pd.Series(list(X)),
    "Hugging Face column": lambda X, _: data_set(X)["emb"],
    "Hugging Face column, shuffled": lambda X, _: data_set(X).shuffle(seed=0)["emb"],
    "h5py, not compressed": lambda X, path: h5py.File(path, "w").create_dataset("emb", data=X),
    "zarr, default chunks and codec": lambda X, path: zarr.create_array(path, data=X),
    "float8 array": lambda X, _: X.astype(ml_dtypes.float8_e4m3fn),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 400_000])
    parser.add_argument("--only", default="", help="a part of the names of the containers to time")
    parser.add_argument("--scratch", help="where to write (default: the temporary folder)")
    args = parser.parse_args()

    rows = np.random.default_rng(0).standard_normal((max(args.rows), WIDTH), np.float32)
    rows /= np.sqrt(np.arange(1, WIDTH + 1, dtype=np.float32))
    print(f"PCA({COMPONENTS}).fit of {WIDTH} float32 columns")
    print("| Input |", *(f"{count:,} rows (ms) | Memory (MB) |" for count in args.rows))
    print("|---|" + "--:|--:|" * len(args.rows))
    for name in (name for name in CONTAINERS if args.only in name):
        cells = []
        for count in args.rows:
            with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
                X = CONTAINERS[name](rows[:count], Path(scratch, "store"))
                fit = partial(PCA(COMPONENTS).fit, X)
                seconds, size = median_seconds(fit, budget=0.5), peak_bytes(fit)[0]
            cells.append(f"{1e3 * seconds:,.0f} | {size / 1e6:.0f} |")
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
