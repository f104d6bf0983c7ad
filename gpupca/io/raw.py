"""Read blocks of an array that lies in a file as plain bytes.

The file is never mapped, since mapped pages count as the process's memory until it unmaps them.
"""

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


def row_major_blocks(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], step: int
) -> Iterator[NDArray[Any]]:
    """Yield `step` rows at a time of the C-ordered array at the file's current position."""
    n_rows, row_shape = (math.prod(shape[:-1]), shape[-1:]) if len(shape) > 1 else (shape[0], ())
    for start in range(0, n_rows, step):
        block = np.empty((min(step, n_rows - start), *row_shape), dtype)
        _fill(block, file)
        yield block


def column_major_blocks(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], step: int
) -> Iterator[NDArray[Any]]:
    """Yield about `step` rows at a time of a Fortran-ordered array. The rows come in C order."""
    origin, length = file.tell(), shape[0]
    step = max(1, step // max(1, math.prod(shape[1:-1])))
    for start in range(0, length, step):
        runs = np.empty((math.prod(shape[1:]), min(step, length - start)), dtype)
        for index, run in enumerate(runs):
            file.seek(origin + (index * length + start) * dtype.itemsize)
            _fill(run, file)
        yield runs.reshape(*shape[:0:-1], -1).T.reshape(-1, shape[-1])


def _fill(block: NDArray[Any], file: Any) -> None:
    if file.readinto(block.reshape(-1).view(np.uint8)) != block.nbytes:
        raise EOFError("it ends before its last row")
