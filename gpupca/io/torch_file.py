"""Read .pt files, as weights only."""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpupca.backends import HOST
from gpupca.io.arrays import Members, StoredArray
from gpupca.io.limits import MIB, MOST_DEPTH, MOST_ITEMS, check_limit, zip_members
from gpupca.io.safetensors_file import DTYPES
from gpupca.io.shard import damage_named

_NUMPY_DTYPES = {getattr(torch, name): HOST.dtype(name) for name in DTYPES.values()}
_BLOCKS_PER_MAPPING = 4  # This was chosen to balance the pages held against reloading the file.
# The pickle may hold an id for each row, so its limit was chosen to grow with the tensors.
_BASE_BYTES, _BYTES_PER_TENSOR_BYTE = 16 * MIB, 8


class _Inert:
    """What is loaded in place of any object that is not known to be safe. It runs nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


# torch fills only plain dicts and lists, so those are loaded in place of their kin.
_PLAIN: dict[str, Any] = {
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
}


def torch_arrays(path: Path) -> Members:
    """Describe a saved tensor, or the tensors of a saved dict. Nested keys are joined by dots."""
    _check_archive(path)
    check_values = cache(partial(_check_sums, path, ""))  # It runs once, if the rows are read.
    arrays: dict[str, StoredArray | ValueError] = {}
    for name, item in _load(path).items():
        if isinstance(item, list):
            arrays[name] = StoredArray((len(item),), np.dtype(object), partial(_ids, path, name))
        elif isinstance(item, _Inert):
            arrays[name] = _unsafe(f"{path}: {name!r}" if name else str(path))
        elif item.layout != torch.strided or item.is_nested or item.is_meta:
            message = f"{path} holds a sparse, nested or meta tensor. Save dense tensors."
            arrays[name] = ValueError(message)
        else:
            blocks = partial(_blocks, path, name, tuple(item.shape), check_values)
            arrays[name] = StoredArray(tuple(item.shape), _NUMPY_DTYPES.get(item.dtype), blocks)
    if not arrays:
        raise ValueError(f"{path} holds no tensor. Save one tensor or a dict; torch.stack a list.")
    return arrays


def _unsafe(place: str) -> ValueError:
    return ValueError(
        f"{place} holds more than tensors, or has a pickle protocol that is not torch's default, "
        "and loading that could run code. Save tensors alone, with a plain torch.save."
    )


def _check_archive(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(2) == pickle.PROTO + b"\x02":
            raise ValueError(f"{path} is in torch's old format. Load it and torch.save it again.")
    with damage_named(path):
        members = zip_members(path)
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise ValueError(
            f"{path} is a TorchScript program, not data. Save tensors with torch.save."
        )
    tensors = [member for member in members if "/data/" in member.filename]
    # torch would map compressed bytes as if they were the values.
    if any(member.compress_type for member in tensors):
        raise ValueError(f"{path} was compressed after saving. Load it and torch.save it again.")
    tensor_bytes = sum(member.file_size for member in tensors)
    other_bytes = sum(member.file_size for member in members) - tensor_bytes
    limit = _BASE_BYTES + _BYTES_PER_TENSOR_BYTE * tensor_bytes
    check_limit(path, "bytes outside its tensors", other_bytes, limit)
    _check_sums(path, "data.pkl")


def _check_sums(path: Path, ending: str) -> None:
    """Check the CRC of each member whose name has this ending, since torch checks none."""
    with damage_named(path), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # After set_crc32_options(False), torch writes 0.
            if member.CRC and member.filename.endswith(ending):
                with archive.open(member) as file:
                    while file.read(MIB):
                        pass


def _load(path: Path) -> dict[str, Any]:
    with damage_named(path), suppress(pickle.UnpicklingError):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_PLAIN.get(n, _Inert), n) for n in names]):
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        _check_nesting(path, saved)
        return dict(_items(saved))
    raise _unsafe(str(path))


def _check_nesting(path: Path, saved: object) -> None:
    """Refuse too many dicts. Each counts once for every path to it, as `_items` will visit it."""
    level, depth = [saved] if isinstance(saved, Mapping) else [], 0
    while level:
        depth += 1
        check_limit(path, "or more levels of nested dicts", depth, MOST_DEPTH)
        inner = (item for outer in level for item in outer.values() if isinstance(item, Mapping))
        level = list(islice(inner, MOST_ITEMS + 1))
        check_limit(path, "or more dicts on one level", len(level), MOST_ITEMS)


def _items(saved: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tensors, a dict's lists of ids or labels, and the objects that were not loaded."""
    if isinstance(saved, torch.Tensor):
        yield name, saved.detach()
    elif isinstance(saved, _Inert) or (name and _is_id_list(saved)):
        yield name, saved
    elif isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _items(value, f"{name}.{key}" if name else str(key))


def _is_id_list(saved: object) -> bool:
    return isinstance(saved, list) and set(map(type, saved)) in ({str}, {int}, set())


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
            # Mapping the file afresh lets go of the pages read so far.
            tensor = _load(path)[name]
            bits = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
            array = bits.numpy(force=True).view(_NUMPY_DTYPES[tensor.dtype])
        yield array[np.unravel_index(np.arange(start, min(start + step, n_rows)), row_axes)]
