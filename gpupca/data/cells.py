"""A column that holds each vector as a Python object, as pandas does. Blocks of it are stacked."""

from typing import Any

import array_api_compat as compat
import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.integers import LONG_INTEGERS
from gpupca.data.columns import ColumnReader, is_null
from gpupca.data.objects import refuse_blurred_lists
from gpupca.data.refusals import type_name


def reader_of_cells(cells: HostArray, name: str, nulls_as_nan: bool) -> ColumnReader:
    """Check every cell, and return a reader whose dtype holds them all."""
    first, dtypes, null = None, set(), None
    for row, cell in enumerate(cells):
        if type(cell) is not np.ndarray and is_null(cell):
            null = row if null is None else null
            continue
        try:
            vector = _vector(cell)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{name} has an item of type {type_name(cell)} at row {row}, which is no vector of "
                f"numbers: {error}. Make it one, or drop that row."
            ) from None
        first = vector if first is None else first
        if vector.shape != first.shape:
            raise ValueError(
                f"{name} has shape {vector.shape} at row {row}, but other rows have shape "
                f"{first.shape}. Drop the rows that differ, or give them one shape."
            )
        dtypes.add(vector.dtype)
    assert first is not None
    dtype = np.result_type(*dtypes)
    if null is not None:
        if not nulls_as_nan or dtype.name in LONG_INTEGERS:  # Floats would blur those.
            raise ValueError(
                f"{name} has a null at row {null}. Drop or fill the rows that have one."
            )
        dtype = np.dtype(np.float64) if dtype.kind in "biu" else dtype
    if dtype == np.float64 and first.ndim == 1:
        refuse_blurred_lists(cells if null is None else cells[_present(cells)], first, name)
    missing = np.broadcast_to(np.nan, first.shape)

    def gather(items: HostArray) -> HostArray:
        vectors = [missing if is_null(cell) else _vector(cell) for cell in cells[items]]
        # One long matrix is asked for once for each of its blocks, so it must not be copied.
        return np.asarray(vectors[0][None] if len(vectors) == 1 else vectors, dtype)

    return ColumnReader(gather, (len(cells), *first.shape), HOST.dtype_name(np.empty(0, dtype)))


def _present(cells: HostArray) -> HostArray:
    return np.fromiter((not is_null(cell) for cell in cells), bool, len(cells))


def _vector(cell: Any) -> HostArray:
    """Return a cell as an array of numbers, in which None and masked entries are NaN."""
    if type(cell) is not np.ndarray:
        if np.ma.is_masked(cell):
            return np.asarray(cell.astype(np.float64).filled(np.nan))
        cell = np.asarray(HOST.put(cell) if compat.is_array_api_obj(cell) else cell)
    if cell.dtype.kind == "O":  # Arrow's lists of lists reach pandas as arrays of arrays.
        if cell.ndim == 0:
            return np.asarray(np.nan if is_null(cell.item()) else float(cell.item()))
        return np.array([_vector(item) for item in cell])
    if cell.dtype.kind in "UST":
        raise ValueError("it holds text")
    vector: HostArray = cell
    return vector
