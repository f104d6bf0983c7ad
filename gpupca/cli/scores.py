"""Stream rows through a model into the planned files."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.backends import HOST
from gpupca.cli.outputs import Outputs
from gpupca.compress.compressor import Compressor
from gpupca.compress.quantizer import BITS
from gpupca.io.atomic import atomic_path
from gpupca.io.dataset import Dataset
from gpupca.io.shard import Batch, is_low_precision
from gpupca.io.writers import ARRAYS, TYPED_TABLES, ScoreSchema, write_array


@dataclass
class Written:
    """What a run wrote, for its summary."""

    schema: ScoreSchema
    files: int
    removed: list[Path]
    rows: int = 0
    missing: int = 0  # rows that lack a value, and so have no scores


def fingerprint(model: Any) -> str:
    """Digest a model's class, parameters and fit. The device and a save leave it the same."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        return value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()

    parameters = {name: value for name, value in model.get_params().items() if name != "device"}
    facts = type(model).__name__, parameters, model._stored()
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=plain).encode()).hexdigest()


def write_scores(
    model: Any, outputs: Outputs, dtype: str | None, model_path: Path | None
) -> Written:
    """Write each file of scores that is not finished, and the model if it has a path."""
    rows, names = outputs.rows, [str(name) for name in model.get_feature_names_out()]
    if isinstance(model, Compressor):
        dtype = "uint8" if BITS[model.dtype_] < 8 else model.dtype_
    # Bytes give float32, since they are as a rule quantized floats.
    is_coarse = all(is_low_precision(each) or each.itemsize == 1 for each in rows.dtypes)
    dtype = dtype or ("float32" if is_coarse else "float64")
    schema = ScoreSchema(names, HOST.dtype(dtype), fingerprint(model), rows)
    settings = {"model": schema.fingerprint, "dtype": dtype}
    parts = outputs.pending(settings)
    written = Written(schema, len(parts), sorted(set(outputs.stale) - {path for path, _ in parts}))
    for number, (path, part) in enumerate(parts, 1):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as file:
            batches = _scored(model, replace(part, task=f"writing {number}/{len(parts)}"), written)
            _write(file, path.suffix.lower(), schema, part, batches)
            if model_path and number == 1:
                model.save(model_path)
            outputs.record(path, part, file, settings)
    return written


def _write(path: Path, suffix: str, schema: ScoreSchema, rows: Dataset, batches: Any) -> None:
    """Write scores in their input's form, which is a list column or the shape (..., k)."""
    shards = [shard for shard in rows.shards if not shard.is_empty] or rows.shards
    inner_shapes = {shard.inner_shape for shard in shards}
    inner_shape = inner_shapes.pop() if len(inner_shapes) == 1 else ()
    # An array's batches may end inside a matrix, which a list of lists cannot take.
    has_array = inner_shape and not all(shard.list_column for shard in shards)
    list_column = None if has_array else shards[0].list_column
    if clash := set(rows.keep) & {*schema.names, list_column}:
        raise ValueError(f"Cannot keep {clash.pop()!r}: the scores have that name. Rename it.")
    schema = replace(schema, list_column=list_column, inner_shape=inner_shape)
    if suffix in ARRAYS:
        write_array(path, suffix, schema, batches)
    else:
        from gpupca.io.table_writer import write_csv, write_table

        (write_table if suffix in TYPED_TABLES else write_csv)(path, suffix, schema, batches)


def _scored(model: Any, rows: Dataset, written: Written) -> Iterator[Batch]:
    """Yield the batches with scores for values. A `missing` row gets NaN, or 0 among integers."""
    dtype, width = written.schema.dtype, len(written.schema.names)
    for batch in rows.batches():
        written.rows += len(batch.values)
        if batch.missing is None:
            yield Batch(_transform(model, batch.values, dtype), batch.kept)
            continue
        written.missing += int(batch.missing.sum())
        scores = np.full((len(batch.values), width), 0 if dtype.kind in "iu" else np.nan, dtype)
        if not batch.missing.all():
            scores[~batch.missing] = _transform(model, batch.values[~batch.missing], dtype)
        yield Batch(scores, batch.kept, missing=batch.missing)


def _transform(model: Any, rows: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the scores in `dtype`, refusing any that overflow it."""
    if dtype == np.float64 and rows.dtype.kind not in "iu":  # float64 would round long integers.
        rows = rows.astype(np.float64, copy=False)  # Products follow the precision of the rows.
    with warnings.catch_warnings():
        # The columns were matched to the model's names when the files were opened.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        exact = model.transform(rows)
    with np.errstate(over="ignore"):
        scores: NDArray[Any] = exact.astype(dtype, copy=False)
    if scores is not exact and not np.isfinite(scores).all():
        raise ValueError(
            f"A score of {np.abs(exact).max():.3g} is too large for {dtype}. "
            "Choose a wider --dtype, or fit with --whiten or --normalize."
        )
    return scores
