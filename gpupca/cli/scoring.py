"""Compute a model's fingerprint and scores, and judge whether a file holds those scores."""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.io.dataset import Dataset, open_dataset
from gpupca.io.shard import ReadOptions

_COMPARED_ROWS = 1000  # This was chosen to keep the comparison quick for any model.
# Scores may differ by these shares of a column's largest score and of the largest of all, which
# come from the accuracy contract.
_OF_COLUMN, _OF_LARGEST = 1e-4, 1e-5


def fingerprint(model: Any) -> str:
    """Digest a model's class, parameters and fit. The device and a save leave it the same."""
    parameters = {name: value for name, value in model.get_params().items() if name != "device"}
    facts = type(model).__name__, parameters, model._stored()
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()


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


def open_as_scores(path: Path, keep: tuple[str, ...]) -> Dataset | None:
    """Open a file that holds floats and the kept columns and nothing else, or return None."""
    try:
        stored = open_dataset(path, ReadOptions(keep=keep))
        return stored if stored.dtype.kind in "fV" and not stored.notes else None
    except (ValueError, ImportError):
        return None


def agreeing_scores(
    model: Any, rows: Dataset, path: Path, dtype: np.dtype[Any]
) -> NDArray[Any] | None:
    """Return a sample of the file's numbers if they are the rows' scores, or None if not."""
    stored = open_as_scores(path, rows.options.keep)
    width = len(model.get_feature_names_out())
    if stored is None or (stored.n_rows, stored.width) != (rows.n_rows, width):
        return None
    no_rows = np.empty((0, width))
    # The same seed draws the same places from both.
    found = np.concatenate([no_rows, *stored.sample(_COMPARED_ROWS)], dtype=float)
    exact = [scores_of(model, batch, no_rows.dtype) for batch in rows.sample(_COMPARED_ROWS)]
    expected = np.concatenate([no_rows, *exact])
    largest = np.abs(expected).max(axis=0, initial=0)
    allowed = _OF_COLUMN * largest + _OF_LARGEST * largest.max(initial=0)
    rounding = float(np.nextafter(dtype.type(1), dtype.type(2))) - 1  # np.finfo lacks bfloat16.
    return found if np.allclose(found, expected, rtol=rounding, atol=allowed) else None
