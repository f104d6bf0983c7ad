"""Read Parquet files."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupca.io.columnar import ColumnarShard
from gpupca.io.limits import UnreadableError
from gpupca.io.raw import column_major_blocks
from gpupca.io.shard import Batch, ReadOptions, damage_named

# Arrow holds up to 3 MB of pages for each open column, which took 1.3 GB on a table of 384. A table
# that is over both of these chosen limits is read one column at a time.
_MAX_OPEN_COLUMNS = 64
_MAX_GROUP_BYTES = 2**26


class ParquetShard(ColumnarShard):
    """A .parquet file."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self._open() as file:
            schema, self.n_records = file.schema_arrow, int(file.metadata.num_rows)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self._group_bytes = max((group.total_byte_size for group in groups), default=0)
        self.choose_columns(schema, is_empty=self.n_records == 0)

    def records(self, step: int, columns: list[str]) -> Iterator[Any]:
        count = 0
        with self._open() as file:
            for records in file.iter_batches(step, columns=columns, use_threads=False):
                count += len(records)
                yield records
            self._check_count(count)

    def _batches(self, step: int) -> Iterator[Batch]:
        is_large = len(self.columns) > _MAX_OPEN_COLUMNS and self._group_bytes > _MAX_GROUP_BYTES
        return self._column_by_column(step) if is_large else super()._batches(step)

    def _column_by_column(self, step: int) -> Iterator[Batch]:
        """Unpack each row group into a temporary file, one column at a time, and read that."""
        start = 0
        for n_rows, read_column in self._row_groups():
            with tempfile.TemporaryFile() as unpacked:
                missing = np.zeros(n_rows, bool)
                for name in self.columns:
                    unpacked.write(self._numbers(read_column(name), name, start, missing).data)
                others = {name: read_column(name) for name in self._beside_data}
                unpacked.seek(0)
                shape, row = (n_rows, len(self.columns)), 0
                for block in column_major_blocks(unpacked, shape, self._stored, step):
                    rows = slice(row, row + len(block))
                    beside = {name: column[rows] for name, column in others.items()}
                    yield self._batch(block, missing[rows], beside, start + row)
                    row += len(block)
            start += row
        with damage_named(self.path):
            self._check_count(start)

    def _row_groups(self) -> Iterator[tuple[int, Callable[[str], Any]]]:
        """Yield, for each row group, its length and a function that reads one of its columns."""

        def read(index: int, name: str) -> Any:
            with damage_named(self.path):
                return file.read_row_group(index, [name], use_threads=False)[name].combine_chunks()

        with self._open() as file:
            for index in range(file.num_row_groups):
                yield file.metadata.row_group(index).num_rows, partial(read, index)

    def _check_count(self, count: int) -> None:
        if count != self.n_records:
            raise EOFError(f"it gave {count} of its {self.n_records} rows")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # By default Arrow reads a whole row group ahead, and a row group may be the whole file.
        with damage_named(self.path), pa.OSFile(str(self.path)) as source:
            try:
                yield pq.ParquetFile(
                    source, pre_buffer=False, buffer_size=2**16, page_checksum_verification=True
                )
            except pa.ArrowInvalid as error:
                if "Expected all lists to be of size" not in str(error):
                    raise
                raise UnreadableError(
                    f"{self.path} has null rows in a column of fixed-size lists, which pyarrow "
                    f"{pa.__version__} cannot read. Upgrade pyarrow, or save a plain list column."
                ) from error
