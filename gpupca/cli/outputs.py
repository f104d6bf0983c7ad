"""Plan the files that a command will write, and hold them to the rules on outputs.

1. An input is never overwritten, and a file of scores may not lie in an input folder.
2. An output that exists needs --overwrite.
3. A folder of scores has a manifest, and holds one model's scores with one file for each input.
"""

import json
import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpupca.io.atomic import locked
from gpupca.io.dataset import Dataset
from gpupca.io.manifest import MANIFEST, json_lines, path_from, record_scores, scores_folder
from gpupca.io.paths import file_identity, format_of, list_folder, partition_of, uncompressed
from gpupca.io.shard import listing
from gpupca.io.writers import ARRAYS, WRITTEN

_FORMATS = {suffix: suffix for suffix in WRITTEN} | dict.fromkeys([".ipc", ".arrows"], ".arrow")
_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".vec", ".txt"], ".parquet")  # Others give .npy.
_OVERWRITE = "Name another output, or pass --overwrite."


def check_outputs(outputs: Iterable[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    """Refuse outputs that are inputs, that exist or that clash."""
    read, seen = {file_identity(path): path for path in inputs}, set()
    for path in outputs:
        if path.exists() and (source := read.get(file_identity(path))):
            raise ValueError(f"{path} would overwrite the input {source}. Write somewhere else.")
        if (name := str(path.resolve()).casefold()) in seen:  # macOS and Windows fold case.
            raise ValueError(f"Two outputs would be written to {path}. Rename one.")
        if path.exists() and not (path.is_file() and overwrite) and not _is_empty(path):
            raise ValueError(f"{path} exists. {_OVERWRITE}")
        seen.add(name)


def check_writable(folder: Path) -> None:
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"{folder} is not a folder you can write in. Name another output.")


def _is_file_in(folder: Path, path: Path) -> bool:
    return path.is_file() and path.parent.resolve().is_relative_to(folder.resolve())


def _is_empty(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0  # as from `mktemp`


class Outputs:
    """The files of scores that -o and --format ask for, checked before any work."""

    def __init__(self, dataset: Dataset, args: Namespace, inputs: list[Path]) -> None:
        self.output, self.rows = Path(args.output), dataset.in_place()
        self._overwrite, self._inputs = args.overwrite, inputs
        self.is_folder = args.output.endswith(("/", os.sep)) or self.output.is_dir()
        suffix = args.format and f".{args.format}"
        if not self.is_folder and suffix not in (None, self.output.suffix.lower()):
            raise ValueError(f"{args.output} does not end in {suffix}. For a folder, add a /.")
        self.parts = self._shards(suffix) if self.is_folder else [(self.output, self.rows)]
        self.paths = [path for path, _ in self.parts]
        for path in self.paths:
            _check_format(path, args.dtype, self.rows.keep)
        lines = list(json_lines(self.output / MANIFEST)) if self.output.is_dir() else []
        self._settings = lines[0] if lines else None
        entries = {self.output / entry["output"]: entry for entry in lines[1:]}
        self._listed = {p: entry for p, entry in entries.items() if _is_file_in(self.output, p)}
        self.stale: list[Path] = []  # earlier outputs that the first new one removes
        # In a folder with a manifest, `pending` decides about the outputs that exist.
        check_outputs(self.paths, inputs, args.overwrite or bool(lines))
        self._check_location()
        exists = self.is_folder and self.output.exists()
        check_writable(self.output if exists else self.output.parent)

    def _shards(self, suffix: str | None) -> list[tuple[Path, Dataset]]:
        """Mirror the subfolders, whose names already hold the partition keys."""
        rows, parts = self.rows, []
        keys = {key for path in rows.relative_paths.values() for key in partition_of(path)}
        keys -= {name for shard in rows.shards for name in shard.keep}
        self.rows = rows = replace(rows, keep=[name for name in rows.keep if name not in keys])
        for shard in rows.shards:
            name = uncompressed(rows.relative_paths[shard.path])
            name = name.with_suffix(suffix or _FORMATS.get(format_of(name), ".npy"))
            parts.append((self.output / name, replace(rows, shards=[shard])))
        return parts

    def _check_location(self) -> None:
        """Keep scores apart from data, and out of the folders of other scores."""
        output, real, paths = self.output, self.output.resolve(), self.paths
        places = {real} if self.is_folder else {*real.parents, output.parent.resolve()}
        for folder in self.rows.folders:
            below = {path.parent for path in self.rows.paths if path.is_relative_to(folder)}
            if places & {path.resolve() for path in (folder, *below)}:
                raise ValueError(
                    f"{paths[0]} would lie in the input folder {folder}, and be read as rows. "
                    f"Write it elsewhere, or write a subfolder, as with -o {folder / 'scores'}/."
                )
        for taken in set(map(scores_folder, {path.parent for path in paths})) - {None, real}:
            raise ValueError(f"{taken} holds one model's scores. Write elsewhere, or to {taken}/.")
        others = set(list_folder(output)[0] if output.is_dir() else ()) - set(paths)
        if others and not (output / MANIFEST).exists():
            held = f"{output} holds {listing(sorted(others), 4)}"
            raise ValueError(f"{held}, which may be data or other scores. Name a new folder.")

    def pending(self, settings: dict[str, str] | None) -> list[tuple[Path, Dataset]]:
        """Apply rule 3, and return the outputs to write. Without `settings`, the model is new."""
        sources = {self._entry(path, rows, 0)["input"] for path, rows in self.parts}
        is_other = self._settings not in (None, settings)
        listed = self._listed
        self.stale = [path for path in listed if is_other or listed[path]["input"] in sources]
        if self._overwrite or self._settings is None:
            check_outputs(self.stale, self._inputs, overwrite=True)
            return self.parts
        if is_other:
            held = f"{self.output} holds the {self._settings['dtype']} scores of a model"
            raise ValueError(f"{held}, and takes no other fit or dtype. {_OVERWRITE}")
        found = {p: self._entry(p, rows, p.stat().st_size) for p, rows in self.parts if p.exists()}
        for path in (p for p in (*found, *self.stale) if found.get(p) != listed.get(p)):
            raise ValueError(f"{path} was edited, or had another input or options. {_OVERWRITE}")
        self.stale = []
        return [(path, rows) for path, rows in self.parts if path not in found]

    def record(self, path: Path, rows: Dataset, finished: Path, settings: dict[str, str]) -> None:
        """Enter a file that is about to be renamed. Old ones go first, so no crash mixes models."""
        if not self.is_folder:
            record_scores(finished, path, rows.shards, settings["model"])
            return
        manifest, size = self.output / MANIFEST, finished.stat().st_size
        with locked(self.output / f"{MANIFEST}.lock", timeout=60):
            stored = next(json_lines(manifest), None)
            has_appeared = path.exists() and not (self._overwrite or _is_empty(path))
            if stored not in (settings, self._settings) or has_appeared:
                raise ValueError(f"Another run has just written other scores to {self.output}.")
            # Without a manifest, any of the outputs that exist may be another model's. If the
            # manifest has changed, a run with this model has removed the old ones already.
            stale = self.stale if stored else self.paths
            for old in stale if stored == self._settings else ():
                (old.resolve() if old == path else old).unlink(missing_ok=True)  # A link stays.
            with manifest.open("a" if stored == settings else "w") as file:
                file.write("" if stored == settings else json.dumps(settings))
                file.write(f"\n{json.dumps(self._entry(path, rows, size))}")
        self.stale, self._settings = [], settings

    def _entry(self, path: Path, rows: Dataset, size: int) -> dict[str, Any]:
        shard, folder = rows.shards[0], self.output.resolve()
        return {
            "output": path.relative_to(self.output).as_posix(),
            "input": path_from(folder, shard.path.parent.resolve() / shard.path.name),
            "input_stamp": list(shard.stamp),
            "options": {name: repr(value) for name, value in vars(shard.options).items() if value},
            "size": size,
        }


def _check_format(path: Path, dtype: str | None, keep: Sequence[str]) -> None:
    if (suffix := path.suffix.lower()) not in WRITTEN:
        raise ValueError(f"Cannot write {path}: end its name in {', '.join(WRITTEN)}, or in /.")
    if keep and suffix in ARRAYS:
        raise ValueError(f"{path} has no place for the column {keep[0]!r}. Write Parquet or CSV.")
    if dtype == "bfloat16" and suffix != ".safetensors":
        raise ValueError(f"{path} cannot hold bfloat16. Write .safetensors, or use float16.")
