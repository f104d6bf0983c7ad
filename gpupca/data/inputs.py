"""The conversion of what a caller passes into a `Matrix`, and the refusal of bad input."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import array_api_compat as compat
import narwhals.dependencies as frames
import numpy as np
import scipy.sparse

from gpupca.backends import HOST, backend_of, backend_on
from gpupca.backends.weights import Weights
from gpupca.data.cells import reader_of_cells
from gpupca.data.columns import Column, vector_column
from gpupca.data.float8 import Float8Reader
from gpupca.data.frames import frame_matrix
from gpupca.data.matrix import ArrayReader, Matrix
from gpupca.data.objects import as_floats, refuse_blurred_lists
from gpupca.data.precision import FLOAT8, precision_of
from gpupca.data.refusals import refuse_by_type, refuse_objects, refuse_odd_tensor, unknown
from gpupca.data.sparse import sparse_matrix
from gpupca.data.stores import is_store, store_matrix
from gpupca.data.weight_shape import check_weight_shape


def is_array(X: Any) -> bool:
    is_plain = type(X) is np.ndarray  # This is quick, and such tests dominate a call on one row.
    return is_plain or (bool(compat.is_array_api_obj(X)) and not compat.is_dask_array(X))


def is_dask(X: Any) -> bool:
    return "dask.base" in sys.modules and bool(sys.modules["dask.base"].is_dask_collection(X))


def is_frame(X: Any) -> bool:
    is_plain = type(X) is np.ndarray
    return not is_plain and (frames.is_pandas_dataframe(X) or frames.is_polars_dataframe(X))


def is_sparse(X: Any) -> bool:
    if compat.is_torch_array(X):
        return X.layout is not sys.modules["torch"].strided
    return bool(scipy.sparse.issparse(X))


def as_matrix(
    X: Any,
    sample_weight: Any = None,
    *,
    device: Any = None,
    differentiable: bool = False,
    name: str = "X",
    **placing: Any,
) -> Matrix:
    """Check X's type and shape and return it as a `Matrix`. Arrays of numbers are not read.

    A tensor is detached unless `differentiable`. NaN and infinity show later, in the products.
    `placing` has the `origin` and `labels` of a chunk, for errors that speak of a larger array.
    """
    if is_dask(X) or (isinstance(X, list | tuple) and X and is_dask(X[0])):
        raise TypeError(
            f"{name} is Dask data, which would be computed whole here. PCA, IncrementalPCA and "
            "Whitening take one Dask array, so join several with dask.array.concatenate. For "
            "anything else, call .compute() on data that fits in memory."
        )
    if is_dask(sample_weight):
        raise TypeError(f"sample_weight is Dask data, but {name} is not. Call .compute() on it.")
    matrix = _matrix(X, differentiable, name, is_weighted=sample_weight is not None)
    if matrix.precision.name in FLOAT8 and matrix.reader.dtype in FLOAT8:
        matrix = replace(matrix, reader=Float8Reader(matrix.reader, matrix.storage))
    backend = backend_on(device, matrix.storage)  # A bad device is refused even where it is unused.
    keeps_gradient = differentiable and getattr(X, "requires_grad", False)
    if backend is not matrix.backend and not (keeps_gradient or matrix.is_sparse):
        matrix = replace(matrix, backend=backend)
    matrix = replace(matrix, **placing) if placing else matrix
    if sample_weight is not None:
        matrix = _weighted(matrix, sample_weight)
    if np.ma.isMaskedArray(X):
        _refuse_masked(np.ma.getmask(X), matrix)
    return matrix


def _matrix(X: Any, differentiable: bool, name: str, is_weighted: bool) -> Matrix:
    if type(X) is np.ndarray and X.ndim > 1:
        return _array_matrix(X, differentiable, name)
    if isinstance(X, list | tuple):
        return _array_matrix(_from_sequence(X, name), differentiable, name)
    if compat.is_torch_array(X):
        refuse_odd_tensor(X, name)
        if not is_sparse(X):
            return _array_matrix(X, differentiable, name)
        from gpupca.data.sparse_tensors import sparse_tensor_matrix

        return sparse_tensor_matrix(_with_columns(X, name), differentiable, name)
    if is_sparse(X):
        return sparse_matrix(_with_columns(X, name), name)
    if is_array(X) and (X.ndim > 1 or backend_of(X) is not HOST):
        return _array_matrix(X, differentiable, name)
    if column := vector_column(X, name):
        # A null in a row of weight 0 must be ignored, as NaN is there.
        return _column_matrix(column, name, nulls_as_nan=is_weighted)
    if is_frame(X):
        return frame_matrix(_with_columns(X, name), name)
    if is_store(X):
        return store_matrix(_with_columns(X, name), name)
    return _array_matrix(_from_sequence(X, name), differentiable, name)


def _column_matrix(column: Column, name: str, nulls_as_nan: bool) -> Matrix:
    if column.objects is None:
        from gpupca.data.chunks import reader_of_chunks

        reader = reader_of_chunks(column, name, nulls_as_nan)
    elif is_array(first := column.objects[0]) and backend_of(first).name != "cpu":
        # Rows on a device are stacked there, since data never moves to the host unasked.
        return _array_matrix(_from_sequence(list(column.objects), name), False, name)
    else:
        reader = reader_of_cells(column.objects, name, nulls_as_nan)
    if reader.shape[0] == reader.shape[-1] == 0:
        raise ValueError(f"{name} has no rows, so its vectors have no length. Leave it out.")
    _with_columns(reader, name)
    return reader.matrix(name)


def _array_matrix(X: Any, differentiable: bool, name: str) -> Matrix:
    home = backend_of(X)
    X = _with_columns(np.asarray(X) if home is HOST else X, name)
    if home is HOST and X.dtype.kind in "OUS":
        X = as_floats(X, name)
    precision = precision_of(home.dtype_name(X), name)
    storage, array = home.view(X, differentiable)
    if array.ndim > 2 and storage.is_contiguous(array):
        array = storage.xp.reshape(array, (-1, X.shape[-1]))
    reader, shape = ArrayReader(array, storage), tuple(X.shape)
    return Matrix(reader, shape, storage, storage, precision=precision, home=home, name=name)


def refuse_collated(batch: Any, name: str) -> None:
    """Refuse a list of tensors, which a DataLoader makes of rows that are lists (pytorch#50272)."""
    while isinstance(batch, list | tuple) and batch:
        batch = batch[0]
        if compat.is_torch_array(batch) and batch.ndim > 0:
            raise ValueError(
                f"{name} is a list of tensors, which could be its rows or, as a DataLoader "
                "collates lists, its features. Give the DataLoader arrays as rows, or pass "
                "torch.stack(batch, dim=-1) for features and torch.stack(batch) for rows."
            )


def _from_sequence(X: Any, name: str) -> Any:
    refuse_by_type(X, name)
    is_list = isinstance(X, list | tuple) and len(X) > 0
    if is_list and isinstance(X[0], list | tuple):
        refuse_collated(X[0], f"The first item of {name}")
    if is_list and is_array(X[0]) and backend_of(X[0]) is not HOST:
        if len({tuple(getattr(row, "shape", ())) for row in X}) > 1:
            raise ValueError(f"The rows of {name} differ in length. Give them the same columns.")
        return backend_of(X[0]).xp.stack(X)
    if is_list and any(map(np.ma.isMaskedArray, X)):
        return np.ma.filled(np.ma.stack(X).astype(float), np.nan)
    try:
        array = np.asarray(X)
    except (ValueError, NotImplementedError) as error:
        if not isinstance(X, Sequence):
            raise unknown(X, name) from error
        raise ValueError(
            f"The rows of {name} differ in length. Give every row the same columns. ({error})"
        ) from None
    if array.ndim < 2:
        refuse_objects(X, array, name)
    if is_list and array.dtype == np.float64 and array.ndim == 2:
        refuse_blurred_lists(X, array[0], name)
    return array


def _with_columns(X: Any, name: str) -> Any:
    """Return X if it has two or more axes and at least one column."""
    shape = tuple(X.shape)
    if len(shape) < 2:
        raise ValueError(
            f"Expected 2D array, got {'1D' if shape else 'scalar'} array instead: {name} has shape "
            f"{shape}. Reshape your data with array.reshape(-1, 1) if it has a single feature, "
            "or array.reshape(1, -1) if it is a single sample."
        )
    if shape[-1] == 0:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={shape}) while a minimum of 1 is required. "
            "Pass at least one column."
        )
    return X


