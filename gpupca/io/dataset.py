"""Read many files as one sequence of rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.data.warning import warn_user
from gpupca.io.folders import partition_of
from gpupca.io.gaps import Census, checked_batches
from gpupca.io.paths import Paths, find_files, open_shard
from gpupca.io.shard import ALL_OTHERS, Batch, ReadOptions, Shard, file_stamp, is_narrow, listing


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
    relative_paths: Mapping[Path, Path]  # Each file has this path below the folder that was named.
    folder_notes: Sequence[str] = ()
    chosen_rows: NDArray[np.integer] | None = None
    is_in_place: bool = False
    census: Census = field(default_factory=Census)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (batch.values for batch in self.batches())

    def __repr__(self) -> str:
        return f"Dataset({listing([str(s.path) for s in self.shards], 4)}; {self.width} columns)"

    @property
    def n_rows(self) -> int:
        """The number of rows. Text files, and any with rows to leave out, are read to count."""
        if self.chosen_rows is not None:
            return len(self.chosen_rows)
        return sum(map(self._count, self.shards))

    @property
    def most_rows(self) -> int:
        """A bound on `n_rows` that needs no look at the values."""
        return self.in_place().n_rows if self.chosen_rows is None else len(self.chosen_rows)

    @property
    def dtypes(self) -> set[np.dtype[Any]]:
        """The dtypes of the files that have rows."""
        return {shard.dtype for shard in [s for s in self.shards if not s.is_empty] or self.shards}

    @property
    def dtype(self) -> np.dtype[Any]:
        """A dtype that holds the values of every file."""
        if len(dtypes := self.dtypes) == 1:
            return dtypes.pop()
        return np.dtype(np.float32 if all(map(is_narrow, dtypes)) else np.float64)

    @property
    def options(self) -> ReadOptions:
        """The options with which the files are read."""
        return self.shards[0].options

    @property
    def is_weighted(self) -> bool:
        """Whether `batches()` gives weights, which a fit then uses."""
        return self.options.mask is not None and not self.is_in_place

    @property
    def notes(self) -> list[str]:
        """Notes on what was left out or assumed in reading, for a person to check."""
        found = [note for shard in self.shards for note in shard.notes]
        return list(dict.fromkeys([*self.folder_notes, *found]))

    def batches(self) -> Iterator[Batch]:
        """Yield the batches together with their kept columns and weights."""
        batches = (batch for shard in self.shards for batch in self._batches_of(shard))
        yield from batches if self.chosen_rows is None else _only(self.chosen_rows, batches)
        has_all_files = len(self.shards) == len(self.relative_paths)
        if has_all_files and self._leaves_out and self.n_rows == 0 < self.most_rows:
            raise ValueError(
                f"Every row of {listing([str(s.path) for s in self.shards], 4)} is left out, for a "
                "null, a NaN or a weight of 0. If one column is the cause, name it in --drop."
            )

    def in_place(self) -> "Dataset":
        """Return every row of the files. A batch's `missing` marks the rows that lack a value."""
        return replace(self, chosen_rows=None, is_in_place=True)

    def sample(self, size: int, seed: int = 0) -> "Dataset":
        """Return up to `size` rows, drawn evenly from all the files and kept in their order."""
        if size >= self.n_rows:
            return self
        rows = np.sort(np.random.default_rng(seed).choice(self.n_rows, size, replace=False))
        return replace(
            self, chosen_rows=rows if self.chosen_rows is None else self.chosen_rows[rows]
        )

    def locate(self, row: int) -> tuple[Shard, int]:
        """Return the file that a row comes from, and its number among all of that file's rows."""
        row = row if self.chosen_rows is None else int(self.chosen_rows[row])
        for shard in self.shards:
            if row < self._count(shard):
                break
            row -= self._count(shard)
        return shard, self.census.stored_row(shard, row) if self._leaves_out else row

    def matching(self, width: int, names: Sequence[str] | None, owner: str) -> "Dataset":
        """Return these rows in the column order of `owner`, refusing files of other columns."""
        for shard in self.shards:
            _check_columns(shard, width, names, owner)
        if names is None or self.feature_names is None:
            return self
        return replace(self, feature_names=list(names))

    @property
    def _leaves_out(self) -> bool:
        return self.options.may_leave_out and not self.is_in_place

    def _count(self, shard: Shard) -> int:
        return self.census.n_used(shard) if self._leaves_out else shard.n_rows

    def _batches_of(self, shard: Shard) -> Iterator[Batch]:
        if file_stamp(shard.path) != shard.stamp:
            raise ValueError(f"{shard.path} has changed since it was opened. Read it again.")
        names, order = shard.feature_names, None
        if names is not None and self.feature_names not in (None, names):
            place = {name: index for index, name in enumerate(names)}
            order = [place[name] for name in self.feature_names or ()]
        # A kept column that the file lacks has the value that its folders give it, or else none.
        partition = dict(shard.options.partition)
        constants = {name: partition.get(name) for name in self.keep if name not in shard.keep}
        for batch in self.census.used_rows(shard) if self._leaves_out else checked_batches(shard):
            added = {n: np.full(len(batch.values), value, object) for n, value in constants.items()}
            values = batch.values if order is None else batch.values[:, order]
            yield replace(batch, values=values, kept=batch.kept | added)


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
    encoding: str = "utf-8-sig",
) -> Dataset:
    """Read files or folders as NumPy batches that can be iterated again, as `PCA.fit` takes them.

    Memory does not depend on the size of the files, and values keep their stored dtype. Every
    file's layout is checked at once; a bad value is refused, with its place, when it is reached.

    Parameters
    ----------
    paths : path or iterable of paths
        .npy, .npz, .safetensors, .pt, .parquet, .arrow, .jsonl, .csv, .tsv, .fvecs or .fbin files,
        or folders of them, with their subfolders. A file that several paths lead to is read
        once, and its scores are not read beside it.
    column : str or list of str, optional
        The tensor or list column that holds the data, or the table columns that do.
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
    input_dtype : {"bfloat16", "float16", "int16", "uint16"}, optional
        What stored 16-bit integers really are.
    header : bool, optional
        Whether a text table has a header, for one whose first row could be either.
    encoding : str
        The encoding of text tables.

    Examples
    --------
    >>> import tempfile, gpupca
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/part1.npy", np.eye(4))
    ...     np.save(f"{folder}/part2.npy", np.ones((3, 4)))
    ...     gpupca.PCA(1).fit(gpupca.read(folder)).n_samples_
    7
    """
    names = _names(column), _names(keep), _names(drop)
    options = ReadOptions(*names, input_dtype, header, encoding, skip_missing, mask)
    dataset = open_dataset(paths, options)
    if labels := sorted({name for shard in dataset.shards for name in shard.index_columns}):
        message = f"Left out the row labels {listing(labels)}. Name them in keep= or drop=."
        warn_user(message)
    below = [str(path) for path, relative in dataset.relative_paths.items() if relative.parent.name]
    if 0 < len(below) < len(dataset.shards):
        warn_user(
            f"The subfolders' files {listing(below, 4)} are read with those above them. If they "
            "are other data, such as queries or backups, name the files to read."
        )
    return dataset


