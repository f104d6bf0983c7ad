"""Write scores and kept columns as Parquet or as an Arrow file."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupca.io.score_schema import MODEL_KEY, ScoreSchema
from gpupca.io.shard import Batch

_ROW_GROUP_BYTES = 2**25  # This was chosen to give few row groups in little memory.


def write_table(path: Path, suffix: str, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
    """Write the kept columns, then the scores."""
    is_parquet = suffix == ".parquet"
    types = {name: schema.kept_types[name] for name in schema.keep}
    if not is_parquet:  # An Arrow file has one list of categories, which is not known yet.
        types = {n: t.value_type if pa.types.is_dictionary(t) else t for n, t in types.items()}
    no_rows = Batch(np.empty((0, len(schema.names)), schema.dtype), {n: pa.nulls(0) for n in types})
    fields = _table(no_rows, schema, types).schema.with_metadata({MODEL_KEY: schema.fingerprint})
    with pa.OSFile(str(path), "wb") as sink:
        try:
            if is_parquet:
                writer = pq.ParquetWriter(sink, fields, use_dictionary=list(schema.keep))
            else:
                writer = pa.ipc.new_file(sink, fields)
        except pa.ArrowNotImplementedError as error:
            message = f"A {suffix} file cannot hold a kept column ({error}). Leave that one out."
            raise ValueError(message) from None
        with writer:
            for group in _row_groups(_table(batch, schema, types) for batch in batches):
                writer.write_table(group)


def _table(batch: Batch, schema: ScoreSchema, types: dict[str, Any]) -> Any:
    if schema.list_column is None:
        columns = (pa.array(c, mask=batch.missing) for c in np.ascontiguousarray(batch.values.T))
        scores, step = dict(zip(schema.names, columns, strict=True)), 1
    else:
        scores, step = {schema.list_column: _lists(batch, schema)}, math.prod(schema.inner_shape)
    kept = {name: _cast(batch.kept[name][::step], name, kind) for name, kind in types.items()}
    return pa.table(kept | scores)


def _lists(batch: Batch, schema: ScoreSchema) -> Any:
    """Return a list for each row, or lists of them where the input's cells were matrices."""
    values, width = batch.values, len(schema.names)
    if schema.may_have_gaps:
        # Many releases of pyarrow cannot read a null among Parquet's fixed-size lists.
        missing = np.zeros(len(values), bool) if batch.missing is None else batch.missing
        starts = pa.array(np.r_[0, np.cumsum(~missing)] * width, pa.int32())
        lists = pa.ListArray.from_arrays(starts, values[~missing].ravel(), mask=pa.array(missing))
    else:
        lists = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), width)
    for length in reversed(schema.inner_shape):
        lists = pa.FixedSizeListArray.from_arrays(lists, length)
    return lists


def _cast(column: Any, name: str, kind: Any) -> Any:
    """Give a kept column the type that all the files share. Arrow refuses to change a value."""
    array = pa.array(column) if isinstance(column, np.ndarray) else column
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    try:
        return array.cast(kind)
    except pa.ArrowException as error:
        raise ValueError(
            f"The kept column {name!r} is {array.type} in one file, and does not fit the {kind} "
            f"that others need ({error}). Give it one type."
        ) from None


def _row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    """Join small tables, since the writer holds a record of every row group until it closes."""
    pending, size = [], 0
    for table in tables:
        pending.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending)
