"""Judge a file's values and weights, and find the rows that stay out of a fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpupca.io.shard import MISSING_REMEDY, Batch, Shard


def checked_batches(shard: Shard) -> Iterator[Batch]:
    """Yield every row, with the gaps that the options allow marked `missing`. Refuse any other."""
    start = 0
    for batch in shard.batches():
        weights = None if batch.weights is None else _weights(shard, batch.weights, start)
        missing = _missing(shard, replace(batch, weights=weights), start)
        yield Batch(batch.values, batch.kept, weights, missing if missing.any() else None)
        start += len(batch.values)


class Census:
    """The rows of each file that a fit takes. They are counted by the first whole pass."""

    def __init__(self) -> None:
        self._counts: dict[Shard, int] = {}
        self._bits: dict[Shard, list[tuple[int, NDArray[np.uint8]]]] = {}

    def used_rows(self, shard: Shard) -> Iterator[Batch]:
        """Yield the rows that are whole and have a weight above 0."""
        count = 0
        for batch in checked_batches(shard):
            rows = np.flatnonzero(batch.used)
            count += len(rows)
            if len(rows):
                whole = replace(batch, missing=None)
                yield whole if len(rows) == len(batch.values) else whole.take(rows)
        self._counts[shard] = count

    def n_used(self, shard: Shard) -> int:
        if shard not in self._counts:
            self._counts[shard] = sum(int(batch.used.sum()) for batch in checked_batches(shard))
        return self._counts[shard]

    def stored_row(self, shard: Shard, row: int) -> int:
        """Return the number in the file of a row that was counted among the used ones."""
        if shard not in self._bits:
            marks = (batch.used for batch in checked_batches(shard))
            self._bits[shard] = [(len(used), np.packbits(used)) for used in marks]
        start = 0
        for length, bits in self._bits[shard]:
            rows = np.flatnonzero(np.unpackbits(bits))
            if row < len(rows):
                break
            start, row = start + length, row - len(rows)
        return start + int(rows[row])


def _weights(shard: Shard, stored: NDArray[Any], start: int) -> NDArray[np.float64]:
    """Return the mask as float64. A null is NaN, which only `skip_missing` allows."""
    mask = f"the mask {shard.options.mask!r}"
    try:
        weights = stored.astype(np.float64, casting="unsafe" if stored.dtype == object else "safe")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{shard.path}: {mask} must hold numbers ({error}).") from None
    is_bad = ~((weights >= 0) & (weights < np.inf))
    is_bad &= ~(np.isnan(weights) & shard.options.skip_missing)
    if is_bad.any():
        row = int(is_bad.argmax())
        remedy = MISSING_REMEDY if np.isnan(weights[row]) else "Use 0 to leave a row out."
        raise ValueError(
            f"{shard.path}, row {start + row} (counting from 0): {mask} is {_shown(weights[row])}, "
            f"where a weight must be finite and not negative. {remedy}"
        )
    return weights


def _missing(shard: Shard, batch: Batch, start: int) -> NDArray[np.bool_]:
    """Return which rows lack a value. One of weight 0 may hold anything."""
    values, weights = batch.values, batch.weights
    missing = np.zeros(len(values), bool) if batch.missing is None else batch.missing
    finite = np.isfinite(values)
    if not finite.all():
        missing = missing | ~finite.all(axis=1)
    if missing.any():
        allowed = np.zeros(len(values), bool) if weights is None else ~(weights > 0)
        if shard.options.skip_missing:
            allowed |= ~np.isinf(values).any(axis=1)
        if (refused := missing & ~allowed).any():
            _refuse(shard, values, int(refused.argmax()), start)
    return missing if weights is None else missing | np.isnan(weights)


def _refuse(shard: Shard, values: NDArray[Any], row: int, start: int) -> NoReturn:
    is_bad = np.isinf(values[row]) if shard.options.skip_missing else ~np.isfinite(values[row])
    if not is_bad.any():  # Integers have no NaN to show the place.
        place = f"{shard.path}, row {start + row} (counting from 0)"
        raise ValueError(f"{place} has a null. {MISSING_REMEDY}")
    column = int(is_bad.argmax())
    name, value = repr(shard.columns[column]) if shard.is_table else column, values[row, column]
    remedy = MISSING_REMEDY if np.isnan(value) else "Remove the row or fill in the value."
    raise ValueError(
        f"{shard.path}, row {start + row}, column {name} (counting from 0) is {_shown(value)}. "
        f"{remedy}"
    )


def _shown(value: Any) -> str:
    return str(float(value)).replace("nan", "NaN")
