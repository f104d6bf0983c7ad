"""What a command tells the user when it is done."""

import sys
import time
from typing import Any

import numpy as np

from gpupca.cli.scores import Written
from gpupca.io.dataset import Dataset
from gpupca.io.shard import listing

Lines = list[tuple[str, str]]


def describe_input(dataset: Dataset, n_rows: int) -> Lines:
    """Say what was read, and from which columns."""
    shards = dataset.shards
    source = shards[0].path if len(shards) == 1 else _files(len(shards))
    lines = [("read", f"{n_rows} x {dataset.width} {dataset.dtype} from {source}")]
    used = dataset.feature_names or list(dict.fromkeys(c for s in shards for c in s.columns))
    if used:
        lines.append(("columns", listing(used, 40)))
    if kept := shards[0].options.keep:
        lines.append(("kept", listing(kept)))
    return lines


def describe_fit(model: Any, dataset: Dataset) -> Lines:
    """Say how much variance the model keeps, and how it was found."""
    ratios = np.asarray(model.explained_variance_ratio_)
    lines = [
        ("variance kept", f"{ratios.sum():.2%} in {len(ratios)} of {dataset.width} components")
    ]
    if model.n_samples_ != dataset.n_rows:
        lines.append(("fitted on", f"a sample of {model.n_samples_} rows"))
    routes = [("route", line) for line in model.explain().splitlines()]
    return [*lines, *routes, ("device", model.device_)]


def describe_output(written: Written, output: str, is_folder: bool) -> Lines:
    """Say what was written."""
    where = f"{_files(written.files)} in {output}" if is_folder else output
    lines = [("wrote", f"{written.rows} x {written.width} {written.dtype} to {where}")]
    if written.skipped:
        lines.append(("skipped", f"{_files(written.skipped)}, finished in an earlier run"))
    if written.removed:
        lines.append(("removed", f"the earlier scores {listing(written.removed)}"))
    return lines


def advice(dataset: Dataset, centred: bool) -> list[str]:
    """Point out what the first rows suggest: a column that counts rows, or unit-length rows."""
    first = next(iter(dataset))[:1000].astype(np.float64)
    notes = []
    if len(first) > 2 and (table := next((s for s in dataset.shards if s.is_table), None)):
        names = dataset.feature_names or table.columns
        with np.errstate(over="ignore"):
            counts = (np.diff(first, axis=0) == 1).all(axis=0) & (first[0] % 1 == 0)
        if counters := [names[index] for index in np.flatnonzero(counts)]:
            notes.append(
                f"{listing(counters)} only counts rows, but was used as data: see --keep and --drop"
            )
    # 1% is wide enough for the rounding of bfloat16.
    if centred and np.allclose(np.hypot.reduce(first, axis=1), 1, atol=0.01):
        notes.append("the rows have unit length: for cosine search, --cosine keeps more neighbours")
    return notes


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count} files"


def print_summary(lines: Lines, notes: list[str], started: float) -> None:
    """Print the lines, the time since `started` (of `time.perf_counter`) and the notes."""
    elapsed = ("time", f"{time.perf_counter() - started:.2f} s")
    for label, text in [*lines, elapsed, *(("note", note) for note in notes)]:
        # A name that the terminal cannot show must not fail a run whose files are written.
        encoding = sys.stdout.encoding or "utf-8"
        print(f"{label:<14} {text}".encode(encoding, "backslashreplace").decode(encoding))
