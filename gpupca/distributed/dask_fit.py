"""Dask chunks as the parts of a fit. Only summaries and thin products leave the workers."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.host import single_threaded_blas
from gpupca.data.matrix import Matrix
from gpupca.distributed.dask_rows import DaskRows
from gpupca.model.diagnostics import mean_log_likelihood
from gpupca.model.fitted import Model
from gpupca.passes.stream import Stream, Summary, merge

T = TypeVar("T")


class _Reduced(NamedTuple):
    value: Any
    device: str  # where the first rows were read


class ChunkParts:
    """Each pass is one reduction over the chunks."""

    can_reread = is_stored = is_distributed = True

    def __init__(self, rows: DaskRows) -> None:
        self.rows, self.head, self.device_name, self._is_checked = rows, rows.empty, "cpu", False

    def _reduce(self, function: Callable[[Matrix], Any], combine: Callable[[Any, Any], Any]) -> Any:
        of_chunk = partial(_of_chunk, function, self._is_checked)
        found = self.rows.reduce(of_chunk, partial(_combined, combine))
        self._is_checked, self.device_name = True, found.device if found else self.device_name
        return found and found.value

    def reduce(self, function: Callable[[Matrix], T], combine: Callable[[T, T], T]) -> T:
        result: T | None = self._reduce(function, combine)
        if result is None:
            raise ValueError("Found 0 sample(s): no chunk had a row with a weight. Pass rows.")
        return result

    def stream(self, summarise: Callable[[Matrix], Summary]) -> Stream:
        return Stream.of(self._reduce(summarise, merge))

    def mean_log_likelihood(self, model: Model) -> float:
        total, weight = self.reduce(partial(_likelihood, model), operator.add)
        return float(total / weight)


def _of_chunk(function: Callable[[Matrix], T], is_checked: bool, chunk: Matrix) -> _Reduced | None:
    """Return `function` of a chunk, or None if it carries no weight."""
    with chunk.scope():
        if not chunk.count:
            return None
        if not is_checked:  # The client cannot search the chunks for the place of a NaN.
            chunk.check_finite()
        value = function(chunk)
        return _Reduced(value.to(HOST) if isinstance(value, Summary) else value, chunk.backend.name)


def _combined(
    combine: Callable[[T, T], T], first: _Reduced | None, second: _Reduced | None = None
) -> _Reduced | None:
    if first is None or second is None:
        return first or second
    with single_threaded_blas(), np.errstate(all="ignore"):
        return _Reduced(combine(first.value, second.value), first.device)


def _likelihood(model: Model, chunk: Matrix) -> HostArray:
    return np.array([chunk.weight * mean_log_likelihood(chunk, model), chunk.weight])
