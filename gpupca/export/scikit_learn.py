"""Export to scikit-learn, using only its own classes."""

from copy import copy
from typing import Any

import numpy as np
from sklearn.decomposition import PCA, FastICA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from gpupca.backends import HostArray
from gpupca.estimators.pca_base import PCABase
from gpupca.export.affine import Exported, narrowed
from gpupca.model.fitted import Model


def to_sklearn(model: Any) -> Any:
    """Return a fitted scikit-learn transformer that can be unpickled without gpupca.

    It is a `FrozenEstimator`, so cloning or fitting a pipeline around it keeps the map. Its
    `estimator` is a scikit-learn PCA, in a Pipeline if it standardises, whitens or normalises.
    A rotated model and any other linear map are held in a FastICA.
    """
    exported = Exported.of(model)
    if isinstance(model, PCABase) and model.model_.rotation is None:
        steps = _pca_steps(model.model_, bool(model.whiten), exported)
    else:
        # FastICA is the scikit-learn class that holds a mean and any pair of matrices.
        size, width = exported.affine.linear.shape
        # The inverse of a model that normalises is refused, but its pipeline never asks for it.
        plain = copy(model).set_params(normalize=False) if exported.normalize else model
        ica = _fitted(
            FastICA(size),
            width,
            mean_=narrowed(exported.affine.centre, exported.dtype),
            components_=narrowed(exported.affine.linear * exported.gain, exported.dtype),
            mixing_=narrowed(Exported.of(plain, inverse=True).affine.linear, exported.dtype),
        )
        steps = [("linear", ica)]
        if getattr(model, "bias", None) is not None:  # A layer with affine=True has one.
            shift = -np.asarray(exported.affine.bias, exported.dtype)
            steps.append(("bias", _fitted(StandardScaler(with_std=False), size, mean_=shift)))
    if hasattr(model, "feature_names_in_"):
        steps[0][1].feature_names_in_ = model.feature_names_in_
    if exported.normalize:
        steps.append(("normalize", _fitted(Normalizer(), model.n_components_)))
    return FrozenEstimator(steps[0][1] if len(steps) == 1 else Pipeline(steps))


def _pca_steps(model: Model, whiten: bool, exported: Exported) -> list[tuple[str, Any]]:
    """Whiten by a scaler, as scikit-learn's `whiten` clips small variances and amplifies noise."""
    columns = model.columns
    values = {
        "components_": model.components * (model.is_signal[:, None] if whiten else 1),
        "mean_": columns.centre / columns.scale,
        "singular_values_": model.singular_values,
        "explained_variance_": model.variances,
        "explained_variance_ratio_": model.shares,
    }
    pca = _fitted(
        PCA(model.size),
        columns.width,
        n_components_=model.size,
        n_samples_=columns.samples,
        noise_variance_=model.noise_deviation**2,
        **{name: narrowed(array, exported.dtype) for name, array in values.items()},
    )
    steps = [("standardize", _dividing_by(columns.scale))] if columns.standardize else []
    steps.append(("pca", pca))
    if whiten or exported.gain != 1:
        divisors = np.where(model.is_signal & whiten, model.deviations, 1.0)
        steps.append(("whiten" if whiten else "rescale", _dividing_by(divisors / exported.gain)))
    return steps


def _dividing_by(scale: HostArray) -> Any:
    return _fitted(StandardScaler(with_mean=False), len(scale), scale_=scale.copy())


def _fitted(estimator: Any, width: int, **attributes: Any) -> Any:
    vars(estimator).update(attributes, n_features_in_=width)
    return estimator
