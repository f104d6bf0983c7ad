"""What needs no rows: rules for k from the variances, and the comparison of two models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import subspace_angles
from sklearn.utils.validation import check_is_fitted

from gpupca.backends import HOST, HostArray
from gpupca.data.inputs import is_array
from gpupca.data.precision import FLOAT64, PRECISIONS, Precision
from gpupca.data.validation import as_real
from gpupca.estimators.base import described
from gpupca.estimators.pca import PCABase
from gpupca.estimators.whitening import Whitening
from gpupca.model.fitted import Model, are_tied, warn_of_tie

_FIT_MORE = "Fit more components, or all of them with n_components=None."


@dataclass(frozen=True, eq=False)
class Curve:
    """`values[i]` is the `measure` of the reduction called `name`, with `ks[i]` components."""

    ks: HostArray
    values: HostArray
    measure: str
    name: str


@dataclass(frozen=True)
class Spectrum:
    variances: HostArray  # (k,), float64, descending
    precision: Precision
    unlisted: float | None = 0.0  # the sum of the variances that a model dropped, if known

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
    def ratios(self) -> HostArray:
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
    return np.asarray(HOST.asarray(values) if is_array(values) else values)


def by_error(variances: Any, budget: float) -> int:
    """Return the least k whose dropped variances sum to at most `budget`. It may be 0.

    That sum is the squared reconstruction error per row. What a model did not keep counts too.

    >>> by_error([8.2, 3.1, 1.4, 0.9, 0.4], 1.5)
    3
    """
    spectrum, budget = Spectrum.of(variances), as_real(budget, "budget")
    if not budget >= 0:
        raise ValueError(f"budget={budget} is not a variance. Pass 0 or more.")
    if spectrum.unlisted is None:
        raise ValueError(
            f"The model is {described(variances)}, which does not know how much it dropped. "
            "Fit all its components, and pass its eigenvalues_."
        )
    rounding = 4 * np.finfo(spectrum.precision.result).eps.item()  # Let 0.1 + 0.2 be within 0.3.
    within = spectrum.dropped <= budget * (1 + rounding)
    if not within.any():
        raise ValueError(
            f"The model's {len(spectrum.variances)} components leave out a variance of "
            f"{spectrum.unlisted:.4g}, which is over budget={budget:g}. {_FIT_MORE}"
        )
    return spectrum.cut(int(within.argmax()))


def by_gap(variances: Any, *, relative: bool = False) -> int:
    """Return the k after which the variance falls most, by difference or, if `relative`, by ratio.

    Only the gaps between a model's own components are seen.

    >>> by_gap([100, 40, 20, 0.1, 0.09]), by_gap([100, 40, 20, 0.1, 0.09], relative=True)
    (1, 3)
    """
    spectrum = _with_at_least(2, variances, "A gap")
    before, after = spectrum.variances[:-1], spectrum.variances[1:]
    gaps = before - after
    if relative:
        gaps = gaps / np.where(before > 0, before, 1.0)
    return spectrum.cut(int(gaps.argmax()) + 1 if len(gaps) else 1)


def by_elbow(variances: Any) -> int:
    """Return the number of components before the scree plot's elbow.

    The elbow is the variance that lies furthest under the line from the first to the last.

    >>> by_elbow([9, 7, 4, 0.3, 0.2, 0.2, 0.1])
    3
    """
    spectrum = _with_at_least(3, variances, "An elbow")
    values = spectrum.variances
    depths = (np.linspace(values[0], values[-1], len(values)) - values)[1:]
    return spectrum.cut(int(depths.argmax()) + 1 if len(depths) else 1)


def effective_rank(variances: Any) -> float:
    """Return how many equal variances would be as spread out as these: `exp(-sum(q * log(q)))`.

    q is each variance's share of their sum. The result is between 1 and the rank, or 0 for no
    variance at all. It needs every variance, so a model must have all its components.

    >>> round(effective_rank([5, 5, 5, 0]), 2), round(effective_rank([100, 1, 1, 1]), 2)
    (3.0, 1.18)
    """
    spectrum = Spectrum.of(variances)
    if spectrum.unlisted != 0:
        raise ValueError(
            f"The effective rank depends on every variance, and the model kept "
            f"{len(spectrum.variances)}. Fit all its components, with n_components=None."
        )
    ratios = spectrum.ratios[spectrum.ratios > 0]
    return float(np.exp(-ratios @ np.log(ratios))) if len(ratios) else 0.0


def _with_at_least(count: int, variances: Any, what: str) -> Spectrum:
    spectrum = Spectrum.of(variances)
    if len(spectrum.variances) < count and spectrum.unlisted != 0:
        raise ValueError(
            f"{what} takes {count} variances to see, and the model kept "
            f"{len(spectrum.variances)}. {_FIT_MORE}"
        )
    return spectrum


@dataclass(frozen=True, eq=False)
class Comparison:
    """The result of `compare`."""

    angles: HostArray
    """The principal angles between the subspaces, in radians and ascending."""
    overlap: float
    """The share of the first model's kept variance that lies in the second one's subspace."""


def compare(a: Any, b: Any) -> Comparison:
    """Return the `angles` between two models' subspaces, and the `overlap` of `a` with `b`.

    The models may keep different numbers of components, and there is an angle for each of the
    smaller number. Components that are only rounding noise are left out, and a rotation changes
    nothing. If `a` standardises, the angles are measured in its units.

    >>> import gpupca
    >>> level, sloped = gpupca.PCA(1).fit([[0, 0], [1, 0]]), gpupca.PCA(1).fit([[0, 0], [1, 1]])
    >>> found = compare(level, sloped)
    >>> np.degrees(found.angles).round(), round(found.overlap, 2)
    (array([45.]), 0.5)
    """
    first, second = _model_of(a, "a"), _model_of(b, "b")
    a.schema_.check(b.schema_, "a", "b")
    own = first.components[first.is_signal]
    other = second.components[second.is_signal] * (second.columns.scale / first.columns.scale)
    other = np.linalg.qr(other.T)[0].T
    variances = (first.singular_values[first.is_signal] / first.singular_values[0]) ** 2
    overlap = variances @ ((own @ other.T) ** 2).sum(axis=1) / variances.sum()
    return Comparison(subspace_angles(own.T, other.T)[::-1], min(float(overlap), 1.0))


def _model_of(estimator: Any, name: str) -> Model:
    pca = estimator.pca_ if hasattr(type(estimator), "pca_") else estimator
    if not isinstance(pca, PCABase):
        raise TypeError(
            f"{name} is {described(estimator)}, which has no principal subspace to compare. Pass a "
            "fitted gpupca PCA, IncrementalPCA or Compressor, or a LinearAutoencoder's to_pca()."
        )
    if not pca.model_.is_signal.any():
        raise ValueError(f"{name} has no component with any variance. Fit rows that differ.")
    return pca.model_
