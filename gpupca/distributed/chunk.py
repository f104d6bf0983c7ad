"""One chunk of a Dask array, as the task that works on it sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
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
class _Located(Matrix):
    """A matrix whose errors name rows of the whole array."""

    origin: tuple[int, ...] = ()

    def place(self, row: int, column: int) -> str:
        index = np.add(np.unravel_index(row, self.shape[:-1]), self.origin).tolist()
        _, _, of_column = super().place(row, column).partition(", column")
        return f"row {index[0] if len(index) == 1 else tuple(index)}, column{of_column}"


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
        name = f"chunk {index[0] if len(index) == 1 else index} of X"
        with single_threaded_blas():
            yield as_matrix(
                values, weights, device=self.device, name=name, locate=self._locator(index)
            )

    def _locator(self, index: tuple[int, ...]) -> Callable[[Matrix], Matrix]:
        origin = [starts[at] for starts, at in zip(self.starts, index, strict=True)]

        def locate(matrix: Matrix) -> Matrix:
            backend = _ONE_THREAD if matrix.backend is HOST else matrix.backend
            matrix = replace(matrix, backend=backend, labels=self.labels)
            if np.isnan(origin).any():
                return matrix
            values = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
            return _Located(**{**values, "name": "X"}, origin=tuple(map(int, origin)))

        return locate
