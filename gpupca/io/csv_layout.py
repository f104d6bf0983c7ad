"""Find a text table's separator, title and header, from its first rows."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from gpupca.io.shard import ReadOptions, listing, repeated
from gpupca.io.text import is_number, open_text

LONGEST_ROW = 2**26  # characters: enough for any vector, and a quick stop for an unclosed quote
_HEAD_ROWS, _HEAD_CHARACTERS = 100, 2**20
_SEPARATORS = "\t;,| "  # The earlier one wins a tie, so that 1,5;2,5 is two numbers.
_MAY_BE_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")
_NO_MARK = "\x01"  # With this as the decimal mark, a number that has either mark is refused.
_VECTOR = re.compile(r"\s*[\[{]\s*(np\.\w+\()?([-+]?\.?\d|nan|NaN|None|NULL|null)[^\]}]*[\]}]\s*")


class Row(NamedTuple):
    line: int  # where the row starts in the file, from 1
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(str.strip, self.cells))

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    width: int
    titles: list[Row]
    header: list[str] | None
    rows: list[Row]  # the first rows of data
    start: int  # the first line after the header
    is_padded: bool  # Spaces at the start of a cell are no part of it.
    decimal: str


def split_rows(lines: Iterable[str], separator: str, start: int, padded: bool) -> Iterator[Row]:
    """Split lines with the csv module, which unlike Arrow allows ragged rows and counts lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_ROW))  # global, so never lowered
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=padded), start
    for cells in reader:
        yield Row(line, cells)
        line = start + reader.line_num


def vector_length(cell: str) -> int:
    """Return the number of values in a cell such as [0.1, 0.2], or 0 if it is no vector."""
    if not _VECTOR.fullmatch(cell):
        return 0
    return cell.count(",") + 1 if "," in cell else len(cell.strip()[1:-1].split())


def find_layout(path: Path, options: ReadOptions) -> CsvLayout:
    with open_text(path, options) as file:
        lines = [*islice(file, 8), *file.readlines(_HEAD_CHARACTERS)]
        separator, head = _split_head(lines, bool(file.read(1)), options)
    if not head:
        return CsvLayout(separator, 0, [], None, [], len(lines) + 1, False, ".")
    width, count = _usual_width(head), 0
    while count < len(head) - 1 and _is_title(head[count:], width, options):
        count += 1
    titles, rows, header = head[:count], head[count:], None
    is_header = _is_header(rows, options)
    if titles and options.header is not False and _is_from_r(titles[-1], rows, lines, is_header):
        header = Row(titles[-1].line, ["", *titles.pop().cells])
    elif is_header if options.header is None else options.header:
        header = rows.pop(0)
    elif options.header is None:
        _check_headerless(path, titles, rows, separator, options)
    names, start = None, rows[0].line if titles and rows else 1
    if header:
        names = [cell.strip() for cell in (header.cells + [""] * width)[:width]]
        names[0] = names[0].removeprefix("# ")  # from np.savetxt
        start = header.line + 1 + len(re.findall(r"\r\n?|\n", "".join(header.cells)))
    # Unless numbers are padded too, a space belongs to its text, as in the token " the".
    raw = next(split_rows(lines[rows[0].line - 1 :], separator, 1, False)).cells if rows else []
    padded = (cell for cell in raw if cell.startswith(" "))
    is_padded = separator == " " or any(is_number(c) or re.match(r' +"?[\[{]', c) for c in padded)
    decimal = options.decimal or _decimal_mark(rows, separator, names or [], options)
    return CsvLayout(separator, width, titles, names, rows, start, is_padded, decimal)


def _split_head(lines: list[str], is_cut: bool, options: ReadOptions) -> tuple[str, list[Row]]:
    """Return the best separator, and the first rows that are not blank as it splits them."""
    text, heads = "".join(lines), {}
    ruled_out = "," if options.decimal == "," and '"' not in text else None
    for each in _SEPARATORS:
        if each == "\t" or (each in text and each != ruled_out):
            rows = (row for row in split_rows(lines, each, 1, True) if row.filled)
            head = list(islice(rows, _HEAD_ROWS))
            heads[each] = head[:-1] if is_cut and len(head) > 1 else head  # The last may be cut.
    return max(heads.items(), key=lambda item: _rank(*item))


def _rank(separator: str, head: list[Row]) -> tuple[bool, int, int]:
    """Rank a separator by the numbers that it gives, or by the cells if it gives none."""
    cells = [cell for row in head for cell in row.cells[:32] + row.cells[32:][-32:]]
    numbers = sum(is_number(cell) or vector_length(cell) for cell in cells)
    if separator == " ":  # Text holds spaces and numbers too, so this is the last resort.
        return False, numbers, 0
    return 2 * numbers >= len(head) > 0, numbers, 0 if numbers else len(cells)


def _usual_width(head: list[Row]) -> int:
    """Return the commonest number of cells in rows of data, less any that are always blank."""
    data = [row for row in head if any(is_number(c) or vector_length(c) for c in row.cells)]
    among_all = Counter(len(row.cells) for row in head)
    among_data = Counter(len(row.cells) for row in data or head[-1:])
    width = max(among_data, key=lambda each: (among_data[each], among_all[each]))
    while width > 1 and not any("".join(row.cells[width - 1 : width]).strip() for row in head):
        width -= 1
    return width


