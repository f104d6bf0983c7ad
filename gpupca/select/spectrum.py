"""Variances, from an array or a fitted model, and whether a cut among them is well defined."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpupca.backends import HOST, HostArray
from gpupca.data.inputs import is_array
from gpupca.data.precision import FLOAT64, PRECISIONS, Precision
from gpupca.estimators.base import described
from gpupca.estimators.pca import PCABase
from gpupca.estimators.whitening import Whitening
from gpupca.model.fitted import Model, are_tied, warn_of_tie


@dataclass(frozen=True)
class Spectrum:
    variances: HostArray  # (k,), float64, descending
    precision: Precision
    unlisted: float | None = 0.0  # This sums the variances that a model dropped, if that is known.

    @classmethod
    def of(cls, source: Any) -> "Spectrum":
        """Read variances in any order, or a fitted estimator from gpupca or scikit-learn."""
        if isinstance(source, PCABase):
            return cls.of_model(source.model_)
        if not hasattr(source, "fit"):
            return cls._of_values(source, 0.0)
        if isinstance(source, Whitening):
            return cls.of_model(source.model_.model)
        check_is_fitted(source)
        if hasattr(source, "explained_variance_ratio_"):
            listed = cls._of_values(source.explained_variance_, None)
            kept = float(np.sum(_on_host(source.explained_variance_ratio_), dtype=np.float64))
            is_whole = not 0 < kept < 1 - 4 * listed.precision.eps
            unlisted = 0.0 if is_whole else float(listed.variances.sum()) * (1 / kept - 1)
            return cls(listed.variances, listed.precision, unlisted)
        if hasattr(source, "eigenvalues_"):
            return cls._of_values(np.maximum(_on_host(source.eigenvalues_), 0), None)
        raise TypeError(f"Got {described(source)}, which has no variances. Pass a fitted PCA.")

    @classmethod
    def of_model(cls, model: Model) -> "Spectrum":
        """Read a model's variances, counting those that are only rounding noise as 0."""
        if model.size == 0:
            raise ValueError("The model has no components. Fit it with n_components=None.")
        variances = np.where(model.is_signal, model.variances, 0.0)
        unlisted = float(model.dropped_norm / np.sqrt(model.columns.divisor)) ** 2
        return cls(variances, model.columns.precision, unlisted if variances[-1] else 0.0)

    @classmethod
    def _of_values(cls, values: Any, unlisted: float | None) -> "Spectrum":
        given = _on_host(values)
        if given.dtype.kind not in "fiu" and given.dtype.name not in PRECISIONS:
            raise TypeError(
                f"Got {described(values)}, whose values have dtype {given.dtype}. "
                "Pass variances as real numbers, or a fitted PCA."
            )
        if given.ndim != 1 or given.size == 0:
            raise ValueError(
                f"Expected one variance a component, but got shape {given.shape}. "
                "For data, pass a fitted model: PCA().fit(X)."
            )
        precision, variances = PRECISIONS.get(given.dtype.name, FLOAT64), given.astype(np.float64)
        bad = ~np.isfinite(variances)
        if not bad.any():  # An eigensolver leaves its zeros a little to either side of 0.
            bad = variances < -min(len(given) * precision.eps, 1e-3) * variances.max()
        if bad.any():
            raise ValueError(
                f"Variance {bad.argmax()} (counting from 0) is {variances[bad.argmax()]}. "
                "Pass finite variances that are not negative."
            )
        return cls(np.sort(np.maximum(variances, 0))[::-1], precision, unlisted)

    @property
    def dropped(self) -> HostArray:
        """The variance that each k from 0 up leaves out, summed from the small end for accuracy."""
        return np.cumsum(np.append(self.variances, self.unlisted or 0.0)[::-1])[::-1]

    @property
    def shares(self) -> HostArray:
        return np.asarray(self.variances / (self.dropped[0] or 1.0))

    def is_tied_after(self, k: int) -> bool:
        """Return whether variances k and k + 1 are closer than the accuracy contract resolves."""
        if not 0 < k < len(self.variances):
            return False
        kept, dropped = np.sqrt(self.variances[k - 1 : k + 1])
        return are_tied(kept, dropped, self.precision)

    def cut(self, k: int) -> int:
        """Return k, and warn the user if it separates equal variances."""
        if self.is_tied_after(k):
            warn_of_tie(k, self.variances[k])
        return int(k)


def _on_host(values: Any) -> HostArray:
    return np.asarray(HOST.put(values) if is_array(values) else values)
