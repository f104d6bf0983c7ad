"""A folder's record of the scores in it: which model wrote each file, and from which inputs."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from pathlib import Path
from typing import NamedTuple

from gpupca.io.shard import Shard

RECORD_NAME = ".gpupca-finished"

_BLOCKS, _BLOCK_BYTES = 16, 2**14  # These were chosen so that a digest is quick for any file.


class Source(NamedTuple):
    """One input of a file of scores."""

    path: str
    digest: str
    # This names the array or list column that was read, if any. It is None in older records.
    array: str | None


@dataclass(frozen=True)
class Entry:
    """One file of scores. It describes a file only while the size and the digest match."""

    name: str
    size: int
    digest: str
    model: str  # This is the model's fingerprint.
    dtype: str
    sources: list[Source]
    is_shard: bool  # A shard is one of a set that `-o FOLDER/` wrote.
    job: str  # This digest changes when the file must be written again.
    depth: int = 0  # A shard lies this many subfolders below its set's FOLDER/.

    def home(self, path: Path) -> Path:
        """Return the folder of the set to which the file at `path` belongs."""
        return Path(os.path.normpath(path.parent.resolve().joinpath(*[".."] * self.depth)))

    def lost_to(self, inputs: list[Source]) -> list[Source]:
        """Return the sources whose scores would be lost if those of `inputs` replaced the file.

        A source that is gone may be lost, but only if another is still read from its old path.
        Otherwise one file in common, even an empty one, would make two corpora pass for one.
        """
        # The set holds each input by its digest and by its identity, with and without its array.
        read: set[tuple[object, str | None]] = set()
        for new in inputs:
            read |= set(product([new.digest, _key(new)], [new.array, None]))
        lost = [old for old in self.sources if (_key(old), old.array) not in read]
        is_rerun = any(os.path.exists(old.path) for old in set(self.sources) - set(lost))
        return [old for old in lost if os.path.exists(old.path) or not is_rerun]


def _key(source: Source) -> object:
    # A digest only samples its file, so it counts only if the path leads nowhere.
    return file_identity(Path(source.path)) if os.path.exists(source.path) else source.digest


class Record:
    """A hidden file with a line of JSON for each entry. Processes share it by only appending."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offset = 0
        self._by_size: dict[int, list[Entry]] = defaultdict(list)
        self.latest: dict[str, Entry] = {}  # These are by name, and a file may have changed since.
        self.has_bare_digests = False  # Old records list bare digests, which name no model.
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
            # A crash can cut a line short.
            with suppress(ValueError, TypeError, AttributeError, KeyError):
                fields = json.loads(line)
                digests, arrays = fields.pop("sources"), fields.pop("arrays", [])
                sources = [
                    Source(os.path.normpath(self._folder / path), digest, array)
                    for (path, digest), array in zip_longest(digests.items(), arrays)
                ]
                entries.append(Entry(**fields, sources=sources))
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
        if named or not found:
            return named[-1] if named else None
        return replace(found[-1], is_shard=False, depth=0)  # A renamed file has left its set.

    def append(self, entries: list[Entry]) -> None:
        """Add entries. Inputs are stored relative to the folder, so that both may move."""
        lines = []
        for entry in entries:
            fields = vars(entry) | {
                "sources": {self._relative(source.path): source.digest for source in entry.sources},
                "arrays": [source.array for source in entry.sources],
            }
            lines.append(f"\n{json.dumps(fields)}\n")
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


def as_sources(shards: Iterable[Shard]) -> list[Source]:
    """Describe open input files for the record."""
    return [
        Source(
            str(s.path.resolve()), content_digest(s.path), "" if s.is_table else "".join(s.columns)
        )
        for s in shards
    ]


def file_identity(path: Path) -> object:
    """Return what all the names of one file share, its links included."""
    status = path.stat()
    # Some network disks give every file the number 0.
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def content_digest(path: Path) -> str:
    """Digest a file's size and 256 KiB spread evenly over it, which is all of a small file."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(_BLOCKS):
            file.seek(block * max(size - _BLOCK_BYTES, 0) // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]
