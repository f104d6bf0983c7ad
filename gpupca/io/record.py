"""A folder's record of the scores in it: which model wrote each file, and from which inputs."""

import hashlib
import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

RECORD_NAME = ".gpupca-finished"

_BLOCKS, _BLOCK_BYTES = 16, 2**14


@dataclass(frozen=True)
class Entry:
    """One file of scores. It describes a file only while the size and the digest match."""

    name: str
    size: int
    digest: str
    model: str  # The model's fingerprint
    dtype: str
    sources: dict[str, str]  # Each input's absolute path, and its digest
    is_shard: bool  # Whether it is one of a set that `-o FOLDER/` wrote
    job: str  # A digest that changes when the file must be written again

    def shares_source(self, sources: dict[str, str]) -> bool:
        """Whether one of these files is one of its inputs, perhaps edited or moved since."""
        same_content = set(self.sources.values()) & set(sources.values())
        return bool(same_content or self.sources.keys() & sources.keys())


class Record:
    """A hidden file with a line of JSON for each entry. Processes share it by only appending."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offset = 0
        self._by_size: dict[int, list[Entry]] = defaultdict(list)
        self.latest: dict[str, Entry] = {}  # By name, whatever has become of the file
        self.has_bare_digests = False  # Such lines tell of scores, but not of their model.
        self.read_on()

    def read_on(self) -> list[Entry]:
        """Take in and return the entries that were appended since the last reading."""
        text, entries = b"", []
        with suppress(OSError), (self._folder / RECORD_NAME).open("rb") as file:
            file.seek(self._offset)
            text = file.read()
        self._offset += text.rfind(b"\n") + 1  # Another process may be writing the last line.
        for line in text.splitlines():
            self.has_bare_digests |= bool(re.fullmatch(rb"[0-9a-f]{64}", line))
            with suppress(ValueError, TypeError, AttributeError):  # A crash can cut a line short.
                entry = Entry(**json.loads(line))
                sources = {os.path.normpath(self._folder / p): d for p, d in entry.sources.items()}
                entries.append(replace(entry, sources=sources))
        for entry in entries:
            self.latest[entry.name] = entry
            self._by_size[entry.size].append(entry)
        return entries

    def entry(self, path: Path) -> Entry | None:
        """Return the entry of a file in this folder, even if the file has been renamed."""
        sized = self._by_size.get(path.stat().st_size, [])
        digest = content_digest(path) if sized else None
        found = [entry for entry in sized if entry.digest == digest]
        named = [entry for entry in found if entry.name == path.name]
        return named[-1] if named else replace(found[-1], is_shard=False) if found else None

    def append(self, entries: list[Entry]) -> None:
        """Add entries. Inputs are stored relative to the folder, so that both may move."""
        lines = []
        for entry in entries:
            sources = {self._relative(path): digest for path, digest in entry.sources.items()}
            lines.append(f"\n{json.dumps(asdict(replace(entry, sources=sources)))}\n")
        with (self._folder / RECORD_NAME).open("ab") as file:
            file.write("".join(lines).encode())

    def _relative(self, path: str) -> str:
        try:
            return os.path.relpath(path, self._folder)
        except ValueError:  # It is on another of Windows' drives.
            return path


class Records(dict[Path, Record]):
    """The record of each folder, by its resolved path, read when it is first asked for."""

    def __missing__(self, folder: Path) -> Record:
        return self.setdefault(folder, Record(folder))

    def entry(self, path: Path) -> Entry | None:
        """Return the entry of the file that `path` leads to, if it has one."""
        real = path.resolve()
        return self[real.parent].entry(real) if real.is_file() else None


def as_sources(paths: list[Path]) -> dict[str, str]:
    """Describe input files as an entry does."""
    return {str(path.resolve()): content_digest(path) for path in paths}


def content_digest(path: Path) -> str:
    """Digest a file's size and 256 KiB spread evenly over it, which is all of a small file."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(_BLOCKS):
            file.seek(block * max(size - _BLOCK_BYTES, 0) // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]
