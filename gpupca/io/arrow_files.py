"""Read Parquet, and Arrow's own format as a file (Feather) or a stream (Hugging Face's)."""

import mmap
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from gpupca.io.shard import ReadOptions, parsing
from gpupca.io.tables import Table

# Arrow holds up to 3 MB of pages for each open column: 1.3 GB for a table of 384. Row groups that
# are over both limits are unpacked a few columns at a time.
_MAX_OPEN_COLUMNS = 64
_MAX_GROUP_BYTES = 2**26


class ParquetTable(Table):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self._open() as file:
            schema, self._n_records = file.schema_arrow, int(file.metadata.num_rows)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self._group_bytes = max((group.total_byte_size for group in groups), default=0)
        self.set_schema(schema, self._n_records)

    def stored_batches(self, names: list[str], size: int) -> Iterator[Any]:
        is_wide, count = len(names) > _MAX_OPEN_COLUMNS and self._group_bytes > _MAX_GROUP_BYTES, 0
        with self._open() as file:
            batches = partial(file.iter_batches, size, use_threads=False)
            groups = range(file.num_row_groups)
            for records in _unpacked(batches, groups, names) if is_wide else batches(columns=names):
                count += len(records)
                yield records
            if count != self._n_records:
                raise EOFError(f"it gave {count} of its {self._n_records} rows")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # By default Arrow reads a whole row group ahead, and a row group may be the whole file.
        with parsing(self.path), pa.OSFile(str(self.path)) as source:
            yield pq.ParquetFile(
                source, pre_buffer=False, buffer_size=2**16, page_checksum_verification=True
            )


def _unpacked(batches: Callable[..., Any], groups: range, names: list[str]) -> Iterator[Any]:
    """Copy each row group to a temporary file a few columns at a time, and join their batches."""
    step = _MAX_OPEN_COLUMNS
    for group in groups:
        with tempfile.TemporaryFile() as file:
            starts = defaultdict(list)  # for each batch, where each of its parts lies in the file
            for first in range(0, len(names), step):
                parts = batches(row_groups=[group], columns=names[first : first + step])
                for index, part in enumerate(parts):
                    starts[index].append(file.tell())
                    with pa.ipc.new_stream(file, part.schema) as writer:
                        writer.write(part)
            for offsets in starts.values():
                columns: dict[str, Any] = {}
                for offset in offsets:
                    file.seek(offset)
                    part = pa.ipc.open_stream(file).read_next_batch()
                    columns |= dict(zip(part.schema.names, part.columns, strict=True))
                yield pa.record_batch(columns)


class ArrowTable(Table):
    """The file is mapped, since it may be one record batch, and pages are released once read."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with parsing(path):
            buffer, release, reader = self._open()
            list(reader.schema.names)  # A damaged name shows only when it is decoded.
            if isinstance(reader, pa.ipc.RecordBatchStreamReader):
                count = sum(len(records) for records in reader if not release())
            else:  # A file is often compressed, and this does not unpack it.
                count = ds.IpcFileFormat().make_fragment(buffer).count_rows()
        self.set_schema(reader.schema, count)

    def stored_batches(self, names: list[str], size: int) -> Iterator[Any]:
        with parsing(self.path):
            _, release, batches = self._open()
            if isinstance(batches, pa.ipc.RecordBatchFileReader):
                batches = map(batches.get_batch, range(batches.num_record_batches))
            # Arrow would copy a whole batch out of the mapping if it were asked for some columns.
            for records in (stored.select(names) for stored in batches):
                records.validate(full=True)  # A damaged offset would be followed out of the file.
                for start in range(0, len(records), size):
                    # The copy outlives the mapping, and the file may then be changed.
                    copies = [pa.concat_arrays([c]) for c in records.slice(start, size).columns]
                    release()
                    yield pa.record_batch(copies, schema=records.schema)

    def _open(self) -> tuple[Any, Callable[[], Any], Any]:
        """Return the file's bytes, a function that releases the pages read so far, and a reader."""
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        can_release = hasattr(mapping, "madvise")  # Windows cannot.
        release = partial(mapping.madvise, mmap.MADV_DONTNEED) if can_release else lambda: None
        open_ipc = pa.ipc.open_file if mapping[:6] == b"ARROW1" else pa.ipc.open_stream
        return pa.py_buffer(mapping), release, open_ipc(pa.py_buffer(mapping))
