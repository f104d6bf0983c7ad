"""Read CSV and TSV, refusing any cell that is not plainly a number."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpupca.data.warning import warn_user
from gpupca.io.csv_blocks import NULLS, Block, column_options, in_threads, read_blocks
from gpupca.io.csv_checks import TOTAL, BlurCheck, ThousandsCheck, TotalsCheck
from gpupca.io.csv_layout import (
    MISSING,
    Layout,
    Row,
    find_layout,
    is_number,
    vector_length,
    with_padding,
)
from gpupca.io.csv_vectors import parse_vectors, vector_fault
from gpupca.io.row_labels import label_places
from gpupca.io.shard import ALL_OTHERS, MISSING_REMEDY, Batch, ReadOptions, Shard, listing

_FILL = "Remove the row or fill in the value."
_SKIPPED = "skipped rows of empty cells"
_MAY_BE_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


class CsvShard(Shard):
    """A .csv or .tsv file. A column without a name is `column_1`, `column_2` and so on."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        layout = find_layout(path, options)
        header = layout.header or [""] * layout.width
        self._names = [name or f"column_{index + 1}" for index, name in enumerate(header)]
        places = {name: place for place, name in enumerate(self._names)}
        names = self.unclaimed(self._names)
        offered = {name: places[name] for name in options.columns or names}
        self._choose_columns(offered, layout, header)
        self.settle_others()
        self._places = [places[name] for name in self.columns]
        masks = [] if options.mask is None else [options.mask]
        self._kept = {name: places[name] for name in (*self.keep, *masks)}
        self._layout = with_padding(layout, self._places)
        # Where the user had to say that it is a header, a row of data may look the same.
        self._header = None if options.header else layout.header
        self.feature_names = self.columns if layout.header and self.is_table else None
        self.dtype = self.real_dtype(np.dtype(np.float64))
        numbers = self._places if self.is_table else []
        self._text_places = sorted(set(range(layout.width)) - set(numbers))
        for row in layout.first_rows:
            self._check_shape(row)
        has_decimal_comma = any(
            "," in cell and is_number(cell) and not _MAY_BE_THOUSANDS.fullmatch(cell)
            for row in layout.first_rows
            if "," in "".join(row.cells)
            for cell in map(row.cells.__getitem__, numbers)
        )
        self._decimal_mark = "," if has_decimal_comma else "."
        self.is_empty = not layout.first_rows and self.n_rows == 0
        if layout.titles:
            titles = [layout.separator.join(row.filled)[:60] for row in layout.titles]
            self.notes.append(f"skipped above the table: {listing(titles, 4)}")
        if layout.header is None:
            self.notes.append("no header: the first row is data")
        elif all(map(is_number, self.columns)):
            self.notes.append(f"the first row is taken as a header: {listing(self.columns, 5)}")

    @cached_property
    def n_rows(self) -> int:
        try:
            return sum(in_threads(lambda b: b.with_plain_spaces().count(), self._blocks()))
        except pa.ArrowInvalid:  # A full pass names the fault.
            return sum(len(batch.values) for batch in self.batches())

    def batches(self) -> Iterator[Batch]:
        names = dict(zip(self._places, self.columns, strict=True))
        kinds = (ThousandsCheck, TotalsCheck, BlurCheck) if self.is_table else ()
        checks, n_rows = [kind(self._layout, names) for kind in kinds], 0
        numbers = self._places if self.is_table else []
        columns = column_options(numbers, self._text_places, self._decimal_mark)
        for block, batch in in_threads(lambda b: self._parse(b, columns), self._blocks()):
            if len(batch.values):
                for check in checks:
                    check.add(block, batch.values)
                n_rows += len(batch.values)
                yield batch if self.options.mask is None else self._weighted(batch)
        for check in checks:
            check.finish()
        self.n_rows = n_rows

    def kept_text_dtypes(self) -> dict[str, np.dtype[Any]]:
        found: dict[str, set[type]] = {name: set() for name in self._kept}
        for block in self._blocks() if found else ():
            try:
                columns = block.text(list(self._kept.values())).columns
            except pa.ArrowInvalid:
                self._refuse_faults(block)
                raise
            for types, cells in zip(found.values(), columns, strict=True):
                types.update([_exact_type(cells)] if len(cells) else [])
            if all(object in types for types in found.values()):
                break
        return {
            name: np.dtype(types.pop() if len(types) == 1 else object)
            for name, types in found.items()
            if types
        }

    def _choose_columns(self, offered: dict[str, int], layout: Layout, header: list[str]) -> None:
        """Take the one column of vectors as the data, or else the columns of numbers."""
        rows, lengths = layout.first_rows, _vector_lengths(layout, offered)
        if len(lengths) > 1 or (lengths and len(self.options.columns) > 1):
            choices = listing(self.options.columns or list(lengths))
            raise ValueError(f"{self.path} holds {choices}. Pick one list column with --column.")
        if lengths:
            self.list_column, self.width = lengths.popitem()
            self.columns = [self.list_column]
        elif (elsewhere := self.options.vectors_elsewhere) in offered:
            self.columns, self.list_column, self.width = [elsewhere], elsewhere, None
        else:
            labels = [self._names[place] for place in label_places(header)]
            if ALL_OTHERS in self.options.keep:
                offered = {name: p for name, p in offered.items() if not _is_text(rows, p)}
            self.columns = self.table_columns(list(offered), labels)
            self.is_table, self.width = True, len(self.columns)

    def _weighted(self, batch: Batch) -> Batch:
        """Take the mask from among the cells that were read as text."""
        cells = map(str.strip, batch.kept[self.options.mask or ""])
        words = {"true": "1", "false": "0", "t": "1", "f": "0"}  # PostgreSQL writes t and f.
        words |= dict.fromkeys(map(str.lower, MISSING), "nan")
        texts = [words.get(c.lower(), c.replace(self._decimal_mark, ".")) for c in cells]
        kept = {name: batch.kept[name] for name in self.keep}
        return Batch(batch.values, kept, np.array(texts, object))

    def _blocks(self) -> Iterator[Block]:
        on_blank_end = None if self.options.skip_missing else self._note_end
        return read_blocks(self._layout, self.width or 0, on_blank_end)

    def _note_end(self, blank: Block) -> None:
        if self._layout.width > 1 and _SKIPPED not in self.notes and (rows := blank.rows()):
            self.notes.append(_SKIPPED)
            message = f"{self.path} ends in rows of empty cells, from line {rows[0].line}."
            warn_user(f"{message} They are left out.")

    def _parse(self, written: Block, columns: Any) -> tuple[Block, Batch]:
        """Return the block as its numbers were read, and its batch."""
        block = written.with_plain_spaces()
        try:
            table = texts = block.parse(columns)
            values = self._values(table)
            kept = list(self._kept.values())
            if kept and (block is not written or not set(kept) <= set(self._text_places)):
                texts = written.text(kept)
        except ValueError as error:
            self._refuse_faults(block)
            message = f"{self.path} cannot be read from line {block.line} on: {error}"
            raise ValueError(message) from error
        if self._is_suspect(block, table, values):
            self._refuse_faults(block)
        return block, Batch(values, {n: texts[str(p)].to_numpy() for n, p in self._kept.items()})

    def _values(self, table: Any) -> NDArray[np.float64]:
        if not len(table):
            return np.empty((0, self.width or 0))
        if self.is_table:
            (numbers,) = table.select(range(len(self._places))).combine_chunks().to_batches()
            values = np.asarray(numbers.to_tensor(null_to_nan=True, row_major=False))
        else:
            values = parse_vectors(table[str(self._places[0])].combine_chunks(), self.width or 0)
        is_refused = np.isinf if self.options.skip_missing else lambda found: ~np.isfinite(found)
        if self.options.mask is None and is_refused(values).any():  # A mask may excuse any value.
            raise ValueError("a value is not finite.")
        return values

    def _is_suspect(self, block: Block, table: Any, values: NDArray[np.float64]) -> bool:
        """Return whether rows that parse may still repeat the header, or lie in stray quotes."""
        if self._header and self.is_table and all(map(is_number, self.columns)):
            header = [float(name.replace(",", ".")) for name in self.columns]
            if (values == header).all(axis=1).any():
                return True
        for place in self._text_places if len(table) < block.n_lines else ():
            cells = table[str(place)].filter(pc.match_substring(table[str(place)], "\n"))
            if any(map(self._holds_rows, cells.to_pylist())):
                return True
        return False

    def _refuse_faults(self, block: Block) -> None:
        """Find the first fault of a block, and refuse it with its line and column."""
        for row in block.rows():
            place = f"{self.path}, line {row.line}, column"
            if row.filled:
                self._check_shape(row)
            elif self.options.skip_missing:
                continue
            else:
                raise ValueError(
                    f"{place} {self.columns[0]!r} is empty, as is the whole row, which may be a "
                    "row of missing values. Remove the row or fill in the values."
                )
            for name, index in zip(self.columns, self._places, strict=True):
                if fault := self._fault(name, row.cells[index]):
                    raise ValueError(f"{place} {name!r} {fault}")

    def _fault(self, name: str, cell: str) -> str | None:
        if cell.strip() in MISSING:
            what = f"holds {cell!r}, a missing value" if cell.strip() else "is empty"
            is_allowed = self.options.may_leave_out and cell in NULLS
            return None if is_allowed else f"{what}. {MISSING_REMEDY}"
        if not self.is_table:
            return vector_fault(cell, self.width or 0, self.options.may_leave_out)
        other_mark = "." if self._decimal_mark == "," else ","
        if is_number(cell) and cell.isascii() and other_mark not in cell:
            value = float(cell.replace(",", "."))
            is_sound = np.isfinite(value) or (np.isnan(value) and self.options.may_leave_out)
            return None if is_sound else f"holds {cell!r}, which is not finite. {_FILL}"
        return _complaint(name, cell)

    def _check_shape(self, row: Row) -> None:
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

    def _holds_rows(self, cell: str) -> bool:
        """Return whether a cell holds whole rows, as it does when two stray quotes pair up."""
        lines = cell.count("\n")
        if not lines or cell.count(self._layout.separator) != lines * (len(self._names) - 1):
            return False
        pieces = cell.replace("\n", self._layout.separator).split(self._layout.separator)
        found = sum(is_number(piece) or vector_length(piece) > 0 for piece in pieces)
        return found >= lines * len(self._places)


