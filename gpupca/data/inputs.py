"""Turning what a caller passes into a `Matrix`, or refusing it with the cause."""

import sys
from dataclasses import replace
from math import prod
from typing import Any

import array_api_compat as compat
import narwhals.dependencies as frames
import numpy as np
import scipy.sparse

from gpupca.backends import HOST, HostArray, backend_of, backend_on
from gpupca.backends.integers import LARGEST_EXACT, LONG_INTEGERS, refuse_blurred
from gpupca.backends.rows import ArrayReader
from gpupca.backends.weights import Weights
from gpupca.data.frames import FrameReader
from gpupca.data.matrix import Matrix
from gpupca.data.precision import FLOAT64, PRECISIONS, Precision
from gpupca.data.sparse import SparseMatrix, SparseReader

_AS_FLOAT64 = ("int", "uint", "bool", "longdouble")


def is_array(X: Any) -> bool:
    is_plain = type(X) is np.ndarray  # asked first, as a call on one row is mostly such questions
    return is_plain or (bool(compat.is_array_api_obj(X)) and not compat.is_dask_array(X))


def is_dask(X: Any) -> bool:
    return "dask.base" in sys.modules and bool(sys.modules["dask.base"].is_dask_collection(X))


def is_frame(X: Any) -> bool:
    return type(X) is not np.ndarray and (
        frames.is_pandas_dataframe(X) or frames.is_polars_dataframe(X)
    )


def as_matrix(
    X: Any,
    sample_weight: Any = None,
    *,
    device: Any = None,
    differentiable: bool = False,
    name: str = "X",
    **placing: Any,
) -> Matrix:
    """Check X's type and shape, reading none of its values where they are already numbers.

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
    if scipy.sparse.issparse(X):
        backend_on(device)
        matrix = _sparse_matrix(X, name)
    else:
        matrix = _frame_matrix(X, name) if is_frame(X) else _array_matrix(X, differentiable, name)
        backend = backend_on(device, matrix.storage)
        keeps_gradient = differentiable and getattr(X, "requires_grad", False)
        if backend is not matrix.backend and not keeps_gradient:
            matrix = replace(matrix, backend=backend)
    matrix = replace(matrix, **placing) if placing else matrix
    if sample_weight is not None:
        matrix = _weighted(matrix, sample_weight)
    if np.ma.isMaskedArray(X):
        _refuse_masked(np.ma.getmask(X), matrix)
    return matrix


def _array_matrix(X: Any, differentiable: bool, name: str) -> Matrix:
    if not is_array(X):
        X = _from_sequence(X, name)
    home = backend_of(X)
    if home is HOST:
        X = np.asarray(X)
    _check_shape(tuple(X.shape), name)
    if home is HOST and X.dtype.kind in "OUS":
        X = _numbers(X, name)
    precision = _precision(home.dtype_name(X), name)
    storage, array = home.view(X, differentiable)
    if array.ndim > 2 and storage.is_contiguous(array):
        array = storage.xp.reshape(array, (-1, X.shape[-1]))
    reader, shape = ArrayReader(array, storage), tuple(X.shape)
    return Matrix(reader, shape, storage, storage, precision=precision, home=home, name=name)


def refuse_collated(batch: Any, name: str) -> None:
    """A DataLoader collates rows that are lists into one tensor a feature (pytorch#50272)."""
    while isinstance(batch, list | tuple) and batch:
        batch = batch[0]
        if compat.is_torch_array(batch) and batch.ndim > 0:
            raise ValueError(
                f"{name} is a list of tensors, which could be its rows or, as a DataLoader "
                "collates lists, its features. Give the DataLoader arrays as rows, or pass "
                "torch.stack(batch, dim=-1) for features and torch.stack(batch) for rows."
            )


def _from_sequence(X: Any, name: str) -> Any:
    if type(X).__module__.startswith("cupyx.scipy.sparse"):
        raise TypeError("CuPy sparse matrices are not supported. Pass X.get(), a SciPy one.")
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
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} differ in length. Give every row the same columns. ({error})"
        ) from None
    if is_list and array.dtype == np.float64 and array.ndim == 2:
        for index in np.flatnonzero(np.abs(array[0]) > LARGEST_EXACT):
            if all(isinstance(row[index], int | np.integer) for row in X):
                column = [int(row[index]) for row in X]
                refuse_blurred(min(column), max(column), f"Column {index} of {name}")
    return array


def _sparse_matrix(X: Any, name: str) -> Matrix:
    _check_shape(X.shape, name)
    if X.ndim != 2:
        raise ValueError(f"Sparse {name} has shape {X.shape}. Reshape your data to two axes.")
    precision = _precision(HOST.dtype_name(X), name)
    X = scipy.sparse.csc_array(X) if X.format == "csc" else scipy.sparse.csr_array(X)
    reader = SparseReader(X, HOST)
    return SparseMatrix(reader, X.shape, HOST, HOST, precision=precision, home=HOST, name=name)


def _frame_matrix(frame: Any, name: str) -> Matrix:
    _check_shape(frame.shape, name)
    labels = list(frame.columns)
    if any(map(_is_foreign, frame.dtypes)):
        frame = _in_native_order(frame)
    kinds = [str(dtype).lower().removesuffix("[pyarrow]") for dtype in frame.dtypes]
    for index, kind in enumerate(kinds):
        if not kind.startswith(("float", "double", "int", "uint", "bool", "sparse")):
            column = np.asarray(getattr(frame, "iloc", frame)[:, index])
            if column.dtype.kind not in "fiub":  # as a category of numbers is
                values = column.astype(str) if column.dtype.kind in "mM" else column
                _numbers(values[:, None], name, f"{index} ({labels[index]!r})")
    names = set(kinds)
    dtype = "float64" if names - {"float16", "float32"} else max(names)
    long_integers = {index: kind for index, kind in enumerate(kinds) if kind in LONG_INTEGERS}
    reader, precision = FrameReader(frame, dtype, long_integers), PRECISIONS[dtype]
    if long_integers:
        precision = replace(precision, long_integers=tuple(kind in LONG_INTEGERS for kind in kinds))
    return Matrix(
        reader, frame.shape, HOST, HOST, precision=precision, home=HOST, labels=labels, name=name
    )


def _is_foreign(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and not dtype.isnative


def _in_native_order(frame: Any) -> Any:
    """pandas cannot index big-endian columns, which FITS files give."""
    native = {i: dtype.newbyteorder() for i, dtype in enumerate(frame.dtypes) if _is_foreign(dtype)}
    return frame.set_axis(range(frame.shape[1]), axis=1).astype(native)


def _check_shape(shape: tuple[int, ...], name: str) -> None:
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


def _precision(dtype: str, name: str) -> Precision:
    if dtype in PRECISIONS:
        return PRECISIONS[dtype]
    if dtype in LONG_INTEGERS:
        return replace(FLOAT64, long_integers=(True,))
    if dtype.startswith(_AS_FLOAT64):
        return FLOAT64
    if "complex" in dtype:
        raise ValueError(
            f"Complex data not supported: {name} has dtype {dtype}. "
            "Pass the real and imaginary parts as separate columns."
        )
    raise TypeError(f"{name} has dtype {dtype}, which is not supported. Convert it to float32.")


def _numbers(values: HostArray, name: str, column: str | None = None) -> HostArray:
    """Python objects as float64. Text is refused even where it spells a number."""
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


def _weighted(matrix: Matrix, sample_weight: Any) -> Matrix:
    """The matrix with a copy of these weights, beside its rows.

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
    if values.ndim and tuple(values.shape) != shape:
        raise ValueError(
            f"sample_weight has shape {tuple(values.shape)}, but {matrix.name} has shape "
            f"{matrix.shape}. Pass one weight a row, in shape {shape}."
        )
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
