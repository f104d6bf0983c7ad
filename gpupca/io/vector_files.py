"""Read the bare vectors of the nearest-neighbour benchmarks: .fvecs, .fbin and their kin.

In a .fvecs, each row starts with its length as an int32. A .fbin starts with the number of rows
and their length, as two uint32.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.io.arrays import StoredArray
from gpupca.io.raw import row_major_blocks
from gpupca.io.shard import damage_named
from gpupca.io.suffixes import VECTOR_DTYPES

_LENGTH = np.dtype("<u4")


def vector_arrays(path: Path) -> dict[str, StoredArray]:
    """Describe the one array of a file of vectors."""
    suffix = path.suffix.lower()
    describe = _prefixed_rows if suffix.endswith("vecs") else _headed_rows
    with damage_named(path):
        return {"": describe(path, np.dtype(VECTOR_DTYPES[suffix]), path.stat().st_size)}


def _prefixed_rows(path: Path, dtype: np.dtype[Any], size: int) -> StoredArray:
    width = int(np.fromfile(path, _LENGTH, 1).sum())  # A file of no rows has no bytes.
    row_bytes = _LENGTH.itemsize + width * dtype.itemsize
    if size % row_bytes:
        raise EOFError(f"its {size:,} bytes are no whole number of rows of {width:,} values")

    def blocks(step: int) -> Iterator[NDArray[Any]]:
        start, shape = 0, (size // row_bytes, row_bytes)
        with damage_named(path), path.open("rb") as file:
            for block in row_major_blocks(file, shape, np.dtype(np.uint8), step):
                lengths = block[:, : _LENGTH.itemsize].view(_LENGTH)[:, 0]
                if (lengths != width).any():
                    row = int((lengths != width).argmax())
                    raise ValueError(f"row {start + row} has {lengths[row]} values, not {width}")
                yield np.ascontiguousarray(block[:, _LENGTH.itemsize :].view(dtype))
                start += len(block)

    return StoredArray((size // row_bytes, width), dtype, blocks)


def _headed_rows(path: Path, dtype: np.dtype[Any], size: int) -> StoredArray:
    n_rows, width = map(int, np.fromfile(path, _LENGTH, 2))
    origin = 2 * _LENGTH.itemsize
    if size != (expected := origin + n_rows * width * dtype.itemsize):
        raise EOFError(f"it has {size:,} bytes, where {n_rows:,} x {width:,} takes {expected:,}")

    def blocks(step: int) -> Iterator[NDArray[Any]]:
        with damage_named(path), path.open("rb") as file:
            file.seek(origin)
            yield from row_major_blocks(file, (n_rows, width), dtype, step)

    return StoredArray((n_rows, width), dtype, blocks)
