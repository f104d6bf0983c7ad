"""Rules for choosing k, the number of components to keep. Each `by_` function returns an int."""

from gpupca.model.fitted import TiedVariancesWarning
from gpupca.select.cross_validation import by_cross_validation, cross_validation_curve
from gpupca.select.curve import Curve
from gpupca.select.recall import by_recall, recall_curve
from gpupca.select.rules import by_elbow, by_error, by_gap, effective_rank

__all__ = [
    "Curve",
    "TiedVariancesWarning",
    "by_cross_validation",
    "by_elbow",
    "by_error",
    "by_gap",
    "by_recall",
    "cross_validation_curve",
    "effective_rank",
    "recall_curve",
]
