"""Write scores and kept columns as Parquet."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupca.io.score_schema import MODEL_KEY, ScoreSchema
from gpupca.io.shard import Batch

_ROW_GROUP_BYTES = 2**25  # This was chosen to give few row groups in little memory.


def write_parquet(path: Path, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
    """Write the kept columns, then the scores."""
    tables = (_table(batch, schema) for batch in batches)
    first = next(tables, None)
    if first is None:
        no_rows = np.empty((0, len(schema.names)), schema.dtype)
        first = _table(Batch(no_rows, {name: pa.nulls(0) for name in schema.keep}), schema)
    marked = first.schema.with_metadata({MODEL_KEY: schema.fingerprint})
    with (
        pa.OSFile(str(path), "wb") as sink,
        pq.ParquetWriter(sink, marked, use_dictionary=list(schema.keep)) as writer,
    ):
        for group in _row_groups(_conformed(t, first.schema) for t in chain([first], tables)):
            writer.write_table(group)


def _table(batch: Batch, schema: ScoreSchema) -> Any:
    columns = {name: batch.kept[name] for name in schema.keep}
    for name, dtype in schema.kept_text_dtypes.items():
        if isinstance(columns[name], np.ndarray):
            columns[name] = columns[name].astype(dtype)
    if schema.list_column is None:
        columns.update(zip(schema.names, np.ascontiguousarray(batch.values.T), strict=True))
    else:
        flat = pa.array(batch.values.ravel())
        columns[schema.list_column] = pa.FixedSizeListArray.from_arrays(flat, len(schema.names))
    return pa.table(columns)


def _conformed(table: Any, target: Any) -> Any:
    """Cast kept columns to their type in the first file, where that changes no value."""
    for index, (field, column) in enumerate(zip(target, table.columns, strict=True)):
        if column.type == field.type:
            continue
        try:
            cast = column.cast(field.type)
            exact = cast.to_pylist() == column.to_pylist()
        except pa.ArrowException:
            exact = False
        if not exact:
            raise ValueError(
                f"The kept column {field.name!r} is {field.type} in one file and {column.type} in "
                "another. Give it one type, or write a file for each shard with -o FOLDER/."
            )
        table = table.set_column(index, field, cast)
    return table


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
