"""Models and streams as the named values of a file or pickle. See docs/file-format.md."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import ALL
from gpupca.data.precision import precision_from
from gpupca.model.attempts import attempts_from, stored_attempts
from gpupca.model.fitted import Model
from gpupca.moments.moments import ColumnStats, Moments
from gpupca.moments.r_factor import RFactor
from gpupca.passes.stream import Stream, Summary, summarise

_STATISTICS = ("mean", "norms", "weight", "count")
_SETTINGS = ("center", "standardize", "ddof")
_MODEL = ("singular_values", "is_signal", "dropped_norm")
_MOMENTS = ("weight", "count", "shift", "sums")
_R_FACTOR = ("weight", "count", "shift", "factor")


def _fields(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(holder, name) for name in names}


def stored_statistics(columns: ColumnStats) -> dict[str, Any]:
    rest = {"mean_rest": columns.mean_rest} if np.any(columns.mean_rest) else {}
    return {**columns.precision.stored(), **_fields(columns, _STATISTICS), **rest}


def statistics_from(stored: dict[str, Any], **settings: Any) -> ColumnStats:
    statistics = {name: stored[name] for name in _STATISTICS}
    rest = stored.get("mean_rest", 0.0)
    return ColumnStats(precision=precision_from(stored), mean_rest=rest, **statistics, **settings)


def _implied_scale(columns: ColumnStats) -> HostArray:
    """Return the scale that version 1 implies, for a standardised model whose file stores none."""
    size = np.maximum(np.abs(columns.mean), columns.precision.smallest_normal)
    return columns.scale_above(columns.precision.eps / 2 * size)


def stored_model(model: Model) -> dict[str, Any]:
    columns = model.columns
    stored = stored_statistics(columns) | _fields(columns, _SETTINGS) | {"route": model.solver}
    stored |= _fields(model, ("components", *_MODEL)) | stored_attempts(model.attempts)
    if columns.standardize and not np.array_equal(columns.scale, _implied_scale(columns)):
        stored["scale"] = columns.scale
    if model.hidden_column is not None:
        stored["hidden_column"] = model.hidden_column
    if model.rotation is not None:
        stored["rotation"] = model.rotation
    return stored


def model_from(stored: dict[str, Any]) -> Model:
    columns = statistics_from(stored, **{name: stored[name] for name in _SETTINGS})
    if columns.standardize:
        columns = replace(columns, stored_scale=stored.get("scale", _implied_scale(columns)))
    fit = {name: stored[name] for name in _MODEL} | {"solver": stored["route"]}
    model = Model(columns, stored["components"], **fit, attempts=attempts_from(stored))
    return replace(
        model, hidden_column=stored.get("hidden_column"), rotation=stored.get("rotation")
    )


def stored_summary(summary: Summary) -> dict[str, Any]:
    summary, stored = summary.to(HOST), summary.precision.stored()
    if isinstance(summary, RFactor):
        return stored | _fields(summary, _R_FACTOR)
    stored |= _fields(summary, _MOMENTS) | {"squares": summary.products}
    return stored if summary.arithmetic == "float64" else stored | _fields(summary, ("arithmetic",))


def summary_from(stored: dict[str, Any]) -> Summary:
    precision = precision_from(stored)
    if "factor" in stored:
        return RFactor(HOST, precision, **{name: stored[name] for name in _R_FACTOR})
    fields = {name: stored[name] for name in _MOMENTS} | {"products": stored["squares"]}
    return Moments(HOST, precision, **fields, arithmetic=stored.get("arithmetic", "float64"))


def stored_stream(stream: Stream) -> dict[str, Any] | None:
    """Return the rows themselves if none is summarised yet: wide rows are smaller than p x p."""
    if (matrix := stream.all_rows()) is None:
        summary = stream.summary()
        return None if summary is None else stored_summary(summary)
    rows = HOST.asarray(matrix.reader.read(ALL, ALL))
    weights = matrix.weights and matrix.host_weights()
    return {**matrix.precision.stored(), "rows": rows, "weights": weights}


def stream_from(stored: dict[str, Any] | None) -> Stream:
    if stored is None or "rows" not in stored:
        return Stream.of(None if stored is None else summary_from(stored))
    matrix = replace(as_matrix(stored["rows"], stored["weights"]), precision=precision_from(stored))
    if stored["rows"].dtype != matrix.precision.result:  # Buffering would round mixed dtypes.
        return Stream.of(summarise(matrix))
    return Stream().with_batch(matrix)
