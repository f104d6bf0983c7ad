"""What every reader shares: the options of `read`, and one file's rows as batches."""

import codecs
import errno
import math
import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.backends import HOST

BATCH_VALUES = 2**22  # 32 MiB of float64
ALL_OTHERS = "*"  # in `keep`: every column that is not data and is not dropped
_INPUT_DTYPES = ("bfloat16", "float16", "int16", "uint16", "float8_e4m3fn", "float8_e5m2")
_SYSTEM_ERRORS = (errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EMFILE)


@dataclass
class ReadOptions:
    """The arguments of `read`. For a command, messages name them as flags."""

    column: Any = ()  # These three become tuples of names.
    keep: Any = ()
    drop: Any = ()
    skip_missing: bool = False
    mask: str | None = None
    input_dtype: str | None = None
    header: bool | None = None
    decimal: str | None = None
    check_totals: bool = True
    encoding: str = "utf-8-sig"
    is_command: bool = False

    def __post_init__(self) -> None:
        self.column, self.keep, self.drop = (
            (names,) if isinstance(names, str) else tuple(names or ())
            for names in (self.column, self.keep, self.drop)
        )
        for name, choices in ("input_dtype", _INPUT_DTYPES), ("decimal", (".", ",")):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{self.spell(name, value)} is not known. Use one of {choices}.")
        if twice := repeated(self.column + self.keep + self.drop):
            raise ValueError(f"{twice[0]!r} is named twice. Read it, keep it or drop it, once.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"{self.encoding!r} is no encoding. Try utf-16 or cp1252.") from None

    def spell(self, name: str, value: str | bool | None = None) -> str:
        """Return an option as the user would type it: `header=False`, or `--no-header`."""
        if not self.is_command:
            return f"{name}={'' if value is None else repr(value)}"
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        return f"{flag} {shlex.quote(value)}" if isinstance(value, str) else flag

    @property
    def not_data(self) -> set[str]:
        """The names that are given in `keep`, `drop` or `mask`."""
        return {*self.keep, *self.drop, *filter(None, [self.mask])} - {ALL_OTHERS}

    @property
    def may_skip_rows(self) -> bool:
        return self.skip_missing or self.mask is not None


@dataclass(frozen=True)
class Batch:
    """Rows of data, and the same rows of the kept columns as Arrow arrays."""

    values: NDArray[Any]  # (rows, width)
    kept: dict[str, Any]
    weights: NDArray[Any] | None = None  # (rows,), from the mask
    missing: NDArray[np.bool_] | None = None  # (rows,), true where `values` means nothing
    shard: Any = None
    rows: Any = None  # (rows,), each row's number in the shard

    @property
    def used(self) -> NDArray[np.bool_]:
        """The rows that a fit takes: those with every value and a weight above 0."""
        whole = np.ones(len(self.values), bool) if self.missing is None else ~self.missing
        return whole if self.weights is None else whole & (self.weights > 0)

    def take(self, rows: NDArray[np.integer]) -> "Batch":
        kept = {name: column.take(rows) for name, column in self.kept.items()}
        weights, missing = (None if a is None else a[rows] for a in (self.weights, self.missing))
        numbers = np.asarray(self.rows)[rows]
        return Batch(self.values[rows], kept, weights, missing, self.shard, numbers)


class Shard(ABC):
    """One file. Opening it checks its layout, and no handle stays open between readings."""

    dtype: np.dtype[Any]
    width: int | None = None  # None if it has no row to measure
    inner_shape: tuple[int, ...] = ()  # The stored shape is (n, *inner_shape, width).
    columns: Sequence[str] = ()  # the name of the array or list column, or a table's features
    is_table = False  # Each of `columns` is one feature.
    list_column: str | None = None
    keep: Sequence[str] = ()  # the kept columns that it holds
    is_empty = False
    n_rows: int | None = None  # Text is counted by its first pass.
    n_used: int | None = None  # the rows that a fit takes, likewise
    model: str | None = None  # the fingerprint in a file of scores
    notes: Sequence[str] = ()

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options, self.stamp = path, options, file_stamp(path)
        self.fields: dict[str, Any] = {}  # its arrays or columns, by name

    @abstractmethod
    def read(self) -> Iterator[Batch]:
        """Yield every row as stored. Values are a masked array where they have nulls."""

    @abstractmethod
    def kept_type(self, name: str) -> Any:
        """Return the Arrow type of a kept column."""

    @abstractmethod
    def numeric_fields(self) -> list[str]:
        """Return the arrays or columns that hold numbers or vectors, other than an index."""

    def set_shape(self, shape: tuple[int, ...]) -> None:
        self.width, self.inner_shape = shape[-1], shape[:-1]
        self.n_rows = self.n_rows and self.n_rows * math.prod(self.inner_shape)

    def locate(self, row: int) -> str:
        return f"{self.path}, row {row} (counting from 0)"

    def check_names(self, names: Iterable[str | None]) -> None:
        if absent := [name for name in names if name not in (None, *self.fields)]:
            has = f"It has {listing(list(self.fields))}" if any(self.fields) else "It is one array"
            raise ValueError(f"{self.path} has nothing named {absent[0]!r}. {has}.")

    def batches(self) -> Iterator[Batch]:
        """Yield every row. A gap that the options allow is marked `missing`, and others refused."""
        if file_stamp(self.path) != self.stamp:
            raise ValueError(f"{self.path} has changed since it was opened. Read it again.")
        start = used = 0
        for stored in () if self.is_empty else self.read():
            rows = range(start, start := start + len(stored.values))
            weights = None if stored.weights is None else self._weights(stored.weights, rows)
            missing = self._missing(stored.values, weights, rows)
            values = np.ma.filled(stored.values, np.nan if self.dtype.kind == "f" else 0)
            batch = Batch(values, stored.kept, weights, missing, self, rows)
            used += int(batch.used.sum()) if self.options.may_skip_rows else len(rows)
            yield batch
        self.n_rows, self.n_used = start, used

    def _weights(self, stored: NDArray[Any], rows: range) -> NDArray[np.float64]:
        mask = f"the mask {self.options.mask!r}"
        if stored.dtype.kind in "OUS":
            raise ValueError(f"{self.path}: {mask} must hold numbers, one for each row.")
        weights = np.ma.filled(stored.astype(np.float64), np.nan)
        is_skipped = np.isnan(weights) & self.options.skip_missing
        if len(bad := np.flatnonzero(~((weights >= 0) & (weights < np.inf) | is_skipped))):
            place, weight = self.locate(rows[bad[0]]), weights[bad[0]]
            raise ValueError(f"{place}: {mask} is {weight}. Give it a finite weight of 0 or more.")
        return weights

    def _missing(self, values: NDArray[Any], weights: Any, rows: range) -> NDArray[Any] | None:
        """Return which rows lack a value, or None if none does. Weight 0 excuses any value."""
        data, spell = np.asarray(values), self.options.spell
        if data is values and np.isfinite(data).all() and weights is None:
            return None
        weights = np.ones(len(data)) if weights is None else weights
        is_bad = ~np.isfinite(data) | np.ma.getmaskarray(values)
        refused = (np.isinf(data) if self.options.skip_missing else is_bad) & (weights > 0)[:, None]
        if not refused.any():
            missing = is_bad.any(axis=1) | np.isnan(weights)
            return missing if missing.any() else None
        row, index = divmod(int(refused.argmax()), data.shape[1])
        column = self.columns[index] if self.is_table else index
        within = f" of {self.list_column!r}" if self.list_column else ""
        place = f"{self.locate(rows[row])}, column {column!r}{within}"
        if np.isinf(data[row, index]):
            raise ValueError(f"{place} is infinite. Remove the row, or correct the value.")
        options = [spell("drop", column)] if isinstance(column, str) else []
        if len(data) > 1 and is_bad[:, index].all() and not is_bad.all():
            place += ", like the rows after it,"  # Skipping them may leave no rows.
        else:
            options.append(spell("skip_missing", True))
        remedy = f"Fill it in or remove it{', or pass ' * bool(options)}{' or '.join(options)}."
        raise ValueError(f"{place} has no value: it is empty, null or NaN. {remedy}")

    def batch_rows(self) -> int:
        return max(1, BATCH_VALUES // (self.width or 1))

    def true_dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the values, which is `input_dtype` for raw bytes or integers."""
        said, option = self.options.input_dtype, self.options.spell("input_dtype")
        is_raw = stored.type is np.void
        if said is None and (is_raw or (self.list_column and stored in ("i2", "u2"))):
            raise ValueError(
                f"{self.path} holds {8 * stored.itemsize}-bit values of a type that its format "
                f"cannot name. Say what they are with {option}: {listing(_INPUT_DTYPES)}."
            )
        dtype = stored if said is None else HOST.dtype(said)
        can_view = (is_raw or stored.kind in "iu") and dtype.itemsize == stored.itemsize
        if dtype != stored and not can_view:
            raise ValueError(f"{self.path} holds {stored}, not {said}. Leave out {option}.")
        return dtype


def repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def is_low_precision(dtype: np.dtype[Any]) -> bool:
    """Tell whether this is a float of under 64 bits. Those of ml_dtypes are of kind V."""
    return dtype.kind in "fV" and dtype.itemsize <= 4


def file_stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def listing(names: Sequence[object], limit: int = 12) -> str:
    """Quote names for a message, with the middle of a long list left out."""
    quoted = [repr(str(name)) for name in names]
    if len(quoted) > limit:
        quoted[limit - 2 : -2] = [f"... {len(quoted) - limit} more ..."]
    return ", ".join(quoted)


class UnsupportedFileError(ValueError):
    """A file that may be intact is over a limit, or of a kind that is not read."""


def check_header_size(path: Path, size: int, limit: int) -> None:
    """Refuse a header before its parser can run out of memory."""
    if size > limit:
        raise UnsupportedFileError(
            f"{path} has a header of {size:,} bytes, over the limit of {limit:,}. If it is not "
            "damaged, write it again with fewer or shorter names, and its numbers in a few arrays."
        )


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn a library's error about a file's bytes into a ValueError that names the file."""
    try:
        yield
    except Exception as error:  # Parsers raise errors of every class on damaged bytes.
        is_system_error = getattr(error, "errno", None) in _SYSTEM_ERRORS
        if isinstance(error, MemoryError | UnsupportedFileError) or is_system_error:
            raise
        raise ValueError(
            f"{path} is truncated, damaged or not a {path.suffix} file that can be read ({error}). "
            "Copy it again, or write it with its library's default settings."
        ) from error
