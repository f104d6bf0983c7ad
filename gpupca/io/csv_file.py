"""Read CSV and TSV.

Arrow parses blocks of whole rows side by side: its own stream uses one thread, and accepts an
unclosed quote. A block that it refuses is tidied by the csv module, which also knows each line.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpupca.data.arrow import index_columns
from gpupca.data.warning import warn_user
from gpupca.io.csv_layout import LONGEST_ROW, Row, find_layout, split_rows, vector_length
from gpupca.io.shard import ALL_OTHERS, Batch, ReadOptions, listing
from gpupca.io.tables import Table
from gpupca.io.text import is_number, open_text, parse_or_locate
from gpupca.io.totals import Totals

# from Excel, R, pandas, Spark and PostgreSQL
MISSING = ("", "#N/A", "N/A", "n/a", "NA", "<NA>", "NaN", "nan", "None", "NULL", "null", r"\N")
_TRUE, _FALSE = ["True", "TRUE", "true", "t"], ["False", "FALSE", "false", "f"]
_BLOCK_CHARACTERS = 2**20  # for each 128 values in a row, up to 8 times this
_MAX_THREADS = 8  # bounds the memory on a machine with many cores
_LONG_INTEGER = re.compile(r"(?<![\d.])\d{16,38}(?![\d.eE])")  # float64 may round it.
_FLOAT, _TEXT = pa.float64(), pa.string()

Block = tuple[int, str]  # whole rows, and the line of the first


class CsvTable(Table):
    """A column has the type of its first number or vector, and is text if it has neither."""

    is_text = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self._layout = layout = find_layout(path, options)
        header, self.has_names = layout.header or [""] * layout.width, bool(layout.header)
        self._names = [name or f"column_{index + 1}" for index, name in enumerate(header)]
        self._check_rows(layout.rows)
        self.set_schema(pa.schema(self._column_types()))
        self.index = [self._names[place] for place in index_columns(header)]
        self.is_empty = not layout.rows and not any(map(self._rows, self._blocks()))
        titles = [layout.separator.join(row.filled)[:60] for row in layout.titles]
        self.notes = [f"skipped above the table: {listing(titles, 4)}"] if titles else []
        self.notes += [] if self.has_names else ["no header: the first row is data"]

    def kept_type(self, name: str) -> Any:
        return _TEXT

    def stored_batches(self, names: list[str], size: int) -> Iterator[Any]:
        kept = set(self.keep) - {self.options.mask}
        types = {name: _TEXT if name in kept else self.fields[name] for name in names}
        return chain.from_iterable(table.to_batches() for _, table in self._parsed(types))

    def locate_record(self, record: int) -> str:
        for block, records in self._parsed({self._names[0]: _TEXT}):
            if record < len(records):
                return f"{self.path}, line {self._rows(block)[record].line}"
            record -= len(records)
        return str(self.path)

    def read(self) -> Iterator[Batch]:
        """Refuse a row of totals, and a repeat of a header of numbers, which parses as data."""
        spell, totals = self.options.spell, Totals(self.width or 0)
        is_numeric = self.options.header is None and all(map(is_number, self.columns))
        header = [float(name.replace(",", ".")) for name in self.columns if is_numeric]
        for batch in super().read():
            if header and (rows := np.flatnonzero((batch.values == header).all(axis=1)).tolist()):
                raise ValueError(
                    f"{self.locate(totals.count + rows[0])} repeats the header. Remove it."
                )
            if self.is_table:
                totals.add(batch.values)
            yield batch
        if self.options.check_totals and totals.count and (row := totals.find()) is not None:
            raise ValueError(
                f"{self.locate(row)} is the sum of the rows {'above' if row else 'below'} it. "
                f"Remove that line, or pass {spell('check_totals', False)} if it is data."
            )

    def _column_types(self) -> list[tuple[str, Any]]:
        """Type the columns by the first rows, and read on while one that may be data is unclear."""
        options, rows, blocks = self.options, self._layout.rows, self._blocks()
        keeps_all = ALL_OTHERS in options.keep and not options.column
        # t and f are PostgreSQL's, and count only in a mask. "*" keeps True and False as labels.
        words = dict.fromkeys(self._names, () if keeps_all else _TRUE[:3] + _FALSE[:3])
        words[options.mask or ""] = _TRUE + _FALSE
        columns = zip(self._names, *(row.cells for row in rows), strict=False)
        types = {name: _type_of(cells, words[name]) for name, *cells in columns}
        offered = types.keys() & (options.column or types.keys() - options.not_data)
        unclear = (pa.null(), _TEXT) if keeps_all else (pa.null(),)
        while not any(isinstance(types[name], pa.FixedSizeListType) for name in offered):
            pending = {name: _TEXT for name in offered if types[name] in unclear}
            if not pending or (block := next(blocks, None)) is None:
                break
            records = self._parse(block, pending)
            for name in pending:
                kind = _type_of(records[name].unique().to_pylist(), words[name])
                types[name] = types[name] if kind == pa.null() else kind
        return [(name, types[name]) for name in self._names]

    def _blocks(self) -> Iterator[Block]:
        layout, rest = self._layout, ""
        line, blank = layout.start, " \t\r\n" + layout.separator
        size = _BLOCK_CHARACTERS * min(1 + max(layout.width, self.width or 0) // 128, 8)
        with open_text(self.path, self.options) as file:
            deque(islice(file, line - 1), maxlen=0)
            # An open quote waits for the next block, as do blank rows, which may end the file.
            while len(rest) < LONGEST_ROW and (more := file.read(size)):
                text = rest + more + file.readline(LONGEST_ROW)
                end = self._end_of_rows(text, len(text.rstrip(blank)))
                rows, rest = text[:end], text[end:]
                yield from [(line, rows)] if rows else []
                line += int(np.count_nonzero(np.frombuffer(rows.encode(), np.uint8) == ord("\n")))
                line += len(re.findall("\r(?!\n)", rows)) if "\r" in rows else 0
        if rest.strip(blank) or len(rest) >= LONGEST_ROW:
            raise ValueError(
                f"{self.path}, line {line}: a quoted cell does not end. Check its quotes."
            )
        if rest and self.options.skip_missing:
            yield line, rest
        elif layout.width > 1 and self._rows((line, rest)):
            warn_user(f"{self.path} ends in rows of empty cells, which are left out.")

    def _end_of_rows(self, text: str, end: int) -> int:
        """Return the end of the line at `end`, or of the last row before an unclosed quote."""
        end += len(re.findall(r"^[^\r\n]*\r?\n?", text[end:])[0]) if end else 0
        edge = re.escape(self._layout.separator) + r"\r\n"
        plain = f'(?<=[^{edge}{" " * self._layout.is_padded}])"'  # a quote inside a cell
        closed = re.compile(rf'(?:[^"]*+(?:{plain}|"[^"]*+(?:""[^"]*+)*+"(?![^{edge}])))*+[^"]*+')
        while '"' in text and (found := closed.match(text, 0, end)) and found.end() < end:
            end = max(text.rfind("\n", 0, found.end()), text.rfind("\r", 0, found.end())) + 1
        return end

    def _parsed(self, types: dict[str, Any]) -> Iterator[tuple[Block, Any]]:
        """Yield each block with those columns, parsing one block ahead on each thread."""
        threads = min(pa.cpu_count(), _MAX_THREADS)
        pending: deque[tuple[Block, Future[Any]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for block in self._blocks():
                pending.append((block, pool.submit(self._parse, block, types)))
                if len(pending) > threads:
                    yield pending[0][0], pending.popleft()[1].result()
            yield from ((block, future.result()) for block, future in pending)

    def _parse(self, block: Block, types: dict[str, Any]) -> Any:
        layout, has_text = self._layout, len(self.columns) < len(self._names) or not self.is_table
        if not (layout.is_padded and layout.separator != " " and has_text):
            with suppress(ValueError):
                cells = len(layout.rows[0].cells) if layout.rows else layout.width
                return self._read(block[1], types, trailing=cells - layout.width)
        self._check_rows(rows := self._rows(block))
        is_number = [types.get(name, _TEXT) != _TEXT for name in self._names]
        lines = {row.line: self._tidied(row.cells, is_number) for row in rows}
        return parse_or_locate(self.path, lines, lambda part: self._read("".join(part), types))

    def _tidied(self, cells: list[str], is_number: list[bool]) -> str:
        """Return a row without padding, trailing separators or a named decimal mark's thousands."""
        pairs, said = zip(cells, is_number, strict=False), self.options.decimal
        line, cells = io.StringIO(), [cell.strip() if number else cell for cell, number in pairs]
        for place in np.flatnonzero(is_number) if said else ():
            other = "," if said == "." else "."
            if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{other}]\d{{3}})+([{said}]\d*)?", cells[place]):
                cells[place] = cells[place].replace(other, "")
        csv.writer(line, delimiter=self._layout.separator).writerow(cells)
        return line.getvalue()

    def _read(self, text: str, types: dict[str, Any], trailing: int = 0) -> Any:
        """Parse rows that end in `trailing` empty cells, or raise a ValueError with the cause."""
        layout, extra = self._layout, [f"\0{index}" for index in range(trailing)]
        vectors = {n: kind for n, kind in types.items() if isinstance(kind, pa.FixedSizeListType)}
        others = set(self._names) - types.keys() if '"' in text else ()
        parsed = types | dict.fromkeys([*vectors, *others], _TEXT) | dict.fromkeys(extra, pa.null())
        # Arrow's reading thread would need the GIL to free Python's bytes, even as Python exits.
        buffer = pa.scalar(text or "\n", pa.large_string()).as_buffer()
        reading = pa.csv.ReadOptions(use_threads=False, column_names=[*self._names, *extra])
        parsing = pa.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True)
        reading.block_size, parsing.ignore_empty_lines = len(buffer) + 1, layout.width > 1
        converting = pa.csv.ConvertOptions(
            column_types=parsed,
            include_columns=list(parsed),
            null_values=MISSING,
            true_values=_TRUE,
            false_values=_FALSE,
            decimal_point=layout.decimal,
            check_utf8=False,  # Python has encoded the text.
        )
        try:
            table = pa.csv.read_csv(pa.BufferReader(buffer), reading, parsing, converting)
        except pa.ArrowInvalid as error:
            raise ValueError(self._cause(str(error))) from None
        for name in (name for name, kind in parsed.items() if kind == _TEXT and '"' in text):
            multiline = table[name].filter(pc.match_substring(table[name], "\n"))
            if any(map(self._holds_rows, multiline.to_pylist())):
                raise ValueError("a stray quote takes in the rows below it. Put the cell in quotes")
        for name, kind in vectors.items():
            try:
                lists = _vectors(table[name].combine_chunks(), kind.value_type)
            except ValueError as error:
                raise ValueError(f"column {name!r} is not a vector of numbers: {error}") from None
            table = table.set_column(table.column_names.index(name), name, lists)
        return table.combine_chunks()

    def _cause(self, message: str) -> str:
        """Put Arrow's complaint about a cell in the user's terms."""
        if not (found := re.search(r"column #(\d+):.*?'(.*)'", message, re.DOTALL)):
            return message
        spell, name, cell = self.options.spell, [*self._names, ""][int(found[1])], found[2]
        if re.fullmatch(r"[+-]?\d*[.,][\d.,]+", cell):
            marks = f"{spell('decimal', '.')} or {spell('decimal', ',')}"
            return f"column {name!r} holds {cell!r}, whose decimal mark is unclear. Pass {marks}"
        options = f"{spell('keep', name)} or {spell('drop', name)}"
        return f"column {name!r} holds {cell[:60]!r}, not a number. Correct it, or pass {options}"

    def _rows(self, block: Block) -> list[Row]:
        """Return a block's rows. A blank line is a row of missing values if it has every cell."""
        layout, lines = self._layout, io.StringIO(block[1], newline="").readlines()
        return [
            row if row.filled else Row(row.line, [""] * layout.width)
            for row in split_rows(lines, layout.separator, block[0], layout.is_padded)
            if row.filled or lines[row.line - block[0]].count(layout.separator) >= layout.width - 1
        ]

    def _check_rows(self, rows: list[Row]) -> None:
        width = self._layout.width
        for line, cells in rows:
            if len(cells) < width or "".join(cells[width:]).strip():
                raise ValueError(
                    f"{self.path}, line {line} does not have the table's {width} cells but "
                    f"{len(cells)}: {listing([cell[:40] for cell in cells], 8)}. Look for a "
                    "missing or extra separator, unclosed quotes or a decimal comma."
                )

    def _holds_rows(self, cell: str) -> bool:
        """Tell whether a cell holds whole rows with numbers, as when two stray quotes pair up."""
        lines, separator = cell.count("\n"), self._layout.separator
        pieces = cell.replace("\n", separator).split(separator)
        is_whole = len(pieces) == lines * self._layout.width + 1
        return is_whole and sum(is_number(p) or vector_length(p) > 0 for p in pieces) >= lines


