"""What Arrow's types and columns hold: numbers, vectors as NumPy arrays, or an index of rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpupca.backends import HostArray

LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType)

# Names for an unnamed pandas index, from Arrow and from read_csv. They outlive the metadata.
_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)*")
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)*")
# Names from DuckDB, Spark and readr for a column that has none.
_NUMBERED = re.compile(r"(column|_c)\d+|\.\.\.\d+")
_NUMBERED_FIRST = re.compile(r"column0+|_c0|\.\.\.1")


def index_columns(names: Sequence[str], pandas_metadata: Any = None) -> list[int]:
    """Return the positions of a pandas or R index: marked as one, or first and without a name."""
    marked = (pandas_metadata or {}).get("index_columns", [])
    leading = len(list(takewhile(_UNNAMED.fullmatch, names)))
    if leading == len(names):
        return []
    if _NUMBERED_FIRST.fullmatch(names[0]) and len(names) > 1 and not _NUMBERED.fullmatch(names[1]):
        leading = 1
    return [i for i, n in enumerate(names) if i < leading or n in marked or _INDEX.fullmatch(n)]


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType | None:
    """Return the type to which Arrow promotes all of these, or None if there is none."""
    distinct = dict.fromkeys(kind for kind in kinds if kind != pa.null()) or {pa.null(): None}
    if pa.uint64() in distinct:  # Writers infer int64 for hashes that happen to lack the top bit.
        distinct.pop(pa.int64(), None)
    if len(distinct) == 1:
        return next(iter(distinct))
    schemas = [pa.schema({"": kind}) for kind in distinct]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def number_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """Return the NumPy dtype of an Arrow type of numbers, or None for any other type."""
    if pa.types.is_decimal(kind):  # SQL engines give this type to a literal such as 0.1.
        return np.dtype(np.float64)
    is_number = pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype()) if is_number else None


def vector_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """Return the dtype of the numbers in a type of vectors or matrices, or None for other types."""
    if isinstance(kind, pa.BaseExtensionType):
        return vector_dtype(kind.storage_type)
    if not isinstance(kind, LISTS):
        return None
    return vector_dtype(kind.value_type) or number_dtype(kind.value_type)


def vectors_to_numpy(
    array: pa.Array | pa.ChunkedArray, locate: Callable[[int], str], shape: tuple[int, ...] = ()
) -> HostArray:
    """Return n vectors as (n, p), or n matrices as (n, t, p). With nulls, the array is masked.

    Numbers that lie in order in one chunk give a read-only view. Rows must have `shape`, which by
    default is the first row's; an axis of unknown length gets 0. `locate(i)` names row i in errors.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    values = _unnest(array, locate, shape)
    if shape and values.shape[1:] != shape:
        raise ValueError(
            f"{locate(0)} has shape {values.shape[1:]}, but other rows have shape {shape}. Give "
            "every row the same shape."
        )
    return values


def _unnest(array: pa.Array, locate: Callable[[int], str], shape: tuple[int, ...]) -> HostArray:
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        # kind.shape is in stored order, and axis i is stored axis permutation[i].
        stored = _unnest(array.storage, locate, ()).reshape(len(array), *kind.shape)
        order = kind.permutation or range(len(kind.shape))
        return stored.transpose(0, *(axis + 1 for axis in order))
    if isinstance(array, pa.ExtensionArray):
        return _unnest(array.storage, locate, shape)
    if array.null_count:
        valid = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False))
        present = _unnest(array.take(valid), lambda item: locate(int(valid[item])), shape)
        values = np.ma.array(np.zeros((len(array), *present.shape[1:]), present.dtype), mask=True)
        values[valid] = present
        return values
    if not isinstance(kind, LISTS):
        numbers = array.cast(pa.float64()) if pa.types.is_decimal(kind) else array
        return np.asarray(numbers.to_numpy(zero_copy_only=False))
    if isinstance(kind, pa.FixedSizeListType):
        length = kind.list_size
    else:
        lengths = pc.list_value_length(array).to_numpy()
        length = shape[0] if shape else int(lengths[0]) if len(array) else 0
        if len(ragged := np.flatnonzero(lengths != length)):
            raise ValueError(
                f"{locate(int(ragged[0]))} has a list of length {lengths[ragged[0]]}, but others "
                f"have length {length}. Drop the rows that differ, or give them all one length."
            )
    items = _unnest(array.flatten(), lambda item: locate(item // length), shape[1:])
    return items.reshape(len(array), length, *items.shape[1:])
