"""Open the files that a command was given, and read them with a progress bar."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from gpupca.io.dataset import Dataset, open_dataset
from gpupca.io.shard import Batch, ReadOptions


def open_inputs(args: Namespace, labels: Sequence[str] = ()) -> Dataset:
    """Open the INPUT files as the reading options say. `labels` are further columns to keep."""
    options = ReadOptions(
        columns=tuple(args.column),
        keep=tuple(dict.fromkeys([*args.keep, *labels])),
        drop=tuple(args.drop),
        input_dtype=args.input_dtype,
        header=args.header,
        encoding=args.encoding,
        skip_missing=args.skip_missing,
        mask=args.mask,
    )
    return open_dataset(args.inputs, options)


def sampled(dataset: Dataset, args: Namespace) -> Dataset:
    """Return the rows that --sample asks for."""
    return dataset if args.sample is None else dataset.sample(args.sample, args.seed)


def input_files(dataset: Dataset) -> list[Path]:
    """Return the files that are read. No output may replace them."""
    return [shard.path for shard in dataset.shards]


def progress_bar(dataset: Dataset, task: str) -> Any:
    """Return a bar over the dataset's rows, which shows only on a terminal."""
    total = dataset.most_rows if sys.stderr.isatty() else None  # A CSV takes a pass to count.
    return tqdm(desc=task, total=total, unit=" rows", unit_scale=True, leave=False, disable=None)


def counted(batches: Iterable[Batch], bar: Any) -> Iterator[Batch]:
    """Yield the batches, and advance the bar as each is used."""
    for batch in batches:
        yield batch
        bar.update(len(batch.values))


def load_rows(dataset: Dataset) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Read every row into one array. Return it, and the rows' weights if they have any."""
    values = np.empty((dataset.most_rows, dataset.width), dataset.dtype)
    start, weights = 0, []
    with progress_bar(dataset, "reading") as bar:
        for batch in counted(dataset.batches(), bar):
            values[start : start + len(batch.values)] = batch.values
            start += len(batch.values)
            weights += [] if batch.weights is None else [batch.weights]
    return values[:start], np.concatenate(weights) if weights else None
