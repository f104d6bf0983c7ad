"""The formats of scores, and the writing of those that are one array."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from gpupca.io.array_files import SAFETENSORS_DTYPES
from gpupca.io.dataset import Dataset
from gpupca.io.model_file import FINGERPRINT_KEY
from gpupca.io.shard import Batch

ARRAYS = (".npy", ".safetensors")
TYPED_TABLES = (".parquet", ".arrow", ".feather")
WRITTEN = (*ARRAYS, *TYPED_TABLES, ".csv", ".tsv")
_SAFETENSORS_HEADER_BYTES = 504  # With the 8 bytes that give its length, the scores start at 512.


@dataclass(frozen=True)
class ScoreSchema:
    """What is known about a file of scores before its first row."""

    names: Sequence[str]
    dtype: np.dtype[Any]
    fingerprint: str
    rows: Dataset  # all the inputs, whose kept columns every output shares
    list_column: str | None = None  # In Parquet and Arrow, one list column holds the scores.
    inner_shape: tuple[int, ...] = ()  # An array of scores is (n, *inner_shape, k).


def write_array(path: Path, suffix: str, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
    """Write an .npy or .safetensors file, in which a `missing` row keeps the NaN that it holds."""
    # The header has one length for any number of rows, so it is written again once they are known.
    with path.open("wb") as file:
        _write_header(file, suffix, schema, 0)
        n_rows = 0
        for batch in batches:
            if batch.missing is not None and schema.dtype.kind in "iu":
                raise ValueError(
                    f"A {suffix} file of {schema.dtype} codes cannot mark a row that lacks a "
                    "value, since any code would pass for a real one. Write Parquet or CSV."
                )
            file.write(np.ascontiguousarray(batch.values).view(np.uint8).data)
            n_rows += len(batch.values)
        file.seek(0)
        _write_header(file, suffix, schema, n_rows)


def _write_header(file: IO[bytes], suffix: str, schema: ScoreSchema, n_rows: int) -> None:
    dtype, inner = schema.dtype, schema.inner_shape
    shape = (n_rows // (math.prod(inner) or 1), *inner, len(schema.names))
    if suffix == ".npy":
        fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, fields)
        return
    # The safetensors library writes only tensors that are whole in memory.
    code = next(code for code, known in SAFETENSORS_DTYPES.items() if known == dtype.name)
    entry = {"dtype": code, "shape": shape, "data_offsets": [0, math.prod(shape) * dtype.itemsize]}
    contents = {"__metadata__": {FINGERPRINT_KEY: schema.fingerprint}, "scores": entry}
    header = json.dumps(contents).encode().ljust(_SAFETENSORS_HEADER_BYTES)
    file.write(len(header).to_bytes(8, "little") + header)
