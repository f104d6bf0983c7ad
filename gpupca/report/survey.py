"""One pass over the rows, which finds the scores to draw and the rows that lie furthest out."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import HostArray
from gpupca.data.inputs import as_matrix
from gpupca.estimators.pca import PCA
from gpupca.io.shard import Batch
from gpupca.model import diagnostics
from gpupca.model.fitted import Model
from gpupca.model.projection import project

MOST_POINTS = 1_000_000  # This was chosen to bound the memory and time of the pictures.
MOST_CLASSES = 20  # The palette of `gpupca.plot` has this many colours.
OUTLIERS = 8  # This was chosen to keep each table of outliers short.
FIRST_ROWS = 5  # `plot.reconstructions` draws this many by default.
_NO_NUMBER = ("", "NA", "N/A", "#N/A", "NULL")  # R, spreadsheets and databases write these.


@dataclass(frozen=True)
class Outlier:
    file: str
    index: str  # in that file
    distance: float
    kept: dict[str, Any]


class Ranking:
    """The rows furthest out by one distance, and the mean of that distance."""

    def __init__(self) -> None:
        self.rows: list[Outlier] = []
        self.mean = 0.0

    def add(self, batch: Batch, start: int, distances: HostArray) -> None:
        end = start + len(distances)
        self.mean += (distances - self.mean).sum() / end
        furthest = np.argsort(-distances, kind="stable")[:OUTLIERS]
        kept = {name: column.tolist() for name, column in batch.take(furthest).kept.items()}
        for place, row in enumerate(furthest.tolist()):
            cells = {name: column[place] for name, column in kept.items()}
            stored, inner = int(batch.rows[row]), batch.shard.inner_shape
            index = [*map(int, np.unravel_index(stored, (stored + 1, *inner)))] if inner else stored
            self.rows.append(
                Outlier(str(batch.shard.path), str(index), float(distances[row]), cells)
            )
        self.rows = sorted(self.rows, key=lambda outlier: -outlier.distance)[:OUTLIERS]


@dataclass(frozen=True)
class Survey:
    points: HostArray  # (drawn rows, at most 3), the leading scores
    labels: Any  # (drawn rows,), or None
    inside: Ranking  # This ranks by Hotelling's T².
    outside: Ranking  # This ranks by reconstruction error.
    first_rows: HostArray

    @classmethod
    def of(
        cls,
        batches: Iterable[Batch],
        model: Model,
        k: int,
        shown: PCA,
        label: str | None,
        seed: int,
    ) -> "Survey":
        """Survey the rows that `model` was fitted on, with distances to its first k components."""
        columns, kept_model = model.columns, model.truncate(k)
        random, chance = np.random.default_rng(seed), MOST_POINTS / columns.count
        inside, outside, start = Ranking(), Ranking(), 0
        points, labels, first_rows = [], [], []
        for batch in batches:
            if len(batch.values) == 0:
                continue
            matrix = as_matrix(batch.values.astype(np.float64, copy=False))
            inside.add(batch, start, diagnostics.hotelling_t2(matrix, kept_model))
            outside.add(batch, start, diagnostics.reconstruction_error(matrix, kept_model))
            drawn = np.flatnonzero(random.random(matrix.rows) < chance)
            points.append(project(matrix, shown.affine_map(), shown.normalize)[drawn, :3])
            if label is not None:
                labels += batch.kept[label].take(drawn).tolist()
            if start < FIRST_ROWS:
                first_rows.append(batch.values[: FIRST_ROWS - start].astype(np.float64))
            start += matrix.rows
        typed = None if label is None else _typed(labels)
        return cls(np.concatenate(points), typed, inside, outside, np.concatenate(first_rows))


def _typed(labels: list[Any]) -> Any:
    """Return labels as text, or as floats if they are too many distinct numbers to be classes."""
    texts = ["" if label is None or label != label else str(label).strip() for label in labels]
    if len(set(texts)) > MOST_CLASSES:
        with suppress(ValueError):
            return np.array(
                [np.nan if text.upper() in _NO_NUMBER else float(text) for text in texts]
            )
    return np.array(texts, dtype=object)
