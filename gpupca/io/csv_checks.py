"""Checks for the faults of a text table that show in no single cell.

Each check is given every batch of one pass through `add`, and `finish` then gives its verdict.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpupca.backends.integers import LARGEST_EXACT, refuse_blurred
from gpupca.io.csv_layout import Row

TOTAL = re.compile(r"\s*(grand )?(totals?|sum|all$)\b", re.IGNORECASE)
_SUM_DIGITS = 3  # A sum must agree to this many digits, or to the rounding of its terms.
_CONVINCING_DIGITS = 2  # Without a label, the columns must together agree in this many.
_FEWEST_TERMS = 3  # A small sound table often has a row that is the sum of two others.

_INTEGER = re.compile(r"\s*[+-]?\d+\s*")
_GROUPED = r"[+-]?[1-9]\d{0,2}\.\d{3}"
_DECIMAL_POINT = re.compile(rf"^(?!{_GROUPED}$).*\.", re.MULTILINE)
_LONG_INTEGER = re.compile(r"^[+-]?\d{4,}$", re.MULTILINE)
_SHORT_INTEGER = re.compile(r"^[+-]?\d{1,3}$", re.MULTILINE)
_TRAILING_ZERO = re.compile(r"\.\d\d0$", re.MULTILINE)


class TotalsCheck:
    """Refuses a last row that is the sum of the rows above it."""

    def __init__(self, path: Path, places: Sequence[int]) -> None:
        self._path, self._places = path, places
        self._sums = np.zeros(len(places))
        self._terms = np.zeros(len(places), np.int64)  # The values that are not 0
        self._peaks = np.zeros(len(places))  # The largest magnitudes
        self._last_rows: list[Row] = []
        self._last = np.zeros(len(places))

    def add(self, rows: list[Row], values: NDArray[np.float64]) -> None:
        """Take in rows, and the numbers in their data cells. The latest row is held apart."""
        above = np.vstack([self._last, values[:-1]])
        with np.errstate(over="ignore", invalid="ignore"):
            self._sums += above.sum(axis=0)
        self._terms += np.count_nonzero(above, axis=0)
        self._peaks = np.maximum(self._peaks, np.abs(above).max(axis=0))
        self._last_rows, self._last = [*self._last_rows, *rows[-2:]][-2:], values[-1].copy()

    def finish(self) -> None:
        """Raise a ValueError if the sums agree too well for chance, or under a totals' label."""
        if not self._last.any():
            return
        size = np.abs(self._last)
        with np.errstate(all="ignore"):
            rounding = self._rounding()
            tolerance = np.maximum(size / 10**_SUM_DIGITS, rounding)
            agrees = np.abs(self._last - self._sums) <= tolerance
            # An exact match of whole numbers shows agreement only to half a unit.
            resolution = np.maximum(tolerance, 0.5 * (rounding == 0))
            digits = np.log10(np.fmax(size / resolution, 1))
        # A repeat of one huge value, such as the code -9999, is near the sum without being one.
        digits[(self._terms < _FEWEST_TERMS) | (np.abs(size - self._peaks) <= tolerance)] = 0
        # A column that differs, such as an id or a mean, cancels one that agrees in full.
        evidence = np.where(agrees, digits, -_SUM_DIGITS).sum()
        if evidence >= _CONVINCING_DIGITS or (agrees.all() and self._is_labelled()):
            raise ValueError(
                f"{self._path}, line {self._last_rows[-1].line} is the sum of the rows above it. "
                "Remove that line, or move it up if it is data."
            )

    def _rounding(self) -> NDArray[np.float64]:
        """Return how far each sum may be from that of its terms, if decimals were rounded."""
        cells = self._last_rows[-1].cells
        printed = [Decimal(cells[place].replace(",", ".")).as_tuple() for place in self._places]
        exponents = np.array([number.exponent for number in printed], np.float64)
        # The errors add up to half a unit each at most, and rarely to five standard deviations.
        units = np.minimum((self._terms + 1) / 2, 1.5 * np.sqrt(self._terms + 1))
        return np.where(exponents < 0, units * 10**exponents, 0.0)

    def _is_labelled(self) -> bool:
        """Whether the last row is called a total, or lacks a label that the row above it has."""
        above, last = self._last_rows[0].cells, self._last_rows[-1].cells
        return any(map(TOTAL.match, last)) or any(
            upper.strip() and not lower.strip() for upper, lower in zip(above, last, strict=False)
        )


class ThousandsCheck:
    """Refuses a table in which every point may group thousands, as 1.234 does in German."""

    def __init__(self, path: Path, separator: str, names: dict[int, str]) -> None:
        """`names` are those of the data columns, by their positions in a row."""
        self._path, self._separator, self._names = path, separator, names
        # Where the point groups thousands, the comma marks decimals and does not part cells.
        self._is_settled = separator == ","
        self._first_grouped: dict[int, Row] = {}
        self._columns_with: dict[re.Pattern[str], set[int]] = {
            pattern: set() for pattern in (_LONG_INTEGER, _SHORT_INTEGER, _TRAILING_ZERO)
        }

    def add(self, rows: list[Row]) -> None:
        """Take in rows whose data cells are numbers. One such as 0.5 settles the whole table."""
        for place in self._names:
            if self._is_settled:
                return
            column = "\n".join([row.cells[place].strip() for row in rows])
            if "." in column:
                self._is_settled = bool(_DECIMAL_POINT.search(column))
                self._first_grouped.setdefault(
                    place, next(r for r in rows if "." in r.cells[place])
                )
            for pattern, places in self._columns_with.items():
                if place not in places and pattern.search(column):
                    places.add(place)

    def finish(self) -> None:
        """Raise a ValueError if nothing showed that the points mark decimals."""
        doubtful = self._first_grouped.keys() - self._columns_with[_LONG_INTEGER]
        if self._separator != ";":
            # Semicolons are a sign of decimal commas. Without them it takes 987 beside 3.100,
            # which no format of decimals prints.
            doubtful &= self._columns_with[_SHORT_INTEGER] & self._columns_with[_TRAILING_ZERO]
        if doubtful and not self._is_settled:
            place = min(doubtful)
            line, cells = self._first_grouped[place]
            raise ValueError(
                f"{self._path}, line {line}, column {self._names[place]!r} holds {cells[place]!r}, "
                "which is ambiguous: its point may mark decimals or thousands. Save the table "
                "with no thousands separator, or with commas between cells if these are decimals."
            )


class BlurCheck:
    """Refuses a column of integers that are too large and too close together for float64."""

    def __init__(self, path: Path, names: dict[int, str]) -> None:
        self._path, self._names = path, names
        # The least and largest value so far, of each column that may still be refused.
        self._extremes: dict[int, list[int]] = {place: [] for place in names}

    def add(self, rows: list[Row], values: NDArray[np.float64]) -> None:
        """Take in a batch. One fraction or one small value clears its whole column."""
        first = dict(zip(self._names, values[0], strict=True)) if self._extremes else {}
        for place in list(self._extremes):
            extremes = self._extremes.pop(place)
            if abs(first[place]) > LARGEST_EXACT / 2:
                cells = [row.cells[place] for row in rows]
                if all(map(_INTEGER.fullmatch, cells)):
                    found = [*extremes, *map(int, cells)]
                    self._extremes[place] = [min(found), max(found)]

    def finish(self) -> None:
        """Raise a ValueError if float64 has blurred a column."""
        for place, extremes in self._extremes.items():
            if extremes:
                column = f"{self._path}, column {self._names[place]!r}"
                refuse_blurred(min(extremes), max(extremes), column)
