"""The columns that an estimator was fitted on, and the check of later input against them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from gpupca.data.matrix import Matrix


@dataclass(frozen=True)
class Schema:
    width: int
    names: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None  # scikit-learn skips column labels that are not text.

    @classmethod
    def of(cls, X: Any, matrix: Matrix) -> "Schema":
        """Return the schema of a matrix made from X, a table or batches with `feature_names`."""
        if matrix.labels is None:
            names = getattr(X, "feature_names", None)
            return cls(matrix.width, None if names is None else tuple(names))
        texts = {label for label in matrix.labels if type(label) is str}
        if len(texts) == matrix.width:  # These are the usual names, which need no check.
            return cls(matrix.width, tuple(matrix.labels))
        scratch = BaseEstimator()  # scikit-learn refuses labels of mixed types.
        validate_data(scratch, X, skip_check_array=True, ensure_2d=False)
        if hasattr(scratch, "feature_names_in_"):
            return cls(matrix.width, tuple(scratch.feature_names_in_))
        return cls(matrix.width, labels=tuple(map(str, matrix.labels)))

    def check(self, other: "Schema", owner: str, name: str = "X") -> None:
        if self.names and other.names and self.names != other.names:
            raise ValueError(_name_differences(self.names, other.names))
        if other.width != self.width:
            raise ValueError(
                f"{name} has {other.width} features, but {owner} is expecting {self.width} "
                "features as input. Pass the columns that it was fitted on, along the last axis."
            )
        places = {label: index for index, label in enumerate(self.labels or ())}
        for index, label in enumerate(other.labels or ()):
            if self.labels and self.labels[index] != label and label in places:
                raise ValueError(
                    f"Column {label} of {name} is at position {index}, but was at {places[label]} "
                    "in fit. Columns must be in the same order as they were in fit."
                )

    def name_array(self) -> Any:
        return np.asarray(self.names, dtype=object)


def _name_differences(fitted: tuple[str, ...], given: tuple[str, ...]) -> str:
    """Describe how the names differ, in the words that scikit-learn's checks look for."""
    differences = {
        "Feature names unseen at fit time:": sorted(set(given) - set(fitted)),
        "Feature names seen at fit time, yet now missing:": sorted(set(fitted) - set(given)),
    }
    lines = ["The feature names should match those that were passed during fit."]
    for heading, names in differences.items():
        if names:
            lines += [heading, *(f"- {name}" for name in names[:5]), *["- ..."] * (len(names) > 5)]
    if len(lines) == 1:
        lines.append("Feature names must be in the same order as they were in fit.")
    return "\n".join([*lines, "Select them with X[estimator.feature_names_in_]."])
