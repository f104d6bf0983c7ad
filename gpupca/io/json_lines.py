"""Read JSON Lines, in which each line is an object or a bare list of numbers.

Arrow parses the values, but is told their types. By itself it would judge each block of lines
anew, take text that looks like a date for one, and round integers above 2^63.
"""

import io
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from gpupca.data.vectors import vector_dtype
from gpupca.io.columnar import ColumnarShard
from gpupca.io.kept_types import unified
from gpupca.io.shard import ALL_OTHERS, ReadOptions

_BLOCK_CHARACTERS = 2**22  # This was chosen to keep the lines in hand within a few tens of MB.
_FIRST_CHARACTERS = 2**16  # The fields are at first looked for in this much of the file.
_BARE = "vector"  # A bare list is read as the field of this name.
_EXACT_IN_FLOAT64 = 2**53
_FAULTS = (pa.ArrowException, ValueError, AttributeError)


class JsonLinesShard(ColumnarShard):
    """A .jsonl file. Its data is read as float64."""

    may_omit_nulls = True  # Spark does.

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self._fields = self._find_fields()
        self.choose_columns(pa.schema(self._fields), is_empty=not self._fields)

    @cached_property
    def n_records(self) -> int:  # type: ignore[override]
        return sum(len(lines) for lines in self._blocks(_BLOCK_CHARACTERS))

    def records(self, step: int, columns: list[str]) -> Iterator[Any]:
        schema = pa.schema({name: self._fields[name] for name in columns})
        count = 0
        for lines in self._blocks(_BLOCK_CHARACTERS):
            texts = list(lines.values())
            for start in range(0, len(texts), step):
                try:
                    yield from _parsed(texts[start : start + step], schema).to_batches()
                except _FAULTS:
                    self._refuse_first_fault(lines, schema)
                    raise
            count += len(lines)
        self.n_records = count

    def _blocks(self, characters: int) -> Iterator[dict[int, str]]:
        """Yield the lines that are not blank, by their numbers."""
        first = 1
        try:
            with self.path.open(encoding=self.options.encoding) as file:
                while lines := file.readlines(characters):
                    numbered = enumerate(map(str.strip, lines), first)
                    yield {number: text for number, text in numbered if text}
                    first += len(lines)
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is not {self.options.encoding.removesuffix('-sig')} text ({error}). "
                "Name its encoding with --encoding, such as utf-16 or cp1252."
            ) from None

    def _find_fields(self) -> dict[str, Any]:
        """Return the type of each field. Every line is read if a field is kept or is the mask."""
        options, fields = self.options, dict[str, Any]()
        for lines in self._blocks(_FIRST_CHARACTERS):
            rows = [self._object(number, text) for number, text in lines.items()]
            for name in dict.fromkeys(name for row in rows for name in row):
                values = [row[name] for row in rows if row.get(name) is not None]
                fields[name] = self._widened(name, fields.get(name, pa.null()), values)
            offered = [
                fields.get(n, pa.null()) for n in options.columns or fields if self._offers(n)
            ]
            has_data = any(map(_is_vector, offered)) or (offered and pa.null() not in offered)
            if has_data and {*options.drop} <= {*fields} and not (options.keep or options.mask):
                break
        has_vectors = any(_is_vector(kind) for name, kind in fields.items() if self._offers(name))
        has_vectors |= options.vectors_elsewhere in fields
        for name, kind in fields.items():
            if kind is None:
                self._refuse_if_kept(name)
                fields[name] = pa.string()
            elif self._offers(name) and kind == pa.int64() and not has_vectors:
                # A later line may have a decimal. Long integers stay, to be checked for rounding.
                is_long = any(abs(row.get(name) or 0) > _EXACT_IN_FLOAT64 for row in rows)
                fields[name] = kind if is_long else pa.float64()
        return fields

    def _offers(self, name: str) -> bool:
        """Return whether a field may be the data."""
        columns = self.options.columns
        return name in columns if columns else name not in self.options.set_aside

    def _widened(self, name: str, known: Any, values: list[Any]) -> Any:
        """Return a type that holds these values and those of the type `known`, or else None."""
        if known is None or not self._offers(name):
            return None if known is None else _joint_type(known, values)
        if _is_vector(known):
            return known  # Arrow checks the other lines as it parses them.
        # One number is enough, so that a stray text among the others is refused with its line.
        first = _joint_type(pa.null(), values[:1])
        if first is None and isinstance(values[0], list) and float in map(type, values[0]):
            first = pa.list_(pa.float64())
        return _of_floats(first) if _is_vector(first) else _joint_type(known, values)

    def _refuse_if_kept(self, name: str) -> None:
        options = self.options
        if name not in options.drop and (name in options.named or ALL_OTHERS in options.keep):
            raise ValueError(
                f"{self.path}: {name!r} holds values of several types. Give it one, or leave it "
                "out with --drop."
            )

    def _object(self, number: int, text: str) -> dict[str, Any]:
        try:
            row = json.loads(_as_object(text))
        except (ValueError, RecursionError) as error:
            raise self._fault(number, text, getattr(error, "msg", error)) from None
        if text[0] == "[" and text[1:].lstrip()[:1] == "{":
            raise self._fault(number, text, "it is an array of objects")
        if not isinstance(row, dict):
            raise self._fault(number, text, "it is not an object or a list")
        return row

    def _refuse_first_fault(self, lines: dict[int, str], schema: Any) -> None:
        for number, text in lines.items():
            self._object(number, text)
            try:
                _parsed([text], schema)
            except _FAULTS as error:
                raise self._fault(number, text, str(error).removesuffix(" in row 0")) from None

    def _fault(self, number: int, text: str, cause: object) -> ValueError:
        return ValueError(
            f"{self.path}, line {number} cannot be read ({cause}). It begins {text[:40]!r}. Write "
            "one whole JSON object on each line, with values of the same types."
        )


def _as_object(line: str) -> str:
    return f'{{"{_BARE}":{line}}}' if line[0] == "[" or line == "null" else line


def _parsed(lines: list[str], schema: Any) -> Any:
    lines = list(map(_as_object, lines))
    text = "\n".join(lines).encode()
    reading = pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parsing = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        table = pa.json.read_json(io.BytesIO(text), reading, parsing)
    except pa.ArrowInvalid:
        # Python writes NaN and Infinity, which are not JSON, and newer Arrows refuse them.
        if b"NaN" not in text and b"Infinity" not in text:
            raise
        table = pa.Table.from_pylist(list(map(json.loads, lines)), schema)
    if len(table) != len(lines):
        raise pa.ArrowInvalid(f"{len(lines)} lines hold {len(table)} objects")
    return table


def _is_vector(kind: Any) -> bool:
    return kind is not None and vector_dtype(kind) is not None


def _of_floats(kind: Any) -> Any:
    return pa.list_(_of_floats(kind.value_type)) if pa.types.is_list(kind) else pa.float64()


def _joint_type(known: Any, values: list[Any]) -> Any:
    try:
        try:
            found = pa.array(values).type
        except OverflowError:  # Hashes that serve as ids take all 64 bits.
            found = pa.array(values, pa.uint64()).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return unified([known, found])
