"""Reduce a folder of shards with the command line, and one of a tenth of the rows.

    python benchmarks/folder.py                  # 4 GB; needs 6 GB of free disk
    python benchmarks/folder.py --gigabytes 0.5 --format parquet

It prints each run's time and peak resident memory, and fails if that memory reaches 1 GB.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

WIDTH, COMPONENTS = 768, 128
MEMORY_LIMIT = 10**9


def write_shards(folder: Path, rows: int, shards: int, suffix: str) -> None:
    """Write float32 rows with variances 1/i along random directions, and mean 0.1."""
    import numpy as np
    from safetensors.numpy import save_file

    folder.mkdir()
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0]
    mixing = (directions / np.sqrt(np.arange(1, WIDTH + 1))).T.astype(np.float32)
    for number in range(shards):
        values = rng.standard_normal((rows // shards, WIDTH), np.float32) @ mixing + 0.1
        path = folder / f"shard{number}.{suffix}"
        if suffix == "npy":
            np.save(path, values)
        elif suffix == "safetensors":
            save_file({"embedding": values}, path)
        elif suffix == "pt":
            import torch

            torch.save(torch.from_numpy(values), path)
        else:
            import pyarrow as pa
            import pyarrow.parquet as pq

            column = pa.FixedSizeListArray.from_arrays(values.ravel(), WIDTH)
            pq.write_table(pa.table({"embedding": column}), path)


def reduce(folder: Path, device: str) -> tuple[float, float, int]:
    """Return the command's own time, its time with Python's start, and its peak memory."""
    command = [sys.executable, "-m", "gpupca", "reduce", folder, f"-k={COMPONENTS}"]
    command += [f"--output={folder}.npy", f"--device={device}"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        summary = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("gpupca reduce failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return float(re.search(r"(?m)^time +(\S+)", summary)[1]), time.perf_counter() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=4, help="the larger folder's size")
    parser.add_argument("--shards", type=int, default=4, help="files in each folder")
    parser.add_argument("--format", default="npy", choices=["npy", "safetensors", "pt", "parquet"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scratch", help="where to write (default: the temporary folder)")
    args = parser.parse_args()

    tenth = int(args.gigabytes * 1e8 / (4 * WIDTH)) // args.shards * args.shards
    print(f"gpupca reduce, {WIDTH} float32 columns, k = {COMPONENTS}, {args.shards} {args.format}")
    print("| Rows | Size (GB) | Time (s) | With start-up (s) | Peak memory (MB) |")
    print("|---|---|---|---|---|")
    runs = []
    for rows in (tenth, 10 * tenth):
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            folder = Path(scratch, "shards")
            # In another process: on Linux a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_shards, folder, rows, args.shards, args.format).result()
            seconds, wall, peak = reduce(folder, args.device)
        size = rows * WIDTH * 4 / 1e9
        print(f"| {rows:,} | {size:.2f} | {seconds:.1f} | {wall:.1f} | {peak / 1e6:.0f} |")
        runs.append((seconds, peak))
    print(f"Ten times the rows took {runs[1][0] / runs[0][0]:.1f} times as long.")
    if max(peak for _, peak in runs) >= MEMORY_LIMIT:
        sys.exit("Peak memory reached 1 GB.")


if __name__ == "__main__":
    main()
