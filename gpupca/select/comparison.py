"""How alike the subspaces of two fitted models are."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import HostArray
from gpupca.estimators.base import described
from gpupca.estimators.pca import PCABase
from gpupca.model.fitted import Model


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
    fewer, more = sorted((own, other), key=len)
    inside = fewer @ more.T
    # Cosines alone cannot tell an angle under 1e-8 from 0, so the sines are found too.
    sines = np.linalg.svd(fewer - inside @ more, compute_uv=False)[::-1]
    angles = np.arctan2(sines, np.linalg.svd(inside, compute_uv=False))
    return Comparison(angles, min(float(overlap), 1.0))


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
