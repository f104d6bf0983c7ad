"""One chunk of a Dask array, as the task that works on it sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import HOST, Backend
from gpupca.backends.host import Host, single_threaded_blas
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix


class _OneThread(Host):
    """The host on one thread. Dask fills the cores, and rounding must not vary between workers."""

    row_blocks = Backend.row_blocks
    map_blocks = Backend.map_blocks


_ONE_THREAD = _OneThread()


@dataclass(frozen=True)
class ChunkLayout:
    """What a task needs to know about the whole array, to name the place of a bad value."""

    starts: Sequence[Sequence[float]]  # the chunks' offsets on each leading axis, or NaN if unknown
    labels: Sequence[Any] | None
    device: Any

    def apply(
        self, function: Callable[[Matrix], Any], values: Any, weights: Any, index: tuple[int, ...]
    ) -> Any:
        """Return `function` of the chunk at `index`, which has these values and weights."""
        origin = [starts[at] for starts, at in zip(self.starts, index, strict=True)]
        placing: dict[str, Any] = {"name": f"chunk {index[0] if len(index) == 1 else index} of X"}
        if not np.isnan(origin).any():
            placing = {"origin": tuple(map(int, origin))}
        with single_threaded_blas():
            matrix = as_matrix(values, weights, device=self.device, labels=self.labels, **placing)
            is_host = matrix.backend is HOST
            return function(replace(matrix, backend=_ONE_THREAD) if is_host else matrix)
