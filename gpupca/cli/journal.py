"""Enter a run's files in their folder's record, so that a later run knows them."""

import hashlib
import warnings
from collections import defaultdict
from pathlib import Path

from gpupca.io.dataset import Dataset
from gpupca.io.record import Entry, Records, as_sources, content_digest
from gpupca.io.score_schema import ScoreSchema
from gpupca.io.shard import file_stamp, listing


class Journal:
    """The entries of one run. `dtype` is the option as it was given."""

    def __init__(
        self, records: Records, schema: ScoreSchema, dtype: str | None, *, is_folder: bool
    ) -> None:
        self._records, self._schema, self._dtype = records, schema, dtype
        self._is_folder = is_folder
        self._waiting: dict[Path, list[Entry]] = defaultdict(list)

    def has(self, output: Path, rows: Dataset) -> bool:
        """Whether `output` holds these rows, as this run would write them."""
        entry = self._records.entry(output)
        return entry is not None and entry.job == self._job(output, rows)

    def add(self, output: Path, temporary: Path, rows: Dataset) -> None:
        """Describe a file that is about to be renamed to `output`."""
        real, former = output.resolve(), self._records.entry(output)
        entry = Entry(
            name=real.name,
            size=temporary.stat().st_size,
            digest=content_digest(temporary),
            model=self._schema.model,
            dtype=self._schema.dtype.name,
            sources=as_sources(rows.shards),
            is_shard=self._is_folder or (former is not None and former.is_shard),
            job=self._job(temporary, rows),
        )
        self._waiting[real.parent].append(entry)

    def commit(self) -> None:
        """Append the added entries, unless another run has got in their way since the checks."""
        while self._waiting:
            folder, entries = self._waiting.popitem()
            record = self._records[folder]
            if names := [new.name for new in record.read_on() if _clashes(new, entries)]:
                raise ValueError(
                    f"Another run has just written {listing(names)} in {folder}, with another "
                    "model or other inputs. Give each run its own output."
                )
            try:
                record.append(entries)
            except PermissionError as error:  # In /tmp, the record may be another user's.
                warnings.warn(f"The scores are not on record: {error}.", stacklevel=1)

    def _job(self, file: Path, rows: Dataset) -> str:
        """Digest the model, the options, and the size and time of the inputs and the output."""
        sources = [(shard.path.resolve(), shard.options, shard.stamp) for shard in rows.shards]
        facts = self._schema.model, self._dtype, sources, file_stamp(file)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _clashes(new: Entry, ours: list[Entry]) -> bool:
    if new.is_shard and ours[0].is_shard and new.model != ours[0].model:
        return True
    return any(entry.name == new.name and new.lost_to(entry.sources) for entry in ours)
