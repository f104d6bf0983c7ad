"""Adapters from stores, DataFrames and columns of vectors to the sliced reader.

No library is imported until a caller has passed one of its objects.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import array_api_compat as compat
import narwhals as nw
import numpy as np
import scipy.sparse

from gpupca.backends import HOST, HostArray
from gpupca.backends.base import LARGE_BLOCK
from gpupca.backends.integers import LARGEST_EXACT, LONG_INTEGERS
from gpupca.data.matrix import ALL, ArrayReader, Matrix
from gpupca.data.precision import precision_of
from gpupca.data.sliced import SlicedReader
from gpupca.data.sparse import dense, sparse_matrix
from gpupca.data.validation import as_floats, check_long_integers, check_shape, is_instance

CONVERTED_AT_ONCE = 2**20  # Up to this many entries (8 MB), copying a frame beats slicing it.
MAX_CHUNK_BYTES = 2**26  # per thread; zarr's largest default chunk


def is_container(X: Any) -> bool:
    return _is_frame(X) or _is_store(X) or holds_vectors(X)


def holds_vectors(X: Any) -> bool:
    """Tell whether X is a column of vectors, or a table that has one."""
    if isinstance(X, list | tuple | float):  # the items of a list of rows, tested quickly
        return False
    return _as_vectors(X) is not None or bool(_vector_columns(X))


def container_matrix(X: Any, name: str, is_weighted: bool) -> Matrix:
    """Wrap a container. With weights, nulls are read as NaN, which a row of weight 0 may hold."""
    if _is_arrow_table(X):
        from gpupca.data.arrow import index_columns

        index = index_columns(X.schema.names, X.schema.pandas_metadata)
        X = X.select([place for place in range(X.num_columns) if place not in index])
    if keys := _vector_columns(X):
        if (count := len(_column_names(X))) > 1:
            raise ValueError(
                f"{name} has the column of vectors {keys[0]!r} beside other columns, {count} in "
                f"all. Pass that column alone, as {name}[{keys[0]!r}]."
            )
        X = X if is_instance(X, "datasets", "Dataset") else X[keys[0]]
    if (vectors := _as_vectors(X)) is not None:
        adapt = _objects_reader if isinstance(vectors, np.ndarray) else _arrow_reader
        return _as_matrix(adapt(vectors, name, is_weighted))
    check_shape(tuple(X.shape), name)
    if _is_frame(X):
        return _frame_matrix(X, name)
    # xarray labels the features with the coordinate of the last dimension.
    labels = X.indexes.get(X.dims[-1]) if is_instance(X, "xarray", "DataArray") else None
    return _as_matrix(_store_reader(X, name), None if labels is None else labels.tolist())


def _as_matrix(reader: SlicedReader, labels: Sequence[Any] | None = None) -> Matrix:
    name, shape, precision = reader.name, reader.shape, precision_of(reader.dtype, reader.name)
    return Matrix(reader, shape, HOST, HOST, precision, HOST, labels=labels, name=name)


def _is_store(X: Any) -> bool:
    has_numbers = hasattr(X, "dtype") and getattr(X.dtype, "kind", None) not in tuple("OUST")
    is_sliceable = hasattr(X, "__getitem__") and not hasattr(X, "tocsr")  # not CuPy's sparse ones
    return has_numbers and is_sliceable and len(getattr(X, "shape", None) or ()) >= 2


def _store_reader(store: Any, name: str) -> SlicedReader:
    """Adapt an array that stays on disk until it is sliced, as h5py's, zarr's and AnnData's do."""

    def fetch(key: tuple[slice, ...]) -> Any:
        return np.asanyarray(dense(store[key]))

    shape, chunks = tuple(store.shape), getattr(store, "chunks", None)
    first = fetch((slice(0, 1),) * len(shape))  # netCDF's slices may have another dtype.
    height = chunks[0] if isinstance(chunks, tuple) and isinstance(chunks[0], int) else 0
    rows = min(height * prod(shape[1:-1]), MAX_CHUNK_BYTES // (shape[-1] * first.itemsize))
    return SlicedReader(fetch, shape, HOST.dtype_name(first), name, chunk_rows=max(rows, 1))


def _is_frame(X: Any) -> bool:
    is_frame = is_instance(X, "pandas", "DataFrame") or is_instance(X, "polars", "DataFrame")
    return is_frame or _is_arrow_table(X)


def _is_arrow_table(X: Any) -> bool:
    return is_instance(X, "pyarrow", "Table", "RecordBatch")


def _frame_matrix(frame: Any, name: str) -> Matrix:
    """Adapt a table of numbers. A missing value is read as NaN."""
    labels, is_pandas = _column_names(frame), hasattr(frame, "iloc")
    if is_instance(frame, "pyarrow", "RecordBatch"):
        import pyarrow as pa

        frame = pa.table(frame)
    frame = frame if is_pandas else nw.from_native(frame)
    dtypes = list(frame.dtypes if is_pandas else frame.schema.values())
    if any(not getattr(dtype, "isnative", True) for dtype in set(dtypes)):
        # pandas cannot index big-endian columns, which FITS files give.
        native = {i: d.newbyteorder("=") for i, d in enumerate(dtypes) if isinstance(d, np.dtype)}
        frame = frame.set_axis(range(len(labels)), axis=1).astype(native)
        dtypes = list(frame.dtypes)
    cells = frame.iloc if is_pandas else frame
    # Naming a dtype takes microseconds, and most columns share theirs.
    names = {dtype: str(dtype).lower().removesuffix("[pyarrow]") for dtype in set(dtypes)}
    kinds = [names[dtype] for dtype in dtypes]
    for index, kind in enumerate(kinds):
        if not kind.startswith(("float", "double", "int", "uint", "bool", "sparse")):
            column = np.asarray(cells[:, index])
            if column.dtype.kind not in "fiub":  # Categories of numbers pass.
                values = column.astype(str) if column.dtype.kind in "mM" else column
                as_floats(values[:, None], name, f"{index} ({labels[index]!r})")
    if 2 * sum(kind.startswith("sparse") for kind in kinds) > len(kinds):
        return replace(sparse_matrix(_as_csc(frame), name), labels=labels)
    dtype = max(kinds) if set(kinds) <= {"float16", "float32"} else "float64"

    def convert(part: Any) -> HostArray:
        return np.asarray(part.to_numpy(dtype, na_value=np.nan) if is_pandas else part, dtype)

    shape, is_long = tuple(frame.shape), tuple(kind in LONG_INTEGERS for kind in kinds)
    reader = SlicedReader(lambda key: convert(cells[key]), shape, dtype, name, takes_indices=True)
    matrix = _as_matrix(reader, labels)
    if any(is_long):
        matrix = replace(matrix, precision=replace(matrix.precision, long_integers=is_long))
    if 0 < prod(shape) <= CONVERTED_AT_ONCE:
        values = convert(frame)
        if not any(is_long) or HOST.absmax(values) < LARGEST_EXACT:
            return replace(matrix, reader=ArrayReader(values, HOST))
    for index in np.flatnonzero(is_long).tolist():
        column = cells[:, index].fillna(0) if is_pandas else cells[:, index].fill_null(0)
        integers = np.asarray(column.to_numpy(), kinds[index])
        if max(int(integers.max(initial=0)), -int(integers.min(initial=0))) >= LARGEST_EXACT:
            reader.exact_columns[index] = integers
    return matrix


def _as_csc(frame: Any) -> Any:
    """Return a pandas frame as a sparse matrix. Dense columns and other fill values are stored."""
    rows, values = [], []
    for _, series in frame.items():
        if getattr(column := series.array, "fill_value", None) == 0:
            rows.append(column.sp_index.indices)
            values.append(column.sp_values)
        else:
            rows.append(np.flatnonzero(cells := series.to_numpy(float, na_value=np.nan)))
            values.append(cells[rows[-1]])
    starts = np.cumsum([0, *map(len, rows)])
    entries = np.concatenate(values), np.concatenate(rows), starts
    return scipy.sparse.csc_array(entries, frame.shape)


def _column_names(table: Any) -> list[Any]:
    if is_instance(table, "datasets", "Dataset"):
        return list(table.format["columns"])
    names = table.schema.names if _is_arrow_table(table) else table.columns
    return list(names.tolist() if hasattr(names, "tolist") else names)


def _vector_columns(X: Any) -> list[Any]:
    """Return the names of the columns that hold vectors, if X is a table."""
    if is_instance(X, "datasets", "Dataset"):
        return [key for key in _column_names(X) if _data_set_vectors(X, [key]) is not None]
    if is_instance(X, "pandas", "DataFrame"):
        keys = [X.columns[index] for index, dtype in enumerate(X.dtypes) if dtype.kind == "O"]
    elif is_instance(X, "polars", "DataFrame"):
        keys = [key for key, kind in zip(X.columns, X.dtypes, strict=True) if not kind.is_numeric()]
    else:
        keys = _column_names(X) if _is_frame(X) else []
    return [key for key in keys if _as_vectors(X[key]) is not None]


def _as_vectors(X: Any) -> Any:
    """Return a column of vectors as NumPy objects, or as a type that `_arrow_reader` takes."""
    path: list[str] = []
    while is_instance(X, "datasets", "Column"):  # ds["a"]["b"] is a field of a struct.
        path, X = [X.column_name, *path], X.source
    if is_instance(X, "datasets", "Dataset"):
        return _data_set_vectors(X, path or _column_names(X)[:1])
    if is_instance(X, "polars", "Series"):
        if X.dtype.is_nested():
            import pyarrow as pa

            X = pa.chunked_array(chunk.to_arrow() for chunk in X.get_chunks())  # with no join
        elif X.dtype.is_object():
            X = X.to_numpy()
    if is_instance(X, "pandas", "Series"):
        X = X.array
    if is_instance(X, "pandas.arrays", "ArrowExtensionArray"):
        X = X.__arrow_array__()
    if is_instance(X, "pyarrow", "Array", "ChunkedArray"):
        from gpupca.data.arrow import vector_dtype

        return None if vector_dtype(X.type) is None else X
    is_pandas = is_instance(X, "pandas.api.extensions", "ExtensionArray")
    if not ((is_pandas or isinstance(X, np.ndarray)) and X.dtype.kind == "O" and X.ndim == 1):
        return None
    objects = np.asarray(X)
    first = next((cell for cell in objects if not _is_null(cell)), None)
    is_vector = isinstance(first, list | tuple) or len(getattr(first, "shape", ())) > 0
    return objects if is_vector else None


def _data_set_vectors(data_set: Any, path: list[str]) -> Any:
    """Return a Hugging Face data set of only that column, if the column stores vectors."""
    if data_set.format["type"] == "custom":  # A transform gives other rows than the stored ones.
        return None
    column = data_set.select_columns(path[0])
    column = column.flatten().select_columns(".".join(path)) if len(path) > 1 else column
    return None if _as_vectors(column.data.column(0)) is None else column.with_format("arrow")


def _arrow_reader(column: Any, name: str, is_weighted: bool) -> SlicedReader:
    """Adapt an Arrow column, or a data set in Arrow format, whose slices follow its shuffling."""
    from gpupca.data.arrow import vector_dtype, vectors_to_numpy

    is_data_set = is_instance(column, "datasets", "Dataset")

    def stack(items: Any, shape: tuple[int, ...]) -> HostArray:
        numbers = range(len(column))[items] if isinstance(items, slice) else items
        array = column[items].column(0) if is_data_set else column[items]
        return vectors_to_numpy(array, lambda row: f"Row {numbers[row]} of {name}", shape)

    # A null has no shape, so the first other row gives it.
    shapes = (stack(slice(row, row + 1), ()).shape[1:] for row in range(len(column)))
    shape = next(filter(all, shapes), None) or stack(slice(0, 0), ()).shape[1:]
    dtype = vector_dtype((column.data.column(0) if is_data_set else column).type)
    reader = _column_reader(stack, (len(column), *shape), np.dtype(dtype), name, is_weighted)
    return replace(reader, takes_indices=is_data_set)


def _objects_reader(cells: HostArray, name: str, is_weighted: bool) -> SlicedReader:
    """Adapt arrays, lists or tensors held as objects. All are checked, to find a common dtype."""
    first, dtypes, has_nulls = None, set(), False
    for row, cell in enumerate(cells):
        if _is_null(cell):
            has_nulls = True
            continue
        try:
            vector = _as_numbers(cell)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"Row {row} of {name} is a {type(cell).__name__}, but no vector of numbers: "
                f"{error}. Make it one, or drop that row."
            ) from None
        first = vector if first is None else first
        if vector.shape != first.shape:
            raise ValueError(
                f"Row {row} of {name} has shape {vector.shape}, but other rows have shape "
                f"{first.shape}. Drop the rows that differ, or give them one shape."
            )
        dtypes.add(vector.dtype)
    assert first is not None
    dtype = np.result_type(*dtypes)
    if dtype == np.float64 and first.ndim == 1:
        check_long_integers(lambda: (cell for cell in cells if not _is_null(cell)), first, name)

    def stack(items: Any, shape: tuple[int, ...]) -> HostArray:
        null: Any = np.ma.array(np.zeros(shape, dtype), mask=True) if has_nulls else None
        vectors = [null if _is_null(cell) else _as_numbers(cell) for cell in cells[items]]
        if has_nulls:
            return np.ma.array(vectors, dtype)
        # One long matrix is fetched once for each of its blocks, so it must not be copied.
        return np.asarray(np.expand_dims(vectors[0], 0) if len(vectors) == 1 else vectors, dtype)

    shape = (len(cells), *first.shape)
    reader = _column_reader(stack, shape, dtype, name, has_nulls and is_weighted)
    return replace(reader, takes_indices=True)


