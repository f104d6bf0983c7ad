"""Everything that a report knows about the data."""

from dataclasses import dataclass

from gpupca.compress.compressor import Compressor
from gpupca.data.options import Options
from gpupca.estimators.pca import PCA, pca_from
from gpupca.io.dataset import Dataset
from gpupca.model.diagnostics import most_likely_count
from gpupca.model.fitted import Model, count_to_keep
from gpupca.report.measures import Measures
from gpupca.report.survey import Survey
from gpupca.select.curve import usual_counts

_LISTED_IN_FULL = 16  # A table lists every k up to this many. It was chosen to fit on a screen.


@dataclass(frozen=True)
class Request:
    made: PCA | Compressor  # This is the model that the options describe, which sets the cut.
    label: str | None = None
    neighbors: int | None = None  # Without this, no recall is measured.
    image_shape: tuple[int, ...] | None = None
    seed: int = 0


@dataclass(frozen=True)
class Study:
    dataset: Dataset
    pca: PCA
    shown: PCA  # The pictures draw this one's scores and loadings.
    request: Request
    k: int
    ks: list[int]  # The table has a row for each of these.
    survey: Survey
    measures: Measures

    @classmethod
    def of(cls, dataset: Dataset, pca: PCA, request: Request) -> "Study":
        """Study `dataset`, on which `pca` was fitted."""
        model, seed, made = pca.model_, request.seed, request.made
        codes = made if isinstance(made, Compressor) else None
        cut, k = made.pca_ if isinstance(made, Compressor) else made, made.n_components_
        # Plain scores do not depend on the cut, so three can be drawn even if fewer are kept.
        is_plain = not (cut.normalize or cut.rotation_ is not None)
        shown = pca_from(model.truncate(min(3, model.size)), pca, whiten=cut.whiten)
        shown = shown if codes or is_plain else cut
        every = range(1, model.size + 1)
        ks = sorted({k, *(every if len(every) <= _LISTED_IN_FULL else usual_counts(model.size))})
        survey = Survey.of(dataset.batches(), model, k, shown, request.label, seed)
        metric = codes.metric if codes else "cosine"
        measures = Measures.of(dataset, cut, ks, request.neighbors, metric, seed)
        return cls(dataset, pca, shown, request, k, ks, survey, measures)

    @property
    def model(self) -> Model:
        return self.pca.model_

    def share(self, k: int) -> float:
        """Return the share of the variance in the first k components."""
        return min(float(self.model.shares[:k].sum()), 1.0)

    def column_name(self, index: int) -> str:
        names = self.dataset.feature_names
        return f"column {index}" if names is None else f"“{names[index]}”"


def count_for(model: Model, asked: int | float | str) -> int:
    """Return the k that `PCA(asked)` keeps, or the model's size if its components fall short."""
    options = Options(asked, ddof=model.columns.ddof)
    options.check_size(model.columns.weight, model.columns.count, model.columns.width)
    if asked == "mle":
        return most_likely_count(model.singular_values * model.is_signal, model.columns.samples)
    return max(1, min(count_to_keep(model.singular_values, model.columns, options), model.size))
