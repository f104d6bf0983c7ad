"""Read the files that hold arrays by name, and choose the array that is the data."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.io.shard import Batch, ReadOptions, Shard, listing


@dataclass(frozen=True)
class StoredArray:
    """An array in a file. `blocks(n)` yields it n rows at a time, as 2-D (1-D if it is 1-D)."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # It is None if NumPy lacks the type, or needs pickle for it.
    blocks: Callable[[int], Iterator[NDArray[Any]]]


class ArrayShard(Shard):
    """A .npy, .npz, .safetensors or .pt file. A lone array has the name ""."""

    def __init__(self, path: Path, options: ReadOptions, arrays: Mapping[str, StoredArray]) -> None:
        super().__init__(path, options)
        name = self._choose(arrays)
        self._data = arrays[name]
        shape, dtype = self._data.shape, self._data.dtype
        # bfloat16 is of kind V.
        if dtype is None or dtype.names or not (dtype.kind in "fiub" or dtype.str[1:] == "V2"):
            held = "Python objects or an unsupported type" if dtype is None else dtype
            raise ValueError(f"{path} holds {held}. Save it as an array of real numbers.")
        if len(shape) < 2 or shape[-1] == 0:
            raise ValueError(
                f"{path} holds an array of shape {shape}. Save it as (rows, columns), which is "
                "(1, columns) for a single vector."
            )
        self.columns = [name] if name else []
        self.note_unused([other for other in arrays if other])
        self.width, self.inner_shape = shape[-1], shape[1:-1]
        self.dtype = self.real_dtype(dtype.newbyteorder("="))
        self._kept = {name: arrays[name] for name in options.keep}
        for name, kept in self._kept.items():
            if kept.dtype is None or kept.shape != (self.n_rows,) or self.inner_shape:
                raise ValueError(
                    f"{path}: cannot keep {name!r}. It must be a 1-D array of numbers or strings "
                    "(not Python objects), with an entry for each row of 2-D data."
                )

    @property
    def n_rows(self) -> int:
        return math.prod(self._data.shape[:-1])

    def batches(self) -> Iterator[Batch]:
        step, start = self.batch_rows(), 0
        kept = {name: array.blocks(step) for name, array in self._kept.items()}
        for block in self._data.blocks(step):
            values = _native(block).view(self.dtype)
            self.check_finite(values, start)
            yield Batch(values, {name: _native(next(blocks)) for name, blocks in kept.items()})
            start += len(values)

    def _choose(self, arrays: Mapping[str, StoredArray]) -> str:
        names = self.unclaimed(list(arrays))
        matrices = [name for name in names if len(arrays[name].shape) > 1]
        candidates = self.options.columns or matrices or names
        if not candidates:
            raise ValueError(f"{self.path} holds no array to read.")
        if len(candidates) > 1:
            raise ValueError(f"{self.path} holds {listing(candidates)}. Pick one with --column.")
        return candidates[0]


def _native(block: NDArray[Any]) -> NDArray[Any]:
    return block if block.dtype.isnative else block.astype(block.dtype.newbyteorder("="))
