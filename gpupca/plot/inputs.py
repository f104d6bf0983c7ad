"""Checks of what a picture is given, and the transfer to the host of only what it draws."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray, Products
from gpupca.compress.compressor import Compressor
from gpupca.data.inputs import as_matrix, kind_of
from gpupca.data.matrix import Matrix
from gpupca.estimators.base import described
from gpupca.estimators.pca import PCABase
from gpupca.model.fitted import Model


def model_of(estimator: Any) -> Model:
    if not isinstance(estimator, PCABase):
        raise TypeError(
            f"Expected a fitted gpupca.PCA or IncrementalPCA, but got {described(estimator)}. "
            "Pass gpupca.PCA().fit(X)."
        )
    return estimator.model_


def component_indices(components: Any, size: int) -> list[int]:
    chosen = list(components) if np.iterable(components) else [components]
    if not chosen or any(isinstance(c, bool) or not isinstance(c, Integral) for c in chosen):
        raise TypeError(f"components={components!r} are not indices. Pass, say, (0, 1).")
    if not all(0 <= index < size for index in chosen):
        raise ValueError(
            f"components={components!r} is out of range: there are {size}, numbered from 0. "
            "Choose among those, or fit more."
        )
    return [int(index) for index in chosen]


def component_name(index: int, estimator: Any = None) -> str:
    """Return a label such as "PC1 (42.0%)" for the component whose index counts from 0.

    A rotated component is "RC1".
    """
    if not isinstance(estimator, PCABase):
        return f"PC{index + 1}"
    model = estimator.model_
    name, share = "PC" if model.rotation is None else "RC", model.of_each_score(model.shares)[index]
    return f"{name}{index + 1} ({share:.1%})" if share >= 0.001 else f"{name}{index + 1} (<0.1%)"


def host_block(matrix: Matrix, count: int, spans: Sequence[slice]) -> HostArray:
    """Return these spans of columns of the first `count` rows, side by side in float64."""
    if matrix.rows == 0:
        return np.empty((0, len(spans)))
    with matrix.scope():
        rows = slice(0, min(count, matrix.rows))
        values = np.hstack(
            [HOST.put(matrix.block(rows, Products.DOUBLE, columns=span)) for span in spans]
        )
        if not np.isfinite(values).all():
            matrix.refuse_non_finite()
    return values


def score_columns(source: Any, X: Any, components: Any) -> tuple[HostArray, list[int]]:
    """Return the chosen scores and their indices. `source` holds scores, or is a model of X."""
    if hasattr(source, "fit") == (X is None):
        raise TypeError(
            f"Got {described(source)} {'alone' if X is None else 'and a second argument'}. Pass a "
            "fitted model and the rows to draw, or their scores alone. Labels go by name: labels=y."
        )
    if isinstance(source, Compressor):
        raise TypeError("A Compressor gives codes, which are not scores to draw. Pass its pca_.")
    if isinstance(source, PCABase) and not source.normalize and source.model_.rotation is None:
        source = source.truncate(max(component_indices(components, source.n_components_)) + 1)
    scores = source if X is None else source.transform(X)
    parts = []
    for batch in scores if kind_of(scores) == "batches" else [scores]:
        matrix = as_matrix(batch, name="scores")
        indices = component_indices(components, matrix.width)
        parts.append(host_block(matrix, matrix.rows, [slice(i, i + 1) for i in indices]))
    if not any(map(len, parts)):
        raise ValueError("There are no rows to draw. Pass at least one.")
    return np.concatenate(parts), indices
