"""List the files of data below a folder, and read the Hive partitions in their paths.

Arrow's own listing is not used, because it drops a broken link without a word, and fails on any
name that is not UTF-8.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from gpupca.io.model_file import is_model
from gpupca.io.record import Records
from gpupca.io.shard import damage_named
from gpupca.io.suffixes import JSON_LINES, READ

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_DELTA_LOG = "_delta_log"
_SAVED_STATE, _SAVED_INFO = "state.json", "dataset_info.json"  # `save_to_disk` writes these.


def list_folder(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the files of data in natural order, and the names of whatever else is visible."""
    found = dict(_walk(folder, {folder.resolve(), *folder.resolve().parents}))
    data, records = [path for path, is_data in found.items() if is_data], Records()
    scores = {path for path in data if records.entry(path)}
    if homes := {path.parent for path in data if path not in scores}:
        # A subfolder of scores is an earlier run's output. `overlap.py` judges any other scores.
        data = [path for path in data if path.parent in homes or path.parent == folder]
    # Beside or below another format, JSON Lines are as a rule the texts that were embedded.
    lines = {path for path in data if path.suffix.lower() in JSON_LINES}
    others = {path.parent for path in {*data} - lines - scores}
    data = [path for path in data if path not in lines or others.isdisjoint(path.parents)]
    if not data:
        raise ValueError(
            f"{folder} holds no {', '.join(READ)} file. Names that begin with _ or a dot are "
            "passed over: name them."
        )
    taken = set(data)
    return data, [str(path.relative_to(folder)) for path in found if path not in taken]


def partition_of(relative: Path) -> tuple[tuple[str, str | None], ...]:
    """Return the keys and values of the folders in a path, such as year=2024/lang=en/0.parquet."""
    pairs = (name.split("=", 1) for name in relative.parent.parts if "=" in name[1:])
    return tuple(
        (unquote(key), None if text == _HIVE_NULL else unquote(text)) for key, text in pairs
    )


def natural_key(path: Path) -> tuple[list[str | int], str]:
    """Return a key that sorts part2 before part10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield each visible path, and whether it is data. Links lead to each folder at most once."""
    # Hidden files include macOS's ._ twins and our own unfinished outputs.
    visible = sorted((path for path in folder.iterdir() if path.name[0] != "."), key=natural_key)
    if (folder / _DELTA_LOG).is_dir():
        raise ValueError(
            f"{folder} is a Delta table, whose folder also keeps the files of deleted and replaced "
            "rows. Name its current files, or export it as plain Parquet."
        )
    if (saved := _saved_files(folder)) is not None:
        yield from ((path, True) for path in saved)
        known = {*saved, folder / _SAVED_STATE, folder / _SAVED_INFO}
        yield from ((path, False) for path in visible if path not in known)
        return
    # `load_dataset` lists its files nowhere, but the caches of `map` have names of their own.
    caches = {*folder.glob("cache-*.arrow")} if (folder / _SAVED_INFO).is_file() else set()
    for path in visible:
        # Spark and Hadoop begin the names of unfinished files with _, and Arrow passes those over.
        # Only root may open lost+found, which lies at the top of a disk.
        if path.name[0] == "_" or path.name == "lost+found" or path in caches:
            yield path, False
        elif not path.is_dir():
            yield path, path.suffix.lower() in READ and not is_model(path)
        elif (real := path.resolve()) in seen:
            yield path, False
        else:
            seen.add(real)
            yield from _walk(path, seen)


def _saved_files(folder: Path) -> list[Path] | None:
    """Return the files of a Hugging Face data set, among which its `map` leaves caches of rows."""
    state = folder / _SAVED_STATE
    if not (state.is_file() and (folder / _SAVED_INFO).is_file()):
        return None
    with damage_named(state):
        files = json.loads(state.read_bytes())["_data_files"]
        return [folder / Path(file["filename"]).name for file in files]
