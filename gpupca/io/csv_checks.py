"""Checks for the faults of a text table that show in no single cell.

Each check takes the `names` of the data columns, by their positions in a row. `add` is given every
block of one pass with its values, and `finish` then raises a ValueError if the table has the fault.
"""

import re
from collections import deque
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpupca.backends.integers import LARGEST_EXACT, refuse_blurred
from gpupca.io.csv_blocks import Block
from gpupca.io.csv_layout import Layout, Row

TOTAL = re.compile(r"\s*(grand )?(totals?|sum|all$)\b", re.IGNORECASE)
# These numbers were chosen so that a sound table rarely passes for one with totals.
_SUM_DIGITS = 3  # A sum must agree to this many digits, or to the rounding of its terms.
_LAST_ROW_DIGITS = 2  # The columns of a last row with no label must together agree in this many.
_OTHER_ROW_DIGITS = 4  # Several other rows are tried, which gives chance more room.
_FEWEST_TERMS = 3  # A small sound table often has a row that is the sum of two others.
_FOOTER_ROWS = 8  # The totals may be followed by a few rows of other statistics.

_DIGIT = re.compile(r"\d")
_INTEGER = r"^\s*[+-]?\d+\s*$"
_GROUPED = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$"


class TotalsCheck:
    """A check for a row of totals, which is the first row or one of the last few."""

    def __init__(self, layout: Layout, names: dict[int, str]) -> None:
        self._path, self._places = layout.path, list(names)
        # The rows that may be totals are held whole, with the blocks that have their text.
        self._rows = layout.first_rows[:1]
        self._blocks: deque[Block] = deque(maxlen=_FOOTER_ROWS)
        self._held = np.empty((0, len(names)))
        # The rest are summarised by their count, sums, counts of nonzeros and largest magnitudes.
        self._count = 0
        self._sums, self._terms, self._peaks = np.zeros((3, len(names)))

    def add(self, block: Block, values: NDArray[np.float64]) -> None:
        if len(values) >= _FOOTER_ROWS:
            self._blocks.clear()
        self._blocks.append(block)
        # NumPy sums a narrow table several times faster if each column is contiguous.
        joined = np.empty((len(self._held) + len(values), len(self._places)), order="F")
        np.concatenate([self._held, values], out=joined)
        joined[np.isnan(joined)] = 0  # A spreadsheet's sum leaves out missing cells too.
        middle = joined[1:-_FOOTER_ROWS]
        self._count += len(middle)
        self._sums, self._terms, self._peaks = self._summary_with(middle)
        self._held = np.vstack([joined[:1], joined[1 + len(middle) :]])

    def finish(self) -> None:
        if len(self._held) < 2:
            return
        last = [row for block in self._blocks for row in block.last_rows(_FOOTER_ROWS)]
        self._rows += last[1 - len(self._held) :]
        exponents = np.array([[_exponent(row, p) for p in self._places] for row in self._rows])
        with np.errstate(all="ignore"):
            # Each is the value of a number's last decimal, or 0 for a whole number.
            units = np.where(exponents < 0, 10**exponents, 0.0)
            for index in reversed(range(len(self._rows))):
                others = slice(index) if index else slice(1, None)
                terms = self._held[others]
                # A row of means is no term of the totals, unless it is data that equals them.
                is_mean = _is_near(terms, self._means_with(terms), units[others]).all(axis=1)
                choices = [terms, terms[~is_mean]] if is_mean.any() else [terms]
                if any(self._is_total(index, units[index], rows) for rows in choices):
                    raise ValueError(
                        f"{self._path}, line {self._rows[index].line} is the sum of the rows "
                        f"{'above' if index else 'below'} it. Remove that line, or move it to the "
                        "middle of the table if it is data."
                    )

    def _summary_with(self, rows: NDArray[np.float64]) -> tuple[NDArray[np.float64], ...]:
        """Return the sums, counts of nonzeros and largest magnitudes, with these rows added."""
        with np.errstate(over="ignore", invalid="ignore"):
            sums = self._sums + rows.sum(axis=0)
        peaks = np.maximum(self._peaks, np.abs(rows).max(axis=0, initial=0))
        return sums, self._terms + np.count_nonzero(rows, axis=0), peaks

    def _means_with(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._summary_with(rows)[0] / (self._count + len(rows))

    def _is_total(self, index: int, unit: NDArray[np.float64], rows: NDArray[np.float64]) -> bool:
        """Return whether a held row has the sums of the summarised rows and `rows`."""
        values, size = self._held[index], np.abs(self._held[index])
        sums, terms, peaks = self._summary_with(rows)
        # Rounding errors add up to half a unit each at most, and rarely to 5 standard deviations.
        rounding = unit * np.minimum((terms + 1) / 2, 1.5 * np.sqrt(terms + 1))
        tolerance = np.maximum(size / 10**_SUM_DIGITS, rounding)
        is_sum = np.abs(values - sums) <= tolerance
        if not values[is_sum].any():
            return False
        # An exact match of whole numbers shows agreement only to half a unit.
        digits = np.log10(np.fmax(size / np.maximum(tolerance, 0.5 * (unit == 0)), 1))
        # A repeat of one huge value, such as the code -9999, is near the sum without being one.
        # So is the end of a series that doubles.
        is_lookalike = (np.abs(size - np.outer([1, 2], peaks)) <= tolerance).any(axis=0)
        agreeing = digits[is_sum & ~is_lookalike & (terms >= _FEWEST_TERMS)].sum()
        differing = np.count_nonzero(~is_sum & ~_is_near(values, self._means_with(rows), unit))
        cells, is_last = self._rows[index].cells, index == len(self._rows) - 1
        if any(map(TOTAL.match, cells)):
            # Differing columns still count a little, as one of very many may agree by chance.
            return bool(not differing or agreeing - differing >= _LAST_ROW_DIGITS)
        pairs = zip(self._rows[index - 1].cells, cells, strict=False)
        if is_last and is_sum.all() and any(up.strip() and not own.strip() for up, own in pairs):
            return True  # The row lacks a label that the row above it has.
        # A column that is neither a sum nor a mean, such as an id, cancels one that agrees in full.
        needed = _LAST_ROW_DIGITS if is_last else _OTHER_ROW_DIGITS
        return bool(agreeing - _SUM_DIGITS * differing >= needed)


def _exponent(row: Row, place: int) -> float:
    """Return the power of ten of a cell's last digit, or 0 if the cell is missing."""
    cell = "".join(row.cells[place : place + 1]).replace(",", ".")
    return float(Decimal(cell).as_tuple().exponent) if _DIGIT.search(cell) else 0.0


def _is_near(values: NDArray[Any], means: NDArray[Any], units: NDArray[Any]) -> NDArray[Any]:
    """Return which values equal the means, as far as their printed digits show."""
    tolerance = np.maximum(np.abs(values) / 10**_SUM_DIGITS, np.where(units > 0, units, 0.5))
    return np.asarray(np.abs(values - means) <= tolerance)


class ThousandsCheck:
    """A check for a table in which every point may group thousands, as 1.234 does in German."""

    def __init__(self, layout: Layout, names: dict[int, str]) -> None:
        self._path, self._separator, self._names = layout.path, layout.separator, names
        # Where the point groups thousands, the comma marks decimals and does not part cells.
        self._is_settled = layout.separator == ","
        # These say which columns have had numbers like 1.234, 3.100, 987 and 9870.
        self._point, self._zero, self._short, self._long = np.zeros((4, len(names)), bool)
        self._first_grouped: dict[int, tuple[int, str]] = {}

    def add(self, block: Block, values: NDArray[np.float64]) -> None:
        """Take in a block. One number such as 0.5 clears the whole table."""
        if self._is_settled:
            return
        places, pointed = list(self._names), np.zeros_like(values, bool)
        if b"." in block.data:
            cells = pa.concat_arrays([c.combine_chunks() for c in block.text(places).columns])
            has_point = pc.match_substring(cells, ".")
            grouped = pc.match_substring_regex(cells.filter(has_point), _GROUPED)
            self._is_settled = grouped.false_count > 0
            if self._is_settled:
                return
            pointed = has_point.to_numpy(zero_copy_only=False).reshape(len(places), -1).T
            self._zero |= (pointed & (np.rint(values * 1000) % 10 == 0)).any(axis=0)
        if (new := np.flatnonzero(pointed.any(axis=0) & ~self._point)).size:
            rows, self._point[new] = block.rows(), True
            for index in new.tolist():
                line, row = rows[pointed[:, index].argmax()]
                self._first_grouped[places[index]] = line, row[places[index]]
        self._short |= (~pointed & (np.abs(values) < 1000)).any(axis=0)
        self._long |= (np.abs(values) >= 1000).any(axis=0)

    def finish(self) -> None:
        doubtful = self._point & ~self._long
        if self._separator != ";":
            # Semicolons are a sign of decimal commas. Without them, a column must have numbers
            # like both 987 and 3.100, which no one format of decimals prints.
            doubtful &= self._short & self._zero
        if doubtful.any() and not self._is_settled:
            place = list(self._names)[doubtful.argmax()]
            line, cell = self._first_grouped[place]
            raise ValueError(
                f"{self._path}, line {line}, column {self._names[place]!r} holds {cell!r}, "
                "which is ambiguous: its point may mark decimals or thousands. Save the table "
                "with no thousands separator, or with commas between cells if these are decimals."
            )


class BlurCheck:
    """A check for a column of integers that are too large and too close together for float64."""

    def __init__(self, layout: Layout, names: dict[int, str]) -> None:
        self._path, self._names = layout.path, names
        # This keeps the least and largest value of each column that may still be refused.
        self._extremes: dict[int, list[int]] = {place: [] for place in names}

    def add(self, block: Block, values: NDArray[np.float64]) -> None:
        """Take in a block. One fraction or one small value clears its whole column."""
        if not self._extremes:
            return
        columns = dict(zip(self._names, values.T, strict=True))
        for place in list(self._extremes):
            if (np.abs(columns[place]) <= LARGEST_EXACT / 2).any():
                del self._extremes[place]
        text = block.text(list(self._extremes)).columns if self._extremes else []
        for place, cells in zip(list(self._extremes), text, strict=True):
            column, extremes = columns[place], self._extremes.pop(place)
            present = cells.filter(~np.isnan(column))
            if pc.all(pc.match_substring_regex(present, _INTEGER), min_count=0).as_py():
                # Rounding keeps the order, so the extreme integers are among the extreme floats.
                ends = (column == np.fmin.reduce(column)) | (column == np.fmax.reduce(column))
                found = sorted([*extremes, *map(int, cells.filter(ends).unique().to_pylist())])
                self._extremes[place] = found[:1] + found[-1:]

    def finish(self) -> None:
        for place, extremes in self._extremes.items():
            if extremes:
                column = f"{self._path}, column {self._names[place]!r}"
                refuse_blurred(min(extremes), max(extremes), column)
