"""Whether a file holds embeddings or a table of measurements, which suit different pictures."""

import re

from gpupca.io.dataset import Dataset

_NARROWEST_EMBEDDING = 16  # This was chosen as under any encoder's width, and over most tables'.


def holds_embeddings(dataset: Dataset) -> bool:
    """Tell whether there are many columns, whose names, if any, differ only by their numbers."""
    stems = {re.sub(r"\d+", "", name) for name in dataset.feature_names or ()}
    return dataset.width >= _NARROWEST_EMBEDDING and len(stems) <= 1


def has_named_columns(dataset: Dataset) -> bool:
    return dataset.feature_names is not None and not holds_embeddings(dataset)
