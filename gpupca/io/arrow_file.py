"""Read Arrow's own format, as a file (Feather) or as a stream (Hugging Face's data sets)."""

import mmap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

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
            self._schema = self._open(_mapped(path)[0], []).schema
            self._places = {name: place for place, name in enumerate(self._schema.names)}
            # A compressed batch is unpacked to be counted, so only its narrowest column is read.
            nested = [pa.types.is_nested(kind) for kind in self._schema.types]
            narrow = [nested.index(min(nested))] if nested else []
            self.n_records = sum(len(records) for records, _ in self._stored_batches(narrow))
        self.choose_columns(self._schema, is_empty=self.n_records == 0)

    def records(self, step: int, columns: list[str]) -> Iterator[Any]:
        places = sorted(self._places[name] for name in columns)
        with damage_named(self.path):
            for records, release in self._stored_batches(places):
                records.validate(full=True)  # A damaged offset would be followed out of the file.
                for start in range(0, len(records), step):
                    part = records.slice(start, step)
                    # The copy outlives the mapping, and the file may then be changed.
                    copies = [pa.concat_arrays([column]) for column in part.columns]
                    release()
                    yield pa.record_batch(copies, schema=part.schema)

    def _stored_batches(self, places: list[int]) -> Iterator[tuple[Any, Callable[[], None]]]:
        """Yield these columns of each record batch, with a function that frees the mapped pages."""
        buffer, release = _mapped(self.path)
        reader = self._open(buffer, places)
        batches = reader
        if not self._is_stream:
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for records in batches:
            yield records, release
            release()

    def _open(self, buffer: Any, places: list[int]) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=places, use_threads=False)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(
            buffer, options=options
        )


def _mapped(path: Path) -> tuple[Any, Callable[[], None]]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if not hasattr(mapping, "madvise"):  # Windows lacks it.
        return pa.py_buffer(mapping), lambda: None
    return pa.py_buffer(mapping), partial(mapping.madvise, mmap.MADV_DONTNEED)
