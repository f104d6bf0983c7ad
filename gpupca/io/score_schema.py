"""What an output of scores holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MODEL_KEY = "gpupca.model"  # Where Parquet and safetensors metadata hold the model's fingerprint


@dataclass(frozen=True)
class ScoreSchema:
    """What an output holds, known before its first row."""

    names: Sequence[str]
    dtype: np.dtype[Any]
    model: str  # The fingerprint of the model
    keep: Sequence[str] = ()
    kept_dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)  # For those read as text
    list_column: str | None = None  # In Parquet, one list column of this name holds the scores
    inner_shape: tuple[int, ...] = ()  # In an array, the axes between the first and the last
