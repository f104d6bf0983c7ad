"""The interface of every reader, which gives one file's rows as batches of bounded size."""

import codecs
import errno
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.backends import HOST
from gpupca.io.limits import UnreadableError

BATCH_VALUES = 2**22  # This was chosen to keep a batch of float64 within 32 MiB.
ALL_OTHERS = "*"  # In `keep`, this stands for every column that is not data and is not dropped.
MISSING_REMEDY = "Remove the row, fill in the value, or pass --skip-missing."
_INPUT_DTYPES = ("bfloat16", "float16", "int16", "uint16")
_MACHINE_FAULTS = (errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EMFILE)


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read`, which say what in each file is the data and how it is stored."""

    columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    input_dtype: str | None = None
    header: bool | None = None
    encoding: str = "utf-8-sig"
    skip_missing: bool = False
    mask: str | None = None
    # These are the keys and values that one file takes from its folders, such as year=2024.
    partition: tuple[tuple[str, str | None], ...] = ()
    # A file that is unclear by itself is told the other files' names, and their column of vectors.
    names_elsewhere: frozenset[str] = field(default=frozenset(), repr=False)
    vectors_elsewhere: str | None = None

    def __post_init__(self) -> None:
        if self.input_dtype not in (None, *_INPUT_DTYPES):
            raise ValueError(f"input_dtype is {self.input_dtype!r}. Use one of {_INPUT_DTYPES}.")
        if twice := _repeated(self.columns + self.drop) or _repeated(self.keep + self.drop):
            raise ValueError(f"{twice[0]!r} is named twice. Read it, keep it or drop it, once.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"{self.encoding!r} is no encoding. Try utf-16 or cp1252.") from None

    @property
    def named(self) -> tuple[str, ...]:
        """Every name that the user gave."""
        return (*self.columns, *self.set_aside)

    @property
    def set_aside(self) -> tuple[str, ...]:
        """The names that the user said are not data."""
        masks = () if self.mask is None else (self.mask,)
        return (*(name for name in self.keep if name != ALL_OTHERS), *self.drop, *masks)

    @property
    def may_leave_out(self) -> bool:
        """Whether rows may be left out of a fit, in which case they may lack values."""
        return self.skip_missing or self.mask is not None


@dataclass(frozen=True)
class Batch:
    """Rows of data, and the same rows of the kept columns as NumPy or Arrow arrays."""

    values: NDArray[Any]
    kept: dict[str, Any]
    weights: NDArray[Any] | None = None  # (rows,), from the mask
    missing: NDArray[np.bool_] | None = None  # (rows,), true where `values` means nothing

    @property
    def used(self) -> NDArray[np.bool_]:
        """Which rows a fit takes: those that are whole and have a weight above 0."""
        whole = np.ones(len(self.values), bool) if self.missing is None else ~self.missing
        return whole if self.weights is None else whole & (self.weights > 0)

    def take(self, rows: NDArray[np.integer]) -> "Batch":
        kept = {name: column.take(rows) for name, column in self.kept.items()}
        weights, missing = (None if a is None else a[rows] for a in (self.weights, self.missing))
        return Batch(self.values[rows], kept, weights, missing)


class Shard(ABC):
    """One file. Opening it checks its layout, and leaves no handle open."""

    width: int | None  # It is None if the file has no rows and does not state its width.
    dtype: np.dtype[Any]
    may_omit_nulls = False  # If so, a column that is all null need not be in the file.

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        self.stamp = file_stamp(path)
        self.is_empty = False  # A file of no rows has no say in the dtype.
        self.keep: list[str] = []  # These are the kept columns that the file itself holds.
        self.columns: list[str] = []  # These name the array or the columns that hold the data.
        self.feature_names: list[str] | None = None
        self.is_table = False  # In a table, each of `columns` is one feature.
        self.list_column: str | None = None
        self.inner_shape: tuple[int, ...] = ()  # An array is (n, *inner_shape, p).
        self.index_columns: list[str] = []  # These label the rows, and are not data.
        self.notes: list[str] = []
        self.stored_names: Sequence[str] = ()

    @property
    @abstractmethod
    def n_rows(self) -> int:
        """The number of rows. A text file is read once to find it."""

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """Yield every row in order, as it is stored. `io/gaps.py` judges values and weights."""

    def kept_types(self) -> dict[str, Any]:
        """Return the Arrow type of each kept column that the file stores with a type."""
        return {}

    def kept_text_dtypes(self) -> dict[str, np.dtype[Any]]:
        """Return a dtype that is exact for each kept column that the file stores as text."""
        return {}

    def batch_rows(self) -> int:
        return max(1, BATCH_VALUES // (self.width or 1))

    def unclaimed(self, names: Sequence[str]) -> list[str]:
        """Check the user's names against the file's, and return those that may be data."""
        if repeated := _repeated(names):
            raise ValueError(f"{self.path} has several columns named {repeated[0]!r}. Rename them.")
        options, keys = self.options, dict(self.options.partition)
        optional = options.drop + (options.keep if self.may_omit_nulls else ())
        excused = {*keys, *options.names_elsewhere.intersection(optional)}
        excused -= {*options.columns, options.mask}
        absent = [name for name in options.named if name not in names and name not in excused]
        if absent and not (self.is_empty and self.width is None):
            has = f"It has {listing(names)}" if any(names) else "It is one array with no name"
            raise ValueError(f"{self.path} has nothing named {absent[0]!r}. {has}.")
        self.stored_names = names
        return [name for name in names if name not in options.set_aside and name not in keys]

    def table_columns(self, names: Sequence[str], labels: Sequence[str]) -> list[str]:
        """Return the columns that the user chose, or else those of `names` that are not labels."""
        if self.options.columns:
            return list(self.options.columns)
        self.index_columns = [name for name in names if name in labels]
        if len(self.index_columns) == len(names):
            raise ValueError(f"{self.path} has no column left to read.")
        return [name for name in names if name not in labels]

    def settle_others(self, unfit: Container[str] = ()) -> None:
        """Once the data is chosen, fix the kept columns, and tell the user of the unused ones.

        `unfit` names what cannot be kept, and so is no part of "*".
        """
        taken = {"", *self.columns, *self.options.drop}
        others = [name for name in self.stored_names if name not in taken]
        for name in self.options.keep:
            self.keep += [n for n in others if n not in unfit] if name == ALL_OTHERS else [name]
        self.keep = [name for name in dict.fromkeys(self.keep) if name in self.stored_names]
        self.index_columns = [name for name in self.index_columns if name not in self.keep]
        claimed = {*self.keep, *self.options.named, *self.index_columns}
        if self.index_columns:
            self.notes.append(f"not used: the table's index of rows, {listing(self.index_columns)}")
        if unused := [name for name in others if name not in claimed]:
            self.notes.append(f"not used: {listing(unused)}")

    def take_form_of(self, other: "Shard") -> None:
        """Give a file that has no vector to measure the form of another's rows."""
        self.width, self.inner_shape, self.dtype = other.width, other.inner_shape, other.dtype
        self.list_column, self.feature_names = other.list_column, None

    def real_dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the values, which is `input_dtype` for bare 16-bit words."""
        bare = stored.itemsize == 2 and stored.kind in "iuV" and stored.name != "bfloat16"
        if (said := self.options.input_dtype) is not None:
            if not bare and stored.name != said:
                raise ValueError(f"{self.path} holds {stored}, not {said}. Omit --input-dtype.")
            return HOST.dtype(said)
        if bare and (stored.kind == "V" or self.list_column is not None):
            raise ValueError(
                f"{self.path} holds 16-bit words that may be bfloat16, which its format cannot "
                "name. Say what they are: --input-dtype bfloat16, float16, int16 or uint16."
            )
        return stored


class EmptyShard(Shard):
    """A text file with nothing in it."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.width, self.dtype, self.is_empty = None, np.dtype(np.float64), True

    @property
    def n_rows(self) -> int:
        return 0

    def batches(self) -> Iterator[Batch]:
        return iter(())


def _repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Return whether this is a floating-point type of less than 64 bits. bfloat16 is of kind V."""
    return dtype.kind in "fV" and dtype.itemsize <= 4


def file_stamp(path: Path) -> tuple[int, int]:
    """Return a file's size and time of writing, which change when it does."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def listing(names: Sequence[str], limit: int = 12) -> str:
    """Quote names for a message, with the middle of a long list left out."""
    quoted = [repr(name) for name in names]
    if len(quoted) > limit:
        quoted[limit - 2 : -2] = [f"... {len(quoted) - limit} more ..."]
    return ", ".join(quoted)


@contextmanager
def damage_named(path: Path) -> Iterator[None]:
    """Turn a library's complaint about a file's bytes into a ValueError that names the file."""
    try:
        yield
    except Exception as error:  # Parsers raise errors of every class on damaged bytes.
        is_machine_fault = getattr(error, "errno", None) in _MACHINE_FAULTS
        if isinstance(error, MemoryError | UnreadableError) or is_machine_fault:
            raise
        if isinstance(error, NotImplementedError):
            raise ValueError(
                f"{path} uses a feature that its reader lacks ({error}). Write it again with its "
                "library's default settings."
            ) from error
        raise ValueError(
            f"{path} is truncated, damaged or not a {path.suffix} file ({error}). "
            "Copy or write it again."
        ) from error


def require_extra(module: str, extra: str, path: Path) -> None:
    """Refuse a file whose format needs an extra that is not installed."""
    try:
        import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{path} needs the {extra} extra: run pip install ".[{extra}]" in the gpupca clone.'
        ) from error
