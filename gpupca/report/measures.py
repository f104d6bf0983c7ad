"""What is measured on a sample: recall at each k, and the k that cross-validation picks."""

from dataclasses import dataclass, field
from typing import Any

from gpupca.estimators.pca import PCA
from gpupca.estimators.sample import Sample
from gpupca.report.codes import CodeCurves
from gpupca.select.cross_validation import cross_validate
from gpupca.select.curve import Curve
from gpupca.select.neighbours import Reduction, Search, TooFewRows
from gpupca.select.recall import COMPARED

TARGET = 0.9  # The report gives the least k with this recall, which was chosen as a common goal.
_FOLDS = 5  # This is the default of `by_cross_validation`.
_LARGEST_VALIDATED = 2048  # This side was chosen to bound the time of six dense eigensolves.


@dataclass(frozen=True)
class Measures:
    sampled: int
    cross_validated: int | None = None
    curves: list[Curve] = field(default_factory=list)
    least: dict[str, int | None] = field(default_factory=dict)  # Each curve reaches TARGET here.
    queries: int = 0
    searched: int = 0
    no_recall: str = ""  # If there are no curves, this says why.
    codes: CodeCurves | None = None

    @classmethod
    def of(
        cls, rows: Any, cut: PCA, ks: list[int], neighbors: int | None, metric: str, seed: int
    ) -> "Measures":
        sample, columns = Sample.of(rows, None, seed), cut.model_.columns
        validated = None
        if len(sample) >= 2 * _FOLDS and min(len(sample), columns.width) <= _LARGEST_VALIDATED:
            validated = cross_validate(sample, _FOLDS, columns.center, columns.standardize)[1]
        if neighbors is None:
            return cls(len(sample), validated)
        try:
            search = Search(
                sample, neighbors, standardize=columns.standardize, center=columns.center
            )
        except TooFewRows as too_few:
            return cls(len(sample), validated, no_recall=str(too_few))
        curves, least = [], {}
        for center, whiten in dict.fromkeys([*COMPARED, (columns.center, bool(cut.whiten))]):
            reduction = Reduction(search, center, whiten)
            curves.append(reduction.curve([k for k in ks if k <= reduction.most]))
            least[reduction.name] = reduction.least_reaching(TARGET)
        # Codes keep the neighbours of the rows as given, which standardised curves do not measure.
        codes = None if columns.standardize else CodeCurves.of(sample, metric, neighbors, TARGET)
        sizes = len(search.queries), len(search.rows)
        return cls(len(sample), validated, curves, least, *sizes, codes=codes)

    def recalls(self, k: int) -> dict[str, float]:
        """Return each curve's recall at k, or nothing if the sample has fewer components."""
        return {
            curve.name: float(curve.values[curve.ks == k][0])
            for curve in self.curves
            if k in curve.ks
        }
