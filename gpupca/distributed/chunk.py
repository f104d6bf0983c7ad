"""One chunk of a Dask array, as the task that works on it sees it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from gpupca.backends import HOST, Backend
from gpupca.backends.host import Host
from gpupca.backends.threads import single_threaded_blas
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix


class _OneThread(Host):
    """Dask has a thread a core already, and the rounding must not follow a worker's settings."""

    spans = Backend.spans
    longer = Backend.longer
    share_out = Backend.share_out


_ONE_THREAD = _OneThread()


@dataclass(frozen=True)
class Layout:
    """What a task must know of the whole array."""

    starts: Sequence[Sequence[float]]  # of the chunks along each leading axis; NaN if unknown
    labels: Sequence[Any] | None
    device: Any

    @classmethod
    def of(cls, array: Any, labels: Sequence[Any] | None, device: Any) -> "Layout":
        return cls([[0, *accumulate(sizes)] for sizes in array.chunks[:-1]], labels, device)

    @contextmanager
    def open(self, values: Any, weights: Any, index: tuple[int, ...]) -> Iterator[Matrix]:
        origin = [starts[at] for starts, at in zip(self.starts, index, strict=True)]
        placing: dict[str, Any] = {"name": f"chunk {index[0] if len(index) == 1 else index} of X"}
        if not np.isnan(origin).any():
            placing = {"origin": tuple(map(int, origin))}
        with single_threaded_blas():
            matrix = as_matrix(values, weights, device=self.device, labels=self.labels, **placing)
            yield replace(matrix, backend=_ONE_THREAD) if matrix.backend is HOST else matrix