def _type_of(cells: Iterable[str], booleans: Sequence[str]) -> Any:
    """Return the type that a column's cells show. Integers that float64 would round stay exact."""
    words = set()
    for cell in filter(lambda cell: cell not in MISSING, map(str.strip, cells)):
        if is_number(cell):
            return pa.decimal128(38, 0) if _LONG_INTEGER.fullmatch(cell.lstrip("+-")) else _FLOAT
        if length := vector_length(cell):
            return pa.list_(pa.int64() if _LONG_INTEGER.search(cell) else _FLOAT, length)
        words.add(cell)
    return pa.null() if not words else pa.bool_() if words <= {*booleans} else _TEXT


def _vectors(cells: Any, kind: Any) -> Any:
    """Parse cells such as [0.1,0.2], PostgreSQL's {0.1,0.2} or NumPy's [0.1 0.2] as lists."""
    cells = _with_nulls(pc.ascii_trim_whitespace(cells), MISSING)
    if pc.or_(pc.ends_with(cells, "]"), pc.ends_with(cells, "}")).false_count:
        raise ValueError("it is not in brackets")
    cells = pc.ascii_trim_whitespace(pc.binary_slice(cells.view(pa.binary()), 1, -1).view(_TEXT))
    if pc.starts_with(cells, "np.").true_count:  # NumPy 2 prints list(array) so.
        cells = pc.replace_substring_regex(cells, r"np\.\w+\(|\)", "")
    has_commas = pc.match_substring(cells, ",").true_count
    lists = pc.split_pattern(cells, ",") if has_commas else pc.ascii_split_whitespace(cells)
    words = pc.ascii_trim_whitespace(lists.values)
    try:
        numbers = words.cast(kind)
    except pa.ArrowInvalid:  # Looking for missing values first would slow every sound file.
        if pc.equal(words, "...").true_count:
            raise ValueError("NumPy shortened it. Write the vectors with tolist()") from None
        numbers = _with_nulls(words, MISSING[1:]).cast(kind)
    return pa.ListArray.from_arrays(lists.offsets, numbers, mask=lists.is_null())


def _with_nulls(cells: Any, words: Sequence[str]) -> Any:
    is_missing = pc.is_in(cells, pa.array(words))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells
