"""Classify what a caller passes, wrap it as a `Matrix`, and check its columns against a fit's."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import array_api_compat as compat
import numpy as np
import scipy.sparse

from gpupca.backends import HOST, Array, Backend, backend_of, backend_on
from gpupca.backends.weights import Weights
from gpupca.data import validation
from gpupca.data.containers import container_matrix, holds_vectors, is_container
from gpupca.data.matrix import ArrayReader, ConvertedReader, Matrix
from gpupca.data.precision import FLOAT8, precision_of
from gpupca.data.sparse import sparse_matrix

Kind = Literal["array", "sparse", "container", "sequence", "dask", "batches"]


def kind_of(X: Any, name: str = "X") -> Kind:
    """Classify X, or refuse its type. A list is batches if its items have two or more axes."""
    if type(X) is np.ndarray and X.ndim > 1:  # first, since such tests dominate a call on one row
        return "array"
    if compat.is_torch_array(X):
        if X.is_nested or X.is_quantized or X.is_mkldnn:
            raise validation.tensor_error(X, name)
        return "sparse" if is_sparse(X) else "array"
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        is_batches = starts_with_data(X) or starts_with_data(first) or isinstance(first, Mapping)
        return "batches" if is_batches else "sequence"
    if is_array(X) and (X.ndim > 1 or backend_of(X) is not HOST):
        return "array"
    if is_sparse(X):
        return "sparse"
    if is_dask(X):
        return "dask"
    if is_container(X):
        return "container"
    validation.check_type(X, name)
    return "batches" if isinstance(X, Iterable) and not hasattr(X, "__array__") else "sequence"


def starts_with_data(X: Any) -> bool:
    """Tell whether X is a list or tuple whose first item holds rows."""
    is_sequence = isinstance(X, list | tuple) and bool(X)
    return is_sequence and (len(getattr(X[0], "shape", ())) >= 2 or holds_vectors(X[0]))


def is_array(X: Any) -> bool:
    is_plain = type(X) is np.ndarray
    return is_plain or (bool(compat.is_array_api_obj(X)) and not compat.is_dask_array(X))


def is_dask(X: Any) -> bool:
    return "dask.base" in sys.modules and bool(sys.modules["dask.base"].is_dask_collection(X))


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
    **location: Any,
) -> Matrix:
    """Check X's type and shape and return it as a `Matrix`. Arrays of numbers are not read.

    A tensor is detached unless `differentiable`. NaN and infinity show later, in the products.
    `location` has the `origin` and `labels` of a chunk, for errors that refer to the whole array.
    """
    kind = kind_of(X, name)
    if kind == "array":
        matrix = _array_matrix(X, differentiable, name)
    else:
        matrix = _other_matrix(X, kind, differentiable, name, sample_weight is not None)
    if matrix.precision.name in FLOAT8 and matrix.reader.dtype in FLOAT8:  # It has no arithmetic.
        matrix = replace(matrix, reader=ConvertedReader(matrix.reader, matrix.storage, "float32"))
    backend = backend_on(device, matrix.storage)  # A bad device is refused even where it is unused.
    keeps_gradient = differentiable and getattr(X, "requires_grad", False)
    if backend is not matrix.backend and not (keeps_gradient or matrix.is_sparse):
        matrix = replace(matrix, backend=backend)
    matrix = replace(matrix, **location) if location else matrix
    if sample_weight is not None:
        matrix = _weighted(matrix, sample_weight)
    if np.ma.isMaskedArray(X):
        _check_unmasked(np.ma.getmask(X), matrix)
    return matrix


def batches_error(X: Any) -> TypeError:
    return TypeError(
        f"Expected one array, but got batches, of type {validation.type_name(X)}. Call this method "
        "on the data of each batch, or join them into one array."
    )


def _array_matrix(X: Any, differentiable: bool, name: str) -> Matrix:
    output = backend_of(X)
    X = np.asarray(X) if output is HOST else X
    shape = tuple(X.shape)
    if len(shape) < 2 or shape[-1] == 0:
        validation.check_shape(shape, name)
    if output is HOST and X.dtype.kind in "OUS":
        X = validation.as_floats(X, name)
    precision = precision_of(output.dtype_name(X), name)
    storage, array = output.view(X, differentiable)
    if array.ndim > 2 and storage.is_contiguous(array):
        with storage.scope():
            array = storage.xp.reshape(array, (-1, shape[-1]))
    reader = ArrayReader(array, storage)
    return Matrix(reader, shape, storage, storage, precision, output, name=name)


def _other_matrix(X: Any, kind: Kind, differentiable: bool, name: str, is_weighted: bool) -> Matrix:
    if kind == "batches":
        raise batches_error(X)
    if kind == "sparse":
        validation.check_shape(tuple(X.shape), name)
        if not compat.is_torch_array(X):
            return sparse_matrix(X, name)
        from gpupca.data.sparse_tensors import sparse_tensor_matrix

        return sparse_tensor_matrix(X, differentiable, name)
    first = None if kind == "dask" else _first_item(X)
    if kind == "dask" or is_dask(first):
        raise TypeError(
            f"{name} is Dask data, which would be computed whole here. PCA, IncrementalPCA and "
            "Whitening take one Dask array, so join several with dask.array.concatenate. For "
            "anything else, call .compute() on data that fits in memory."
        )
    output = backend_of(first) if is_array(first) else HOST
    if output is not HOST and (kind == "sequence" or output.name != "cpu"):  # Stack on the device.
        return _array_matrix(_stacked(list(X), output, name), differentiable, name)
    if kind == "container":
        return container_matrix(X, name, is_weighted)
    matrix = _array_matrix(_from_sequence(X, first, name), differentiable, name)
    return replace(matrix, labels=list(X.columns)) if hasattr(X, "columns") else matrix


def _first_item(X: Any) -> Any:
    """Return the first item of a list, or of a column of Python objects, and else None."""
    holds_objects = getattr(getattr(X, "dtype", None), "kind", None) == "O" and len(X.shape) == 1
    return next(iter(X), None) if isinstance(X, list | tuple) or holds_objects else None


def _stacked(rows: list[Any], backend: Backend, name: str) -> Array:
    if len({tuple(getattr(row, "shape", ())) for row in rows}) > 1:
        raise ValueError(f"The rows of {name} differ in length. Give them the same columns.")
    with backend.scope():
        return backend.xp.stack(rows)


def _from_sequence(X: Any, first: Any, name: str) -> Any:
    """Convert a list of rows, or any other object that NumPy can convert."""
    if first is not None:
        validation.check_item(X, first, name)
        validation.check_not_collated(first if isinstance(first, list | tuple) else (), name)
        if isinstance(X, list | tuple) and any(map(np.ma.isMaskedArray, X)):
            return np.ma.filled(np.ma.stack(X).astype(float), np.nan)
    try:
        array = np.asarray(X)
    except (ValueError, NotImplementedError) as error:
        if first is None:
            raise validation.type_error(X, name) from error
        raise ValueError(
            f"The rows of {name} differ in length. Give every row the same columns. ({error})"
        ) from None
    if array.ndim < 2 and array.size and array.dtype.kind in "OUSTV":
        validation.check_item(X, array.flat[0], name)
        if isinstance(array.flat[0], np.ndarray):  # from ragged lists in a store, or lists of text
            raise validation.type_error(X, name, "If its items are vectors, pass np.asarray(X).")
    if first is not None and array.dtype == np.float64 and array.ndim == 2:
        validation.check_long_integers(lambda: X, array[0], name)
    return array


def _weighted(matrix: Matrix, sample_weight: Any) -> Matrix:
    """Return the matrix with a copy of these weights on `storage.f64`.

    Weights on a device stay there, and their values are checked when their totals are first read.
    """
    shape, f64 = matrix.shape[:-1], matrix.storage.f64
    if is_dask(sample_weight):
        raise TypeError(
            f"sample_weight is Dask data, but {matrix.name} is not. Call .compute() on it."
        )
    if np.ma.is_masked(sample_weight):
        raise ValueError("sample_weight has masked entries. Fill them: sample_weight.filled(0).")
    origin = backend_of(sample_weight) if is_array(sample_weight) else HOST
    if origin is f64 and origin is not HOST:
        origin, values = origin.view(sample_weight, differentiable=False)
    else:
        given = HOST.asarray(sample_weight) if is_array(sample_weight) else sample_weight
        origin, values = HOST, np.asarray(given)
    dtype = origin.dtype_name(values)
    if dtype.startswith(("complex", "str", "bytes")):
        raise TypeError(f"sample_weight has dtype {values.dtype}. Pass real numbers.")
    validation.check_weight_shape(tuple(values.shape), matrix.shape, matrix.name)
    xp = origin.xp
    with origin.scope():
        values = xp.astype(xp.broadcast_to(values, shape), xp.float64, copy=True)
        weights = Weights(xp.reshape(values, (prod(shape),)), origin)
    if origin is HOST:
        replace(matrix, weights=weights).checked_weights()
    return replace(matrix, weights=weights.to(f64))


def _check_unmasked(mask: Any, matrix: Matrix) -> None:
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


@dataclass(frozen=True)
class Schema:
    width: int
    names: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None  # scikit-learn skips column labels that are not text.

    @classmethod
    def of(cls, X: Any, matrix: Matrix) -> "Schema":
        """Return the schema of a matrix made from X, a table or batches with `feature_names`."""
        if matrix.labels is None:
            names = getattr(X, "feature_names", None)
            return cls(matrix.width, None if names is None else tuple(names))
        texts = {label for label in matrix.labels if type(label) is str}
        if len(texts) == matrix.width:  # These are the usual names, which need no check.
            return cls(matrix.width, tuple(matrix.labels))
        from sklearn.base import BaseEstimator  # `gpupca.nn` works without loading scikit-learn.
        from sklearn.utils.validation import validate_data

        scratch = BaseEstimator()  # scikit-learn refuses labels of mixed types.
        validate_data(scratch, X, skip_check_array=True, ensure_2d=False)
        if hasattr(scratch, "feature_names_in_"):
            return cls(matrix.width, tuple(scratch.feature_names_in_))
        return cls(matrix.width, labels=tuple(map(str, matrix.labels)))

    def check(self, other: "Schema", owner: str, name: str = "X") -> None:
        if self.names and other.names and self.names != other.names:
            raise ValueError(_name_differences(self.names, other.names))
        if other.width != self.width:
            raise ValueError(
                f"{name} has {other.width} features, but {owner} is expecting {self.width} "
                "features as input. Pass the columns that it was fitted on, along the last axis."
            )
        places = {label: index for index, label in enumerate(self.labels or ())}
        for index, label in enumerate(other.labels or ()):
            if self.labels and self.labels[index] != label and label in places:
                raise ValueError(
                    f"Column {label} of {name} is at position {index}, but was at {places[label]} "
                    "in fit. Columns must be in the same order as they were in fit."
                )

    def name_array(self) -> Any:
        return np.asarray(self.names, dtype=object)


def _name_differences(fitted: tuple[str, ...], given: tuple[str, ...]) -> str:
    """Describe how the names differ, in the words that scikit-learn's checks look for."""
    differences = {
        "Feature names unseen at fit time:": sorted(set(given) - set(fitted)),
        "Feature names seen at fit time, yet now missing:": sorted(set(fitted) - set(given)),
    }
    lines = ["The feature names should match those that were passed during fit."]
    for heading, names in differences.items():
        if names:
            lines += [heading, *(f"- {name}" for name in names[:5]), *["- ..."] * (len(names) > 5)]
    if len(lines) == 1:
        lines.append("Feature names must be in the same order as they were in fit.")
    return "\n".join([*lines, "Select them with X[estimator.feature_names_in_]."])
