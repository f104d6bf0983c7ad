"""An estimator as plain values, for model files and pickles. See docs/file-format.md."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np

import gpupca
from gpupca.backends import HOST, Backend, backend_on
from gpupca.backends.lookup import restore
from gpupca.data.inputs import Schema
from gpupca.io import model_file


def save(estimator: Any, path: str | os.PathLike[str], extra: dict[str, Any] | None = None) -> None:
    """Write a model file, with any `extra` values, which `load` ignores."""
    schema, stored = estimator.schema_, estimator._stored() | (extra or {})
    # A user's subclass is saved as the public class that it extends.
    cls: Any = next(c for c in type(estimator).__mro__ if c.__module__ == "gpupca")
    arrays = {name: value for name, value in stored.items() if isinstance(value, np.ndarray)}
    parameters = {name: _to_json(name, getattr(estimator, name)) for name in cls._defaults}
    # Only a file that uses a newer parameter needs the newer format.
    unused = {name for name in model_file.NEW_IN_VERSION_3 if parameters.get(name) is None}
    description = {
        "class": cls.__name__,
        "parameters": {name: parameters[name] for name in parameters.keys() - unused},
        "columns": asdict(schema),
        "output": getattr(estimator, "_sklearn_output_config", {}),
        "values": {name: _to_json(name, stored[name]) for name in stored.keys() - arrays.keys()},
    }
    model_file.write(path, description, arrays)


def _to_json(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: _to_json(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(name, item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    if name in ("device", "random_state"):  # A generator's state is no part of the fit.
        return str(value) if name == "device" else None
    raise TypeError(
        f"{name}={value!r} cannot be saved: a model file holds no code or objects. "
        "Use a name or a number for it, or pickle the estimator."
    )


def load(path: str | os.PathLike[str]) -> Any:
    """Return the estimator that `save` wrote to `path`, with NumPy arrays. No stored code is run.

    Examples
    --------
    >>> import gpupca, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     gpupca.PCA(1).fit([[0, 0], [3, 4]]).save(f"{folder}/pca.safetensors")
    ...     gpupca.load(f"{folder}/pca.safetensors").components_
    array([[0.6, 0.8]])
    """
    description, arrays = model_file.read(path)
    try:
        name = description["class"]
        if name not in gpupca.__all__ or not hasattr(getattr(gpupca, name), "_restore"):
            raise KeyError(name)  # A file may name an estimator, and nothing else.
        estimator = getattr(gpupca, name)(**description["parameters"])
        _restore(estimator, description["values"] | arrays, description["columns"], HOST, "cpu")
        if description["output"]:
            estimator.set_output(**description["output"])
    except (AttributeError, LookupError, TypeError) as error:
        raise model_file.damaged(path, repr(error)) from None
    return estimator


def pickle_fit(estimator: Any, schema: Schema) -> dict[str, Any]:
    """Return the fit as built-in values and NumPy arrays, apart from a user's callables."""
    backend = estimator._output_backend
    return {
        "version": model_file.VERSION,
        "columns": asdict(schema),
        "values": estimator._pickled(),
        "library": backend.xp.__name__.removeprefix("array_api_compat."),
        "array_device": backend.name,
        "fit_device": estimator._device_name,
    }


def unpickle_fit(estimator: Any, fit: dict[str, Any]) -> None:
    if fit["version"] > model_file.VERSION:
        raise ValueError(
            f"This pickle has format version {fit['version']}, and this gpupca reads up to "
            f"{model_file.VERSION}. Upgrade gpupca to load it."
        )
    output = restore(fit["library"], fit["array_device"])
    _restore(estimator, fit["values"], fit["columns"], output, fit["fit_device"])


def _restore(
    estimator: Any, values: dict[str, Any], columns: dict[str, Any], output: Backend, device: str
) -> None:
    estimator._restore(values)
    names, labels = (columns[key] and tuple(columns[key]) for key in ("names", "labels"))
    estimator._record(Schema(columns["width"], names, labels), output, device)
    try:
        backend_on(None if estimator.device == "auto" else estimator.device)
    except ValueError:  # A model that was fitted on a GPU must work on a machine without one.
        estimator.device = None
