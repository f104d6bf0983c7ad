"""The refusal of what is not rows of numbers, by the name of its type and with what to pass."""

from collections.abc import Iterable, Mapping, Set
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np

from gpupca.data.columns import is_instance

SHOWN_KEYS = 8
OF_IMAGES = "For a row an image, pass np.stack([np.asarray(image).ravel() for image in {X}])."
OF_BATCHES = "(np.asarray(batch[key]) for batch in {X}.iter(1024))"
# Each key has a module and classes of it. In the advice, {X} stands for the input's name.
ADVICE = {
    ("polars", "LazyFrame"): "Pass {X}.collect(), or a column of vectors from that.",
    ("pyarrow.dataset", "Dataset", "Scanner"): (
        "Pass {X}.to_table(), or a column of vectors from that."
    ),
    ("pyarrow.parquet", "ParquetFile", "ParquetDataset"): (
        "Pass {X}.read(), or a column of vectors from that."
    ),
    ("PIL.Image", "Image"): (
        "For a row a pixel, pass np.atleast_3d({X}). " + OF_IMAGES.format(X="images")
    ),
    ("datasets", "IterableDataset"): f"Pass batches of a column of vectors: {OF_BATCHES}.",
    ("datasets", "IterableColumn"): f"Pass batches of it: {OF_BATCHES.format(X='data_set')}.",
    ("datasets", "Dataset"): (
        "It stores no column of vectors, or it has a transform. For columns of numbers, pass "
        f"{{X}}.select_columns(keys).to_pandas(). For what a transform makes, pass {OF_BATCHES}."
    ),
    ("datasets", "Column"): (
        "It stores no vectors of numbers, or its data set has a transform. Pass a column of "
        "vectors. For what a transform makes, pass np.asarray({X}[:])."
    ),
    ("cupyx.scipy.sparse", "spmatrix"): "Pass {X}.get(), a SciPy sparse matrix.",
}


def type_name(X: Any) -> str:
    library = type(X).__module__.partition(".")[0]
    return (
        type(X).__name__ if library in ("builtins", "__main__") else f"{library}.{type(X).__name__}"
    )


def _variable(name: str) -> str:
    """Return what to call the input in code. A name such as "batch 3" loses its number."""
    return name.partition(" ")[0]


def refusal(X: Any, name: str, advice: str) -> TypeError:
    return TypeError(f"{name} is of type {type_name(X)}, which cannot be read as rows. {advice}")


def refuse_by_type(X: Any, name: str) -> None:
    """Refuse X if it is of a type that has its own remedy. X is no array, table or column."""
    if advice := _advice(X, _variable(name)):
        raise refusal(X, name, advice)


def _advice(X: Any, name: str) -> str | None:
    if _is_text(X):
        return f"For a file or a folder, pass gpupca.read({name}). Text must be embedded first."
    if isinstance(X, list | tuple):
        return _advice_on_items(X[0], name) if X else None
    for classes, advice in ADVICE.items():
        if is_instance(X, *classes):
            return advice.format(X=name)
    if is_instance(X, "torch.utils.data", "Dataset") and not isinstance(X, Iterable):
        return f"Pass its batches: torch.utils.data.DataLoader({name}, batch_size=1024)."
    if isinstance(X, Mapping) or is_instance(X, "zarr", "Group"):
        keys = ", ".join(map(repr, islice(X.keys(), SHOWN_KEYS)))
        return (
            f"Pass {name}[key], where the key of the data is one such as {keys}. If each value is "
            f"a column of numbers, pass pandas.DataFrame({name})."
        )
    if isinstance(X, Set):
        return f"Its rows have no order. Pass list({name})."
    return None


def _is_text(X: Any) -> bool:
    return isinstance(X, str | bytes) or hasattr(X, "__fspath__")


def _advice_on_items(first: Any, name: str) -> str | None:
    if _is_text(first):
        return (
            f"Its items are of type {type_name(first)}. For files, pass gpupca.read({name}). Text "
            "must be embedded first."
        )
    if is_instance(first, "PIL.Image", "Image"):
        return f"Its items are of type {type_name(first)}. {OF_IMAGES.format(X=name)}"
    return None


def refuse_odd_tensor(X: Any, name: str) -> None:
    """Refuse a torch tensor whose numbers cannot be read as they lie."""
    if X.is_nested:
        kind, advice = "a nested", "Pass all its rows: torch.vstack({X}.unbind())."
    elif X.is_quantized:
        kind, advice = "a quantized", "Pass {X}.dequantize()."
    elif X.is_mkldnn:
        kind, advice = "an MKL-DNN", "Pass {X}.to_dense()."
    else:
        return
    advice = advice.format(X=_variable(name))
    raise TypeError(f"{name} is {kind} torch.Tensor, which cannot be read as rows. {advice}")


def refuse_objects(X: Any, array: Any, name: str) -> None:
    """Refuse X if NumPy made no numbers of it, but an `array` of fewer than two axes."""
    variable = _variable(name)
    if array.dtype.names:
        advice = f"Pass numpy.lib.recfunctions.structured_to_unstructured({variable}[keys])."
        raise refusal(X, name, f"Its items are records. {advice}")
    if array.dtype.kind not in "OUST" or array.size == 0:
        return
    first = array.flat[0]
    if isinstance(first, str):
        advice = (
            "Text must be embedded first. If it spells vectors, as '[0.1, 0.2]' does, pass "
            f"[json.loads(text) for text in {variable}]."
        )
        raise refusal(X, name, f"Its items are of type str. {advice}")
    if isinstance(first, bytes):
        advice = (
            "If they are packed vectors, pass them with their dtype, as "
            f"[np.frombuffer(blob, np.float32) for blob in {variable}]."
        )
        raise refusal(X, name, f"Its items are of type bytes. {advice}")
    if array.ndim == 0:
        raise unknown(X, name)
    if isinstance(first, np.ndarray) and first.dtype.kind in "fiub":
        raise refusal(X, name, f"Its items may differ in length. Pass np.asarray({variable}).")
    if not isinstance(first, Number):
        advice = _advice_on_items(first, variable) or (
            f"Its items are of type {type_name(first)}. Make each a vector of numbers."
        )
        raise refusal(X, name, advice)


def unknown(X: Any, name: str) -> TypeError:
    return refusal(
        X, name, "Pass an array, a DataFrame, a column of vectors or an iterable of batches."
    )
