"""Cut a text table into blocks of whole rows, which Arrow parses side by side.

Arrow's own stream parses on one thread, accepts an unclosed quote and does not know a row's line.
"""

import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import csv

from gpupca.io.csv_layout import LONGEST_ROW, MISSING, Layout, Row, open_text, split_rows

_BLOCK_SIZE = 2**20  # Arrow's own blocks have this size.
_MOST_THREADS = 8  # This was chosen to bound the memory on a machine with many cores.
# Arrow trims the spaces around a number, but not those around a missing value.
NULLS = [left + word + right for word in MISSING for left in ("", " ") for right in ("", " ")]
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_T = TypeVar("_T")


@dataclass(frozen=True)
class Block:
    """Whole rows in UTF-8, which take up `n_lines` lines of the file from `line` on."""

    layout: Layout
    data: bytes
    line: int
    n_lines: int

    def parse(self, columns: Any) -> Any:
        """Return the columns, which `column_options` describes, as an Arrow table."""
        if not self.layout.has_padded_text:
            with suppress(pa.ArrowInvalid):
                return self._read(self.data, columns)
        return self._read(_tidied(self.data, self.layout), columns)

    def text(self, places: list[int]) -> Any:
        """Return the columns at these positions as they are written."""
        return self.parse(column_options([], places))

    def with_plain_spaces(self) -> "Block":
        """Replace no-break spaces, which surround numbers that were copied from a web page."""
        if self.layout.separator == " " or b"\xc2" not in self.data:
            return self
        return replace(self, data=self.data.replace("\xa0".encode(), b" "))

    def count(self) -> int:
        """Return the number of rows, with no parsing if each line is plainly a row."""
        if b'"' not in self.data and b"\n" in self.data:
            codes = np.frombuffer(self.data, np.uint8)
            firsts = np.r_[codes[0], codes[1:][codes[:-1] == ord("\n")]]
            is_filled = (firsts > ord(" ")) & (firsts != ord(self.layout.separator))
            if np.count_nonzero(is_filled) == self.n_lines:
                return self.n_lines
        return len(self.text([0]))

    def rows(self, start: int = 0) -> list[Row]:
        """Return the rows from byte `start` on with their lines. This is slow, and names faults."""
        lines = io.StringIO(self.data[start:].decode(), newline="").readlines()
        layout, line = self.layout, self.line + _count_lines(self.data[:start])
        # A blank line is a row of missing values if it has all its cells, as any has in one column.
        return [
            row
            for row in split_rows(lines, layout.separator, line, padded=layout.is_padded)
            if row.filled or lines[row.line - line].count(layout.separator) >= layout.width - 1
        ]

    def last_rows(self, count: int) -> list[Row]:
        size = 2 * count * len(self.data) // self.n_lines
        rows = self.rows(_row_start(self.data, max(len(self.data) - size, 0), self.layout))
        return (rows if len(rows) >= count else self.rows())[-count:]

    def _read(self, data: bytes, columns: Any) -> Any:
        layout = self.layout
        names = [str(place) for place in range(layout.width)]
        reading = csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names)
        parsing = csv.ParseOptions(
            delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=layout.width > 1
        )
        # Arrow's reading thread would need the GIL to free Python's bytes, even as Python exits.
        copy = pa.allocate_buffer(len(data))
        pa.FixedSizeBufferWriter(copy).write(data)
        return csv.read_csv(pa.BufferReader(copy), reading, parsing, columns)


def column_options(numbers: list[int], texts: list[int], decimal_mark: str = ".") -> Any:
    """Ask for the columns at these positions as float64, and then for those as text."""
    types = {str(p): pa.float64() for p in numbers} | {str(p): pa.string() for p in texts}
    return csv.ConvertOptions(
        column_types=types,
        include_columns=list(types),
        null_values=sorted(set(NULLS)),
        decimal_point=decimal_mark,
        check_utf8=False,  # Python has encoded the text.
    )


