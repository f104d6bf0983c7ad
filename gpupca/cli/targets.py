"""Which files a command will write, checked before any work is done."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gpupca.io.dataset import Dataset
from gpupca.io.writers import OUTPUT_SUFFIXES, check_format


@dataclass(frozen=True)
class OutputPlan:
    """Each output file with the rows that go into it, and the folder if there is one a shard."""

    parts: list[tuple[Path, Dataset]]
    folder: Path | None

    @property
    def paths(self) -> list[Path]:
        """The files to write."""
        return [path for path, _ in self.parts]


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
    read = {_identity(path): path for path in inputs}
    seen: set[str] = set()
    for target in targets:
        if target.exists() and (source := read.get(_identity(target))):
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


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
