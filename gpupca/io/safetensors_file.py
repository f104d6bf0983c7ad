"""Read .safetensors files, bfloat16 included, without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import safe_open

from gpupca.backends import HOST
from gpupca.io.arrays import StoredArray
from gpupca.io.model_file import is_model
from gpupca.io.raw import row_major_blocks
from gpupca.io.safetensors_header import checked_header
from gpupca.io.shard import damage_named

DTYPES = {
    "BF16": "bfloat16",
    "BOOL": "bool",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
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
    dtype: Any = HOST.dtype(DTYPES[entry["dtype"]]) if entry["dtype"] in DTYPES else None

    def blocks(step: int) -> Iterator[NDArray[Any]]:
        with damage_named(path), path.open("rb") as file:
            file.seek(origin + entry["data_offsets"][0])
            yield from row_major_blocks(file, shape, dtype, step)

    return StoredArray(shape, dtype, blocks)
