"""Read a Parquet file's numeric columns, or its one column of lists."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpupca.backends.integers import refuse_blurred
from gpupca.io.raw import column_major_blocks
from gpupca.io.row_labels import label_places
from gpupca.io.shard import Batch, ReadOptions, Shard, damage_named, listing

# This cap was chosen because decoding lists and kept text takes far more memory than the values.
_MAX_BATCH_ROWS = 2**14
# Arrow holds up to 3 MB of pages for each open column, which took 1.3 GB on a table of 384. A table
# that is over both of these chosen limits is read one column at a time.
_MAX_OPEN_COLUMNS = 64
_MAX_GROUP_BYTES = 2**26


class ParquetShard(Shard):
    """A .parquet file."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self._open() as file:
            schema, self._n_rows = file.schema_arrow, int(file.metadata.num_rows)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self._group_bytes = max((group.total_byte_size for group in groups), default=0)
            types = dict(zip(schema.names, schema.types, strict=True))
            index = (schema.pandas_metadata or {}).get("index_columns", [])
        # This keeps the least and largest value of each integer column that float64 may round.
        self._extremes: dict[str, list[int]] = {}
        names = self.unclaimed(schema.names)
        lists = [name for name in options.columns or names if _is_number_list(types[name])]
        if len(lists) > 1 or (lists and len(options.columns) > 1):
            choices = listing(options.columns or lists)
            raise ValueError(f"{path} holds {choices}. Pick one list column with --column.")
        if lists:
            self._use_list(lists[0], types[lists[0]])
        else:
            labels = [*index, *(schema.names[place] for place in label_places(schema.names))]
            self._use_numbers({name: types[name] for name in self.table_columns(names, labels)})
        self.dtype = self.real_dtype(self._stored)
        self.note_unused(names)

    @property
    def n_rows(self) -> int:
        return self._n_rows

    def batches(self) -> Iterator[Batch]:
        start = 0
        step = min(self.batch_rows(), _MAX_BATCH_ROWS)
        is_large = len(self.columns) > _MAX_OPEN_COLUMNS and self._group_bytes > _MAX_GROUP_BYTES
        for stored in self._column_by_column(step) if is_large else self._side_by_side(step):
            values = stored.values.view(self.dtype)
            self.check_finite(values, start)
            yield Batch(values, stored.kept)
            start += len(values)
        if start != self.n_rows:
            raise ValueError(
                f"{self.path} is damaged: it gave {start} of its {self.n_rows} rows. Copy it again."
            )
        for name, extremes in self._extremes.items():
            if extremes:
                refuse_blurred(min(extremes), max(extremes), f"{self.path}, column {name!r}")

    def _side_by_side(self, step: int) -> Iterator[Batch]:
        start = 0
        for records in self._records(step, [*self.columns, *self.options.keep]):
            if self.is_table:
                stored = np.stack([self._numbers(records[n], n, start) for n in self.columns]).T
            else:
                stored = self._unnest(records, start)
            yield Batch(stored, {name: records[name] for name in self.options.keep})
            start += len(stored)

    def _column_by_column(self, step: int) -> Iterator[Batch]:
        """Unpack each row group into a temporary file, one column at a time, and read that."""
        start = 0
        for read_column in self._row_groups():
            with tempfile.TemporaryFile() as unpacked:
                for name in self.columns:
                    column = read_column(name)
                    unpacked.write(self._numbers(column, name, start).data)
                kept = {name: read_column(name) for name in self.options.keep}
                unpacked.seek(0)
                shape, row = (len(column), len(self.columns)), 0
                for block in column_major_blocks(unpacked, shape, self._stored, step):
                    yield Batch(block, {name: c.slice(row, len(block)) for name, c in kept.items()})
                    row += len(block)
            start += row

    def _row_groups(self) -> Iterator[Callable[[str], Any]]:
        """Yield, for each row group, a function that reads one of its columns."""

        def read(index: int, name: str) -> Any:
            with damage_named(self.path):
                return file.read_row_group(index, [name], use_threads=False)[name].combine_chunks()

        with self._open() as file:
            yield from (partial(read, index) for index in range(file.num_row_groups))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # By default Arrow reads a whole row group ahead, and a row group may be the whole file.
        with damage_named(self.path), pa.OSFile(str(self.path)) as source:
            yield pq.ParquetFile(
                source, pre_buffer=False, buffer_size=2**16, page_checksum_verification=True
            )

    def _records(self, step: int, columns: list[str]) -> Iterator[Any]:
        with self._open() as file:
            unique = list(dict.fromkeys(columns))
            yield from filter(len, file.iter_batches(step, columns=unique, use_threads=False))

    def _use_list(self, name: str, kind: Any) -> None:
        self.columns, self.list_column = [name], name
        self._stored = _numpy_dtype(kind.value_type)
        first = next(self._records(1, [name]), None)
        self.width = None if first is None else len(first[name][0].as_py() or ())
        if self.width == 0:
            raise ValueError(f"{self.path}, row 0, column {name!r} is empty. Remove the row.")

    def _use_numbers(self, types: dict[str, Any]) -> None:
        if others := [name for name, kind in types.items() if not _is_number(kind)]:
            raise ValueError(
                f"{self.path}, column {others[0]!r} holds {types[others[0]]}, not numbers. Pass "
                f"--keep NAME to carry a column along or --drop NAME to leave it out, for each of "
                f"{listing(others)}."
            )
        self.columns = self.feature_names = list(types)
        self.is_table, self.width = True, len(types)
        self._stored = np.result_type(*{_numpy_dtype(kind) for kind in types.values()})
        if self._stored.kind == "f":
            self._extremes = {name: [] for name, kind in types.items() if _is_long_integer(kind)}

    def _numbers(self, column: Any, name: str, start: int) -> NDArray[Any]:
        """Return a part of one column, which begins at row `start`, in the table's dtype."""
        self._check_filled(column, name, start)
        if name in self._extremes and len(column):
            found = [*self._extremes[name], *map(int, pc.min_max(column).as_py().values())]
            self._extremes[name] = [min(found), max(found)]
        return np.asarray(column.to_numpy(zero_copy_only=False), self._stored)

    def _unnest(self, records: Any, start: int) -> NDArray[Any]:
        name = self.columns[0]
        self._check_filled(records[name], name, start)
        lengths = pc.list_value_length(records[name]).to_numpy()
        if (wrong := np.flatnonzero(lengths != self.width)).size:
            raise ValueError(
                f"{self.path}, row {start + wrong[0]} (counting from 0), column {name!r} has "
                f"{lengths[wrong[0]]} values, where row 0 has {self.width}. Make them one length."
            )
        flat = records[name].flatten()
        self._check_filled(flat, name, start, per_row=lengths[0])
        values = np.asarray(flat.to_numpy(zero_copy_only=False, writable=True), self._stored)
        return values.reshape(len(records), -1)

    def _check_filled(self, array: Any, name: str, start: int, per_row: int = 1) -> None:
        if array.null_count:
            row = start + pc.index(array.is_null(), True).as_py() // int(per_row)
            raise ValueError(
                f"{self.path}, row {row} (counting from 0), column {name!r} is empty (null or "
                "NaN). Remove the row or fill in the value."
            )


def _is_number(kind: Any) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def _is_long_integer(kind: Any) -> bool:
    return kind in (pa.int64(), pa.uint64()) or (pa.types.is_decimal(kind) and kind.scale == 0)


def _is_number_list(kind: Any) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    return isinstance(kind, lists) and _is_number(kind.value_type)


def _numpy_dtype(kind: Any) -> np.dtype[Any]:
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    dtype: np.dtype[Any] = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
    return dtype
