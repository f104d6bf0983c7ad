"""Read .safetensors files, bfloat16 included, without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from gpupca.io.arrays import StoredArray
from gpupca.io.model_file import is_model
from gpupca.io.raw import row_major_blocks
from gpupca.io.safetensors_header import checked_header
from gpupca.io.shard import BFLOAT16, damage_named

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}


def safetensors_arrays(path: Path) -> dict[str, StoredArray]:
    """Describe the tensors of a .safetensors file."""
    if is_model(path):
        raise ValueError(f"{path} is a gpupca model, not data. Use it as `transform`'s MODEL.")
    header = checked_header(path)
    # The library checks the header against the file's size, but does not tell the offsets.
    with damage_named(path), safe_open(path, framework="numpy") as checked:
        names = checked.keys()
    entries = json.loads(header)
    return {name: _describe(path, 8 + len(header), entries[name]) for name in names}


def _describe(path: Path, origin: int, entry: dict[str, Any]) -> StoredArray:
    shape = tuple(entry["shape"])

    def blocks(step: int) -> Iterator[NDArray[Any]]:
        with damage_named(path), path.open("rb") as file:
            file.seek(origin + entry["data_offsets"][0])
            yield from row_major_blocks(file, shape, DTYPES[entry["dtype"]], step)

    return StoredArray(shape, DTYPES.get(entry["dtype"]), blocks)
