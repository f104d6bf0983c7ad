"""Dask data as an estimator's input. It is checked on the client, and computed on the workers."""

import copy
from typing import Any

from gpupca.data.schema import Schema
from gpupca.distributed.dask_rows import DaskRows


def dask_rows(
    estimator: Any, X: Any, y: Any = None, sample_weight: Any = None, read: Any = None
) -> tuple[DaskRows, Schema]:
    """Return X's chunks and columns. `read(estimator, X)` makes any further check of its shape."""
    rows, checker = DaskRows.of(X, sample_weight, estimator.device), copy.copy(estimator)
    checker.device = None  # The device may exist only on the workers.
    if read is not None:
        read(checker, rows.outline)
    return rows, checker._read_to_fit(rows.outline, y)[1]
