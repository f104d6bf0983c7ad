"""The description of a file of scores, and the mark that names its model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.io.safetensors_header import stored_metadata

MODEL_KEY = "gpupca.model"  # Parquet and safetensors metadata hold the fingerprint under this key.


@dataclass(frozen=True)
class ScoreSchema:
    """Everything about a file of scores that is known before its first row."""

    names: Sequence[str]
    dtype: np.dtype[Any]
    fingerprint: str
    keep: Sequence[str] = ()
    kept_text_dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)
    list_column: str | None = None  # In Parquet, one list column of this name holds the scores.
    inner_shape: tuple[int, ...] = ()  # An array of scores is (n, *inner_shape, k).


def stored_fingerprint(path: Path) -> str | None:
    """Return the fingerprint of the model that wrote these scores, if the file holds one."""
    if path.suffix.lower() == ".parquet":
        # A damaged file or a missing pyarrow is reported when the file is read as data.
        with suppress(Exception):
            import pyarrow as pa
            import pyarrow.parquet as pq

            with pa.OSFile(str(path)) as source:
                return str(pq.read_metadata(source).metadata[MODEL_KEY.encode()], "ascii")
    return stored_metadata(path).get(MODEL_KEY) if path.suffix.lower() == ".safetensors" else None
