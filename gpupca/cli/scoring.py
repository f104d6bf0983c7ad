"""Compute a model's fingerprint and scores, and judge whether a file holds those scores."""

import hashlib
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.backends import HOST
from gpupca.compress.compressor import Compressor
from gpupca.io.dataset import Dataset, open_dataset
from gpupca.io.shard import Batch, ReadOptions, is_narrow

_COMPARED_ROWS = 1000  # This was chosen to keep the comparison quick for any model.
# Scores may differ by these shares of a column's largest score and of the largest of all, which
# come from the accuracy contract.
_OF_COLUMN, _OF_LARGEST = 1e-4, 1e-5

_CHANGED_CODES = 0.01  # This share of codes was chosen to allow for scores at the edge of a step.


def fingerprint(model: Any) -> str:
    """Digest a model's class, parameters and fit. The device and a save leave it the same."""
    parameters = {name: value for name, value in model.get_params().items() if name != "device"}
    facts = type(model).__name__, parameters, model._stored()
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()


def output_dtype(model: Any, rows: Dataset, asked: str | None) -> np.dtype[Any]:
    """Return the dtype to write. It is float32 for bytes, which are as a rule rounded floats."""
    if isinstance(model, Compressor):
        return np.dtype("uint8" if model.dtype_ == "binary" else model.dtype_)
    is_coarse = all(is_narrow(dtype) or dtype.itemsize == 1 for dtype in rows.dtypes)
    return HOST.dtype(asked or ("float32" if is_coarse else "float64"))


def scored(model: Any, batch: Batch, dtype: np.dtype[Any]) -> Batch:
    """Return the batch with scores for values. A `missing` row gets NaN, or 0 among integers."""
    if batch.missing is None:
        return Batch(scores_of(model, batch.values, dtype), batch.kept)
    shape = len(batch.values), len(model.get_feature_names_out())
    scores = np.full(shape, 0 if dtype.kind in "iu" else np.nan, dtype)
    if not batch.missing.all():
        scores[~batch.missing] = scores_of(model, batch.values[~batch.missing], dtype)
    return Batch(scores, batch.kept, missing=batch.missing)


def scores_of(model: Any, rows: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the scores in `dtype`, refusing any that overflow it."""
    if dtype == np.float64 and rows.dtype.kind not in "iu":  # float64 would blur long integers.
        rows = rows.astype(np.float64, copy=False)  # Narrow rows would get narrow arithmetic.
    with warnings.catch_warnings():
        # The columns were matched to the model's names when the files were opened.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        exact = model.transform(rows)
    with np.errstate(over="ignore"):
        scores: NDArray[Any] = exact.astype(dtype, copy=False)
    if scores is not exact and not np.isfinite(scores).all():
        raise ValueError(
            f"A score of {np.abs(exact).max():.3g} is too large for {dtype}. "
            "Choose a wider --dtype, or fit with --whiten or --normalize."
        )
    return scores


def open_as_scores(path: Path, rows: Dataset, as_codes: bool = False) -> Dataset | None:
    """Open a file that holds scores and the rows' kept columns and nothing else, or return None."""
    options = ReadOptions(keep=tuple(rows.keep), skip_missing=rows.options.may_leave_out)
    try:
        stored = open_dataset(path, options).in_place()
    except (ValueError, ImportError):
        return None
    is_kind = stored.dtype.kind in "fV" or (as_codes and stored.dtype.itemsize == 1)
    return stored if is_kind and not stored.notes else None


def agreeing_scores(
    model: Any, rows: Dataset, path: Path, dtype: np.dtype[Any]
) -> NDArray[Any] | None:
    """Return a sample of the file's numbers if they are the rows' scores, or None if not."""
    are_codes = dtype.kind in "iu"
    stored = open_as_scores(path, rows, are_codes)
    width = len(model.get_feature_names_out())
    if stored is None or (stored.n_rows, stored.width) != (rows.n_rows, width):
        return None
    # The same seed draws the same places from both.
    found, gaps = _joined(stored.sample(_COMPARED_ROWS).batches(), width)
    drawn = rows.sample(_COMPARED_ROWS).batches()
    expected, expected_gaps = _joined((scored(model, b, found.dtype) for b in drawn), width)
    if not np.array_equal(gaps, expected_gaps):
        return None
    if are_codes:
        return found if (found != expected).sum() <= _CHANGED_CODES * found.size else None
    largest = np.abs(expected).max(axis=0, initial=0)
    allowed = _OF_COLUMN * largest + _OF_LARGEST * largest.max(initial=0)
    rounding = float(np.nextafter(dtype.type(1), dtype.type(2))) - 1  # np.finfo lacks bfloat16.
    return found if np.allclose(found, expected, rtol=rounding, atol=allowed) else None


def _joined(batches: Iterable[Batch], width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the rows that are whole, as float64, and the mark of which rows those are."""
    values, marks = [np.empty((0, width))], [np.empty(0, bool)]
    for batch in batches:
        marks.append(batch.used)
        values.append(batch.values[marks[-1]])
    return np.concatenate(values, dtype=float), np.concatenate(marks)
