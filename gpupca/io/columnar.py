"""The rows of any file that Arrow reads: its one column of vectors, or its columns of numbers."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpupca.backends.integers import refuse_blurred
from gpupca.data.vectors import LISTS, vector_dtype, vectors_to_numpy
from gpupca.io.row_labels import label_places
from gpupca.io.shard import ALL_OTHERS, MISSING_REMEDY, Batch, Shard, listing

# This cap was chosen because decoding lists and kept text takes far more memory than the values.
_MAX_BATCH_ROWS = 2**14
_SEARCH_ROWS = 16  # The first vector is looked for among so many rows at a time. They may be large.


class ColumnarShard(Shard):
    """A file of typed columns. A subclass gives `records`, and calls `choose_columns`."""

    n_records: int  # A record whose cell is a matrix counts as several rows.

    @property
    def n_rows(self) -> int:
        return self.n_records * math.prod(self.inner_shape)

    @abstractmethod
    def records(self, step: int, columns: list[str]) -> Iterator[Any]:
        """Yield these columns as Arrow record batches of at most `step` rows."""

    def choose_columns(self, schema: Any, is_empty: bool) -> None:
        """Decide what is data and what is kept, and measure the vectors."""
        self._ranges = {} if is_empty else self._wanted_ranges(schema)
        for name in self._ranges:
            schema = schema.append(pa.field(name, pa.int64()))
        self._types = dict(zip(schema.names, schema.types, strict=True))
        # This keeps the least and largest value of each integer column that float64 may round.
        self._extremes: dict[str, list[int]] = {}
        self.is_empty, self.width, self._stored = is_empty, None, np.dtype(np.float64)
        names = self.unclaimed(schema.names)
        if not is_empty:
            self._choose_data(schema, names)
        else:
            # A writer with no rows to go by may leave out columns, or give them any type.
            with suppress(ValueError, KeyError):
                self._choose_data(schema, names)
        self.dtype = self.real_dtype(self._stored) if self.width else self._stored
        self.settle_others()
        if is_empty:
            self.notes.clear()

    def kept_types(self) -> dict[str, Any]:
        return {name: _without_views(self._types[name]) for name in self.keep}

    def take_form_of(self, other: Shard) -> None:
        if not self.is_empty and self.list_column is None:
            blank = [name for name in self.columns if name in other.columns]
            if not blank:
                self._use_numbers(self.columns)  # Its nulls are not where the others have data.
            self.columns = blank[:1]
        super().take_form_of(other)

    def batches(self) -> Iterator[Batch]:
        if not self.is_empty:
            step = min(self.batch_rows(), _MAX_BATCH_ROWS) // math.prod(self.inner_shape)
            yield from self._batches(max(1, step))
        for name, extremes in self._extremes.items():
            if extremes:
                refuse_blurred(min(extremes), max(extremes), f"{self.path}, column {name!r}")

    def _wanted_ranges(self, schema: Any) -> dict[str, range]:
        """Return a kept index of evenly spaced ids, which pandas stores only as its bounds."""
        keep, ranges = self.options.keep, {}
        taken = (None, self.options.mask, *self.options.columns, *schema.names)
        for index in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict) and (name := index["name"]) not in taken:
                ids = range(index["start"], index["stop"], index["step"])
                # The bounds stay in the metadata of a table from which rows were taken out.
                if (name in keep or ALL_OTHERS in keep) and len(ids) == self.n_records:
                    ranges[str(name)] = ids
        return ranges

    def _choose_data(self, schema: Any, names: list[str]) -> None:
        types = {name: self._types[name] for name in self.options.columns or names}
        lists = [name for name, kind in types.items() if vector_dtype(kind) is not None]
        if len(lists) > 1 or (lists and len(self.options.columns) > 1):
            choices = listing(self.options.columns or lists)
            raise ValueError(f"{self.path} holds {choices}. Pick one list column with --column.")
        keeps_others = ALL_OTHERS in self.options.keep and not self.options.columns
        # A column that is all null has no type, and may be where other shards have their vectors.
        blanks = [name for name, kind in types.items() if kind == pa.null() and not keeps_others]
        if lists:
            self._use_vectors(lists[0])
        elif (elsewhere := self.options.vectors_elsewhere) in types:
            self.columns = [elsewhere]
        elif blanks and self.options.may_leave_out:
            self.columns = blanks
        else:
            index = (schema.pandas_metadata or {}).get("index_columns", [])
            labels = [*index, *self._ranges, *(schema.names[p] for p in label_places(schema.names))]
            names = [name for name in names if _is_number(self._types[name]) or not keeps_others]
            names = self.table_columns(names, labels)
            if keeps_others and len(names) == 1:  # It is likely an id, beside vectors as text.
                raise ValueError(
                    f"{self.path} has no column of vectors, and only {names[0]!r} holds numbers. "
                    "Save the vectors as a column of lists, or name the data with --column."
                )
            self._use_numbers(names)

    def _use_vectors(self, name: str) -> None:
        self.columns, self.list_column = [name], name
        self._stored = vector_dtype(self._types[name]) or self._stored
        start, place = 0, f"{self.path}, column {name!r}"
        shape = vectors_to_numpy(pa.nulls(0, self._types[name]), place).shape[1:]
        for records in () if all(shape) or self.is_empty else self.records(_SEARCH_ROWS, [name]):
            if len(present := records[name].drop_null()):
                row = start + pc.index(records[name].is_valid(), True).as_py()
                first = vectors_to_numpy(present[:1], place, first_row=row, nulls_as_nan=True)
                shape = first.shape[1:]
                if not all(shape):
                    raise ValueError(
                        f"{self.path}, row {row}, column {name!r} is empty. Remove it."
                    )
                break
            start += len(records)
        if all(shape):
            self.width, self.inner_shape = shape[-1], shape[:-1]

    def _use_numbers(self, names: list[str]) -> None:
        types = {name: self._types[name] for name in names}
        if blanks := [name for name, kind in types.items() if kind == pa.null()]:
            raise ValueError(
                f"{self.path}, column {blanks[0]!r} holds only nulls. Leave it out with --drop, or "
                "if it is data, leave out its rows with --skip-missing."
            )
        if others := [name for name, kind in types.items() if not _is_number(kind)]:
            raise ValueError(
                f"{self.path}, column {others[0]!r} holds {types[others[0]]}, not numbers. Pass "
                f"--keep NAME to carry a column along or --drop NAME to leave it out, for each of "
                f"{listing(others)}."
            )
        self.columns = self.feature_names = names
        self.is_table, self.width = True, len(names)
        self._stored = np.result_type(*{_numpy_dtype(kind) for kind in types.values()})
        if self._stored.kind == "f":
            self._extremes = {name: [] for name, kind in types.items() if _is_long_integer(kind)}

    @property
    def _beside_data(self) -> list[str]:
        """The columns that are read but are not data."""
        kept = [name for name in self.keep if name not in self._ranges]
        return kept if self.options.mask is None else [*kept, self.options.mask]

    def _batches(self, step: int) -> Iterator[Batch]:
        start, names = 0, list(dict.fromkeys([*self.columns, *self._beside_data]))
        for records in filter(len, self.records(step, names)):
            if self.is_table:
                missing = np.zeros(len(records), bool)
                columns = [self._numbers(records[n], n, start, missing) for n in self.columns]
                values = np.stack(columns).T
            else:
                values, missing = self._vectors(records[self.columns[0]], start)
            yield self._batch(values, missing, records, start)
            start += len(records)

    def _batch(
        self, values: NDArray[Any], missing: NDArray[np.bool_], columns: Any, start: int
    ) -> Batch:
        """Join rows to their kept columns and weights. A matrix's rows share its kept values."""
        kept, repeats = {}, math.prod(self.inner_shape)
        for name, kind in self.kept_types().items():
            ids = self._ranges.get(name)
            column = pa.array(ids[start : start + len(values) // repeats]) if ids else columns[name]
            if kind != self._types[name]:  # Arrow cannot cast a dictionary of views.
                column = pa.array(column.to_pylist(), kind)
            kept[name] = column.take(np.arange(len(values)) // repeats)
        mask = self.options.mask
        weights = None if mask is None else self._weights(columns[mask], start)
        return Batch(values, kept, weights, missing)

    def _numbers(self, column: Any, name: str, start: int, missing: NDArray[np.bool_]) -> Any:
        """Return a part of a table's column in the table's dtype, and mark its nulls `missing`."""
        if name in self._extremes and column.null_count < len(column):
            found = [*self._extremes[name], *map(int, pc.min_max(column).as_py().values())]
            self._extremes[name] = [min(found), max(found)]
        if not column.null_count:
            return np.asarray(column.to_numpy(zero_copy_only=False), self._stored)
        is_null = column.is_null().to_numpy(zero_copy_only=False)
        self._allow_nulls(is_null, name, start)
        missing |= is_null
        numbers = np.full(len(column), np.nan if self._stored.kind == "f" else 0, self._stored)
        numbers[~is_null] = column.drop_null().to_numpy(zero_copy_only=False)
        return numbers

    def _vectors(self, column: Any, start: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the rows as (rows, width) in the file's dtype, and which of them have a null."""
        name, shape = self.columns[0], (*self.inner_shape, self.width or 0)
        if column.null_count == len(column):
            self._allow_nulls(np.ones(len(column), bool), name, start)
            missing = np.ones(len(column) * math.prod(self.inner_shape), bool)
            return np.zeros((len(missing), shape[-1]), self.dtype), missing
        place, allowed = f"{self.path}, column {name!r}", self.options.may_leave_out
        if vector_dtype(column.type) is None:
            raise ValueError(
                f"{place} holds {column.type}, where other files have vectors. Write it again."
            )
        try:
            found = vectors_to_numpy(
                column, place, first_row=start, shape=shape, nulls_as_nan=allowed
            )
        except ValueError as error:
            hint = " Or pass --skip-missing." if "has a null" in str(error) else ""
            raise ValueError(f"{error}{hint}") from None
        values = found.reshape(-1, shape[-1])
        missing = np.zeros(len(values), bool)
        if values.dtype != self._stored:  # Integers with a null come as floats.
            missing |= np.isnan(values).any(axis=1)
            values = np.nan_to_num(values).astype(self._stored)
        return np.require(values, requirements="W").view(self.dtype), missing

    def _weights(self, column: Any, start: int) -> NDArray[Any]:
        place = f"{self.path}, the mask {self.options.mask!r}"
        if self.inner_shape and vector_dtype(column.type) is not None:
            shape = self.inner_shape
            found = vectors_to_numpy(column, place, first_row=start, shape=shape, nulls_as_nan=True)
            return found.ravel()
        if not (_is_number(column.type) or pa.types.is_null(column.type)):
            raise ValueError(f"{place} holds {column.type}. Give it one number for each row.")
        numbers = np.asarray(column.to_numpy(zero_copy_only=False), np.float64)
        return numbers.repeat(math.prod(self.inner_shape))

    def _allow_nulls(self, is_null: NDArray[np.bool_], name: str, start: int) -> None:
        if not self.options.may_leave_out:
            raise ValueError(
                f"{self.path}, row {start + is_null.argmax()} (counting from 0), column {name!r} "
                f"is empty (null or NaN). {MISSING_REMEDY}"
            )


def _is_number(kind: Any) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def _is_long_integer(kind: Any) -> bool:
    return kind in (pa.int64(), pa.uint64()) or (pa.types.is_decimal(kind) and kind.scale == 0)


def _numpy_dtype(kind: Any) -> np.dtype[Any]:
    return np.dtype(np.float64 if pa.types.is_decimal(kind) else kind.to_pandas_dtype())


def _without_views(kind: Any) -> Any:
    """Return the type with Polars' views of text made plain, since Arrow cannot pick their rows."""
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    if (
        pa.types.is_dictionary(kind)
        and (plain := _without_views(kind.value_type)) != kind.value_type
    ):
        return plain
    if isinstance(kind, LISTS) and (plain := _without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(plain)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    return kind
