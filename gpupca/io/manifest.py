"""How scores are told from data: a folder's manifest, and the record beside a file of scores.

Both are JSON Lines. A manifest has the model's fingerprint and the dtype, then an entry for each
output. A record knows each file by a digest, as .npy and CSV have no place for a fingerprint.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any

from gpupca.io.shard import Shard, listing, repeated

MANIFEST = ".gpupca-manifest"
_RECORD = ".gpupca-finished"


def json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects in a file that may be absent, or have lines that a crash cut short."""
    with suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield from [value] if isinstance(value := json.loads(line), dict) else []


def scores_folder(folder: Path) -> Path | None:
    """Return the nearest folder with a manifest, among this one and those above it."""
    real = folder.resolve()
    return next((each for each in (real, *real.parents) if (each / MANIFEST).exists()), None)


def path_from(folder: Path, path: Path) -> str:
    """Return a path relative to the folder, which stays true if both are moved together."""
    return os.path.relpath(path, folder) if path.drive == folder.drive else str(path)


def record_scores(finished: Path, path: Path, shards: Sequence[Shard], model: str) -> None:
    """Record a `finished` file of the scores of these shards, before it is renamed to `path`."""
    folder = path.resolve().parent
    sources = {path_from(folder, shard.path.resolve()): _digest(shard.path) for shard in shards}
    entry = {"name": path.name, "digest": _digest(finished), "model": model, "sources": sources}
    # In a shared folder, the record may be another user's.
    with suppress(PermissionError), (folder / _RECORD).open("a") as file:
        file.write(f"\n{json.dumps(entry | {'arrays': shards[0].columns[:1]})}")


def scores_of_others(files: list[Path]) -> list[Path]:
    """Return the files that are on record as scores of another among them, which is unchanged."""
    entries, digest_of = _recorded(files), cache(_digest)
    read = {str(path.resolve()): path for path in files} if entries else {}

    def is_read(name: str, digest: str) -> bool:
        return name in read and digest_of(read[name]) == digest

    return [path for path in entries if any(starmap(is_read, entries[path]["sources"].items()))]


def check_one_model(stamps: dict[Path, str | None]) -> None:
    """Refuse a folder with scores among data, of several models, or twice of the same rows."""
    recorded, homes = _recorded(list(stamps)), cache(scores_folder)
    models = stamps | {path: entry["model"] for path, entry in recorded.items()}
    for path in (path for path in models if not models[path] and homes(path.parent)):
        models[path] = next(json_lines(Path(homes(path.parent) or "", MANIFEST)), {}).get("model")
    sources = [f"{s} {e.get('arrays')}" for e in recorded.values() for s in e["sources"].items()]
    if len(set(models.values())) > 1 or repeated(sources):
        raise ValueError(
            f"The scores {listing([path for path in models if models[path]], 4)} lie beside data, "
            "another model's scores or a copy. Name the files to read, or move the others."
        )


def _recorded(files: list[Path]) -> dict[Path, dict[str, Any]]:
    """Return the record's entry for each file that has one, under its own name or any other."""

    @cache
    def record(folder: Path) -> dict[Any, dict[Any, Any]]:
        by_digest = defaultdict[Any, dict[Any, Any]](dict)
        for entry in json_lines(folder / _RECORD):
            by_digest[entry.get("digest")] |= {entry.get("name"): entry, None: entry}
        return by_digest

    entries = {}
    for path in files:
        if record(folder := path.resolve().parent) and (named := record(folder)[_digest(path)]):
            entry = named.get(path.name, named[None])  # The scores of empty files are all alike.
            sources = {os.path.normpath(folder / name): x for name, x in entry["sources"].items()}
            entries[path] = entry | {"sources": sources}
    return entries


def _digest(path: Path) -> str:
    """Digest a file's size and 16 blocks of 16 KiB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(16):
            file.seek(block * max(size - 2**14, 0) // 15)
            digest.update(file.read(2**14))
    return digest.hexdigest()[:32]
