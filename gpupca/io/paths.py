"""Find the files that the user means, and open each with the reader for its format."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gpupca.io.arrays import ArrayShard
from gpupca.io.csv_table import CsvShard
from gpupca.io.model_file import is_model
from gpupca.io.numpy_files import npy_arrays, npz_arrays
from gpupca.io.overlap import counted_once
from gpupca.io.safetensors_file import safetensors_arrays
from gpupca.io.shard import ReadOptions, Shard, listing, require_extra

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".parquet", ".csv", ".tsv")


def find_files(paths: Paths) -> tuple[list[Path], list[str]]:
    """Return each file once, with notes on those left out. A folder's come in natural order."""
    files, notes, folders = [], [], {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir():
            inside, passed_over = _list_folder(path)
            files += inside
            folders[path] = inside
            notes += [f"not read in {path}: {listing(passed_over)}"] if passed_over else []
        elif path.is_file():
            files.append(path)
        elif path.exists():
            raise ValueError(f"{path} is a pipe or a device. Save the data to a file first.")
        else:
            raise FileNotFoundError(f"{path} does not exist.")
    if not files:
        raise ValueError("No input files were given.")
    files, repeats = counted_once(files, folders)
    if files == sorted(files) != sorted(files, key=_natural_key):
        notes.append("files are read as given, 10 before 2: name their folder for natural order")
    return files, notes + repeats


def open_shard(path: Path, options: ReadOptions) -> Shard:
    """Open a file with the reader that its suffix names."""
    match path.suffix.lower():
        case ".npy":
            return ArrayShard(path, options, npy_arrays(path))
        case ".npz":
            return ArrayShard(path, options, npz_arrays(path))
        case ".safetensors":
            return ArrayShard(path, options, safetensors_arrays(path))
        case ".pt" | ".pth":
            require_extra("torch", "torch", path)
            from gpupca.io.torch_file import torch_arrays

            return ArrayShard(path, options, torch_arrays(path))
        case ".parquet":
            from gpupca.io.parquet import ParquetShard

            return ParquetShard(path, options)
        case ".csv" | ".tsv":
            return CsvShard(path, options)
    raise ValueError(f"Cannot read {path}: its name must end in one of {', '.join(SUFFIXES)}.")


def _list_folder(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the folder's files of data, and the names of whatever else is visible in it."""
    # Hidden files include macOS's ._ twins and our own unfinished outputs.
    visible = sorted((p for p in folder.iterdir() if p.name[0] != "."), key=_natural_key)
    # Spark and Hadoop begin the names of unfinished files with _, and Arrow passes those over.
    named = [p for p in visible if p.suffix.lower() in SUFFIXES and p.name[0] != "_"]
    data = dict.fromkeys(p for p in named if not (p.is_dir() or is_model(p)))
    if not data:
        raise ValueError(
            f"{folder} holds no {', '.join(SUFFIXES)} file. Subfolders, and names that begin with "
            "_ or a dot, are passed over: name them."
        )
    return list(data), [p.name for p in visible if p not in data]


def _natural_key(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
