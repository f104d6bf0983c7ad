"""Enter a run's files in their folder's record, so that a later run knows them."""

import hashlib
import warnings
from collections import defaultdict
from pathlib import Path

from gpupca.cli.targets import OutputPlan
from gpupca.io.dataset import Dataset
from gpupca.io.record import Entry, Records, as_sources, content_digest
from gpupca.io.score_schema import ScoreSchema
from gpupca.io.shard import file_stamp, listing


class Journal:
    """The entries that one run will add to the records."""

    def __init__(self, records: Records, schema: ScoreSchema, plan: OutputPlan) -> None:
        self._records, self._schema, self._plan = records, schema, plan
        self._waiting: dict[Path, list[Entry]] = defaultdict(list)

    def has(self, output: Path, rows: Dataset) -> bool:
        """Return whether `output` already holds these rows, as this run would write them."""
        entry = self._records.entry(output)
        return entry is not None and entry.job == self._job(output, rows)

    def add(self, output: Path, temporary: Path, rows: Dataset) -> None:
        """Describe a file that is about to be renamed to `output`."""
        real, former = output.resolve(), self._records.entry(output)
        entry = Entry(
            name=real.name,
            size=temporary.stat().st_size,
            digest=content_digest(temporary),
            model=self._schema.fingerprint,
            dtype=self._schema.dtype.name,
            sources=as_sources(rows.shards),
            is_shard=bool(self._plan.folder or (former and former.is_shard)),
            job=self._job(temporary, rows),
            depth=self._depth(output, former),
        )
        self._waiting[real.parent].append(entry)

    def commit(self) -> None:
        """Append the added entries, unless another run has since written files that clash."""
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

    def _depth(self, output: Path, former: Entry | None) -> int:
        """Count the subfolders below the set's folder. A file stays in the set that it was in."""
        own = len(output.relative_to(self._plan.folder or output.parent).parts) - 1
        return max(own, former.depth if former else 0)

    def _job(self, file: Path, rows: Dataset) -> str:
        """Digest the model, the options, and the size and time of the inputs and the output."""
        sources = [(shard.path.resolve(), shard.options, shard.stamp) for shard in rows.shards]
        facts = self._schema.fingerprint, self._plan.dtype, rows.keep, sources, file_stamp(file)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _clashes(theirs: Entry, ours: list[Entry]) -> bool:
    if theirs.is_shard and ours[0].is_shard and theirs.model != ours[0].model:
        return True
    return any(entry.name == theirs.name and theirs.lost_to(entry.sources) for entry in ours)
