"""Find a text table's separator, title and header.

The csv module splits the first rows, because it allows any number of cells and knows their lines.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple, TextIO

from gpupca.io.shard import ReadOptions, listing

LONGEST_ROW = 2**26  # This was chosen to fit any vector, and to stop an unclosed quote in time.
# Excel, R, pandas, Spark and PostgreSQL write these for a missing value.
MISSING = ("", "#N/A", "N/A", "n/a", "NA", "<NA>", "NaN", "nan", "None", "NULL", "null", r"\N")
_VECTOR = re.compile(r"\s*[\[{]\s*(np\.\w+\()?([-+]?\.?\d|nan|NaN|None|NULL|null)[^\]}]*[\]}]\s*")
_HEAD_ROWS = 100  # This was chosen to reach well past any title or comments.
_SEPARATORS = "\t;,| "  # The earlier one wins a tie, so that 1,5;2,5 is two numbers.


class Row(NamedTuple):
    """A row's cells, and the line of the file on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        """The cells that are not blank."""
        return [cell for cell in self.cells if cell.strip()]


@dataclass(frozen=True)
class Layout:
    """The layout of a table, as its first rows show it."""

    path: Path
    encoding: str
    separator: str
    width: int
    titles: list[Row]
    header: list[str] | None
    first_rows: list[Row]
    start: int | None  # The data start on this line, if there are any.
    is_padded: bool = False  # Spaces at the start of a cell are no part of it.
    has_padded_text: bool = False


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a table with its line ends as they are, refusing bytes of another encoding."""
    try:
        with path.open(newline="", encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name "
            "its encoding, such as --encoding utf-16 or --encoding cp1252."
        ) from error


def split_rows(lines: Iterable[str], separator: str, start: int, padded: bool) -> Iterator[Row]:
    """Yield the rows of lines that count from `start`. `padded` cells lose leading spaces."""
    # The csv module has only this one limit for the whole process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_ROW))
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=padded), start
    for cells in reader:
        yield Row(line, cells)
        line = start + reader.line_num


def vector_length(cell: str) -> int:
    """Return the number of values in a cell such as [0.1, 0.2], or 0 if it is no vector."""
    if not _VECTOR.fullmatch(cell):
        return 0
    return cell.count(",") + 1 if "," in cell else len(cell.strip()[1:-1].split())


def is_number(cell: str) -> bool:
    """Return whether the cell is a number, with a decimal point or a decimal comma."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell  # float() takes the label 2024_01 for 202401.


def find_layout(path: Path, options: ReadOptions) -> Layout:
    """Read the first rows, and tell the title and the header from the data."""
    separator, head = _split_head(path, options.encoding)
    if not head:
        raise ValueError(f"{path} is empty. Write it again, or leave it out.")
    width = _usual_width(head)
    titles = list(takewhile(lambda row: _may_be_title(row, width), head[:-1]))
    first, *below = head[len(titles) :]
    has_header = options.header
    if has_header is not False and (found := _short_header(path, separator, options, head, width)):
        place, first = found
        titles, below, has_header = head[:place], head[place + 1 :], True
    if _is_header(path, first, below, options) if has_header is None else has_header:
        if not options.skip_missing and list(map(_has_data, below[:2])) == [False, True]:
            raise ValueError(
                f"{path}, line {below[0].line} has no number: {listing(below[0].cells, 6)}. If it "
                f"holds units, or line {first.line} is a title, keep only the line of names."
            )
        names = [cell.strip() for cell in first.cells]
        names[0] = names[0].removeprefix("# ")  # np.savetxt adds this prefix.
        # Cells without a name at the end are a trailing separator, if the data lack them too.
        while len(names) > width and not names[-1]:
            names.pop()
        start = _line_after(path, separator, options.encoding, first.line)
        return Layout(path, options.encoding, separator, len(names), titles, names, below, start)
    if options.header is None and separator == ",":
        _refuse_split_decimals(path, [first, *below], bool(titles) and width == 2)
    # With no header below it, a short row of several cells may be damaged data.
    titles = list(takewhile(lambda row: len(row.filled) == 1 or _is_comment(row), titles))
    if options.skip_missing:  # A row with only its label must keep its place.
        titles = list(takewhile(lambda row: len(row.cells) < width or _is_comment(row), titles))
    rows = head[len(titles) :]
    start = rows[0].line if titles else 1
    return Layout(path, options.encoding, separator, width, titles, None, rows, start)


