"""The interface of every reader, which gives one file's rows as batches of bounded size."""

import codecs
import errno
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gpupca.io.limits import LimitError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
BATCH_VALUES = 2**22  # This was chosen to keep a batch of float64 within 32 MiB.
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
        return (*self.columns, *self.keep, *self.drop)


@dataclass(frozen=True)
class Batch:
    """Rows of data, and the same rows of the kept columns as NumPy or Arrow arrays."""

    values: NDArray[Any]
    kept: dict[str, Any]

    def take(self, rows: NDArray[np.integer]) -> "Batch":
        return Batch(self.values[rows], {name: c.take(rows) for name, c in self.kept.items()})


class Shard(ABC):
    """One file. Opening it checks its layout, and leaves no handle open."""

    width: int | None  # It is None if the file has no rows and does not state its width.
    dtype: np.dtype[Any]

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        self.stamp = file_stamp(path)
        self.columns: list[str] = []  # These name the array or the columns that hold the data.
        self.feature_names: list[str] | None = None
        self.is_table = False  # In a table, each of `columns` is one feature.
        self.list_column: str | None = None
        self.inner_shape: tuple[int, ...] = ()  # An array is (n, *inner_shape, p).
        self.index_columns: list[str] = []  # These label the rows, and are not data.
        self.notes: list[str] = []

    @property
    @abstractmethod
    def n_rows(self) -> int:
        """The number of rows. A text file is read once to find it."""

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """Yield the rows in order, refusing any value that is not finite."""

    def kept_text_dtypes(self) -> dict[str, np.dtype[Any]]:
        """Return a dtype that is exact for each kept column that the file stores as text."""
        return {}

    def batch_rows(self) -> int:
        return max(1, BATCH_VALUES // (self.width or 1))

    def unclaimed(self, names: Sequence[str]) -> list[str]:
        """Check the user's names against the file's, and return those not kept or dropped."""
        if repeated := _repeated(names):
            raise ValueError(f"{self.path} has several columns named {repeated[0]!r}. Rename them.")
        if absent := [name for name in self.options.named if name not in names]:
            has = f"It has {listing(names)}" if any(names) else "It is one array with no name"
            raise ValueError(f"{self.path} has nothing named {absent[0]!r}. {has}.")
        return [name for name in names if name not in (*self.options.keep, *self.options.drop)]

    def table_columns(self, names: Sequence[str], labels: Sequence[str]) -> list[str]:
        """Return the columns that the user chose, or else those of `names` that are not labels."""
        if self.options.columns:
            return list(self.options.columns)
        self.index_columns = [name for name in names if name in labels]
        if len(self.index_columns) == len(names):
            raise ValueError(f"{self.path} has no column left to read.")
        return [name for name in names if name not in labels]

    def note_unused(self, names: Sequence[str]) -> None:
        """Tell the user of whatever the file holds that is neither data, kept nor dropped."""
        claimed = {*self.columns, *self.options.named, *self.index_columns}
        if self.index_columns:
            self.notes.append(f"not used: the table's index of rows, {listing(self.index_columns)}")
        if unused := [name for name in names if name not in claimed]:
            self.notes.append(f"not used: {listing(unused)}")

    def real_dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the values, which is `input_dtype` for bare 16-bit words."""
        bare = stored.itemsize == 2 and stored.kind in "iuV" and stored != BFLOAT16
        if (said := self.options.input_dtype) is not None:
            if not bare and stored.name != said:
                raise ValueError(f"{self.path} holds {stored}, not {said}. Omit --input-dtype.")
            return np.dtype(said)
        if bare and (stored.kind == "V" or self.list_column is not None):
            raise ValueError(
                f"{self.path} holds 16-bit words that may be bfloat16, which its format cannot "
                "name. Say what they are: --input-dtype bfloat16, float16, int16 or uint16."
            )
        return stored

    def check_finite(self, values: NDArray[Any], first_row: int) -> None:
        """Refuse NaN and infinity, with their place in the file."""
        finite = np.isfinite(values)
        if not finite.all():
            row, column = np.unravel_index(np.argmin(finite), finite.shape)
            name = repr(self.columns[column]) if self.is_table else column
            value = str(float(values[row, column])).replace("nan", "NaN")
            raise ValueError(
                f"{self.path}, row {first_row + row}, column {name} (counting from 0) is {value}. "
                "Remove the row or fill in the value."
            )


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
        if isinstance(error, MemoryError | LimitError) or is_machine_fault:
            raise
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
