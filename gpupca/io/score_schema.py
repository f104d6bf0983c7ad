"""The description of a file of scores, and the mark that names its model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.io.safetensors_header import stored_metadata
from gpupca.io.suffixes import TYPED_TABLES

MODEL_KEY = "gpupca.model"  # A file's metadata hold the fingerprint under this key.


@dataclass(frozen=True)
class ScoreSchema:
    """Everything about a file of scores that is known before its first row."""

    names: Sequence[str]
    dtype: np.dtype[Any]
    fingerprint: str
    keep: Sequence[str] = ()
    kept_types: dict[str, Any] = field(default_factory=dict)  # These are Arrow types.
    list_column: str | None = None  # In Parquet and Arrow, one list column holds the scores.
    inner_shape: tuple[int, ...] = ()  # An array of scores is (n, *inner_shape, k).
    may_have_gaps: bool = False  # If so, a row that lacks a value is written as a null.


def stored_fingerprint(path: Path) -> str | None:
    """Return the fingerprint of the model that wrote these scores, if the file holds one."""
    suffix = path.suffix.lower()
    if suffix in TYPED_TABLES:
        import pyarrow as pa
        import pyarrow.parquet as pq

        # A damaged file is reported when it is read as data.
        with suppress(Exception), pa.OSFile(str(path)) as source:
            is_parquet = suffix == ".parquet"
            found = pq.read_metadata(source) if is_parquet else pa.ipc.open_file(source).schema
            return str(found.metadata[MODEL_KEY.encode()], "ascii")
    return stored_metadata(path).get(MODEL_KEY) if suffix == ".safetensors" else None
