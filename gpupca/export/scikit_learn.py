"""Export to scikit-learn, using only its own classes and NumPy's functions."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.decomposition import PCA, FastICA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler, normalize

from gpupca.estimators.pca import PCABase
from gpupca.export.affine import Exported, narrowed
from gpupca.model.fitted import Model

Steps = list[tuple[str, Any]]


def to_sklearn(model: Any) -> Any:
    """Return a fitted scikit-learn transformer that can be unpickled without gpupca.

    It is a `FrozenEstimator`, so cloning or fitting a pipeline around it keeps the map. Its
    `estimator` is a scikit-learn PCA, in a Pipeline if it standardises, whitens, rotates or
    normalises. Any other linear map is held in a FastICA, which takes only dense rows.
    """
    exported = Exported.of(model)
    if isinstance(model, PCABase):
        steps = _pca_steps(model.model_, bool(model.whiten), exported)
    else:
        steps = _linear_steps(model, exported)
    if hasattr(model, "feature_names_in_"):
        steps[0][1].feature_names_in_ = model.feature_names_in_
    if exported.normalize:
        steps.append(("normalize", _function_after(steps, normalize)))
    return FrozenEstimator(steps[0][1] if len(steps) == 1 else Pipeline(steps))


def _pca_steps(model: Model, whiten: bool, exported: Exported) -> Steps:
    columns, dtype = model.columns, exported.dtype
    values = {
        "components_": model.components * (model.is_signal[:, None] if whiten else 1),
        "mean_": columns.centre / columns.scale,
        "singular_values_": model.singular_values,
        "explained_variance_": model.variances,
        "explained_variance_ratio_": model.ratios,
    }
    pca = _fitted(
        PCA(model.size),
        columns.width,
        n_components_=model.size,
        n_samples_=columns.samples,
        noise_variance_=model.noise_deviation**2,
        **{name: narrowed(array, dtype) for name, array in values.items()},
    )
    scaler = _fitted(StandardScaler(with_mean=False), columns.width, scale_=columns.scale.copy())
    steps = [("standardize", scaler), ("pca", pca)] if columns.standardize else [("pca", pca)]
    if whiten or exported.gain != 1:
        # scikit-learn's own `whiten` clips small variances, and amplifies rounding noise.
        divisors = np.where(model.is_signal & whiten, model.deviations, 1.0) / exported.gain
        pair = (partial(np.multiply, narrowed(each, dtype)) for each in (1 / divisors, divisors))
        steps.append(("whiten" if whiten else "rescale", _function_after(steps, *pair)))
    if model.rotation is not None:
        rotation = narrowed(model.rotation, dtype)
        pair = (partial(np.tensordot, b=each, axes=1) for each in (rotation, rotation.T))
        steps.append(("rotate", _function_after(steps, *pair)))
    return steps


def _linear_steps(model: Any, exported: Exported) -> Steps:
    """FastICA is the scikit-learn class that holds a mean and any pair of matrices."""
    affine, dtype = exported.affine, exported.dtype
    ica = _fitted(
        FastICA(len(affine.linear)),
        affine.linear.shape[1],
        mean_=narrowed(affine.centre, dtype),
        components_=narrowed(affine.linear, dtype),
        mixing_=narrowed(Exported.of(model, inverse=True).affine.linear, dtype),
    )
    steps = [("linear", ica)]
    if getattr(model, "bias", None) is not None:  # A layer with affine=True has one.
        bias = np.asarray(affine.bias, dtype)
        steps.append(
            ("bias", _function_after(steps, partial(np.add, bias), partial(np.add, -bias)))
        )
    return steps


def _function_after(steps: Steps, function: Any, inverse: Any = None) -> Any:
    """Return a step that keeps the scores' names. A scaler would rename them under `set_output`."""
    names = steps[-1][1].get_feature_names_out()
    step = FunctionTransformer(function, inverse, feature_names_out="one-to-one")
    return _fitted(step, len(names), feature_names_in_=names)


def _fitted(estimator: Any, width: int, **attributes: Any) -> Any:
    vars(estimator).update(attributes, n_features_in_=width)
    return estimator
