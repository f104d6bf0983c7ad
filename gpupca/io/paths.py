"""Find the files that the user means, and open each with the reader for its format."""

import os
from collections.abc import Iterable
from pathlib import Path

from gpupca.io.arrays import ArrayShard
from gpupca.io.folders import list_folder, natural_key
from gpupca.io.numpy_files import npy_arrays, npz_arrays
from gpupca.io.overlap import counted_once
from gpupca.io.safetensors_file import safetensors_arrays
from gpupca.io.shard import EmptyShard, ReadOptions, Shard, listing, require_extra
from gpupca.io.suffixes import ARROW, JSON_LINES, READ, VECTOR_DTYPES
from gpupca.io.vector_files import vector_arrays

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NO_TABLE = (b"", b'""')  # Spark and pandas write these for a table of no rows and no columns.


def find_files(paths: Paths) -> tuple[dict[Path, Path], list[str]]:
    """Return each file once, with notes on those left out. A folder's come in natural order.

    Each file leads to its path below the folder that was named, or else to its name.
    """
    files, notes, folders = [], [], {}
    relative: dict[Path, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir():
            inside, passed_over = list_folder(path)
            files += inside
            folders[path] = inside
            relative = {file: file.relative_to(path) for file in inside} | relative
            notes += [f"not read in {path}: {listing(passed_over)}"] if passed_over else []
        elif path.is_file():
            files.append(path)
            relative.setdefault(path, Path(path.name))
        elif path.exists():
            raise ValueError(f"{path} is a pipe or a device. Save the data to a file first.")
        else:
            raise FileNotFoundError(f"{path} does not exist.")
    if not files:
        raise ValueError("No input files were given.")
    files, repeats = counted_once(files, folders)
    if files == sorted(files) != sorted(files, key=natural_key):
        notes.append("files are read as given, 10 before 2: name their folder for natural order")
    if subfolders := dict.fromkeys(relative[f].parts[0] for f in files if relative[f].parent.name):
        notes.append(f"read the subfolders {listing(list(subfolders))}")
    return {file: relative[file] for file in files}, notes + repeats


def open_shard(path: Path, options: ReadOptions) -> Shard:
    """Open a file with the reader that its suffix names."""
    match path.suffix.lower():
        case ".npy":
            return ArrayShard(path, options, npy_arrays(path))
        case ".npz":
            return ArrayShard(path, options, npz_arrays(path))
        case ".safetensors":
            return ArrayShard(path, options, safetensors_arrays(path))
        case suffix if suffix in VECTOR_DTYPES:
            return ArrayShard(path, options, vector_arrays(path))
        case ".pt" | ".pth":
            require_extra("torch", "torch", path)
            from gpupca.io.torch_file import torch_arrays

            return ArrayShard(path, options, torch_arrays(path))
        case ".parquet":
            from gpupca.io.parquet import ParquetShard

            return ParquetShard(path, options)
        case suffix if suffix in ARROW:
            from gpupca.io.arrow_file import ArrowShard

            return ArrowShard(path, options)
        case suffix if suffix in JSON_LINES:
            from gpupca.io.json_lines import JsonLinesShard

            return JsonLinesShard(path, options)
        case ".csv" | ".tsv" if path.stat().st_size < 5 and path.read_bytes().strip() in _NO_TABLE:
            return EmptyShard(path, options)
        case ".csv" | ".tsv":
            from gpupca.io.csv_table import CsvShard

            return CsvShard(path, options)
    raise ValueError(f"Cannot read {path}: its name must end in one of {', '.join(READ)}.")
