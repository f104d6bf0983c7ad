"""Find a spreadsheet's row of totals, in one pass over a table of numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LAST_ROWS = 9  # The totals may lie among a few rows of other statistics.
_TOLERANCE = 0.01  # relative, for terms that were rounded when the table was saved


class Totals:
    """The sums of each column and of its squares, with the first and the last few rows."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self._sums, self._squares = np.zeros((2, width))
        self._first = self._last = np.empty((0, width))

    @np.errstate(all="ignore")
    def add(self, values: NDArray[Any]) -> None:
        if np.isnan(sums := values.sum(axis=0)).any():  # A spreadsheet's sum skips missing cells.
            sums = (values := np.nan_to_num(values)).sum(axis=0)
        self._sums += sums
        self._squares += np.einsum("ij,ij->j", values, values)
        self._first = self._first if self.count else values[:1].copy()
        self._last = np.concatenate([self._last, values[-_LAST_ROWS:]])[-_LAST_ROWS:]
        self.count += len(values)

    @np.errstate(all="ignore")
    def find(self) -> int | None:
        """Return the number of a row that is the sum of those below or above it, if one is."""
        # Each last row is tried twice, the second time as if a row of means lay above it.
        first, last = self._first, self._last
        tail = np.arange(self.count - len(self._last), self.count)
        rows, numbers = np.r_[first, last, last[1:]], np.r_[0, tail, tail[1:]]
        terms = np.r_[self.count - 1, tail, tail[:-1]]

        def over_terms(total: NDArray[Any], power: int) -> Any:
            from_here = np.cumsum(last[::-1] ** power, axis=0)[::-1]
            return total - np.r_[first**power, from_here, from_here[:-1]]

        sums, ratio = over_terms(self._sums, 1), rows**2 / over_terms(self._squares, 2)
        is_sum = np.abs(rows - sums) <= _TOLERANCE * np.abs(rows)
        is_mean = np.abs(rows - sums / terms[:, None]) <= _TOLERANCE * np.abs(rows)
        # Small integers of both signs, zeros and a repeat of one outlier match too often to count.
        is_rare = (ratio > 1) | (np.abs(rows) >= 100) | (np.round(rows, 1) != rows)
        evidence = (is_sum & is_rare & (np.abs(ratio - 1) > 3 * _TOLERANCE)).sum(axis=1)
        needed = np.where((is_sum | is_mean).all(axis=1), 1, max(2, rows.shape[1] / 3))
        is_long = (terms > 2) | ((terms == self.count - 1) & is_sum.all(axis=1))
        found = numbers[is_long & (evidence >= needed)]
        return int(found.max()) if len(found) else None
