"""The manifest of a folder of scores, and the record that earlier releases kept beside scores.

A manifest is JSON Lines: the model's fingerprint and the dtype, then an entry for each output.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gpupca.io.shard import listing, repeated

MANIFEST = ".gpupca-manifest"
_OLD_RECORD = ".gpupca-finished"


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


def old_scores_of_others(files: list[Path]) -> list[Path]:
    """Return the files that an old record lists as scores of others among them."""
    entries = _old_entries(files)
    read = {str(path.resolve()) for path in files} if entries else set()
    return [path for path, entry in entries.items() if read.intersection(entry["sources"])]


def check_one_model(stamps: dict[Path, str | None]) -> None:
    """Refuse a folder with scores among data, of several models, or twice of the same rows."""
    old, homes = _old_entries(list(stamps)), cache(scores_folder)
    models = {path: old[path]["model"] if path in old else stamp for path, stamp in stamps.items()}
    for path in (path for path in models if not models[path] and homes(path.parent)):
        models[path] = next(json_lines(Path(homes(path.parent) or "", MANIFEST)), {}).get("model")
    sources = [f"{e['sources']} {e.get('arrays')}" for e in old.values()]
    if len(set(models.values())) > 1 or repeated(sources):
        raise ValueError(
            f"The scores {listing([path for path in models if models[path]], 4)} lie beside data, "
            "another model's scores or a copy. Name the files to read, or move the others."
        )


def _old_entries(files: list[Path]) -> dict[Path, dict[str, Any]]:
    """Return the old record's entry for each file that has one, under any name."""
    record = cache(lambda folder: {e.get("digest"): e for e in json_lines(folder / _OLD_RECORD)})
    entries = {}
    for path in files:
        if record(folder := path.resolve().parent) and (entry := record(folder).get(_digest(path))):
            sources = [os.path.normpath(folder / source) for source in entry["sources"]]
            entries[path] = entry | {"sources": sources}
    return entries


def _digest(path: Path) -> str:
    """Digest a file's size and 16 blocks of 16 KiB, as the old record does."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(16):
            file.seek(block * max(size - 2**14, 0) // 15)
            digest.update(file.read(2**14))
    return digest.hexdigest()[:32]
