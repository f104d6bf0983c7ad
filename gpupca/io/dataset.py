"""Read many files as one sequence of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.data.warning import warn_user
from gpupca.io.paths import Paths, find_files, open_shard
from gpupca.io.shard import Batch, ReadOptions, Shard, file_stamp, is_narrow, listing


@dataclass(frozen=True, eq=False)
class Dataset:
    """Files of one width. Each iteration reads them anew, as NumPy batches of bounded size."""

    shards: Sequence[Shard]
    width: int
    feature_names: list[str] | None
    """The names of the columns, in the order of the batches, if the files have names."""
    folder_notes: Sequence[str] = ()
    chosen_rows: NDArray[np.integer] | None = None

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (batch.values for batch in self.batches())

    def __repr__(self) -> str:
        return f"Dataset({listing([str(s.path) for s in self.shards], 4)}; {self.width} columns)"

    @property
    def n_rows(self) -> int:
        """The number of rows. Text files are read once to count theirs."""
        if self.chosen_rows is not None:
            return len(self.chosen_rows)
        return sum(shard.n_rows for shard in self.shards)

    @property
    def dtype(self) -> np.dtype[Any]:
        """A dtype that holds the values of every file."""
        dtypes = {shard.dtype for shard in self.shards}
        if len(dtypes) == 1:
            return dtypes.pop()
        return np.dtype(np.float32 if all(map(is_narrow, dtypes)) else np.float64)

    @property
    def options(self) -> ReadOptions:
        """The options with which every file is read."""
        return self.shards[0].options

    @property
    def notes(self) -> list[str]:
        """Notes on what was left out or assumed in reading, for a person to check."""
        found = [note for shard in self.shards for note in shard.notes]
        return list(dict.fromkeys([*self.folder_notes, *found]))

    def batches(self) -> Iterator[Batch]:
        """Yield the batches together with their kept columns."""
        batches = (batch for shard in self.shards for batch in self._aligned(shard))
        return batches if self.chosen_rows is None else _only(self.chosen_rows, batches)

    def sample(self, size: int, seed: int = 0) -> "Dataset":
        """Return up to `size` rows, drawn evenly from all the files and kept in their order."""
        if size >= self.n_rows:
            return self
        rows = np.sort(np.random.default_rng(seed).choice(self.n_rows, size, replace=False))
        return replace(
            self, chosen_rows=rows if self.chosen_rows is None else self.chosen_rows[rows]
        )

    def matching(self, width: int, names: Sequence[str] | None, owner: str) -> "Dataset":
        """Return these rows in the column order of `owner`, refusing files of other columns."""
        for shard in self.shards:
            _check_columns(shard, width, names, owner)
        if names is None or self.feature_names is None:
            return self
        return replace(self, feature_names=list(names))

    def _aligned(self, shard: Shard) -> Iterator[Batch]:
        if file_stamp(shard.path) != shard.stamp:
            raise ValueError(f"{shard.path} has changed since it was opened. Read it again.")
        names = shard.feature_names
        if names is None or self.feature_names in (None, names):
            return shard.batches()
        place = {name: index for index, name in enumerate(names)}
        order = [place[name] for name in self.feature_names or ()]
        return (Batch(batch.values[:, order], batch.kept) for batch in shard.batches())


def read(
    paths: Paths,
    *,
    column: str | Sequence[str] | None = None,
    keep: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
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
        .npy, .npz, .safetensors, .pt, .parquet, .csv or .tsv files, or folders of them. A file
        that several paths lead to is read once, and its scores are not read beside it.
    column : str or list of str, optional
        The tensor or list column that holds the data, or the table columns that do.
    keep : str or list of str
        Ids or labels that are not data. The result's `batches()` gives them beside the rows.
    drop : str or list of str
        Columns to leave out.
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
    options = ReadOptions(_names(column), _names(keep), _names(drop), input_dtype, header, encoding)
    dataset = open_dataset(paths, options)
    if labels := sorted({name for shard in dataset.shards for name in shard.index_columns}):
        message = f"Left out the row labels {listing(labels)}. Name them in keep= or drop=."
        warn_user(message)
    return dataset


def open_dataset(paths: Paths, options: ReadOptions) -> Dataset:
    """Open every file, and check that they have the same columns."""
    files, notes = find_files(paths)
    shards = [open_shard(path, options) for path in files]
    sized = [shard for shard in shards if shard.width is not None]
    if not sized:
        raise ValueError(f"{files[0]} has no rows.")
    first = next((shard for shard in sized if shard.feature_names), sized[0])
    dataset = Dataset(shards, first.width or 0, first.feature_names, notes)
    return dataset.matching(dataset.width, dataset.feature_names, str(first.path))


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
