"""Arrow arrays whose every row is a vector of numbers, or a matrix of them, as NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpupca.backends import HostArray

LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType)


def vector_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """Return the dtype of the numbers in an Arrow type of vectors, or None for any other type."""
    kind = _stored(kind)
    if not isinstance(kind, LISTS):
        return None
    while isinstance(kind, LISTS):
        kind = _stored(kind.value_type)
    if pa.types.is_decimal(kind):  # SQL engines give this type to a list such as [0.1, 0.2].
        return np.dtype(np.float64)
    is_number = pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype()) if is_number else None


def vectors_to_numpy(
    array: pa.Array | pa.ChunkedArray,
    place: str,
    *,
    first_row: int = 0,
    row_numbers: HostArray | None = None,
    shape: tuple[int, ...] | None = None,
    nulls_as_nan: bool = False,
) -> HostArray:
    """Return n vectors as (n, p), or n matrices as (n, t, p). `vector_dtype` must accept the type.

    The result is a read-only view if the numbers lie in order in one chunk, with no nulls, and
    are neither booleans nor decimals.

    Errors start with `place`, such as "Column 'emb' of a.parquet", and count from `first_row`,
    unless `row_numbers` has a number for each row.

    Each row must have `shape`, which is that of the first by default. An axis whose length neither
    the type nor any row tells then has length 0.

    With `nulls_as_nan`, a null is not refused but fills its place with NaN, be it a row or a
    value. Integers and booleans come back as float64 if there is one.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()

    def row_of(index: int) -> int:
        return first_row + index if row_numbers is None else int(row_numbers[index])

    values = _Levels(place, nulls_as_nan).convert(array, shape or (), row_of)
    if shape is not None and values.shape[1:] != tuple(shape):
        raise ValueError(
            f"{place} has shape {values.shape[1:]} at row {row_of(0)}, but other rows have shape "
            f"{tuple(shape)}. Give every row the same shape."
        )
    return values


def _stored(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


@dataclass(frozen=True)
class _Levels:
    """The conversion of nested lists, one level at a time. `row_of` gives an item's row number."""

    place: str
    nulls_as_nan: bool

    def convert(
        self, array: pa.Array, shape: tuple[int, ...], row_of: Callable[[int], int]
    ) -> HostArray:
        if isinstance(array.type, pa.FixedShapeTensorType):
            # The type's shape is in the stored order, and axis i is stored axis permutation[i].
            stored = self.convert(array.storage, (), row_of).reshape(len(array), *array.type.shape)
            order = array.type.permutation or range(len(array.type.shape))
            return stored.transpose(0, *(axis + 1 for axis in order))
        if isinstance(array, pa.ExtensionArray):
            return self.convert(array.storage, shape, row_of)
        if array.null_count:
            return self._with_nulls(array, shape, row_of)
        if isinstance(array.type, LISTS):
            return self._lists(array, shape, row_of)
        numbers = array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array
        return np.asarray(numbers.to_numpy(zero_copy_only=False))

    def _lists(
        self, array: pa.Array, shape: tuple[int, ...], row_of: Callable[[int], int]
    ) -> HostArray:
        if isinstance(array.type, pa.FixedSizeListType):
            length = array.type.list_size
        else:
            lengths = pc.list_value_length(array).to_numpy()
            length = shape[0] if shape else int(lengths[0]) if len(array) else 0
            if len(others := np.flatnonzero(lengths != length)):
                raise ValueError(
                    f"{self.place} has a list of length {lengths[others[0]]} at row "
                    f"{row_of(int(others[0]))}, but others have length {length}. Drop the rows "
                    "that differ, or give them all one length."
                )
        items = self.convert(array.flatten(), shape[1:], lambda item: row_of(item // length))
        return items.reshape(len(array), length, *items.shape[1:])

    def _with_nulls(
        self, array: pa.Array, shape: tuple[int, ...], row_of: Callable[[int], int]
    ) -> HostArray:
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        if not self.nulls_as_nan:
            raise ValueError(
                f"{self.place} has a null at row {row_of(int(is_valid.argmin()))}. Drop or fill "
                "the rows that have one."
            )
        places = np.flatnonzero(is_valid)
        present = self.convert(array.take(places), shape, lambda item: row_of(int(places[item])))
        dtype = present.dtype if present.dtype.kind == "f" else np.float64
        values = np.full((len(array), *present.shape[1:]), np.nan, dtype)
        values[places] = present
        return values
