"""Read many files as one sequence of rows."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.io.arrays import ArrayShard
from gpupca.io.manifest import check_one_model
from gpupca.io.paths import Paths, find_files, opener_of, partition_of
from gpupca.io.shard import ALL_OTHERS, Batch, ReadOptions, Shard, is_low_precision, listing

_BAR_DELAY = 0.5  # seconds before a bar appears


@dataclass(frozen=True, eq=False)
class Dataset:
    """Files of one width. Each iteration reads them anew, as NumPy batches of bounded size.

    Rows that `skip_missing` or a weight of 0 leaves out are not given or counted, unless the
    dataset comes from `in_place`.
    """

    shards: Sequence[Shard]
    width: int
    feature_names: list[str] | None
    """The names of the columns, in the order of the batches, if the files have names."""
    keep: Sequence[str]
    """The names of the kept columns."""
    notes: list[str]
    """What was left out or assumed in reading, for a person to check."""
    options: ReadOptions
    relative_paths: Mapping[Path, Path]  # each file's path below the folder that was named
    folders: Sequence[Path]  # that were named
    progress: bool | None = None
    task: str = "reading"  # the bar's label
    sampled_rows: NDArray[np.integer] | None = None
    is_in_place: bool = False

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (batch.values for batch in self.batches())

    def __repr__(self) -> str:
        return f"Dataset({listing(self.paths, 4)}; {self.width} columns)"

    @property
    def paths(self) -> list[Path]:
        return [shard.path for shard in self.shards]

    @property
    def n_rows(self) -> int:
        """The number of rows. Text files, and any with rows to leave out, are read to count."""
        if self.sampled_rows is not None:
            return len(self.sampled_rows)
        if uncounted := [shard for shard in self.shards if self._count(shard) is None]:
            deque(replace(self, shards=uncounted, task="counting")._all_batches(), maxlen=0)
        return sum(self._count(shard) or 0 for shard in self.shards)

    @property
    def max_rows(self) -> int | None:
        """A bound on `n_rows` that takes no pass, or None for text that has not been read."""
        counts = [shard.n_rows for shard in self.shards]
        if self.sampled_rows is not None:
            return len(self.sampled_rows)
        return None if None in counts else sum(filter(None, counts))

    @property
    def dtypes(self) -> set[np.dtype[Any]]:
        """The dtypes of the files that have rows."""
        return {shard.dtype for shard in [s for s in self.shards if not s.is_empty] or self.shards}

    @property
    def dtype(self) -> np.dtype[Any]:
        """A dtype that holds the values of every file."""
        if len(dtypes := self.dtypes) == 1:
            return dtypes.pop()
        return np.dtype(np.float32 if all(map(is_low_precision, dtypes)) else np.float64)

    @property
    def is_weighted(self) -> bool:
        """Whether `batches()` gives weights, which a fit then uses."""
        return self.options.mask is not None and not self.is_in_place

    def batches(self) -> Iterator[Batch]:
        """Yield the batches together with their kept columns and weights."""
        start, sample = 0, self.sampled_rows
        for batch in self._all_batches():
            ends = [start, start := start + len(batch.values)]
            if sample is None:
                yield batch
            elif len(rows := sample[slice(*np.searchsorted(sample, ends))]):
                yield batch.take(rows - ends[0])
        if not start and len(self.shards) == len(self.relative_paths) and self.in_place().n_rows:
            raise ValueError(
                f"Every row of {listing(self.paths, 4)} is left out, for a null, a NaN or a weight "
                f"of 0. To see a column at fault, omit {self.options.spell('skip_missing', True)}."
            )

    def in_place(self) -> "Dataset":
        """Return every row of the files. A batch's `missing` marks the rows that lack a value."""
        return replace(self, sampled_rows=None, is_in_place=True)

    def sample(self, size: int, seed: int = 0) -> "Dataset":
        """Return up to `size` rows, drawn evenly from all the files and kept in their order."""
        if size >= self.n_rows:
            return self
        rows = np.sort(np.random.default_rng(seed).choice(self.n_rows, size, replace=False))
        earlier = self.sampled_rows
        return replace(self, sampled_rows=rows if earlier is None else earlier[rows])

    def constants(self, shard: Shard) -> dict[str, str | None]:
        """Return the kept columns that a file lacks, with any values that its folders give them."""
        partition = partition_of(self.relative_paths[shard.path]) if self.keep else {}
        return {name: partition.get(name) for name in self.keep if name not in shard.keep}

    def _count(self, shard: Shard) -> int | None:
        return shard.n_used if self.options.may_skip_rows and not self.is_in_place else shard.n_rows

    def _all_batches(self) -> Iterator[Batch]:
        with self._progress_bar() as bar:
            for shard in self.shards:
                constants = self.constants(shard)
                for batch in shard.batches():
                    length = len(batch.values)
                    batch.kept.update({n: _repeat(text, length) for n, text in constants.items()})
                    if not self.is_in_place and self.options.may_skip_rows and not batch.used.all():
                        batch = replace(batch.take(np.flatnonzero(batch.used)), missing=None)
                    yield from [batch] if len(batch.values) else []
                    if bar is not None:
                        bar.update(length)

    def _progress_bar(self) -> Any:
        is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        if not (is_watched if self.progress is None else self.progress):
            return nullcontext()
        from tqdm import tqdm

        total = self.in_place().max_rows
        return tqdm(None, self.task, total, False, unit=" rows", unit_scale=True, delay=_BAR_DELAY)