def read_blocks(
    layout: Layout, n_values: int, on_blank_end: Callable[[Block], None] | None
) -> Iterator[Block]:
    """Yield the data's rows. Blank rows at the end go to `on_blank_end` instead, if it is given."""
    if layout.start is None:
        return
    blank, line, data, is_last = b" \t\r\n" + layout.separator.encode(), layout.start, b"", False
    # Rows of many values get larger blocks, since each block costs some time for each column.
    block_size = _BLOCK_SIZE * min(1 + n_values // 192, 8)
    with open_text(layout.path, layout.encoding) as file:
        deque(islice(file, line - 1), maxlen=0)
        while not is_last:
            size = max(block_size, len(data))
            text = file.read(size)
            data, is_last = data + text.encode(), len(text) < size
            # The last filled row waits for the next block, with any blank rows that follow it.
            end = len(data.rstrip(blank)) - 1
            if is_last:
                data += b"" if data.endswith((b"\n", b"\r")) else b"\r\n"
                ending = re.compile(rb"\r\n?|\n").search(data, end)
                end = ending.end() if ending and on_blank_end else len(data)
            if cut := _row_start(data, max(end, 0), layout):
                rows, data = data[:cut], data[cut:]
                block = Block(layout, rows, line, _count_lines(rows))
                yield block
                line += block.n_lines
            if cut < end if is_last else end - cut > LONGEST_ROW:
                raise ValueError(
                    f"{layout.path}, line {line}: a quoted cell does not end where a cell should. "
                    "Check the quotes there."
                )
    if on_blank_end and data:
        on_blank_end(Block(layout, data, line, _count_lines(data)))


def in_threads(function: Callable[[Block], _T], blocks: Iterator[Block]) -> Iterator[_T]:
    """Yield the results in order, with one block in hand for each of Arrow's threads."""
    threads, first = min(pa.cpu_count(), _MOST_THREADS), list(islice(blocks, 2))
    if len(first) < 2:  # Starting a thread would take longer than parsing a small file.
        yield from map(function, first)
        return
    pending: deque[Future[_T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in chain(first, blocks):
            pending.append(pool.submit(function, block))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _count_lines(data: bytes) -> int:
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in data:
        ends |= (codes == ord("\r")) & ~np.r_[ends[1:], False]
    return int(np.count_nonzero(ends))


def _row_start(data: bytes, end: int, layout: Layout) -> int:
    """Return the last start of a row up to `end`, before which every quoted cell is closed."""
    edges = re.escape(layout.separator) + r"\r\n"
    inside = f"[^{edges}{' ' * layout.is_padded}]"  # A quote inside a cell is plain text.
    closed = re.compile(rf'(?:[^"]*+(?:(?<={inside})"|{_QUOTED}(?![^{edges}])))*+[^"]*+'.encode())
    while True:
        cut = max(data.rfind(b"\n", 0, end), data.rfind(b"\r", 0, end)) + 1
        cut += data[max(cut - 1, 0) : cut + 1] == b"\r\n"
        if b'"' not in data or not (found := closed.match(data, 0, cut)) or found.end() == cut:
            return cut
        end = found.end()


def _tidied(data: bytes, layout: Layout) -> bytes:
    """Remove what Arrow has no option for: padding, lines of spaces and trailing separators."""
    mark, width = re.escape(layout.separator), layout.width
    if layout.is_padded:
        # Where spaces part the cells, a line of them is a row of empty cells.
        padding = r" ++(?![\r\n])" if layout.separator == " " else " +"
        quoted = rf"(?<![^{mark}\r\n])(?:{padding})?({_QUOTED})"
        data = re.sub(rf"{quoted}|(?<![^{mark}\r\n]){padding}".encode(), rb"\1", data)
    cell, space = rf"(?>{_QUOTED}|[^{mark}\r\n]*)", rf"(?:(?!{mark})[ \t])*+"
    blank = rf"(?:{space}{mark}){{0,{width - 2}}}{space}" if width > 1 else space
    row = rf"((?:{cell}{mark}){{{width - 1}}}{cell})[{mark} \t]*+"
    return re.sub(rf"(?<![^\r\n])(?:{blank}|{row})(?=[\r\n])".encode(), rb"\1", data)