def _rows(path: Path, separator: str, encoding: str, padded: bool = True) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        try:
            yield from split_rows(file, separator, 1, padded)
        except csv.Error as error:
            raise ValueError(f"{path}: {error}. Check the quotes in its first rows.") from error


def _head(path: Path, separator: str, encoding: str) -> list[Row]:
    rows = _rows(path, separator, encoding)
    return list(islice((row for row in rows if any(map(str.strip, row.cells))), _HEAD_ROWS))


def _line_after(path: Path, separator: str, encoding: str, line: int) -> int | None:
    return next((row.line for row in _rows(path, separator, encoding) if row.line > line), None)


def with_padding(layout: Layout, places: list[int]) -> Layout:
    """Add whether the cells are padded, given the positions of the data columns."""
    if layout.separator == " " or not layout.first_rows:
        return replace(layout, is_padded=True)
    # Unless the numbers are padded too, a space belongs to its text, as in the token " the".
    line, trimmed = layout.first_rows[0]
    with open_text(layout.path, layout.encoding) as file:
        whole = next(split_rows(islice(file, line - 1, None), layout.separator, line, False)).cells
    padded = len(trimmed) != len(whole)
    padded = padded or any(trimmed[p : p + 1] != whole[p : p + 1] for p in places)
    return replace(layout, is_padded=padded, has_padded_text=padded and len(places) < layout.width)


def _split_head(path: Path, encoding: str) -> tuple[str, list[Row]]:
    """Return the separator, and the first filled rows as it splits them."""
    heads = {"\t": _head(path, "\t", encoding)}
    text = "".join(cell for row in heads["\t"] for cell in row.cells)
    heads |= {each: _head(path, each, encoding) for each in _SEPARATORS if each in text}
    return max(heads.items(), key=lambda item: _numbers_found(*item))


def _numbers_found(separator: str, head: list[Row]) -> tuple[bool, int, int]:
    """Rank a separator by the numbers that splitting on it gives, or by the cells if none."""
    cells = [cell for row in head for cell in row.cells]
    numbers = sum(is_number(cell) or vector_length(cell) for cell in cells)
    # Text cells hold spaces and numbers too, so a space counts only when nothing else will do.
    if separator == " ":
        return False, numbers, 0
    return 2 * numbers >= len(head) > 0, numbers, 0 if numbers else len(cells)


def _has_data(row: Row) -> bool:
    return any(is_number(cell) or vector_length(cell) for cell in row.cells)


def _usual_width(head: list[Row]) -> int:
    numeric = [row.cells for row in head if _has_data(row)] or [head[-1].cells]
    among_all = Counter(len(row.cells) for row in head)
    among_numeric = Counter(map(len, numeric))
    width = max(among_numeric, key=lambda each: (among_numeric[each], among_all[each]))
    while not any("".join(row.cells[width - 1 : width]).strip() for row in head) and width > 1:
        width -= 1
    return width


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _may_be_title(row: Row, width: int) -> bool:
    unnamed_index = not row.cells[0].strip()
    fits = width - unnamed_index <= len(row.filled) <= width
    return not fits and not is_number(row.filled[0]) and not vector_length(row.filled[-1])


def _short_header(
    path: Path, separator: str, options: ReadOptions, head: list[Row], width: int
) -> tuple[int, Row] | None:
    """Return the position and all the cells of a header that lacks names, and so seems a title."""
    numeric = (i for i, row in enumerate(head) if _has_data(row))
    place = next((i for i in numeric if len(head[i].cells) >= width), 0) - 1
    if place < 0 or _is_comment(head[place]):
        return None
    header, below = head[place], head[place + 1 :]
    if len(header.cells) == width - 1:
        is_from_r = _has_row_names(path, separator, options, header, below)
        return (place, Row(header.line, ["", *header.cells])) if is_from_r else None
    # A spreadsheet pads a title of one cell to the table's width.
    has_gaps = len(header.cells) >= width > len(header.filled) and (
        len(header.filled) > 1 or header.cells[width - 1].strip()
    )
    # Under a full row of names, a row with gaps holds their units.
    is_units = any(len(row.filled) == width and not _is_comment(row) for row in head[:place])
    if has_gaps and not is_units and not _header_verdict(below[0], below[1:], options):
        return place, header
    return None


