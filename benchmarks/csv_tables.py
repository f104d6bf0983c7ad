"""Open and read CSV files once, against pyarrow.csv.read_csv, which makes none of the checks.

python benchmarks/csv_tables.py
python benchmarks/csv_tables.py --threads 1 --scale 0.1
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from measure import describe_machine, measure
from pyarrow import csv

import gpupca

SMALL = [(150, 4), (1_000, 16), (5_000, 64)]
LARGE = [(3_000_000, 8), (30_000, 768)]


def write_table(path, n_rows, width, as_vectors):
    values = np.random.default_rng(0).standard_normal((n_rows, width), np.float32)
    if as_vectors:
        lists = pa.FixedSizeListArray.from_arrays(values.ravel(), width).cast(pa.list_(pa.string()))
        columns = {
            "embedding": pc.binary_join_element_wise("[", pc.binary_join(lists, ","), "]", "")
        }
    else:
        columns = {f"x{index}": column for index, column in enumerate(values.T)}
    csv.write_csv(pa.table(columns), path)


def with_arrow(path, as_vectors):
    table = csv.read_csv(path)
    if as_vectors:  # Arrow reads the column as text, which its user must then split and convert.
        words = pc.split_pattern(pc.ascii_trim(table["embedding"], "[]"), ",")
        pc.list_flatten(words).cast(pa.float64())
    return len(table)


def with_gpupca(path):
    return sum(map(len, gpupca.read(path)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=pa.cpu_count(), help="for both readers")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the large files' rows")
    args = parser.parse_args()
    pa.set_cpu_count(args.threads)

    describe_machine("pyarrow", "numpy")
    print("| Table | Size (MB) | pyarrow (ms) | gpupca (ms) | Speed against pyarrow |")
    print("|---|--:|--:|--:|--:|")
    large = [(int(n_rows * args.scale), width) for n_rows, width in LARGE]
    cases = [(*shape, False) for shape in SMALL + large] + [(*large[-1], True)]
    for n_rows, width, as_vectors in cases:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            write_table(path, n_rows, width, as_vectors)
            calls = [partial(with_arrow, path, as_vectors), partial(with_gpupca, path)]
            (theirs, _, their_rows), (ours, _, our_rows) = measure(calls, rounds=3)
            assert their_rows == our_rows == n_rows
            print(
                f"| {n_rows:,} x {width}{', one column of vectors' * as_vectors} "
                f"| {path.stat().st_size / 1e6:.3g} | {1e3 * theirs:,.1f} | {1e3 * ours:,.1f} "
                f"| {theirs / ours:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
