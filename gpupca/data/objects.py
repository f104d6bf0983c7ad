"""Arrays of Python objects, which may hold numbers, text or anything else."""

from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.integers import LARGEST_EXACT, refuse_blurred
from gpupca.data.matrix import Matrix
from gpupca.data.precision import FLOAT64


def as_floats(values: HostArray, name: str, column: str | None = None) -> HostArray:
    """Convert Python objects to float64. Text is refused even where it spells a number."""
    numbers = np.empty(values.shape)
    flat = numbers.reshape(-1)
    for index, value in enumerate(values.flat):
        try:
            if isinstance(value, str | bytes):
                raise ValueError(f"could not convert string to float: {str(value)!r}")
            if isinstance(value, complex | np.complexfloating):
                raise ValueError("Complex data not supported")
            flat[index] = np.nan if value is None else float(value)
        except (ValueError, TypeError) as error:
            place = Matrix.of(numbers, HOST, FLOAT64).place(*divmod(index, values.shape[-1]))
            place = place if column is None else f"row {index}, column {column}"
            raise type(error)(
                f"{name} has text or another value that is not a real number at {place}: {error}. "
                "Drop that column, or convert it to numbers."
            ) from None
    return numbers


def refuse_blurred_lists(rows: Any, first: HostArray, name: str) -> None:
    """Refuse a column of long integers that float64 blurs. `first` is the first row as an array."""
    for index in np.flatnonzero(np.abs(first) > LARGEST_EXACT):
        if all(isinstance(row[index], int | np.integer) for row in rows):
            column = [int(row[index]) for row in rows]
            refuse_blurred(min(column), max(column), f"Column {index} of {name}")
