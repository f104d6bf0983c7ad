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


# A member that may be data but cannot be read is given as its error, to be raised if it is needed.
Members = Mapping[str, StoredArray | ValueError]


class ArrayShard(Shard):
    """A file of arrays, such as a .npz. A lone array has the name ""."""

    def __init__(self, path: Path, options: ReadOptions, members: Members) -> None:
        super().__init__(path, options)
        self._members = members
        name = self._choose()
        self._data = self._array(name)
        shape, dtype = self._data.shape, self._data.dtype
        # bfloat16 is of kind V.
        if dtype is None or dtype.names or not (dtype.kind in "fiub" or dtype.str[1:] == "V2"):
            held = "Python objects or an unsupported type" if dtype is None else dtype
            raise ValueError(f"{path} holds {held}. Save it as an array of real numbers.")
        self.is_empty = shape[:1] == (0,)
        if not self.is_empty and (len(shape) < 2 or shape[-1] == 0):
            raise ValueError(
                f"{path} holds an array of shape {shape}. Save it as (rows, columns), which is "
                "(1, columns) for a single vector."
            )
        self.columns = [name] if name else []
        self.width, self.inner_shape = shape[-1] or None, shape[1:-1]
        self.dtype = self.real_dtype(dtype.newbyteorder("=")) if self.width else dtype
        unfit = {name for name in members if self.inner_shape or not self._has_entry_a_row(name)}
        self.settle_others(unfit)
        for name in unfit.intersection(self.keep):
            raise ValueError(
                f"{path}: cannot keep {name!r}. It must be a 1-D array of numbers or strings "
                "(not Python objects), with an entry for each row of 2-D data."
            )
        if options.mask is not None and not self._has_entry_a_row(options.mask):
            raise ValueError(
                f"{path}: the mask {options.mask!r} has shape {self._array(options.mask).shape}. "
                f"Give it a number for each row, in shape {shape[:-1]}."
            )

    @property
    def n_rows(self) -> int:
        return 0 if self.is_empty else math.prod(self._data.shape[:-1])

    def batches(self) -> Iterator[Batch]:
        step, mask = self.batch_rows(), self.options.mask
        kept = {name: _Entries(self._array(name), step) for name in self.keep}
        weights = None if mask is None else _Entries(self._array(mask), step)
        for block in self._data.blocks(step):
            yield Batch(
                _native(block).view(self.dtype),
                {name: entries.next(len(block)) for name, entries in kept.items()},
                weights.next(len(block)) if weights else None,
            )

    def kept_types(self) -> dict[str, Any]:
        import pyarrow as pa

        firsts = {name: next(self._array(name).blocks(1), None) for name in self.keep}
        return {n: pa.array([] if f is None else _native(f)).type for n, f in firsts.items()}

    def _array(self, name: str) -> StoredArray:
        member = self._members[name]
        if isinstance(member, ValueError):
            raise member
        return member

    def _has_entry_a_row(self, name: str) -> bool:
        member = self._members[name]
        if isinstance(member, ValueError) or member.dtype is None or member.dtype.names:
            return False
        return member.shape == (self._data.shape[:-1] or (0,))

    def _choose(self) -> str:
        members = {name: self._members[name] for name in self.unclaimed(list(self._members))}
        matrices = [n for n, m in members.items() if isinstance(m, ValueError) or len(m.shape) > 1]
        candidates = self.options.columns or matrices or list(members)
        if not candidates:
            raise ValueError(f"{self.path} holds no array to read.")
        if len(candidates) > 1:
            raise ValueError(f"{self.path} holds {listing(candidates)}. Pick one with --column.")
        return candidates[0]


class _Entries:
    """An array's entries in C order, handed out in runs of any length."""

    def __init__(self, array: StoredArray, step: int) -> None:
        row_length = math.prod(array.shape[1:][-1:]) or 1
        self._blocks = (_native(b).ravel() for b in array.blocks(max(1, step // row_length)))
        self._waiting: list[NDArray[Any]] = []

    def next(self, count: int) -> NDArray[Any]:
        while sum(map(len, self._waiting)) < count:
            self._waiting.append(next(self._blocks))
        entries = np.concatenate(self._waiting)
        self._waiting = [entries[count:]]
        return entries[:count]


def _native(block: NDArray[Any]) -> NDArray[Any]:
    return block if block.dtype.isnative else block.astype(block.dtype.newbyteorder("="))
