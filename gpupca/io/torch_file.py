"""Read .pt files, as weights only."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpupca.backends import HOST
from gpupca.io.array_files import SAFETENSORS_DTYPES, open_zip
from gpupca.io.arrays import ArrayShard, Members, StoredArray
from gpupca.io.shard import ReadOptions, check_header_size, parsing

_DTYPE_NAMES = {getattr(torch, name): name for name in SAFETENSORS_DTYPES.values()}
_BLOCKS_PER_MAPPING = 4  # Mapping the file afresh releases the pages read so far.
# The pickle may hold an id for each row, so its limit grows with the tensors.
_BASE_BYTES, _BYTES_PER_TENSOR_BYTE = 2**24, 8


class _Placeholder:
    """Loaded in place of any object that is not known to be safe. It runs nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


# torch fills only plain dicts and lists.
_PLAIN: Any = {"collections.defaultdict": lambda *_: {}, "collections.deque": lambda *_: []}


def open_torch(path: Path, options: ReadOptions) -> ArrayShard:
    """Describe a saved tensor, or the tensors of a saved dict. Nested keys are joined by dots."""
    _check_archive(path)
    check_values = cache(partial(_check_crcs, path, ""))  # once, if the rows are read
    arrays: Members = {}
    for name, item in _load(path).items():
        if isinstance(item, list):
            arrays[name] = StoredArray((len(item),), np.dtype(object), partial(_ids, path, name))
        elif isinstance(item, _Placeholder):
            arrays[name] = _unsafe(f"{path}: {name!r}" if name else str(path))
        elif item.layout != torch.strided or item.is_nested or item.is_meta:
            message = f"{path} holds a sparse, nested or meta tensor. Save dense tensors."
            arrays[name] = ValueError(message)
        else:
            dtype = HOST.dtype(_DTYPE_NAMES[item.dtype]) if item.dtype in _DTYPE_NAMES else None
            blocks = partial(_blocks, path, name, tuple(item.shape), check_values)
            arrays[name] = StoredArray(tuple(item.shape), dtype, blocks)
    if not arrays:
        raise ValueError(f"{path} holds no tensor. Save one tensor or a dict; torch.stack a list.")
    return ArrayShard(path, options, arrays)


def _unsafe(place: str) -> ValueError:
    return ValueError(
        f"{place} holds more than tensors, or has a pickle protocol that is not torch's default, "
        "and loading that could run code. Save tensors alone, with a plain torch.save."
    )


def _check_archive(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(2) == pickle.PROTO + b"\x02":
            raise ValueError(f"{path} is in torch's old format. Load it and torch.save it again.")
    with parsing(path), open_zip(path) as archive:
        members = archive.infolist()
    tensors = [member for member in members if "/data/" in member.filename]
    if any(member.compress_type for member in tensors):  # torch would map those bytes as values.
        raise ValueError(f"{path} was compressed after saving. Load it and torch.save it again.")
    tensor_bytes = sum(member.file_size for member in tensors)
    other_bytes = sum(member.file_size for member in members) - tensor_bytes
    check_header_size(path, other_bytes, _BASE_BYTES + _BYTES_PER_TENSOR_BYTE * tensor_bytes)
    _check_crcs(path, "data.pkl")


def _check_crcs(path: Path, ending: str) -> None:
    """Check each member whose name has this ending, since torch checks none."""
    with parsing(path), open_zip(path) as archive:
        for member in archive.infolist():
            if member.CRC and member.filename.endswith(ending):  # 0 after set_crc32_options(False)
                with archive.open(member) as file:
                    while file.read(2**20):
                        pass


def _load(path: Path) -> dict[str, Any]:
    with parsing(path), suppress(pickle.UnpicklingError):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_PLAIN.get(n, _Placeholder), n) for n in names]):
            return dict(_items(torch.load(path, "cpu", weights_only=True, mmap=True), "", set()))
    raise _unsafe(str(path))


def _items(saved: object, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the tensors, lists of ids and placeholders. A shared dict is visited once."""
    is_ids = name and isinstance(saved, list) and set(map(type, saved)) in ({str}, {int}, set())
    if is_ids or isinstance(saved, torch.Tensor | _Placeholder):
        yield name, saved
    elif isinstance(saved, Mapping) and id(saved) not in seen:
        seen.add(id(saved))
        for key, value in saved.items():
            yield from _items(value, f"{name}.{key}" if name else str(key), seen)


def _ids(path: Path, name: str, step: int) -> Iterator[NDArray[Any]]:
    ids = np.array(_load(path)[name], object)
    return (ids[start : start + step] for start in range(0, len(ids), step))


def _blocks(
    path: Path, name: str, shape: tuple[int, ...], check_values: Callable[[], None], step: int
) -> Iterator[NDArray[Any]]:
    check_values()
    row_axes = shape[:-1] or shape
    n_rows = math.prod(row_axes)
    for index, start in enumerate(range(0, n_rows, step)):
        if index % _BLOCKS_PER_MAPPING == 0:
            tensor = _load(path)[name].detach().resolve_neg()
            bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))  # NumPy lacks bfloat16.
            array = bits.numpy().view(HOST.dtype(_DTYPE_NAMES[tensor.dtype]))
        yield array[np.unravel_index(np.arange(start, min(start + step, n_rows)), row_axes)]
