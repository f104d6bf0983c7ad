"""Read Arrow's own format, as a file (Feather) or as a stream (Hugging Face's data sets)."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from gpupca.io.columnar import ColumnarShard
from gpupca.io.shard import ReadOptions, damage_named

_FILE_MAGIC, _OLD_FEATHER_MAGIC = b"ARROW1", b"FEA1"


class ArrowShard(ColumnarShard):
    """An .arrow or .feather file.

    It is mapped, because one record batch may be the whole file. Mapped pages count as the
    process's memory, so they are handed back as soon as they have been read.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with path.open("rb") as file:
            start = file.read(len(_FILE_MAGIC))
        if start.startswith(_OLD_FEATHER_MAGIC):
            raise ValueError(f"{path} is in Feather's version 1. Save it again as version 2.")
        self._is_stream = start != _FILE_MAGIC
        with damage_named(path):
            buffer, release = _mapped(path)
            schema, batches = self._open(buffer)
            list(schema.names)  # A damaged name shows only when it is decoded.
            self.n_records = 0
            if self._is_stream:
                for records in batches:
                    self.n_records += len(records)
                    release()
            else:  # A file is often compressed, and this counts without unpacking it.
                self.n_records = ds.IpcFileFormat().make_fragment(buffer).count_rows()
        self.choose_columns(schema, is_empty=self.n_records == 0)

    def records(self, step: int, columns: list[str]) -> Iterator[Any]:
        with damage_named(self.path):
            buffer, release = _mapped(self.path)
            # Arrow would copy a whole batch out of the mapping if it were asked for some columns.
            for stored in self._open(buffer)[1]:
                records = stored.select(columns)
                records.validate(full=True)  # A damaged offset would be followed out of the file.
                for start in range(0, len(records), step):
                    part = records.slice(start, step)
                    # The copy outlives the mapping, and the file may then be changed.
                    copies = [pa.concat_arrays([column]) for column in part.columns]
                    release()
                    yield pa.record_batch(copies, schema=part.schema)

    def _open(self, buffer: Any) -> tuple[Any, Iterable[Any]]:
        """Return the schema and the record batches."""
        if self._is_stream:
            reader = pa.ipc.open_stream(buffer)
            return reader.schema, reader
        reader = pa.ipc.open_file(buffer)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _mapped(path: Path) -> tuple[Any, Callable[[], None]]:
    """Return the file's bytes, and a function that hands back the pages read so far."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if not hasattr(mapping, "madvise"):  # Windows lacks it.
        return pa.py_buffer(mapping), lambda: None
    return pa.py_buffer(mapping), partial(mapping.madvise, mmap.MADV_DONTNEED)
