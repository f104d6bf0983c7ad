"""Models and streams as the named values of a file. docs/file-format.md lists them."""

from typing import Any

from gpupca.backends import HOST
from gpupca.core.attempts import attempts_from, stored_attempts
from gpupca.core.columns import Columns
from gpupca.core.model import Model
from gpupca.core.moments import Moments
from gpupca.core.precision import PRECISIONS
from gpupca.core.stream import Summary
from gpupca.core.triangle import Triangle

_COLUMNS = ("mean", "norms", "weight", "count", "center", "standardize", "ddof")
_MODEL = ("singular_values", "is_signal", "dropped_norm", "route")
_MOMENTS = ("weight", "count", "shift", "sums", "squares")
_TRIANGLE = ("weight", "count", "shift", "factor")


def _fields(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(holder, name) for name in names}


def stored_model(model: Model) -> dict[str, Any]:
    precision = model.columns.precision.name
    fit = _fields(model, ("components", *_MODEL)) | stored_attempts(model.attempts)
    return {"precision": precision, **_fields(model.columns, _COLUMNS), **fit}


def model_from(stored: dict[str, Any]) -> Model:
    precision = PRECISIONS[stored["precision"]]
    columns = Columns(precision=precision, **{name: stored[name] for name in _COLUMNS})
    fit = {name: stored[name] for name in _MODEL}
    return Model(columns, stored["components"], **fit, attempts=attempts_from(stored))


def stored_summary(summary: Summary) -> dict[str, Any]:
    names = _TRIANGLE if isinstance(summary, Triangle) else _MOMENTS
    return {"precision": summary.precision.name, **_fields(summary.to(HOST), names)}


def summary_from(stored: dict[str, Any]) -> Summary:
    precision = PRECISIONS[stored["precision"]]
    if "factor" in stored:
        return Triangle(HOST, precision, **{name: stored[name] for name in _TRIANGLE})
    return Moments(HOST, precision, **{name: stored[name] for name in _MOMENTS})
