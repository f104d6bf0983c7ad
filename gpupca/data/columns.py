"""A column whose every row is a vector, in pandas, Polars, Arrow or a Hugging Face data set.

pyarrow is imported only once a caller has passed something that is stored in Arrow's format.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import narwhals.dependencies as frames
import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.base import LARGE_BLOCK
from gpupca.data.matrix import Matrix, Reader
from gpupca.data.precision import precision_of


def is_instance(X: Any, module: str, *names: str) -> bool:
    """Tell whether X is of one of a library's classes, without importing the library."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(X, getattr(library, n, ())) for n in names)


@dataclass(frozen=True)
class Column:
    """Vectors as Arrow arrays, which are `chunks`, or else as a NumPy array of Python `objects`."""

    chunks: Sequence[Any] = ()
    objects: HostArray | None = None
    order: Any = None  # If this Arrow column is given, the rows are those at its indices.


def holds_vectors(X: Any) -> bool:
    """Tell whether X is a column of vectors, or a table that has one."""
    if isinstance(X, list | tuple | float):  # This spares a call on a list of rows the other tests.
        return False
    return _column(X) is not None or any(_vector_columns(X))


def vector_column(X: Any, name: str) -> Column | None:
    """Return the vectors of a column or of a table of one column, or None if X has none."""
    found = dict(_vector_columns(X))
    if not found:
        return _column(X)
    if len(names := _names(X)) > 1:
        raise ValueError(
            f"{name} has the column of vectors {next(iter(found))!r} beside other columns, "
            f"{len(names)} in all. Pass that column alone, as {name}[{next(iter(found))!r}]."
        )
    return found[names[0]]


def _vector_columns(X: Any) -> Iterator[tuple[Any, Column]]:
    for key in _candidates(X):
        is_data_set = is_instance(X, "datasets", "Dataset")
        if column := _of_data_set(X, [key]) if is_data_set else _column(X[key]):
            yield key, column


def _names(table: Any) -> list[Any]:
    if is_instance(table, "datasets", "Dataset"):
        return list(table.format["columns"])
    return list(table.schema.names if _is_arrow_table(table) else table.columns)


def _is_arrow_table(X: Any) -> bool:
    return is_instance(X, "pyarrow", "Table", "RecordBatch")


def _candidates(X: Any) -> list[Any]:
    """Return the names of the columns that may hold vectors, if X is a table."""
    if frames.is_pandas_dataframe(X):
        return [X.columns[index] for index, dtype in enumerate(X.dtypes) if dtype.kind == "O"]
    if frames.is_polars_dataframe(X):
        pairs = zip(X.columns, X.dtypes, strict=True)
        return [key for key, dtype in pairs if not dtype.is_numeric()]
    if _is_arrow_table(X):
        return [field.name for field in X.schema if _is_vector(field.type)]
    return _names(X) if is_instance(X, "datasets", "Dataset") else []


def _is_vector(kind: Any) -> bool:
    from gpupca.data.vectors import vector_dtype

    return vector_dtype(kind) is not None


def _column(X: Any) -> Column | None:
    path: list[str] = []
    while is_instance(X, "datasets", "Column"):  # ds["a"]["b"] is a field of a struct.
        path, X = [X.column_name, *path], X.source
    if path:
        return _of_data_set(X, path)
    if frames.is_polars_series(X):
        if X.dtype.is_object():
            return _of_objects(X.to_numpy())
        # Converting the Series at once would join its chunks.
        return _of_chunks([c.to_arrow() for c in X.get_chunks()]) if X.dtype.is_nested() else None
    if frames.is_pandas_series(X):
        X = X.array
    if is_instance(X, "pandas.arrays", "ArrowExtensionArray"):
        X = X.__arrow_array__()
    if is_instance(X, "pyarrow", "ChunkedArray"):
        return _of_chunks(X.chunks or [X.combine_chunks()])
    if is_instance(X, "pyarrow", "Array"):
        return _of_chunks([X])
    if isinstance(X, np.ndarray) or is_instance(X, "pandas.api.extensions", "ExtensionArray"):
        return _of_objects(np.asarray(X)) if X.dtype.kind == "O" and X.ndim == 1 else None
    return None


def _of_chunks(chunks: list[Any], order: Any = None) -> Column | None:
    return Column(chunks, order=order) if _is_vector(chunks[0].type) else None


def _of_data_set(data_set: Any, path: list[str]) -> Column | None:
    if data_set.format["type"] == "custom":  # Its transform makes other rows than the stored ones.
        return None
    stored = data_set.data.column(path[0])
    for field in path[1:]:
        stored = stored.flatten()[stored.type.get_field_index(field)]
    # datasets has no public name for the indices that shuffle, select and filter leave.
    order = None if data_set._indices is None else data_set._indices.column(0)
    return _of_chunks(stored.chunks or [stored.combine_chunks()], order)


def _of_objects(objects: HostArray) -> Column | None:
    first = next((row for row in objects if not is_null(row)), None)
    is_vector = isinstance(first, list | tuple) or len(getattr(first, "shape", ())) > 0
    return Column(objects=objects) if is_vector else None


def is_null(row: Any) -> bool:
    if type(row) is np.ndarray:  # Every row of every block comes this way.
        return False
    is_nan = isinstance(row, float | np.floating) and bool(np.isnan(row))
    return row is None or is_nan or is_instance(row, "pandas.api.typing", "NAType")


@dataclass(frozen=True)
class ColumnReader(Reader):
    """A reader of a column of n items, each (..., p), which `gather` stacks given their indices."""

    gather: Callable[[HostArray], HostArray]
    shape: tuple[int, ...]
    dtype: str

    def read(self, rows: slice, columns: slice) -> HostArray:
        inner, width = prod(self.shape[1:-1]), self.shape[-1]
        start, stop, _ = rows.indices(self.shape[0] * inner)
        if (stop - start) * width > LARGE_BLOCK and len(range(width)[columns]) < width:
            return self._picked(np.arange(start, stop), columns)
        first = start // max(inner, 1)
        items = self._flat(np.arange(first, -(-stop // max(inner, 1))))
        return items[start - first * inner : stop - first * inner, columns]

    def take(self, indices: HostArray) -> HostArray:
        return self._picked(indices, slice(None))

    def _flat(self, items: HostArray) -> HostArray:
        return np.asarray(self.gather(items).reshape(-1, self.shape[-1]), HOST.dtype(self.dtype))

    def _picked(self, rows: HostArray, columns: slice) -> HostArray:
        """Gather a block of items at a time, since the result may be far smaller than they are."""
        inner, step = prod(self.shape[1:-1]), max(1, LARGE_BLOCK // prod(self.shape[1:]))
        items, places = np.unique(rows // inner, return_inverse=True)
        picked = np.empty((len(rows), len(range(self.shape[-1])[columns])), HOST.dtype(self.dtype))
        for first in range(0, len(items), step):
            (chosen,) = np.nonzero(places // step == first // step)
            within = (places[chosen] - first) * inner + rows[chosen] % inner
            picked[chosen] = self._flat(items[first : first + step])[within, columns]
        return picked

    def matrix(self, name: str) -> Matrix:
        precision = precision_of(self.dtype, name)
        return Matrix(self, self.shape, HOST, HOST, precision=precision, home=HOST, name=name)
