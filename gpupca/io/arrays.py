"""Files of named arrays: which array is the data, and its rows beside their ids and weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.io.shard import ALL_OTHERS, Batch, ReadOptions, Shard, listing


@dataclass(frozen=True)
class StoredArray:
    """An array in a file. `blocks(n)` yields it n rows at a time, as 2-D (1-D if it is 1-D)."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # None if NumPy lacks the type, or needs pickle for it
    blocks: Callable[[int], Iterator[NDArray[Any]]]


Members = dict[str, StoredArray | ValueError]  # An unreadable member is given as its error.


class ArrayShard(Shard):
    """A file of arrays, such as an .npz. A lone array has the name ""."""

    def __init__(self, path: Path, options: ReadOptions, members: Members) -> None:
        super().__init__(path, options)
        self.fields = members
        self.check_names([*options.column, options.mask])
        self._data = self._array(name := self._choose())
        shape, dtype = self._data.shape, self._data.dtype
        if dtype is None or dtype.names or dtype.kind not in "fiubV":
            held = "Python objects or an unsupported type" if dtype is None else dtype
            raise ValueError(f"{path} holds {held}. Save it as an array of real numbers.")
        self.is_empty, self.n_rows = shape[:1] == (0,), math.prod(shape[:-1] or shape)
        if not self.is_empty and (len(shape) < 2 or shape[-1] == 0):
            raise ValueError(f"{path} holds an array of shape {shape}. Save it as (rows, columns).")
        self.columns = [name] if name else []
        self.width, self.inner_shape = shape[-1] or None, shape[1:-1]
        self.dtype = self.true_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))
        others = [other for other in members if other not in (name, *options.drop)]
        beside = [other for other in others if self._has_entry_a_row(other)]
        if options.mask not in (None, *beside):
            raise ValueError(f"{path}: the mask {options.mask!r} must have shape {shape[:-1]}.")
        beside = [] if self.inner_shape else beside
        for kept in set(options.keep).intersection(others).difference(beside):
            raise ValueError(
                f"{path}: cannot keep {kept!r}. It must be a 1-D array of numbers or strings "
                "(not Python objects), with an entry for each row of 2-D data."
            )
        self.keep = [other for other in beside if {other, ALL_OTHERS} & {*options.keep}]
        if unused := [other for other in others if other not in (*self.keep, options.mask)]:
            self.notes = [f"not used: {listing(unused)}"]

    def read(self) -> Iterator[Batch]:
        step, mask = self.batch_rows(), self.options.mask
        kept = {name: _Entries(self._array(name), step) for name in self.keep}
        weights = None if mask is None else _Entries(self._array(mask), step)
        for block in self._data.blocks(step):
            columns = {name: _to_arrow(entries.next(len(block))) for name, entries in kept.items()}
            values = _native(block).view(self.dtype)
            yield Batch(values, columns, weights.next(len(block)) if weights else None)

    def kept_type(self, name: str) -> Any:
        return _to_arrow(_Entries(self._array(name), 1).next(1)).type

    def numeric_fields(self) -> list[str]:
        dtypes = {name: getattr(member, "dtype", None) for name, member in self.fields.items()}
        return [name for name, dtype in dtypes.items() if name and dtype and dtype.kind in "fiubV"]

    def _array(self, name: str) -> StoredArray:
        if not isinstance(member := self.fields[name], StoredArray):
            raise member
        return member

    def _has_entry_a_row(self, name: str) -> bool:
        member = self.fields[name]
        is_plain = getattr(member, "dtype", None) is not None and not member.dtype.names
        return is_plain and member.shape == (self._data.shape[:-1] or (0,))

    def _choose(self) -> str:
        names = [name for name in self.fields if name not in self.options.not_data]
        matrices = [name for name in names if len(getattr(self.fields[name], "shape", (0, 0))) > 1]
        if len(candidates := self.options.column or matrices or names) != 1:
            held, option = listing(candidates) or "no array", self.options.spell("column")
            raise ValueError(f"{self.path} holds {held}. Pick one with {option}.")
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


def _to_arrow(entries: NDArray[Any]) -> Any:
    import pyarrow as pa

    # Arrow lacks bfloat16, and would cut NumPy's bytes at their first zero.
    return pa.array(entries.tolist() if entries.dtype.kind in "VS" else entries)
