"""Read CSV and TSV, refusing any cell that is not plainly a number."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpupca.data.warning import warn_user
from gpupca.io.csv_checks import TOTAL, BlurCheck, ThousandsCheck, TotalsCheck
from gpupca.io.csv_layout import Row, find_layout, is_blank, is_number, read_rows
from gpupca.io.row_labels import label_places
from gpupca.io.shard import Batch, ReadOptions, Shard, listing

_BATCH_CELLS = 2**18  # This was chosen small, since each cell is a Python string at first.
_SKIPPED = "skipped rows of empty cells"
_MAY_BE_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class CsvShard(Shard):
    """A .csv or .tsv file. A column without a name is `column_1`, `column_2` and so on."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        layout = find_layout(path, options)
        header = layout.header or [""] * layout.width
        self._names = [name or f"column_{index + 1}" for index, name in enumerate(header)]
        self._separator = layout.separator
        self._start = layout.first_rows[0].line if layout.first_rows else None
        self._gap = layout.gap
        names = self.unclaimed(self._names)
        self.columns = self.table_columns(names, [self._names[i] for i in label_places(header)])
        self.note_unused(names)
        places = {name: place for place, name in enumerate(self._names)}
        self._places = [places[name] for name in self.columns]
        self._kept = {name: places[name] for name in options.keep}
        self._text_places = sorted(set(range(layout.width)) - set(self._places))
        # Where the user had to say that it is a header, a row of data may look the same.
        self._header = None if options.header else layout.header
        self.feature_names = self.columns if layout.header else None
        self.is_table, self.width = True, len(self.columns)
        self.dtype = self.real_dtype(np.dtype(np.float64))
        self._decimal_comma = any(
            "," in cell and is_number(cell) and not _MAY_BE_THOUSANDS.fullmatch(cell)
            for cell in self._data_cells([self._checked(row) for row in layout.first_rows])
        )
        if layout.titles:
            titles = [layout.separator.join(row.filled)[:60] for row in layout.titles]
            self.notes.append(f"skipped above the table: {listing(titles, 4)}")
        if layout.header is None:
            self.notes.append("no header: the first row is data")
        elif all(map(is_number, self.columns)):
            self.notes.append(f"the first row is taken as a header: {listing(self.columns, 5)}")

    @cached_property
    def n_rows(self) -> int:
        return sum(1 for _ in self._rows())

    def batches(self) -> Iterator[Batch]:
        remaining, step = self._rows(), max(1, _BATCH_CELLS // len(self._names))
        names = dict(zip(self._places, self.columns, strict=True))
        thousands = ThousandsCheck(self.path, self._separator, names)
        checks = thousands, TotalsCheck(self.path, names), BlurCheck(self.path, names)
        while rows := list(islice(remaining, step)):
            values = self._numbers(rows)
            kept = {n: np.array([r.cells[i] for r in rows], object) for n, i in self._kept.items()}
            for check in checks:
                check.add(rows, values)
            yield Batch(values, kept)
        for check in checks:
            check.finish()

    def kept_text_dtypes(self) -> dict[str, np.dtype[Any]]:
        found: dict[str, set[type]] = {name: set() for name in self._kept}
        for row in self._rows() if found else ():
            for name, place in self._kept.items():
                found[name].add(_exact_type(row.cells[place]))
        return {
            name: np.dtype(types.pop() if len(types) == 1 else object)
            for name, types in found.items()
            if types
        }

    def _rows(self) -> Iterator[Row]:
        if self._start is None:
            return
        read = partial(
            read_rows, self.path, self._separator, self.options.encoding, start=self._start
        )
        # Unless the numbers are padded too, a space belongs to its text, as in the token " the".
        trimmed, whole = next(read()), next(read(padded=False, strict=False))
        padded = self._separator == " " or len(trimmed.cells) != len(whole.cells)
        padded = padded or self._data_cells([trimmed]) != self._data_cells([whole])
        yield from map(self._checked, self._filled(chain(self._gap, read(padded=padded)), padded))

    def _filled(self, rows: Iterator[Row], padded: bool) -> Iterator[Row]:
        """Skip blank lines, but refuse a row of missing values, as later rows would move up."""
        empty, width = None, len(self._names)
        for row in rows:
            if width == 1 and row.cells == [""] and not padded:  # This is pandas' lone NaN.
                self._refuse_empty(row)
            elif is_blank(row):
                # A missing value in one column is a blank line, and a run of spaces is one cell.
                is_row = len(row.cells) >= (1 if self._separator == " " else width) or width == 1
                empty = empty or (row if is_row else None)
            elif empty is None:
                yield row
            else:
                self._refuse_empty(empty)
        if empty is not None and len(empty.cells) > 1 and _SKIPPED not in self.notes:
            self.notes.append(_SKIPPED)
            message = f"{self.path} ends in rows of empty cells, from line {empty.line}."
            warn_user(f"{message} They are left out.")

    def _refuse_empty(self, row: Row) -> NoReturn:
        raise ValueError(
            f"{self.path}, line {row.line}, column {self.columns[0]!r} is empty, as is the whole "
            "row, which may be a row of missing values. Remove the row or fill in the values."
        )

    def _checked(self, row: Row) -> Row:
        width = len(self._names)
        if len(row.cells) < width or "".join(row.cells[width:]).strip():
            raise ValueError(
                f"{self.path}, line {row.line} does not have the table's {width} cells but "
                f"{len(row.cells)}: {listing([cell[:40] for cell in row.cells], 8)}. Look for "
                "a missing or extra separator, unclosed quotes or a decimal comma."
            )
        if row.cells == self._header:
            raise ValueError(f"{self.path}, line {row.line} repeats the header. Remove that line.")
        if any(self._holds_rows(row.cells[place]) for place in self._text_places):
            raise ValueError(
                f"{self.path}, line {row.line} opens a quote that takes in the rows below it. "
                "Put quotes around that cell, and double those inside it."
            )
        return row

    def _holds_rows(self, cell: str) -> bool:
        """Return whether a cell holds whole rows, as it does when two stray quotes pair up."""
        lines = cell.count("\n")
        if not lines or cell.count(self._separator) != lines * (len(self._names) - 1):
            return False
        pieces = cell.replace("\n", self._separator).split(self._separator)
        return sum(map(is_number, pieces)) >= lines * len(self._places)

    def _data_cells(self, rows: list[Row]) -> list[str]:
        return [cells[place] for _, cells in rows for place in self._places]

    def _convert(self, cells: list[str]) -> NDArray[np.float64] | None:
        """Return the cells as finite numbers, or None if any is not one."""
        joined = "".join(cells)
        if "_" in joined or (self._decimal_comma and "." in joined):
            return None
        if self._decimal_comma:
            cells = [cell.replace(",", ".") for cell in cells]
        with suppress(ValueError):
            values = np.fromiter(map(float, cells), np.float64, len(cells))
            if np.isfinite(values).all():
                return values
        return None

    def _numbers(self, rows: list[Row]) -> NDArray[np.float64]:
        values = self._convert(self._data_cells(rows))
        if values is not None:
            return values.reshape(len(rows), -1)
        row = next(row for row in rows if self._convert(self._data_cells([row])) is None)
        place = next(place for place in self._places if self._convert([row.cells[place]]) is None)
        name, cell = self._names[place], row.cells[place]
        raise ValueError(f"{self.path}, line {row.line}, column {name!r} {_complaint(name, cell)}")


def _complaint(name: str, cell: str) -> str:
    if not cell.strip():
        return "is empty. Remove the row or fill in the value."
    if re.fullmatch(r"[+-]?[\d\s.,]*[.,][\d\s.,]*([eE][+-]?\d+)?", cell):
        return (
            f"holds {cell!r}, whose decimal mark is unclear. Use a decimal point or a decimal "
            "comma throughout, and no thousands separator."
        )
    if TOTAL.match(cell):
        return f"holds {cell[:60]!r}. Remove the row of totals."
    if is_number(cell):
        return f"holds {cell!r}, which is not finite. Remove the row or fill in the value."
    return (
        f"holds {cell[:60]!r}, which is not a number. Correct it, or pass --keep {name!r} to "
        f"carry the column along or --drop {name!r} to leave it out."
    )


def _exact_type(cell: str) -> type:
    """Return the type that prints as this very text, so that an id such as 007 stays text."""
    if _PLAIN_INTEGER.fullmatch(cell) and abs(int(cell)) < 2**63:
        return np.int64
    with suppress(ValueError):
        if repr(float(cell)) == cell:
            return np.float64
    return object
