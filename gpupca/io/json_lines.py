"""Read JSON Lines, in which each line is an object or a bare list of numbers.

Arrow parses the values, but is told their types. By itself it would infer them for each block
anew, take text that looks like a date for one, and round integers above 2**63.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from gpupca.backends.integers import LARGEST_EXACT
from gpupca.data.arrow import common_type, vector_dtype
from gpupca.io.shard import ALL_OTHERS, ReadOptions
from gpupca.io.text import LineTable, parse_or_locate

_BARE = "vector"  # the field name of a bare list
_REMEDY = "Write one whole object or list of numbers on each line, with the same types"
# Python writes these and reads them back, but Arrow refuses them: the last may be half an emoji.
_PYTHON_ONLY = re.compile(r"NaN|Infinity|\\u[dD][89a-fA-F]")


class JsonLines(LineTable):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        """Infer the schema from every line, or from the first that have vectors if that is all."""
        super().__init__(path, options)
        types: dict[str, Any] = {}
        errors: dict[str, ValueError] = {}  # of the fields that no one type holds
        roots = {name.split(".")[0] for name in options.column}
        self.set_schema(pa.schema([]), 0)
        for block in self.blocks():
            if _fits(list(block.values()), types):
                continue
            columns: dict[str, dict[int, Any]] = defaultdict(dict)
            for line, row in zip(block, parse_or_locate(path, block, _objects), strict=True):
                for name, value in row.items():
                    columns[name][line] = value
            for name in (name for name in columns if name not in errors):
                is_data = name in roots if roots else name not in options.not_data
                widened = partial(_widened, name, types.get(name, pa.null()), is_data)
                try:
                    types[name] = parse_or_locate(path, columns[name], widened)
                except ValueError as error:
                    types[name], errors[name] = pa.string(), error
            self.set_schema(pa.schema(types))
            if self._has_vectors() and not options.keep and options.not_data <= types.keys():
                break
        used = roots | {name.split(".")[0] for name in options.not_data}
        uses_all = ALL_OTHERS in options.keep or not (roots or self._has_vectors())
        for name in errors:
            if name not in options.drop and (uses_all or name in used):
                raise errors[name]

    def parse(self, lines: list[str], names: list[str]) -> Any:
        schema = pa.schema({name: self.fields[name] for name in names})
        try:
            return _read_json(lines, schema, "ignore")
        except pa.ArrowInvalid as error:
            if not any(map(_PYTHON_ONLY.search, lines)):
                cause = re.sub(r"\.? in row \d+$", "", str(error))
                raise ValueError(f"it cannot be read ({cause}). {_REMEDY}") from None
        try:
            return pa.RecordBatch.from_pylist(_objects(lines), schema)
        except (TypeError, OverflowError) as error:
            raise ValueError(f"it cannot be read ({error}). {_REMEDY}") from None

    def _has_vectors(self) -> bool:
        names = self.options.column or self.fields.keys() - self.options.not_data
        return any(vector_dtype(self.fields.get(name)) is not None for name in names)


def _fits(lines: list[str], types: dict[str, Any]) -> bool:
    """Tell whether the types so far hold these lines, which Arrow finds faster than Python."""
    with suppress(pa.ArrowInvalid):
        return bool(types and _read_json(lines, pa.schema(types), "error"))
    return False


def _as_object(line: str) -> str:
    line = line.lstrip()
    return f'{{"{_BARE}":{line}}}' if line[:1] == "[" or line == "null" else line


def _objects(lines: list[str]) -> list[dict[str, Any]]:
    with suppress(ValueError, RecursionError):
        rows = [json.loads(_as_object(line)) for line in lines if not re.match(r"\s*\[\s*\{", line)]
        if sum(isinstance(row, dict) for row in rows) == len(lines):
            return rows
    raise ValueError(f"it cannot be read as JSON. {_REMEDY}")


def _read_json(lines: list[str], schema: Any, on_other_fields: str) -> Any:
    text = pa.scalar("\n".join(map(_as_object, lines)), pa.large_string()).as_buffer()
    reading = pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parsing = pa.json.ParseOptions(schema, unexpected_field_behavior=on_other_fields)
    table = pa.json.read_json(pa.BufferReader(text), reading, parsing)
    if len(table) != len(lines):
        raise pa.ArrowInvalid("a line has several values")
    return table.combine_chunks().to_batches()[0]


def _widened(name: str, known: Any, is_data: bool, values: list[Any]) -> Any:
    """Return a type that holds these values of a field, and those of the type `known`."""
    try:
        try:
            array = pa.array(values)
        except OverflowError:  # Hashes that serve as ids take all 64 bits.
            array = pa.array(values, pa.uint64())
        found = _with_float_lists(array) if is_data else array.type
        if (kind := common_type([known, found])) is None:
            raise ValueError(f"{found} after {known}")
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"no one type holds the values of {name!r} ({error}). Drop it") from None
    return kind


def _with_float_lists(array: Any, is_item: bool = False) -> Any:
    """Return the array's type with lists of integers as float64, unless that would round them."""
    kind = array.type
    if pa.types.is_list(kind):
        return pa.list_(_with_float_lists(array.flatten(), is_item=True))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_float_lists(array.field(field.name)) for field in kind})
    is_integer = is_item and pa.types.is_int64(kind)
    return pa.float64() if is_integer and pc.max(pc.abs(array)).as_py() <= LARGEST_EXACT else kind
