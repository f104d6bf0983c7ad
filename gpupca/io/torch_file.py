"""Read .pt files, as weights only."""

import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpupca.io.arrays import StoredArray
from gpupca.io.safetensors_file import DTYPES
from gpupca.io.shard import damage_named

_NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES.values()}
_BLOCKS_PER_MAPPING = 4


def torch_arrays(path: Path) -> dict[str, StoredArray]:
    """Describe a saved tensor, or the tensors of a saved dict. Nested keys are joined by dots."""
    arrays = {}
    for name, tensor in _load(path).items():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise ValueError(f"{path} holds a sparse, nested or meta tensor. Save dense tensors.")
        blocks = partial(_blocks, path, name, tuple(tensor.shape))
        arrays[name] = StoredArray(tuple(tensor.shape), _NUMPY_DTYPES.get(tensor.dtype), blocks)
    if not arrays:
        raise ValueError(f"{path} holds no tensor. Save one tensor or a dict; torch.stack a list.")
    return arrays


def _load(path: Path) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        if file.read(2) == pickle.PROTO + b"\x02":
            raise ValueError(f"{path} is in torch's old format. Load it and torch.save it again.")
    with damage_named(path), suppress(pickle.UnpicklingError):
        zipfile.ZipFile(path).close()  # For a truncated file, torch's message misleads.
        return dict(_tensors(torch.load(path, "cpu", weights_only=True, mmap=True)))
    raise ValueError(
        f"{path} holds more than tensors, and loading that could run code. Save the tensor alone."
    )


def _tensors(saved: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(saved, torch.Tensor):
        yield name, saved.detach()
    elif isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _tensors(value, f"{name}.{key}" if name else str(key))


def _blocks(path: Path, name: str, shape: tuple[int, ...], step: int) -> Iterator[NDArray[Any]]:
    row_axes = shape[:-1] or shape
    n_rows = math.prod(row_axes)
    for index, start in enumerate(range(0, n_rows, step)):
        if index % _BLOCKS_PER_MAPPING == 0:
            # Mapping the file afresh lets go of the pages read so far.
            array = _as_numpy(_load(path)[name])
        yield array[np.unravel_index(np.arange(start, min(start + step, n_rows)), row_axes)]


def _as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    bits = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return bits.numpy(force=True).view(_NUMPY_DTYPES[tensor.dtype])