def open_dataset(paths: Paths, options: ReadOptions) -> Dataset:
    """Open every file, and check that they have the same columns."""
    files, notes = find_files(paths)
    shards = _open_shards(files, options)
    sized = [shard for shard in shards if shard.width is not None]
    if not sized:
        if blank := next((shard for shard in shards if not shard.is_empty), None):
            raise ValueError(
                f"{blank.path} has only nulls in {listing(blank.columns)}. Name the data with "
                "--column, or leave that out with --drop."
            )
        raise ValueError(f"{shards[0].path} is empty: it has no rows.")
    sized = [shard for shard in sized if not shard.is_empty] or sized
    first = next((shard for shard in sized if shard.feature_names), sized[0])
    for shard in shards:
        if shard.width is None or (shard.is_empty and not first.is_empty):
            shard.take_form_of(first)
    if empty := [str(shard.path) for shard in shards if shard.is_empty]:
        notes += [f"no rows in {listing(empty)}"] if len(empty) < len(shards) else []
    keep = _kept_names(shards, options)
    keys = dict.fromkeys(key for shard in shards for key, _ in shard.options.partition)
    if unused := [key for key in keys if key not in (*keep, *options.named)]:
        notes.append(f"not used as data: the partition keys {listing(unused)}")
    dataset = Dataset(shards, first.width or 0, first.feature_names, keep, files, notes)
    return dataset.matching(dataset.width, dataset.feature_names, str(first.path))


def _open_shards(files: Mapping[Path, Path], options: ReadOptions) -> list[Shard]:
    """Open each file by itself. If that leaves doubt, open it again with what the others hold.

    A file whose vectors are all null, for one, looks like a table of its other columns.
    """
    own = {
        path: replace(options, partition=partition_of(relative) or options.partition)
        for path, relative in files.items()
    }
    shards = {}
    for path in files:
        with suppress(ValueError):  # The second opening raises it, if it still holds.
            shards[path] = open_shard(path, own[path])
    names = frozenset(name for shard in shards.values() for name in shard.stored_names)
    vectors = next((s.list_column for s in shards.values() if s.list_column), None)
    for path in files:
        if path not in shards or (vectors and shards[path].is_table):
            told = replace(own[path], names_elsewhere=names, vectors_elsewhere=vectors)
            shards[path] = open_shard(path, told)
    return [shards[path] for path in files]


def _kept_names(shards: Sequence[Shard], options: ReadOptions) -> list[str]:
    """Return the kept columns, with "*" replaced by what any file or its folders have."""
    held = [name for shard in shards if not shard.is_empty for name in shard.keep]
    held += [key for shard in shards for key, _ in shard.options.partition]
    others = [name for name in held or shards[0].keep if name not in options.drop]
    groups = (others if name == ALL_OTHERS else [name] for name in options.keep)
    return list(dict.fromkeys(name for group in groups for name in group))


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _check_columns(shard: Shard, width: int, names: Sequence[str] | None, owner: str) -> None:
    if names is not None and shard.feature_names is not None:
        if missing := sorted(set(names) - set(shard.feature_names)):
            raise ValueError(
                f"{shard.path} lacks the columns {listing(missing)} of {owner}. "
                f"It has {listing(shard.feature_names)}."
            )
        if extra := sorted(set(shard.feature_names) - set(names)):
            raise ValueError(
                f"{shard.path} has the columns {listing(extra)}, which {owner} lacks. "
                "Remove them, or name them with --keep or --drop."
            )
    if shard.width not in (None, width):
        raise ValueError(
            f"{shard.path} has {shard.width} columns, where {owner} has {width}. "
            "Leave it out, or write it again."
        )


def _only(rows: NDArray[np.integer], batches: Iterator[Batch]) -> Iterator[Batch]:
    start = 0
    for batch in batches:
        low, high = np.searchsorted(rows, [start, start + len(batch.values)])
        if high > low:
            yield batch.take(rows[low:high] - start)
        start += len(batch.values)
