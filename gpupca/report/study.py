"""Everything that a report knows about the data."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpupca.data.options import Options
from gpupca.estimators.pca import PCA
from gpupca.io.dataset import Dataset
from gpupca.io.shard import Batch
from gpupca.model.counts import count_to_keep
from gpupca.model.fitted import Model
from gpupca.report.measures import Measures
from gpupca.report.survey import Survey
from gpupca.select.curve import usual_counts

_LISTED_IN_FULL = 16  # A table lists every k up to this many. It was chosen to fit on a screen.


@dataclass(frozen=True)
class Request:
    k: int | float = 0.95  # This is a count, or a share of the variance.
    label: str | None = None
    neighbors: int = 10
    image_shape: tuple[int, ...] | None = None
    seed: int = 0


@dataclass(frozen=True)
class Study:
    dataset: Dataset
    pca: PCA
    request: Request
    k: int
    ks: list[int]  # The table has a row for each of these.
    survey: Survey
    measures: Measures

    @classmethod
    def of(cls, dataset: Dataset, batches: Iterable[Batch], pca: PCA, request: Request) -> "Study":
        """Study `dataset`, on which `pca` was fitted. `batches` is one reading of it."""
        model, seed = pca._model, request.seed
        if pca.rank_ == 0:
            raise ValueError(
                "Every row is the same, so there is nothing to report. Check the input."
            )
        k = request.k if isinstance(request.k, int) else count_for_share(model, request.k)
        every = range(1, model.size + 1)
        ks = sorted({k, *(every if len(every) <= _LISTED_IN_FULL else usual_counts(model.size))})
        survey = Survey.of(batches, model, k, request.label, seed)
        measures = Measures.of(dataset, model, ks, request.neighbors, seed)
        return cls(dataset, pca, request, k, ks, survey, measures)

    @property
    def model(self) -> Model:
        return self.pca._model

    def share(self, k: int) -> float:
        """Return the share of the variance in the first k components."""
        return min(float(self.model.shares[:k].sum()), 1.0)

    def column_name(self, index: int) -> str:
        names = self.dataset.feature_names
        return f"column {index}" if names is None else f"“{names[index]}”"

    def place(self, row: int) -> tuple[str, str]:
        """Return the file that a row came from, and its index there."""
        shard, row = self.dataset.locate(row)
        index = np.unravel_index(row, (row + 1, *shard.inner_shape))
        return str(shard.path), str([*map(int, index)] if shard.inner_shape else row)


def count_for_share(model: Model, share: float) -> int:
    """Return the k that `PCA(share)` keeps, or the model's size if its components fall short."""
    return min(count_to_keep(model.singular_values, model.columns, Options(share)), model.size)
