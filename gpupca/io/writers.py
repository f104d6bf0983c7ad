"""Write scores batch by batch, in the format that a file's suffix names."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from gpupca.io.safetensors_file import DTYPES
from gpupca.io.score_schema import MODEL_KEY, ScoreSchema
from gpupca.io.shard import Batch
from gpupca.io.suffixes import BARE_ARRAYS, TYPED_TABLES, WRITTEN

_SAFETENSORS_HEADER_BYTES = 504  # With the 8 bytes that give its length, the scores start at 512.


def check_format(path: Path, dtype: str | None, keep: Sequence[str]) -> None:
    """Refuse an output whose format cannot hold what is asked of it."""
    suffix = path.suffix.lower()
    if suffix not in WRITTEN:
        raise ValueError(
            f"Cannot write {path}: end its name in one of {', '.join(WRITTEN)}, "
            "or in / for a folder."
        )
    if keep and suffix in BARE_ARRAYS:
        raise ValueError(
            f"{path} has no place for the column {keep[0]!r}. Write Parquet or CSV, or --drop it."
        )
    if dtype == "bfloat16" and suffix != ".safetensors":
        raise ValueError(f"{path} cannot hold bfloat16. Write .safetensors, or use float16.")


def write_scores(path: Path, suffix: str, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
    """Write the batches to `path`, in the format of `suffix`.

    A `missing` row is written as a null. An array has none, and keeps the NaN that the row holds.
    """
    if clash := set(schema.keep) & {*schema.names, schema.list_column}:
        raise ValueError(f"Cannot keep {clash.pop()!r}: the scores have that name. Rename it.")
    match suffix.lower():
        case ".npy" | ".safetensors" as kind:
            _write_array(path, kind, schema, batches)
        case kind if kind in TYPED_TABLES:
            from gpupca.io.table_writer import write_table

            write_table(path, kind, schema, batches)
        case text:
            from gpupca.io.csv_writer import write_csv

            write_csv(path, "\t" if text == ".tsv" else ",", schema, batches)


def _write_array(path: Path, suffix: str, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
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
    code = next(code for code, known in DTYPES.items() if known == dtype.name)
    entry = {"dtype": code, "shape": shape, "data_offsets": [0, math.prod(shape) * dtype.itemsize]}
    contents = {"__metadata__": {MODEL_KEY: schema.fingerprint}, "scores": entry}
    header = json.dumps(contents).encode().ljust(_SAFETENSORS_HEADER_BYTES)
    file.write(len(header).to_bytes(8, "little") + header)
