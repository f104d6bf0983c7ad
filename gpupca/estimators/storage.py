"""Saving and loading any estimator, without pickle."""

import os
from dataclasses import asdict
from importlib import import_module
from typing import Any

import numpy as np

from gpupca.backends import HOST
from gpupca.data.schema import Schema
from gpupca.io import model_file

# A file can name only these classes.
CLASSES = {
    "PCA", "IncrementalPCA", "Whitening", "ClassicalMDS", "KernelPCA", "LinearAutoencoder",
    "Compressor",
}  # fmt: skip


def save(
    estimator: Any, path: str | os.PathLike[str], beside: dict[str, Any] | None = None
) -> None:
    """Write the estimator, and any values `beside` it, which `load` passes over."""
    schema, stored = estimator._fitted_schema(), estimator._stored() | (beside or {})
    # A user's subclass is saved as the class of this package that it extends.
    kind: Any = next(c for c in type(estimator).__mro__ if c.__module__.startswith("gpupca."))
    arrays = {name: value for name, value in stored.items() if isinstance(value, np.ndarray)}
    description = {
        "class": kind.__name__,
        "parameters": {
            key: _plain(key, getattr(estimator, key)) for key in kind._get_param_names()
        },
        "columns": asdict(schema),
        "output": getattr(estimator, "_sklearn_output_config", {}),
        "values": {name: _plain(name, stored[name]) for name in stored.keys() - arrays.keys()},
    }
    model_file.write(path, description, arrays)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: _plain(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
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

    >>> import gpupca, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     gpupca.PCA(1).fit([[0, 0], [3, 4]]).save(f"{folder}/pca.safetensors")
    ...     gpupca.load(f"{folder}/pca.safetensors").components_
    array([[0.6, 0.8]])
    """
    description, arrays = model_file.read(path)
    try:
        name, columns = description["class"], description["columns"]
        if name not in CLASSES:
            raise KeyError(name)
        kind = getattr(import_module("gpupca"), name)
        estimator = kind(**description["parameters"])
        estimator._restore({**description["values"], **arrays})
        names, labels = (columns[key] and tuple(columns[key]) for key in ("names", "labels"))
        estimator._record(Schema(columns["width"], names, labels), HOST)
        if description["output"]:
            estimator.set_output(**description["output"])
    except (AttributeError, LookupError, TypeError) as error:
        raise model_file.damaged(path, repr(error)) from None
    estimator._forget_absent_device()
    return estimator
