"""Everything that a report measures: outlying rows, cross-validation and recall."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupca.backends import HostArray
from gpupca.compress.choice import Chooser, CodeSpec, candidates
from gpupca.compress.compressor import Compressor
from gpupca.compress.quantizer import BITS, USUAL_DTYPES
from gpupca.data.inputs import as_matrix
from gpupca.data.options import Options
from gpupca.estimators.pca import PCA, pca_from
from gpupca.estimators.sample import Sample, Sampler
from gpupca.io.dataset import Dataset
from gpupca.io.shard import Batch
from gpupca.model import diagnostics
from gpupca.model.fitted import Model, count_to_keep
from gpupca.model.projection import project
from gpupca.select.cross_validation import FOLDS, cross_validate
from gpupca.select.recall import COMPARED, Reduction, geometric_counts
from gpupca.select.search import NoRecall, Search
from gpupca.select.spectrum import Curve

TARGET = 0.9  # The report gives the least k, and the fewest bytes, with this recall.
MOST_POINTS = 1_000_000  # in a picture
_MOST_CLASSES = 20  # the colours of `gpupca.plot`
_OUTLIERS = 8  # in each table
_FIRST_ROWS = 5  # drawn as images
_LISTED_IN_FULL = 16  # A table lists every k up to this many.
_LARGEST_VALIDATED = 2048  # Cross-validation takes six dense eigensolves of this side.
_NARROWEST_EMBEDDING = 16  # under any encoder's width, and over most tables'
_FEWEST_BYTES = 4
_NO_NUMBER = ("", "NA", "N/A", "#N/A", "NULL")  # as R, spreadsheets and databases write it


@dataclass
class Outliers:
    """The furthest rows, as (distance, file, index, kept cells), and the mean distance."""

    rows: list[tuple[float, str, str, dict[str, Any]]] = field(default_factory=list)
    mean: float = 0.0

    def add(self, batch: Batch, start: int, distances: HostArray) -> None:
        self.mean += (distances - self.mean).sum() / (start + len(distances))
        furthest = np.argsort(-distances, kind="stable")[:_OUTLIERS]
        kept = {name: column.tolist() for name, column in batch.take(furthest).kept.items()}
        for place, row in enumerate(furthest.tolist()):
            cells = {name: column[place] for name, column in kept.items()}
            stored, inner = int(batch.rows[row]), batch.shard.inner_shape
            index = [*map(int, np.unravel_index(stored, (stored + 1, *inner)))] if inner else stored
            self.rows.append((float(distances[row]), str(batch.shard.path), str(index), cells))
        self.rows = sorted(self.rows, key=lambda outlier: -outlier[0])[:_OUTLIERS]


@dataclass
class Study:
    """The measurements of a data set. `pca` has its whole spectrum, and `estimator` sets k."""

    dataset: Dataset
    pca: PCA
    estimator: PCA | Compressor  # what `reduce` would fit with the same options
    label: str | None = None
    neighbors: int | None = None  # Without this, no recall is measured.
    image_shape: tuple[int, ...] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.model, self.k = self.pca.model_, self.estimator.n_components_
        size = self.model.size
        listed = range(1, size + 1) if size <= _LISTED_IN_FULL else geometric_counts(size)
        self.ks = sorted({self.k, *listed})
        if isinstance(self.estimator, Compressor):
            self.whiten, is_plain = False, True
            self.metric, self.rescore = self.estimator.metric, self.estimator.rescore
        else:
            self.whiten, self.metric, self.rescore = bool(self.estimator.whiten), "cosine", None
            is_plain = not self.estimator.normalize and self.estimator.rotation_ is None
        # Plain scores do not depend on k, so three can be drawn even if fewer are kept.
        leading = pca_from(self.model.truncate(min(size, 3)), self.pca, whiten=self.whiten)
        self.plotted: Any = leading if is_plain else self.estimator
        self.by_t2, self.by_error = Outliers(), Outliers()  # Hotelling's T², and squared error
        self.cross_validated: int | None = None
        self.curves: list[Curve] = []
        self.least_k: dict[str, int | None] = {}  # the k at which each curve reaches TARGET
        self.code_curves: list[Curve] = []  # one for each dtype, whose `ks` are bytes a row
        self.cheapest: list[CodeSpec] = []  # of the usual dtypes, and of int2 and int4
        self.no_recall = ""  # why there are no curves
        self._scan()
        sample, columns = Sampler(self.dataset, seed=self.seed).sample(), self.model.columns
        if len(sample) >= 2 * FOLDS and min(len(sample), columns.width) <= _LARGEST_VALIDATED:
            settings = FOLDS, columns.center, columns.standardize
            self.cross_validated = cross_validate(sample.widened(), *settings)[1]
        if self.neighbors is not None:
            try:
                self._measure_recall(sample, self.neighbors)
                if not columns.standardize:  # Codes keep the neighbours of the rows as given.
                    self._measure_codes(self.neighbors)
            except NoRecall as refusal:
                self.no_recall = str(refusal)

    def _scan(self) -> None:
        """Find the outliers, and the `points`, `labels` and `first_rows` to draw."""
        kept = self.model.truncate(self.k)
        random, fraction = np.random.default_rng(self.seed), MOST_POINTS / self.model.columns.count
        labels: list[Any] = []
        points, first_rows, start = [], [], 0
        for batch in (batch for batch in self.dataset.batches() if len(batch.values)):
            rows = batch.values.astype(np.float64, copy=False)
            matrix = as_matrix(rows)
            self.by_t2.add(batch, start, diagnostics.hotelling_t2(matrix, kept))
            self.by_error.add(batch, start, diagnostics.reconstruction_error(matrix, kept))
            drawn = np.flatnonzero(random.random(len(rows)) < fraction)
            points.append(
                project(matrix, self.plotted.affine_map(), self.plotted.normalize)[drawn, :3]
            )
            labels += [] if self.label is None else batch.kept[self.label].take(drawn).tolist()
            first_rows.append(rows[: max(_FIRST_ROWS - start, 0)].copy())
            start += len(rows)
        self.points, self.first_rows = np.concatenate(points), np.concatenate(first_rows)
        self.labels = None if self.label is None else _parse_labels(labels)

    def _measure_recall(self, sample: Sample, neighbors: int) -> None:
        columns = self.model.columns
        search = Search(sample, neighbors, center=columns.center, standardize=columns.standardize)
        for center, whiten in dict.fromkeys([*COMPARED, (columns.center, self.whiten)]):
            reduction = Reduction(search, center, whiten)
            self.curves.append(reduction.curve([k for k in self.ks if k <= reduction.max_size]))
            k, recall = reduction.least_reaching(TARGET)
            self.least_k[reduction.name] = k if recall >= TARGET else None

    def _measure_codes(self, neighbors: int) -> None:
        sampler = Sampler(self.dataset, seed=self.seed, unit_length=self.metric == "cosine")
        search = Search(sampler.sample(), neighbors, self.metric)
        model = search.fit(self.metric == "euclidean")
        chooser = Chooser(search, model, self.rescore)
        most, specs_of = min(model.size, search.max_size), {}
        for dtype, bits in BITS.items():
            sizes = [8 * _FEWEST_BYTES // bits << power for power in range(most.bit_length())]
            specs_of[dtype] = [CodeSpec(dtype, size) for size in [*sizes, most] if size <= most]
        every = [spec for specs in specs_of.values() for spec in specs]
        # One pass over the rows measures them all.
        chooser.recalls.of_all([each for spec in every for each in chooser.variants(spec)])
        for dtype, specs in specs_of.items():
            best = [chooser.best([[spec]]) for spec in dict.fromkeys(specs)]
            values = np.array(chooser.recalls.of_all(best))
            size = np.array([spec.bytes for spec in best])
            self.code_curves.append(Curve(size, values, f"recall@{neighbors}", dtype))
        for dtypes in USUAL_DTYPES, [dtype for dtype in BITS if dtype not in USUAL_DTYPES]:
            with suppress(ValueError):  # No codes reach the target.
                self.cheapest.append(chooser.cheapest(candidates(dtypes, None, None, most), TARGET))

    def recalls(self, k: int) -> dict[str, float]:
        """Return each curve's recall at k, or nothing if the rows are too few for that k."""
        return {c.name: float(c.values[c.ks == k][0]) for c in self.curves if k in c.ks}

    def explained(self, k: int) -> float:
        """Return the fraction of the variance in the first k components."""
        return min(float(self.model.ratios[:k].sum()), 1.0)


def _parse_labels(labels: list[Any]) -> Any:
    """Return labels as text, or as floats if they are too many distinct numbers to be classes."""
    texts = ["" if label is None or label != label else str(label).strip() for label in labels]
    if len(set(texts)) > _MOST_CLASSES:
        with suppress(ValueError):
            return np.array([np.nan if t.upper() in _NO_NUMBER else float(t) for t in texts])
    return np.array(texts, dtype=object)


def holds_embeddings(dataset: Dataset) -> bool:
    """Tell whether there are many columns, whose names, if any, differ only by their numbers."""
    stems = {re.sub(r"\d+", "", name) for name in dataset.feature_names or ()}
    return dataset.width >= _NARROWEST_EMBEDDING and len(stems) <= 1


def count_for(model: Model, asked: int | float | str) -> int:
    """Return the k that `PCA(asked)` keeps, or the model's size if its components fall short."""
    options = Options(asked, ddof=model.columns.ddof)
    options.check_size(model.columns.weight, model.columns.count, model.columns.width)
    if asked == "mle":
        return diagnostics.most_likely_count(model)
    return max(1, min(count_to_keep(model.singular_values, model.columns, options), model.size))
