"""Which files a command will write, checked before any work is done."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gpupca.io.dataset import Dataset
from gpupca.io.metadata import safetensors_metadata
from gpupca.io.model_file import FORMAT
from gpupca.io.record import file_identity
from gpupca.io.writers import OUTPUT_SUFFIXES, check_format

_REPORT_START = re.compile(rb"<!doctype html>.*default-src .*<title>PCA of ", re.DOTALL)


@dataclass(frozen=True)
class OutputPlan:
    """Each output file with the rows that go into it, and the folder if there is one a shard."""

    parts: list[tuple[Path, Dataset]]
    folder: Path | None

    @property
    def paths(self) -> list[Path]:
        """The files to write."""
        return [path for path, _ in self.parts]

    @property
    def rows(self) -> Dataset:
        """The rows of all the files."""
        return replace(self.parts[0][1], shards=[s for _, rows in self.parts for s in rows.shards])


def plan_output(dataset: Dataset, args: Namespace) -> OutputPlan:
    """Work out the files that -o and --format ask for."""
    output = Path(args.output)
    suffix = f".{args.format}" if args.format else None
    if args.output.endswith(("/", os.sep)) or output.is_dir():
        if output.exists() and not output.is_dir():
            raise ValueError(f"Cannot write into {output}: it is a file. Name a folder.")
        parts = [
            (output / _shard_name(shard.path, suffix), replace(dataset, shards=[shard]))
            for shard in dataset.shards
        ]
        plan = OutputPlan(parts, output)
    elif suffix not in (None, output.suffix.lower()):
        raise ValueError(f"{output} does not end in {suffix}. For a folder, write {output}/.")
    else:
        plan = OutputPlan([(output, dataset)], None)
    for path in plan.paths:
        check_format(path, args.dtype, args.keep)
    return plan


def check_targets(
    targets: Iterable[Path], inputs: Sequence[Path], folder: Path | None = None
) -> None:
    """Refuse targets that are inputs, that clash, or that lie in no writable folder.

    `folder` is one that the command will create.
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
        if folder is not None and parent.resolve() == folder.resolve() and not folder.exists():
            parent = folder.parent
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise ValueError(f"Cannot write {target}: {parent} is not a folder you can write in.")


def check_model_target(target: Path, overwrite: bool) -> None:
    """Refuse to write a model over anything but a model."""
    is_model = safetensors_metadata(target).get("format") == FORMAT
    if holds_data(target) and not (is_model or overwrite):
        raise other_kind(target, "a gpupca model")


def check_report_target(target: Path, overwrite: bool) -> None:
    """Refuse to write a report over anything but a report."""
    if not overwrite and holds_data(target):
        with target.open("rb") as file:
            if not _REPORT_START.match(file.read(1024)):
                raise other_kind(target, "a gpupca report")


def holds_data(target: Path) -> bool:
    """Whether replacing the target would lose anything. `mktemp` makes an empty file."""
    return target.is_file() and target.stat().st_size > 0


def other_kind(target: Path, kind: str) -> ValueError:
    """Return the refusal to replace a file that is not of the output's kind."""
    return ValueError(
        f"{target} exists and is not {kind}. Name another output, or pass --overwrite to "
        "replace it."
    )


class _FailedWrite(OSError):
    """A failure that already names its output."""


@contextmanager
def naming_failed_write(target: Path | str) -> Iterator[None]:
    """Say which output a failure such as a full disk cost: the system names no file."""
    try:
        yield
    except _FailedWrite:
        raise
    except OSError as error:
        raise _FailedWrite(
            f"Could not write {target}: {error}. No unfinished file was kept."
        ) from error


def _shard_name(source: Path, suffix: str | None) -> str:
    own = source.suffix.lower()
    return source.stem + (suffix or (own if own in OUTPUT_SUFFIXES else ".npy"))