def _is_title(rows: list[Row], width: int, options: ReadOptions) -> bool:
    """Tell whether the first row has another width, or is padded with empty cells above a table."""
    cells, filled = rows[0].cells, rows[0].filled
    if vector_length(filled[-1]) or (len(filled) == 1 and is_number(filled[0])):
        return False
    if len(cells) < width or "".join(cells[width:]).strip():
        return True
    is_lone = not "".join(cells[1:]).strip() and not options.skip_missing
    has_gaps = not all(map(str.strip, cells[1:width]))
    return has_gaps and (is_lone or (not _numbers(cells) and bool(_is_header(rows[1:], options))))


def _is_from_r(header: Row, rows: list[Row], lines: list[str], is_header: bool | None) -> bool:
    """Tell whether this is R's header, which has no cell for the row names, quoted or not."""
    labels = [row.cells[0] for row in rows]
    if len(header.filled) != len(rows[0].cells) - 1 or header.is_comment or repeated(labels):
        return False
    if all(lines[row.line - 1].startswith('"') for row in (header, rows[0])):
        return True
    numbers = [str(index) for index in range(len(labels) + 1)]
    counts_up = labels in (numbers[1:], numbers[:-1])  # R counts from 1, and pandas from 0.
    counts_up &= len(header.cells) > 1 or "," not in lines[rows[0].line - 1]  # 1,5 may be 1.5.
    return not is_header and (counts_up or not any(map(is_number, labels)))


def may_be_header(rows: list[list[str]], options: ReadOptions) -> bool:
    return _is_header([Row(0, cells) for cells in rows], options) is not False


def _is_header(rows: list[Row], options: ReadOptions) -> bool | None:
    """Tell whether the first row is a header, or return None if it could be either."""
    cells = [cell.strip() for cell in rows[0].cells]
    places = [place for place, cell in enumerate(cells) if is_number(cell)]
    if any(map(vector_length, cells)):
        return False
    if not places or not all(map(is_number, {*options.column, *options.not_data} & {*cells})):
        return True
    below = [row.cells for row in rows[1:] if len(row.cells) >= len(cells)]
    has_word_over_numbers = any(
        2 * sum(is_number(row[place]) for row in below) > len(below)
        for place in set(range(len(cells))) - set(places)
    )
    if [cells[place] for place in places] == [str(index) for index in range(len(places))]:
        # These are pandas' default names, unless whole numbers follow.
        has_fractions = any(re.search("[.,]", row[place]) for row in below for place in places)
        return (len(places) > 1 and (has_fractions or has_word_over_numbers)) or None
    numbers, columns = _numbers(cells), (_numbers(row[p] for row in below) for p in places)
    is_far = len(below) > 2 and len(places) > 1 and all(map(_is_far, numbers, columns))
    patterns = _patterns(numbers) if below else set()
    for row in below if patterns else ():
        patterns -= _patterns(_numbers(row[place] for place in places))
    return None if has_word_over_numbers or is_far or patterns else False


def _numbers(cells: Iterable[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if is_number(cell)]


def _is_far(number: float, column: list[float]) -> bool:
    """Tell whether a number lies further outside a column's range than that range is wide."""
    least, most = min(column, default=number), max(column, default=number)
    return not 2 * least - most <= number <= 2 * most - least


def _patterns(numbers: list[float]) -> set[str]:
    """Return the patterns that these numbers share with years, wavelengths or ids."""
    steps = {round(right - left, 9) for left, right in pairwise(numbers)}
    is_ordered = len(numbers) > 2 and (min(steps) > 0 or max(steps) < 0)
    found = {
        "whole": len(set(numbers)) == len(numbers) > 1 and all(map(float.is_integer, numbers)),
        "ordered": is_ordered and len(numbers) > 4,
        "evenly spaced": is_ordered and len(steps) == 1,
    }
    return {pattern for pattern, holds in found.items() if holds}


def _check_headerless(
    path: Path, titles: list[Row], rows: list[Row], separator: str, options: ReadOptions
) -> None:
    no_header = options.spell("header", False)
    # A spreadsheet saves one column of decimal commas without quotes.
    lines = (",".join(row.cells) for row in rows)
    may_be_one = separator == "," and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines)
    if may_be_one and (titles or any(re.match(r"0\d", row.cells[-1]) for row in rows)):
        remedy = f"Pass {options.spell('decimal', ',')}, or {no_header} if it has two columns."
        raise ValueError(f"{path} may be one column with a decimal comma. {remedy}")
    for line, cells in (row for row in titles if len(row.filled) > 1 and not row.is_comment):
        held = f"{path}, line {line} has {len(cells)} cells, unlike the rows below it"
        raise ValueError(f"{held}. Look for decimal commas, or pass {no_header} if it is a title.")
    if _is_header(rows, options) is None:
        raise ValueError(
            f"{path}, line {rows[0].line} may be a header or data: {listing(rows[0].cells, 6)}. "
            f"Pass {options.spell('header', True)} or {no_header}."
        )


def _decimal_mark(rows: list[Row], separator: str, names: list[str], options: ReadOptions) -> str:
    """Return the mark of the first number in which it cannot group thousands, as in 0,5."""
    labels = {names.index(name) for name in {*options.keep, *options.drop}.intersection(names)}
    has_point = defaultdict(set)  # for each column, whether its numbers have a point
    for row in rows:
        for place, cell in enumerate(row.cells):
            if place not in labels and is_number(cell):
                if (mark := re.search("[.,]", cell)) and not _MAY_BE_THOUSANDS.fullmatch(cell):
                    return mark[0]
                has_point[place].add("." in cell)
    # Semicolons suggest decimal commas, and no format of decimals prints both 987 and 3.100.
    is_mixed = separator != "," and {True, False} in has_point.values()
    return _NO_MARK if separator == ";" or is_mixed else "."
