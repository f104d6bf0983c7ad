"""Write scores and kept columns as Parquet, Arrow or CSV."""

import json
import math
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpupca.data.arrow import common_type
from gpupca.io.dataset import Dataset
from gpupca.io.model_file import FINGERPRINT_KEY
from gpupca.io.shard import Batch
from gpupca.io.writers import ScoreSchema

_ROW_GROUP_BYTES = 2**25  # few row groups, in little memory
_CSV_STEP_VALUES = 2**18  # about 20 MB of text in hand
_FORMULA = r"^([\t\r\n]|[\s\pZ\x0b\x1c-\x1f\x85]*[=+\-@])"
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


@lru_cache(1)
def _kept_types(rows: Dataset) -> dict[str, Any]:
    """Return for each kept column a type that holds it in every file. Partition keys are text."""
    types, shards = {}, [shard for shard in rows.shards if not shard.is_empty]
    for name in rows.keep:
        kinds = {shard.kept_type(name): shard.path for shard in shards if name in shard.keep}
        if all(map(pa.types.is_dictionary, kinds)):  # Together the files may have many categories.
            kind = common_type(pa.dictionary(pa.int32(), k.value_type, k.ordered) for k in kinds)
        else:
            kind = common_type(k.value_type if pa.types.is_dictionary(k) else k for k in kinds)
        if kind is None:
            found = " and ".join(f"{kind} in {path}" for kind, path in kinds.items())
            raise ValueError(f"The kept column {name!r} is {found}. Give it one type.")
        # Parquet cannot hold JSON's {}, so such a column is written as text.
        types[name] = pa.string() if not kinds or "struct<>" in str(kind) else kind
    return types


def write_table(path: Path, suffix: str, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
    """Write the kept columns, then the scores."""
    is_parquet, types = suffix == ".parquet", _kept_types(schema.rows)
    if not is_parquet:  # An Arrow file has one list of categories, which is not known yet.
        types = {n: t.value_type if pa.types.is_dictionary(t) else t for n, t in types.items()}
    no_rows = Batch(np.empty((0, len(schema.names)), schema.dtype), {n: pa.nulls(0) for n in types})
    metadata = {FINGERPRINT_KEY: schema.fingerprint}
    fields = _table(no_rows, schema, types).schema.with_metadata(metadata)
    with pa.OSFile(str(path), "wb") as sink:
        if is_parquet:
            writer = pq.ParquetWriter(sink, fields, use_dictionary=list(types))
        else:
            writer = pa.ipc.new_file(sink, fields)
        with writer:
            pending, size = [], 0  # The writer remembers each row group, so they are made large.
            for batch in batches:
                pending.append(_table(batch, schema, types))
                if (size := size + pending[-1].nbytes) >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(pending))
                    pending, size = [], 0
            if pending:
                writer.write_table(pa.concat_tables(pending))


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
    if schema.rows.options.may_skip_rows:
        # Many releases of pyarrow cannot read a null among Parquet's fixed-size lists.
        missing = np.zeros(len(values), bool) if batch.missing is None else batch.missing
        starts = pa.array(np.r_[0, np.cumsum(~missing)] * width, pa.int32())
        lists = pa.ListArray.from_arrays(starts, values[~missing].ravel(), mask=pa.array(missing))
    else:
        lists = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), width)
    for length in reversed(schema.inner_shape):
        lists = pa.FixedSizeListArray.from_arrays(lists, length)
    return lists


def _cast(array: Any, name: str, kind: Any) -> Any:
    """Give a kept column the type that all the files share. Arrow refuses to change a value."""
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if kind == pa.string() and pa.types.is_nested(array.type):
        return pa.array([None if v is None else json.dumps(v) for v in array.to_pylist()], kind)
    try:
        return array.cast(kind)
    except pa.ArrowException as error:
        raise ValueError(f"The kept column {name!r} does not fit {kind}: {error}.") from None


def write_csv(path: Path, suffix: str, schema: ScoreSchema, batches: Iterable[Batch]) -> None:
    """Write a header, then each row. Arrow's own writer would put all text in quotes."""
    keep, separator = schema.rows.keep, "\t" if suffix == ".tsv" else ","
    step = max(1, _CSV_STEP_VALUES // len(schema.names))
    with path.open("wb") as file:
        header = _text_cells([*keep, *schema.names], separator)
        file.write(_joined(header, separator) + b"\r\n")
        for batch in batches:
            for start in range(0, len(batch.values), step):
                rows = slice(start, start + step)
                kept = [_text_cells(batch.kept[n][rows].tolist(), separator) for n in keep]
                scores = _score_cells(batch.values[rows], separator)
                if batch.missing is not None:
                    # A lone empty cell would be a blank line, which readers skip.
                    empty = separator * (len(schema.names) - 1) or ("" if kept else '""')
                    scores = pc.if_else(batch.missing[rows], empty, scores)
                lines = pc.binary_join_element_wise(*kept, scores, separator)
                file.write(_joined(lines, "\r\n") + b"\r\n")


def _joined(texts: Any, separator: str) -> bytes:
    whole = pa.ListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(whole, separator)[0].as_buffer())


def _score_cells(values: NDArray[Any], separator: str) -> Any:
    """Return each row's numbers, joined, as the shortest text that reads back as the same value."""
    flat = values.ravel()
    if flat.dtype == np.float16:  # Arrow would print all the digits of a wider type.
        codes, inverse = np.unique(flat.view(np.uint16), return_inverse=True)
        texts = pa.array(codes.view(np.float16).astype(str)).take(inverse)
    else:
        texts = pa.array(flat).cast(pa.string())
    starts = np.arange(0, flat.size + 1, values.shape[1], dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(starts, texts), separator)


def _text_cells(values: list[Any], separator: str) -> Any:
    """Return the cells, each behind an apostrophe if a spreadsheet would run it as a formula."""
    texts, matches = pa.array(map(_text, values), pa.string()), pc.match_substring_regex
    is_formula = pc.and_not(matches(texts, _FORMULA), matches(texts, _NUMBER))
    texts = pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return pc.if_else(matches(texts, f'["\r\n{separator}]'), quoted, texts)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)
