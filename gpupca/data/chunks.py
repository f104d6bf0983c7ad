"""The chunks of an Arrow column of vectors, which are read by index and never joined whole."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpupca.backends import HostArray
from gpupca.backends.integers import LONG_INTEGERS
from gpupca.data.columns import Column, ColumnReader
from gpupca.data.vectors import vector_dtype, vectors_to_numpy


def reader_of_chunks(column: Column, name: str, nulls_as_nan: bool) -> ColumnReader:
    chunks, order = column.chunks, column.order
    starts = np.cumsum([0, *map(len, chunks)])
    indices = None if order is None else order.to_numpy().view(np.int64)
    length = int(starts[-1]) if indices is None else len(indices)
    dtype = vector_dtype(chunks[0].type)
    assert dtype is not None
    nulls_as_nan = nulls_as_nan and dtype.name not in LONG_INTEGERS  # Floats would blur those.

    def convert(rows: HostArray, shape: tuple[int, ...] | None) -> HostArray:
        array = _gathered(chunks, starts, rows if indices is None else indices[rows])
        return vectors_to_numpy(
            array, name, row_numbers=rows, shape=shape, nulls_as_nan=nulls_as_nan
        )

    # A null tells no shape, so the shape is that of the first row that has one.
    shapes = (convert(np.array([row]), None).shape[1:] for row in range(length))
    shape = next(filter(all, shapes), None) or convert(np.arange(0), None).shape[1:]
    read_as = "float64" if nulls_as_nan and dtype.kind != "f" else dtype.name
    return ColumnReader(lambda rows: convert(rows, shape), (length, *shape), read_as)


def _gathered(chunks: Sequence[pa.Array], starts: HostArray, indices: HostArray) -> pa.Array:
    """Return the rows at these indices. One run of rows within a chunk is not copied."""
    if len(indices) == 0:
        return chunks[0].slice(0, 0)
    owners = np.searchsorted(starts, indices, side="right") - 1
    firsts = np.flatnonzero(np.r_[True, (np.diff(indices) != 1) | (np.diff(owners) != 0)])
    runs = owners[firsts], (indices - starts[owners])[firsts], np.diff(firsts, append=len(indices))
    pieces = [chunks[owner].slice(at, count) for owner, at, count in np.transpose(runs).tolist()]
    return pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces)
