"""Bringing just what is drawn to the host."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray, Products
from gpupca.data.batches import is_stream
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix
from gpupca.estimators.naming import described
from gpupca.estimators.pca_base import PCABase
from gpupca.model.fitted import Model


def model_of(estimator: Any) -> Model:
    if not isinstance(estimator, PCABase):
        raise TypeError(
            f"Expected a fitted gpupca.PCA or IncrementalPCA, but got {described(estimator)}. "
            "Pass gpupca.PCA().fit(X)."
        )
    return estimator._model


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
    """Components are indexed from 0, and named from PC1 as is usual in a figure."""
    if not isinstance(estimator, PCABase):
        return f"PC{index + 1}"
    share = estimator._model.shares[index]
    return f"PC{index + 1} ({share:.1%})" if share >= 0.001 else f"PC{index + 1} (<0.1%)"


def feature_names(estimator: Any, names: Sequence[Any] | None) -> list[str]:
    width = estimator.n_features_in_
    given = getattr(estimator, "feature_names_in_", None) if names is None else names
    if given is None:
        return [f"column {index}" for index in range(width)]
    if isinstance(given, str) or len(given) != width:
        raise ValueError(f"names must hold one name for each of the {width} columns.")
    return [str(name) for name in given]


def host_columns(matrix: Matrix, columns: Sequence[int]) -> HostArray:
    """These columns of every row, as float64."""
    if matrix.rows == 0:
        return np.empty((0, len(columns)))
    with matrix.scope():
        blocks = [
            matrix.block(slice(0, matrix.rows), Products.DOUBLE, columns=slice(index, index + 1))
            for index in columns
        ]
        values = np.hstack([HOST.put(block) for block in blocks])
        if not np.isfinite(values).all():
            matrix.refuse_non_finite()
    return values


def score_columns(source: Any, X: Any, components: Any) -> tuple[HostArray, list[int]]:
    """The chosen columns of `source`, or of its scores for X if it is a model, and the indices."""
    if hasattr(source, "fit") == (X is None):
        raise TypeError(
            f"Got {described(source)} {'alone' if X is None else 'and a second argument'}. Pass a "
            "fitted model and the rows to draw, or their scores alone. Labels go by name: labels=y."
        )
    if isinstance(source, PCABase) and not source.normalize:
        source = source.truncate(max(component_indices(components, source.n_components_)) + 1)
    scores = source if X is None else source.transform(X)
    parts = []
    for batch in scores if is_stream(scores) else [scores]:
        matrix = as_matrix(batch, name="scores")
        parts.append(host_columns(matrix, component_indices(components, matrix.width)))
    if not any(map(len, parts)):
        raise ValueError("There are no rows to draw. Pass at least one.")
    return np.concatenate(parts), component_indices(components, matrix.width)