def _column_reader(
    stack: Callable[[Any, tuple[int, ...]], HostArray],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    name: str,
    allows_nulls: bool,
) -> SlicedReader:
    """Adapt a column of `shape`, given `stack(items, shape[1:])`, which returns those items."""
    if shape[0] == shape[-1] == 0:
        raise ValueError(f"{name} has no rows, so its vectors have no length. Leave it out.")
    check_shape(shape, name)
    kind = HOST.dtype_name(np.empty(0, dtype))
    as_nan = allows_nulls and kind not in LONG_INTEGERS  # float64 would round those.
    return SlicedReader(
        lambda key: stack(key[0], shape[1:])[ALL, *key[1:]],
        shape,
        "float64" if as_nan and dtype.kind in "biu" else kind,
        name,
        nulls_as_nan=as_nan,
        max_rows=max(1, LARGE_BLOCK // shape[-1]),
    )


def _is_null(cell: Any) -> bool:
    if type(cell) is np.ndarray:  # the usual cell, tested quickly
        return False
    is_nan = isinstance(cell, float | np.floating) and bool(np.isnan(cell))
    return cell is None or is_nan or is_instance(cell, "pandas.api.typing", "NAType")


def _as_numbers(cell: Any) -> Any:
    """Return a cell as an array of numbers, in which None and masked entries are NaN."""
    if type(cell) is not np.ndarray:
        if np.ma.is_masked(cell):
            return cell.astype(np.float64).filled(np.nan)
        cell = np.asarray(HOST.asarray(cell) if compat.is_array_api_obj(cell) else cell)
    if cell.dtype.kind == "O":  # Arrow's lists of lists reach pandas as arrays of arrays.
        if cell.ndim == 0:
            return np.asarray(np.nan if _is_null(cell.item()) else float(cell.item()))
        return np.array([_as_numbers(item) for item in cell])
    if cell.dtype.kind in "UST":
        raise ValueError("it holds text")
    return cell