def _weighted(matrix: Matrix, sample_weight: Any) -> Matrix:
    """Return the matrix with a copy of these weights on `storage.f64`.

    Weights on a device stay there, and their values are checked when their totals are first read.
    """
    shape, f64 = matrix.shape[:-1], matrix.storage.f64
    if np.ma.is_masked(sample_weight):
        raise ValueError("sample_weight has masked entries. Fill them: sample_weight.filled(0).")
    origin = backend_of(sample_weight) if is_array(sample_weight) else HOST
    if origin is f64 and origin is not HOST:
        origin, values = origin.view(sample_weight, differentiable=False)
    else:
        given = HOST.put(sample_weight) if is_array(sample_weight) else sample_weight
        origin, values = HOST, np.asarray(given)
    dtype = origin.dtype_name(values)
    if dtype.startswith(("complex", "str", "bytes")):
        raise TypeError(f"sample_weight has dtype {values.dtype}. Pass real numbers.")
    check_weight_shape(tuple(values.shape), matrix.shape, matrix.name)
    xp = origin.xp
    with origin.scope():
        values = xp.astype(xp.broadcast_to(values, shape), xp.float64, copy=True)
        weights = Weights(xp.reshape(values, (prod(shape),)), origin)
    if origin is HOST:
        replace(matrix, weights=weights).checked_weights()
    return replace(matrix, weights=weights.to(f64))


def _refuse_masked(mask: Any, matrix: Matrix) -> None:
    if not mask.any():
        return
    mask = mask.reshape(matrix.rows, matrix.width)
    counted = mask.any(axis=1) & (matrix.host_weights() > 0)
    if counted.any():
        row = int(counted.argmax())
        raise ValueError(
            f"{matrix.name} has a masked entry at {matrix.place(row, int(mask[row].argmax()))}. "
            "Fill or impute it, or give its row a sample_weight of 0."
        )
