"""Checks of input and arguments, whose errors say what to pass instead."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import islice
from numbers import Integral, Number
from typing import Any

import array_api_compat as compat
import numpy as np

from gpupca.backends import HostArray
from gpupca.backends.integers import LARGEST_EXACT, check_integer_range

_ANY_INPUT = "Pass an array, a DataFrame, a column of vectors or an iterable of batches."
_FILES = "For files, pass gpupca.read(X). Text must be embedded first."
# (module, *classes): what to pass instead
HINTS = {
    ("polars", "LazyFrame"): "Pass X.collect(), or a column of vectors from that.",
    ("pyarrow.dataset", "Dataset", "Scanner"): "Pass X.to_table(), or a column from that.",
    ("datasets", "Dataset", "IterableDataset"): (
        "It stores no column of vectors, or it has a transform. Pass X.to_pandas(), or batches: "
        "(np.asarray(batch[key]) for batch in X.iter(1024))."
    ),
    ("anndata", "AnnData"): "Pass X.X, or one of X.layers or X.obsm.",
    ("cupyx.scipy.sparse", "spmatrix"): "Pass X.get(), a SciPy sparse matrix.",
}


def is_instance(X: Any, module: str, *names: str) -> bool:
    """Tell whether X is of one of a library's classes, without importing the library."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(X, getattr(library, n, ())) for n in names)


def type_name(X: Any) -> str:
    library, name = type(X).__module__.partition(".")[0], type(X).__name__
    return name if library in ("builtins", "__main__") else f"{library}.{name}"


def type_error(X: Any, name: str, hint: str = _ANY_INPUT) -> TypeError:
    return TypeError(f"{name} is of type {type_name(X)}, which cannot be read as rows. {hint}")


def check_type(X: Any, name: str) -> None:
    """Refuse X, which is no array or container, unless it is array-like or may yield batches."""
    for classes, hint in HINTS.items():
        if is_instance(X, *classes):
            raise type_error(X, name, hint)
    if _is_text(X):
        raise type_error(X, name, _FILES)
    if isinstance(X, Mapping) or is_instance(X, "zarr", "Group"):
        keys = ", ".join(map(repr, islice(X.keys(), 8)))
        hint = f"Pass X[key], with a key such as {keys}, or for columns pandas.DataFrame(X)."
        raise type_error(X, name, hint)
    if isinstance(X, Set) or not (isinstance(X, Iterable) or hasattr(X, "__array__")):
        is_data_set = is_instance(X, "torch.utils.data", "Dataset")
        hint = "Pass its batches: torch.utils.data.DataLoader(X, batch_size=1024)."
        raise type_error(X, name, hint if is_data_set else _ANY_INPUT)


def check_item(X: Any, item: Any, name: str) -> None:
    """Refuse X unless its first `item` is a number or a row."""
    found = f"Its items are of type {type_name(item)}."
    if _is_text(item):
        hint = "For vectors as text or bytes, apply json.loads or np.frombuffer to each."
        raise type_error(X, name, f"{found} {_FILES} {hint}")
    is_row = isinstance(item, Sequence) or hasattr(item, "__array__") or hasattr(item, "shape")
    if isinstance(item, np.void) or not (is_row or isinstance(item, Number)):
        raise type_error(X, name, f"{found} Make each a vector of numbers.")


def _is_text(X: Any) -> bool:
    return isinstance(X, str | bytes) or hasattr(X, "__fspath__")


def tensor_error(X: Any, name: str) -> TypeError:
    """Return the error for a nested, quantized or MKL-DNN tensor."""
    if X.is_nested:
        return type_error(X, name, "It is nested. Pass all its rows: torch.vstack(X.unbind()).")
    return type_error(X, name, "Pass X.dequantize()." if X.is_quantized else "Pass X.to_dense().")


def check_not_collated(batch: Any, name: str) -> None:
    """Refuse a list of tensors, which a DataLoader makes of rows that are lists (pytorch#50272)."""
    while isinstance(batch, list | tuple) and batch:
        batch = batch[0]
        if compat.is_torch_array(batch) and batch.ndim > 0:
            raise ValueError(
                f"{name} is a list of tensors, which could be its rows or, as a DataLoader "
                "collates lists, its features. Give the DataLoader arrays as rows, or pass "
                "torch.stack(batch, dim=-1) for features and torch.stack(batch) for rows."
            )


def check_shape(shape: tuple[int, ...], name: str) -> None:
    """Require two or more axes and at least one column, in scikit-learn's words."""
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


def check_weight_shape(given: tuple[int, ...], shape: tuple[int, ...], name: str) -> None:
    """Require weights that broadcast to the rows of data of that shape in only one way.

    NumPy aligns the last axes, but one weight for each sequence is meant for the first.
    """
    rows = shape[:-1]
    ones = (1,) * (len(rows) - len(given))
    from_start, from_end = given + ones, ones + given

    def fits(padded: tuple[int, ...]) -> bool:
        pairs = zip(padded, rows, strict=True)
        return len(padded) == len(rows) and all(size in (1, wanted) for size, wanted in pairs)

    if from_start != from_end and fits(from_start):
        other = f", or {from_end} for the last" if fits(from_end) else ""
        remedy = f"Say which axes they follow: reshape them to {from_start} for the first{other}."
    elif not fits(from_end):
        remedy = f"Pass one weight a row, in shape {rows}, or a shape that broadcasts to that."
    else:
        return
    raise ValueError(f"sample_weight has shape {given}, but {name} has shape {shape}. {remedy}")


def as_floats(values: HostArray, name: str, column: str | None = None) -> HostArray:
    """Convert Python objects to float64. Text is refused even where it spells a number."""
    numbers = np.empty(values.size)
    for index, value in enumerate(values.flat):
        try:
            if isinstance(value, str | bytes):
                raise ValueError(f"could not convert string to float: {str(value)!r}")
            if isinstance(value, complex | np.complexfloating):
                raise ValueError("Complex data not supported")
            numbers[index] = np.nan if value is None else float(value)
        except (ValueError, TypeError) as error:
            *row, last = map(int, np.unravel_index(index, values.shape))
            raise type(error)(
                f"{name} has text or another value that is not a real number at row "
                f"{row[0] if len(row) == 1 else tuple(row)}, column {column or last}: {error}. "
                "Drop that column, or convert it to numbers."
            ) from None
    return numbers.reshape(values.shape)


def check_long_integers(rows: Callable[[], Iterable[Any]], first: HostArray, name: str) -> None:
    """Refuse a column of Python integers that float64 would blur. `first` is the first row."""
    for index in np.flatnonzero(np.abs(first) > LARGEST_EXACT):
        if all(isinstance(row[index], int | np.integer) for row in rows()):
            column = [int(row[index]) for row in rows()]
            check_integer_range(min(column), max(column), f"Column {index} of {name}")


def as_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not a count. Pass an integer.")
    if int(value) < least:
        raise ValueError(f"{name}={value} is too small. Pass {least} or more.")
    return int(value)


def as_real(value: Any, name: str) -> float:
    """Return a Python number, or a scalar of any array library, as a float."""
    if isinstance(value, bool) or getattr(value, "shape", None) or not hasattr(value, "__float__"):
        raise TypeError(f"{name}={value!r} is not a number. Pass one real number.")
    return float(value)