def _has_row_names(
    path: Path, separator: str, options: ReadOptions, header: Row, below: list[Row]
) -> bool:
    """Return whether R's write.table wrote these rows, with no header cell for their names."""
    labels = [row.cells[0] for row in below]
    if len(set(labels)) < len(labels) or len(header.filled) < len(header.cells):
        return False
    with path.open(newline="", encoding=options.encoding) as file:
        lines = list(islice(file, header.line - 1, below[0].line))
    if lines[0].startswith('"') and lines[-1].startswith('"'):
        return True
    if _header_verdict(below[0], below[1:], options):
        return False
    # With quote=FALSE they are words or the rows' numbers, but 1,5 may have a decimal comma.
    count_up = len(labels) > 1 and labels == [str(index + 1) for index in range(len(labels))]
    count_up = count_up and (separator != "," or len(header.cells) > 1)
    return not any(map(is_number, header.cells)) and (count_up or not any(map(is_number, labels)))


def _is_header(path: Path, first: Row, below: list[Row], options: ReadOptions) -> bool:
    if (verdict := _header_verdict(first, below, options)) is not None:
        return verdict
    cells = [cell.strip() for cell in first.cells]
    words = _words_over_numbers(cells, below)
    odd = "".join(f", with {word!r} in column {index + 1}" for index, word in words[:1])
    raise ValueError(
        f"{path}, line {first.line} may be a header or data{odd}: {listing(cells, 6)}. "
        "Pass --header or --no-header."
    )


def _header_verdict(first: Row, below: list[Row], options: ReadOptions) -> bool | None:
    """Return whether the row is a header, or None if it could be either."""
    cells = [cell.strip() for cell in first.cells]
    numbers = [cell for cell in cells if is_number(cell)]
    pairs = (pair for row in below for pair in zip(cells, row.cells, strict=False))
    if any(map(vector_length, cells)) and (
        not below or any(vector_length(cell) and vector_length(under) for cell, under in pairs)
    ):
        return False
    if not numbers or any(cell in options.named and not is_number(cell) for cell in cells):
        return True
    under = [cell.strip() for row in below for cell in row.cells if is_number(cell)]
    over_fractions = 2 * sum(map(_is_integer, under)) < len(under)
    over_numbers = _words_over_numbers(cells, below)
    like_pandas = numbers == [str(index) for index in range(len(numbers))]
    if like_pandas and len(numbers) > 1 and (over_fractions or over_numbers):
        return True
    # Rising integers above fractions may be years or wavelengths that name the columns.
    rising = over_fractions and len(numbers) > 2 and all(map(_is_integer, numbers))
    rising = rising and all(int(left) < int(right) for left, right in pairwise(numbers))
    return None if like_pandas or over_numbers or rising or _stands_out(cells, below) else False


def _words_over_numbers(cells: list[str], below: list[Row]) -> list[tuple[int, str]]:
    """Return the position and text of each word that has mostly numbers below it."""
    return [
        (place, cell)
        for place, cell in enumerate(cells)
        if not is_number(cell)
        and 2 * sum(is_number("".join(row.cells[place : place + 1])) for row in below) > len(below)
    ]


def _stands_out(cells: list[str], below: list[Row]) -> bool:
    """Return whether the row has a pattern of column names that no row below it has."""
    return len(below) > 2 and any(
        pattern(cells) and not any(pattern(row.filled) for row in below)
        for pattern in (_are_distinct_integers, _are_a_scale)
    )


def _are_distinct_integers(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells) > 1 and all(_is_integer(c.strip()) for c in cells)


def _are_a_scale(cells: list[str]) -> bool:
    """Return whether the cells go in equal steps, or in order and too many (10) for chance."""
    if len(cells) < 3 or not all(map(is_number, cells)):
        return False
    numbers = [float(cell.replace(",", ".")) for cell in cells]
    steps = {round(right - left, 9) for left, right in pairwise(numbers)}
    return (min(steps) > 0 or max(steps) < 0) and (len(steps) == 1 or len(cells) > 9)


def _refuse_split_decimals(path: Path, rows: list[Row], under_one_name: bool) -> None:
    """Refuse what may be one column of decimal commas, which a spreadsheet saves unquoted."""
    lines = [",".join(row.cells) for row in rows]
    if all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines) and (
        under_one_name or any(re.search(r",0\d", line) for line in lines)
    ):
        raise ValueError(
            f"{path}, line {rows[0].line} holds {lines[0]!r}, which may have a decimal comma. "
            "Use decimal points, or pass --no-header if these are two columns."
        )


def _is_integer(cell: str) -> bool:
    return cell.lstrip("+-").isdecimal()
