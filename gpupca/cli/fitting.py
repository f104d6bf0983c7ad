"""Fit a PCA to files."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.backends import HOST
from gpupca.cli.inputs import counted, input_files, load_rows, progress_bar
from gpupca.estimators.pca import PCA
from gpupca.io.dataset import Dataset
from gpupca.io.shard import Batch

_HELD_BYTES = 2**27  # This was chosen as a size that any machine can spare.


def fit_pca(dataset: Dataset, parameters: dict[str, Any]) -> PCA:
    """Fit in memory where the rows are few, and as a stream otherwise."""
    _check_size(dataset, dataset.most_rows)
    model = PCA(**parameters)
    if _worth_holding(dataset):
        values, weights = load_rows(dataset)
        _check_size(dataset, len(values))
        rows = values.view(_NamedRows)
        rows.feature_names = dataset.feature_names
        return model.fit(rows, sample_weight=weights)
    with ExitStack() as bars:
        return model.fit(_Batches(dataset, bars))


def _check_size(dataset: Dataset, n_rows: int) -> None:
    if n_rows < 2:
        cause = " that were not left out" if n_rows < dataset.most_rows else ""
        raise ValueError(
            f"A fit needs at least 2 rows, and {input_files(dataset)[0]} gave {n_rows}{cause}."
        )


class _NamedRows(np.ndarray[Any, Any]):
    """An array with the names of its columns, which `PCA.fit` records."""

    feature_names: list[str] | None = None


class _Batches:
    """The rows as a stream, with a progress bar for each pass."""

    def __init__(self, dataset: Dataset, bars: ExitStack) -> None:
        self.feature_names = dataset.feature_names
        self.is_weighted = dataset.is_weighted
        self._dataset = dataset
        self._bars = bars  # The stack closes a bar before an error is printed over it.

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (batch.values for batch in self.batches())

    def batches(self) -> Iterator[Batch]:
        with self._bars.enter_context(progress_bar(self._dataset, "fitting")) as bar:
            yield from counted(self._dataset.batches(), bar)


def _worth_holding(dataset: Dataset) -> bool:
    if len(dataset.dtypes) > 1:
        return False  # One array would hide which rows carry the rounding of a narrow dtype.
    size = dataset.most_rows * dataset.width * dataset.dtype.itemsize
    # Wide data is smaller than the p x p matrix that a stream would gather.
    wide = dataset.most_rows < dataset.width and size < HOST.free_memory() / 4
    return size <= _HELD_BYTES or wide
