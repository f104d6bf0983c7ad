"""Remember which shards of an output folder are finished, so that a rerun skips them."""

import hashlib
from pathlib import Path

from gpupca.io.dataset import Dataset
from gpupca.io.shard import file_stamp


class Journal:
    """A hidden file with one digest for each output that was written whole.

    A digest covers the model, the options, and the size and time of the input and the output.
    Change any of them, and the shard is written again.
    """

    def __init__(self, folder: Path, model_path: Path, dtype: str | None) -> None:
        self._path = folder / ".gpupca-finished"
        with model_path.open("rb") as file:
            self._job = hashlib.file_digest(file, "sha256").hexdigest(), dtype
        self._digests = set(self._path.read_bytes().split()) if self._path.exists() else set()

    def has(self, output: Path, rows: Dataset) -> bool:
        """Whether `output` holds these rows, as this job would write them."""
        return output.exists() and self._digest(output, rows) in self._digests

    def add(self, finished: list[tuple[Path, Dataset]]) -> None:
        """Record outputs that are in place."""
        with self._path.open("ab") as file:
            file.writelines(b"\n" + self._digest(output, rows) for output, rows in finished)

    def _digest(self, output: Path, rows: Dataset) -> bytes:
        sources = [(s.path.resolve(), s.options, s.stamp) for s in rows.shards]
        facts = self._job, sources, output.name, file_stamp(output)
        return hashlib.sha256(repr(facts).encode()).hexdigest().encode()