def _vector_lengths(layout: Layout, places: dict[str, int]) -> dict[str, int]:
    """Return the length of each column whose first value is a vector."""
    firsts = {
        name: _first_value("".join(row.cells[place : place + 1]) for row in layout.first_rows)
        for name, place in places.items()
    }
    # A table that is still being embedded may begin with any number of missing vectors.
    with suppress(ValueError):  # The reading proper names any fault.
        blocks = read_blocks(with_padding(layout, []), 0, None)
        while not any(map(vector_length, firsts.values())):
            blanks = [name for name, cell in firsts.items() if not cell]
            if not blanks or (block := next(blocks, None)) is None:
                break
            columns = block.text([places[name] for name in blanks]).columns
            for name, cells in zip(blanks, columns, strict=True):
                firsts[name] = _first_value(cells.unique().to_pylist())
    return {name: length for name, cell in firsts.items() if (length := vector_length(cell))}


def _first_value(cells: Iterable[str]) -> str:
    return next((cell for cell in cells if cell not in MISSING), "")


def _is_text(rows: list[Row], place: int) -> bool:
    """Return whether a column has no number in these rows."""
    return bool(rows) and not any(is_number("".join(row.cells[place : place + 1])) for row in rows)


def _complaint(name: str, cell: str) -> str:
    if re.fullmatch(r"[+-]?[\d\s.,]*[.,][\d\s.,]*([eE][+-]?\d+)?", cell):
        return (
            f"holds {cell!r}, whose decimal mark is unclear. Use a decimal point or a decimal "
            "comma throughout, and no thousands separator."
        )
    if TOTAL.match(cell):
        return f"holds {cell[:60]!r}. Remove the row of totals."
    return (
        f"holds {cell[:60]!r}, which is not a number. Correct it, or pass --keep {name!r} to "
        f"carry the column along or --drop {name!r} to leave it out."
    )


def _exact_type(cells: Any) -> type:
    """Return the type that prints as this very text, so that an id such as 007 stays text."""
    with suppress(ValueError):
        if cells.cast(pa.int64()).cast(pa.string()).equals(cells):
            return np.int64
    with suppress(ValueError):
        if list(map(repr, cells.cast(pa.float64()).to_pylist())) == cells.to_pylist():
            return np.float64
    return object
