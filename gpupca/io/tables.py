"""A table is an Arrow schema and batches, whatever its format. Its rows become NumPy arrays."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpupca.backends.integers import check_integer_range
from gpupca.data.arrow import LISTS, index_columns, number_dtype, vector_dtype, vectors_to_numpy
from gpupca.io.model_file import FINGERPRINT_KEY
from gpupca.io.shard import Batch, Shard, repeated

_MAX_BATCH_RECORDS = 2**14  # Decoding lists and kept text takes far more memory than the values.
_SPARK_VECTOR = {"type", "indices", "values"}  # Of type 0, it has only the nonzero values.


class Table(Shard):
    """A file of columns. A format calls `set_schema` and gives `stored_batches`.

    A record is a row of the table. If its cell is a matrix, that is several rows of data.
    """

    is_text = False  # Its numbers are read as float64.
    has_names = True

    @abstractmethod
    def stored_batches(self, names: list[str], size: int) -> Iterator[Any]:
        """Yield these columns as record batches, if possible of at most `size` records."""

    def set_schema(self, schema: Any, n_records: int | None = None) -> None:
        """List the columns, with any nested fields that are named and any kept range index."""
        if twice := repeated(schema.names):
            raise ValueError(f"{self.path} has several columns named {twice[0]!r}. Rename them.")
        self.fields = dict(zip(schema.names, schema.types, strict=True))
        self.stored_names, self.n_rows, self.is_empty = schema.names, n_records, n_records == 0
        self.model = (schema.metadata or {}).get(FINGERPRINT_KEY.encode(), b"").decode() or None
        for path in {*self.options.column, *self.options.not_data} - self.fields.keys():
            with suppress(LookupError, ValueError, TypeError):  # The path leads nowhere.
                root = pa.nulls(0, self.fields[path.split(".")[0]])
                self.fields[path] = self._nested(root, path).type
        # pandas stores evenly spaced ids only as their bounds, which outlive a removal of rows.
        self._ranges, metadata = {}, schema.pandas_metadata or {}
        for index in metadata.get("index_columns", []) if self.options.keep else ():
            if isinstance(index, dict) and index["name"] not in (None, *self.fields):
                ids, name = range(index["start"], index["stop"], index["step"]), str(index["name"])
                if len(ids) == n_records:
                    self._ranges[name], self.fields[name] = ids, pa.int64()
        places = index_columns(schema.names, metadata)
        self.index = [*self._ranges, *(schema.names[place] for place in places)]

    def select(self, columns: list[str], is_vector: bool, keep: list[str]) -> None:
        """Take these columns as the data, and find its shape and dtype."""
        self.columns, self.is_table = columns, not is_vector
        self.keep = [name for name in keep if name in self.fields]
        kinds = {self.fields.get(name, pa.null()) for name in columns}
        dtypes = set(map(vector_dtype if is_vector else number_dtype, kinds)) - {None}
        is_float64 = not dtypes or (self.is_text and not is_vector)
        self.dtype = self._stored = np.dtype(np.float64) if is_float64 else np.result_type(*dtypes)
        self.list_column, self.width = (columns[0], None) if is_vector else (None, len(columns))
        if is_vector and dtypes:
            shape = vectors_to_numpy(pa.nulls(0, kinds.pop()), str).shape[1:]  # if the type has one
            if not all(shape) and (first := self.first_value(columns[0])):
                shape = vectors_to_numpy(first, lambda _: str(self.path)).shape[1:]
            if all(shape):
                self.set_shape(shape)
        if self.width and not self.is_empty:
            self.dtype = self.true_dtype(self._stored)

    def first_value(self, name: str) -> Any:
        """Return a column's first value that is not null, as an array of one, or else None."""
        columns = (records[name].drop_null() for records in self._records([name], 16))
        return next((column[:1] for column in columns if len(column)), None)

    def kept_type(self, name: str) -> Any:
        return _without_views(self.fields[name])

    def numeric_fields(self) -> list[str]:
        kinds = ((name, kind) for name, kind in self.fields.items() if name not in self.index)
        return [name for name, kind in kinds if number_dtype(kind) or vector_dtype(kind)]

    def locate(self, row: int) -> str:
        return self.locate_record(row // math.prod(self.inner_shape))

    def locate_record(self, record: int) -> str:
        return super().locate(record)

    def read(self) -> Iterator[Batch]:
        mask, repeats, start = self.options.mask, math.prod(self.inner_shape), 0
        size = max(1, min(self.batch_rows(), _MAX_BATCH_RECORDS) // repeats)
        # The least and largest value of each column of integers that float64 may round
        rounded = self.columns if self.is_table and self._stored.kind == "f" else ()
        extremes: dict[str, list[int]] = {n: [] for n in rounded if _is_long(self.fields[n])}
        for records in self._records([*self.columns, *self.keep, *filter(None, [mask])], size):
            for name, found in extremes.items():
                ends = pc.min_max(records[name]).as_py().values()
                found[:] = sorted([*found, *(int(end) for end in ends if end is not None)])
                del found[1:-1]
            values = self._numbers(records) if self.is_table else self._vectors(records, start)
            kept = {name: self._kept(records[name], repeats) for name in self.keep}
            yield Batch(values, kept, None if mask is None else self._mask(records[mask], start))
            start += len(records)
        for name in filter(extremes.get, extremes):
            check_integer_range(
                extremes[name][0], extremes[name][-1], f"{self.path}, column {name!r}"
            )

    def _records(self, names: list[str], size: int) -> Iterator[Any]:
        stored, start = set(self.stored_names), 0
        roots = {name: name if name in stored else name.split(".")[0] for name in names}
        needed = [name for name in dict.fromkeys(roots.values()) if name in stored]
        for records in self.stored_batches(needed or self.stored_names[:1], size):
            for name in roots.keys() - stored:
                if name in self._ranges:
                    column = pa.array(self._ranges[name][start : start + len(records)])
                else:
                    column = self._nested(records[roots[name]], name)
                records = records.append_column(name, column)
            yield from (records.slice(first, size) for first in range(0, len(records), size))
            start += len(records)

    def _nested(self, column: Any, path: str) -> Any:
        """Follow a path such as body.data.0.embedding from its first part's column."""
        for step in path.split(".")[1:]:
            if isinstance(column.type, LISTS):
                is_short = pc.less_equal(pc.list_value_length(column).fill_null(0), int(step))
                rows = pa.array(np.arange(len(column)), mask=np.asarray(is_short, bool))
                column = pc.list_element(column.take(rows), int(step))
                continue
            is_spark = {field.name for field in column.type} >= _SPARK_VECTOR
            if is_spark and pc.equal(pc.struct_field(column, "type"), 0).true_count:
                raise ValueError(f"{self.path}: {path!r} has sparse vectors. Use vector_to_array.")
            column = pc.struct_field(column, [step])
        return column

    def _kept(self, column: Any, repeats: int) -> Any:
        if (kind := _without_views(column.type)) != column.type:
            column = pa.array(column.to_pylist(), kind)  # Arrow cannot cast nested views.
        return column.take(np.arange(len(column)).repeat(repeats))

    def _numbers(self, records: Any) -> Any:
        stored, numbers = self._stored, records.select(self.columns)
        # `to_tensor` of pyarrow 24 turns a float16 null into 0.
        wider = {"bool": np.uint8, "float16": np.float32}
        kind = pa.from_numpy_dtype(wider.get(stored.name, stored))
        if set(numbers.schema.types) != {kind}:
            numbers = numbers.cast(pa.schema(dict.fromkeys(self.columns, kind)), safe=False)
        if stored.kind == "f":
            return np.require(numbers.to_tensor(null_to_nan=True, row_major=False), stored, "W")
        values = np.stack([column.fill_null(0) for column in numbers.columns]).T.view(self.dtype)
        is_null = np.stack([column.is_null() for column in numbers.columns]).T
        return np.ma.array(values, mask=is_null) if is_null.any() else values

    def _vectors(self, records: Any, start: int) -> Any:
        column, shape = records[self.list_column], (*self.inner_shape, self.width or 0)
        if column.null_count == len(column):  # Writers give such a column any type.
            zeros = np.zeros((len(column), *shape), self.dtype)
            return np.ma.array(zeros.reshape(-1, shape[-1]), mask=True)
        if vector_dtype(column.type) is None:
            raise ValueError(f"{self.path} has {column.type} where others have vectors. Fix it.")
        values = self._to_numpy(column, self.list_column, start, shape)
        return np.require(values.reshape(-1, shape[-1]), None, "W").view(self.dtype)

    def _mask(self, column: Any, start: int) -> Any:
        if self.inner_shape and vector_dtype(column.type) is not None:
            return self._to_numpy(column, self.options.mask, start, self.inner_shape).ravel()
        if number_dtype(column.type) is not None or column.null_count == len(column):
            column = column.cast(pa.float64(), safe=False)
        return np.repeat(column.to_numpy(zero_copy_only=False), math.prod(self.inner_shape))

    def _to_numpy(self, column: Any, name: str | None, start: int, shape: tuple[int, ...]) -> Any:
        place = self.locate_record
        return vectors_to_numpy(column, lambda row: f"{place(start + row)}, column {name!r}", shape)


def _is_long(kind: Any) -> bool:
    return kind in (pa.int64(), pa.uint64()) or (pa.types.is_decimal(kind) and kind.scale == 0)


def _without_views(kind: Any) -> Any:
    """Return the type with Polars' views of text made plain, since Arrow cannot take their rows."""
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    is_nested = isinstance(kind, (pa.DictionaryType, *LISTS))
    if is_nested and (plain := _without_views(kind.value_type)) != kind.value_type:
        return plain if pa.types.is_dictionary(kind) else pa.large_list(plain)
    return kind
