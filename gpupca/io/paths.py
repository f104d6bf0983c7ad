"""Find the files that the user means, and the format of each.

Arrow's listing is not used: it drops a broken link silently, and fails on names that are not UTF-8.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from gpupca.io.manifest import MANIFEST, scores_of_others
from gpupca.io.model_file import is_model
from gpupca.io.shard import listing, parsing

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# suffix: what opens such a file, in gpupca.io
FORMATS = {
    ".npy": "array_files.open_npy",
    ".npz": "array_files.open_npz",
    ".safetensors": "array_files.open_tensors",
    **dict.fromkeys([".fvecs", ".bvecs", ".fbin", ".u8bin", ".i8bin"], "array_files.open_vectors"),
    **dict.fromkeys([".pt", ".pth"], "torch_file.open_torch"),
    ".parquet": "arrow_files.ParquetTable",
    **dict.fromkeys([".arrow", ".feather", ".ipc", ".arrows"], "arrow_files.ArrowTable"),
    **dict.fromkeys([".csv", ".tsv"], "csv_file.CsvTable"),
    **dict.fromkeys([".jsonl", ".ndjson"], "json_lines.JsonLines"),
    **dict.fromkeys([".vec", ".txt"], "word_vectors.WordVectors"),
}
_TEXT = (".csv", ".tsv", ".jsonl", ".ndjson", ".vec", ".txt")
_CODECS = (".gz", ".bz2", ".xz", ".zst", ".lz4")
# Their folders keep the files of deleted and replaced rows.
_VERSIONED = {"_delta_log": "Delta", "metadata/*.metadata.json": "Iceberg", ".hoodie": "Hudi"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def uncompressed(path: Path) -> Path:
    """Return the path without a suffix such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in (*_CODECS, ".zip", ".gzip") else path


def format_of(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def opener_of(path: Path) -> str:
    suffix, last = format_of(path), path.suffix.lower()
    if last not in FORMATS and not (last in _CODECS and suffix in _TEXT):
        raise ValueError(
            f"Cannot read {path}: its name must end in one of {', '.join(FORMATS)}. Only text may "
            f"be compressed, as {', '.join(_CODECS)}."
        )
    return FORMATS[suffix]


def find_files(paths: Paths) -> tuple[dict[Path, Path], list[Path], list[str]]:
    """Return each file once, the folders that were named, and notes on what was passed over.

    Each file maps to its path below its folder, or to its name. A folder's are in natural order.
    """
    found: dict[object, tuple[Path, Path]] = {}
    folders, notes = [], []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir():
            inside, others = list_folder(path)
            folders.append(path)
            notes += [f"not read in {path}: {listing(others)}"] if others else []
        elif not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        else:
            inside = [path] if path.is_file() else []  # A pipe cannot be read twice.
        if not inside:
            held = f"{path} is no file, and holds no {', '.join(FORMATS)} file to read"
            raise ValueError("; ".join([held, *notes[-1:]]) + ". Name the files.")
        for file in inside:
            relative = Path(file.name) if file is path else file.relative_to(path)
            found.setdefault(file_identity(file), (file, relative))
    if not (files := dict(found.values())):
        raise ValueError("No input files were given.")
    for file in files:
        if uncompressed(file) != file and uncompressed(file) in files:
            raise ValueError(f"{file} lies beside its uncompressed form. Name one, or remove one.")
    if len(files) > 1 and (scores := scores_of_others(list(files))):
        notes.append(f"not read, as scores of the inputs: {listing(scores)}")
        files = {file: relative for file, relative in files.items() if file not in scores}
    return files, folders, notes


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the files of data in natural order, and the relative paths of all else that shows."""
    real = folder.resolve()
    for parent in real.parents:
        _check_not_versioned(parent)
    found = dict(_walk(folder, {real, *real.parents}))
    # Beside or below another format, JSON Lines are as a rule the texts that were embedded.
    lines = {path for path in found if format_of(path) in (".jsonl", ".ndjson")}
    data = [path for path in found if found[path]]
    others = {path.parent for path in set(data).difference(lines, lines and scores_of_others(data))}
    found |= {path: False for path in lines if not others.isdisjoint(path.parents)}
    passed_over = [path.relative_to(folder) for path in found if not found[path]]
    return [path for path in found if found[path]], passed_over


def partition_of(relative: Path) -> dict[str, str | None]:
    """Return the Hive keys and values in a path, such as year=2024/lang=en/0.parquet."""
    pairs = (name.split("=", 1) for name in relative.parts[:-1] if "=" in name[1:])
    return {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, text in pairs}


def natural_key(path: Path) -> tuple[list[str | int], str]:
    """Return a key that sorts part2 before part10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def file_identity(path: Path) -> object:
    """Return what all the names of one file share, its links included."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()  # 0 on some shares


def _check_not_versioned(folder: Path) -> None:
    for marker, kind in _VERSIONED.items():
        if next(folder.glob(marker), None):
            raise ValueError(
                f"{folder} is a table in {kind}'s format, which keeps the files of deleted and "
                "replaced rows. Name its current files, or export it as plain Parquet."
            )


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield each visible path, and whether it is data. Links lead to each folder at most once."""
    _check_not_versioned(folder)
    visible = sorted((path for path in folder.iterdir() if path.name[0] != "."), key=natural_key)
    if (folder / "dataset_info.json").is_file():  # Hugging Face leaves caches and old shards there.
        if (state := folder / "state.json").is_file():
            with parsing(state):
                files = json.loads(state.read_bytes())["_data_files"]
                visible = [folder / Path(file["filename"]).name for file in files]
        visible = [path for path in visible if not path.match("cache-*.arrow")]
    for path in visible:
        # Spark begins the names of unfinished files with _, and only root may open lost+found.
        if path.name[0] == "_" or path.name == "lost+found":
            yield path, False
        elif not path.is_dir():  # A .txt is more often a note or a list of ids than word vectors.
            yield path, format_of(path) in FORMATS.keys() - {".txt"} and not is_model(path)
        elif (real := path.resolve()) in seen or (path / MANIFEST).exists():
            yield path, False
        else:
            seen.add(real)
            yield from _walk(path, seen)