def _repeat(text: str | None, count: int) -> Any:
    import pyarrow as pa

    return pa.repeat(pa.scalar(text, pa.string()), count)


def read(
    paths: Paths,
    *,
    column: str | Sequence[str] | None = None,
    keep: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    skip_missing: bool = False,
    mask: str | None = None,
    input_dtype: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    check_totals: bool = True,
    encoding: str = "utf-8-sig",
    progress: bool | None = None,
) -> Dataset:
    """Read files or folders as NumPy batches that can be iterated again, as `PCA.fit` takes them.

    Memory does not depend on the size of the files, and values keep their stored dtype. Every
    file's layout is checked at once; a bad value is refused, with its place, when it is reached.

    Parameters
    ----------
    paths : path or iterable of paths
        .npy, .npz, .safetensors, .pt, .parquet, .arrow, .jsonl, .csv, .tsv, .vec, .txt, .fvecs or
        .fbin files, or folders of them. Text may be compressed, as in .csv.gz.
    column : str or list of str, optional
        The tensor or list column that holds the data, or the table columns that do. A dotted path
        such as "body.data.0.embedding" leads into structs and lists.
    keep : str or list of str
        Ids or labels that are not data. The result's `batches()` gives them beside the rows.
        "*" stands for all the other columns.
    drop : str or list of str
        Columns to leave out.
    skip_missing : bool
        Leave out the rows that have a null or NaN. The result's `in_place()` still gives them.
    mask : str, optional
        The column or array that has a weight for each row, which a fit uses as `sample_weight`.
        Rows of weight 0 are left out, whatever they hold.
    input_dtype : str, optional
        What stored raw values or integers really are: "bfloat16", "float16", "int16", "uint16",
        "float8_e4m3fn" or "float8_e5m2".
    header : bool, optional
        Whether a CSV has a header, for one whose first row could be either.
    decimal : "." or ",", optional
        A CSV's decimal mark. The other mark may then group thousands.
    check_totals : bool
        Refuse a CSV whose first row, or one of its last, is the sum of the others.
    encoding : str
        The encoding of text files.
    progress : bool, optional
        Whether a long pass shows a bar. By default it does on a terminal or in a notebook.

    Examples
    --------
    >>> import tempfile, gpupca
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/part1.npy", np.eye(4))
    ...     np.save(f"{folder}/part2.npy", np.ones((3, 4)))
    ...     gpupca.PCA(1).fit(gpupca.read(folder)).n_samples_
    7
    """
    of_text = header, decimal, check_totals, encoding
    options = ReadOptions(column, keep, drop, skip_missing, mask, input_dtype, *of_text)
    return replace(open_dataset(paths, options), progress=progress)


def open_dataset(paths: Paths, options: ReadOptions) -> Dataset:
    """Open every file, choose the columns, and check that all have the same width."""
    relative_paths, folders, notes = find_files(paths)
    shards = [_open_file(path, options) for path in relative_paths]
    for folder in folders:
        check_one_model({s.path: s.model for s in shards if s.path.is_relative_to(folder)})
    keys = list({key: 0 for path in relative_paths.values() for key in partition_of(path)})
    filled = [shard for shard in shards if not shard.is_empty]
    if options.not_data and filled:
        known = {ALL_OTHERS, *keys}.union(*(shard.fields for shard in filled))
        filled[0].check_names(name for name in (*options.keep, *options.drop) if name not in known)
    if tables := [shard for shard in shards if not isinstance(shard, ArrayShard)]:
        from gpupca.io.columns import choose_columns

        notes += choose_columns(tables, keys, options)
    first = next((shard for shard in filled or shards if shard.width), None)
    if first is None or first.width is None:
        raise ValueError(f"{shards[0].path} is empty: it has no rows, or no vector among them.")
    for shard in shards:
        if not shard.width or shard.is_empty:
            shard.set_shape((*first.inner_shape, first.width))
            shard.dtype = first.dtype
        elif shard.width != first.width:
            widths = f"{shard.path} has {shard.width} columns, where {first.path} has {first.width}"
            raise ValueError(f"{widths}. Leave it out, or write it again.")
    held = [name for shard in shards for name in shard.keep] + keys
    others = [name for name in held if name not in options.drop]
    keep = list({name: 0 for n in options.keep for name in (others if n == ALL_OTHERS else [n])})
    notes += dict.fromkeys(note for shard in filled for note in shard.notes)
    named = (s for s in filled or shards if s.is_table and s.has_names)
    names = next((list(shard.columns) for shard in named), None)
    return Dataset(shards, first.width, names, keep, notes, options, relative_paths, folders)


def _open_file(path: Path, options: ReadOptions) -> Any:
    """Open a file as a `Shard`, importing only what its format needs."""
    module, opener = opener_of(path).split(".")
    if module == "torch_file" and not find_spec("torch"):
        raise ImportError(f'{path} needs torch: run pip install ".[torch]" in the gpupca clone.')
    return getattr(import_module(f"gpupca.io.{module}"), opener)(path, options)
