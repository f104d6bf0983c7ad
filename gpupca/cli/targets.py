"""Plan the files that a command will write, and check what they would replace."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gpupca.io.dataset import Dataset, open_dataset
from gpupca.io.model_file import is_model
from gpupca.io.record import Entry, Records, as_sources, file_identity
from gpupca.io.shard import ReadOptions, listing
from gpupca.io.suffixes import default_output
from gpupca.io.writers import check_format

_REPORT_START = re.compile(rb"<!doctype html>.*default-src .*<title>PCA of ", re.DOTALL)


@dataclass(frozen=True)
class OutputPlan:
    """The files of scores that a command will write, and the options that apply to them."""

    rows: Dataset  # These are all the rows, also those that a fit leaves out.
    parts: list[tuple[Path, Dataset]]  # Each file comes with the rows that go into it.
    folder: Path | None  # It is None unless -o names a folder.
    dtype: str | None  # It is None unless --dtype was given.
    overwrite: bool

    @property
    def paths(self) -> list[Path]:
        return [path for path, _ in self.parts]


def plan_output(dataset: Dataset, args: Namespace) -> OutputPlan:
    """Work out the files that -o and --format ask for."""
    output, dataset = Path(args.output), dataset.in_place()
    suffix = f".{args.format}" if args.format else None
    is_folder = args.output.endswith(("/", os.sep)) or output.is_dir()
    if is_folder and output.exists() and not output.is_dir():
        raise ValueError(f"Cannot write into {output}: it is a file. Name a folder.")
    if not is_folder and suffix not in (None, output.suffix.lower()):
        raise ValueError(f"{output} does not end in {suffix}. For a folder, write {output}/.")
    if is_folder:  # The subfolders are mirrored, and their names already hold the partition keys.
        keys = {key for shard in dataset.shards for key, _ in shard.options.partition}
        keys -= {name for shard in dataset.shards for name in shard.keep}
        dataset = replace(dataset, keep=[name for name in dataset.keep if name not in keys])
    parts = [] if is_folder else [(output, dataset)]
    for shard in dataset.shards if is_folder else ():
        ending = suffix or default_output(shard.path.suffix.lower())
        name = dataset.relative_paths[shard.path].with_suffix(ending)
        parts.append((output / name, replace(dataset, shards=[shard])))
    for path, _ in parts:
        check_format(path, args.dtype, dataset.keep)
    return OutputPlan(dataset, parts, output if is_folder else None, args.dtype, args.overwrite)


def check_targets(
    targets: Iterable[Path], inputs: Sequence[Path], folder: Path | None = None
) -> None:
    """Refuse targets that are inputs, that clash, or that lie in no writable folder.

    `folder` is one that the command will create, with its subfolders.
    """
    read = {file_identity(path): path for path in inputs}
    seen: set[str] = set()
    for target in targets:
        if target.exists() and (source := read.get(file_identity(target))):
            raise ValueError(f"{target} would overwrite the input {source}. Write somewhere else.")
        # Case is folded because macOS and Windows fold it.
        if (name := str(target.resolve()).casefold()) in seen:
            raise ValueError(f"Two outputs would be written to {target}. Rename one.")
        seen.add(name)
        if target.exists() and not target.is_file():
            raise ValueError(f"Cannot write {target}: it is a folder or a device. Name a file.")
        parent = target.parent
        while folder and parent.resolve().is_relative_to(folder.resolve()) and not parent.exists():
            parent = parent.parent
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise ValueError(f"Cannot write {target}: {parent} is not a folder you can write in.")


def check_kind(target: Path, kind: Literal["model", "report"], overwrite: bool) -> None:
    """Refuse to write a model over anything but a model, or a report over anything but a report."""
    if overwrite or not _holds_data(target):
        return
    with target.open("rb") as file:
        if not (is_model(target) if kind == "model" else _REPORT_START.match(file.read(1024))):
            raise other_kind(target, f"a gpupca {kind}")


def check_replaced_scores(plan: OutputPlan, records: Records) -> list[tuple[Path, Dataset]]:
    """Refuse to replace the scores of other inputs. Return the targets that are not on record."""
    unrecorded = []
    for path, rows in plan.parts:
        if plan.overwrite or not _holds_data(path):
            continue
        if not (entry := records.entry(path) or _entry_if_truncated(path, records)):
            unrecorded.append((path, rows))
        elif lost := entry.lost_to(as_sources(rows.shards)):
            names = [f"{s.path} ({s.array})" if s.array else s.path for s in lost]
            raise ValueError(
                f"{path} holds the scores of {listing(names, 4)}, which this run does not read. "
                "Name another output, or pass --overwrite to replace it."
            )
    return unrecorded


def _entry_if_truncated(path: Path, records: Records) -> Entry | None:
    real = path.resolve()
    entry = records[real.parent].latest.get(real.name)
    if entry and real.stat().st_size < entry.size:
        try:
            open_dataset(path, ReadOptions())
        except ValueError as error:
            return entry if "is truncated" in str(error) else None
    return None


def _holds_data(target: Path) -> bool:
    """Return whether replacing the target would lose anything. `mktemp` makes an empty file."""
    return target.is_file() and target.stat().st_size > 0


def other_kind(target: Path, kind: str = "known to hold scores of these inputs") -> ValueError:
    """Return the refusal to replace a file that is not of the output's kind."""
    return ValueError(
        f"{target} exists and is not {kind}. Name another output, or pass --overwrite to "
        "replace it."
    )


class _FailedWrite(OSError):
    """A failure that already names its output."""


@contextmanager
def naming_failed_write(target: Path | str) -> Iterator[None]:
    """Name the output in a failure such as a full disk, for which the system names no file."""
    try:
        yield
    except _FailedWrite:
        raise
    except OSError as error:
        raise _FailedWrite(
            f"Could not write {target}: {error}. No unfinished file was kept."
        ) from error
