"""What `fit` stores beside a model so that `--update` can add rows: their summary, and marks."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends import HostArray
from gpupca.estimators import storage
from gpupca.estimators.incremental import IncrementalPCA
from gpupca.io import model_file
from gpupca.io.dataset import Dataset
from gpupca.io.record import as_sources
from gpupca.io.shard import Shard
from gpupca.model.stored import stored_summary, summary_from
from gpupca.passes.stream import Stream

_PREFIX = "update."
_HEAD_ROWS = 256  # This was chosen so that files of different rows do not share a head by chance.


class Mark(NamedTuple):
    """A file that was fitted. It has no path, so the file may move, and the model names nothing."""

    file: str  # This digests its bytes, and which array was read.
    head_rows: int
    head: str  # This digests its first values, which stay if it is converted or appended to.


@dataclass(frozen=True)
class History:
    stream: Stream = field(default_factory=Stream)
    marks: tuple[Mark, ...] = ()

    @classmethod
    def of(cls, path: Path, model: Any) -> "History":
        """Read the history in the file from which the model was loaded."""
        description, arrays = model_file.read(path)
        stored = {
            name.removeprefix(_PREFIX): value
            for name, value in (description["values"] | arrays).items()
            if name.startswith(_PREFIX)
        }
        marks = tuple(Mark(*mark) for mark in stored.get("files", ()))
        if isinstance(model, IncrementalPCA):
            return cls(Stream.of(model._stream.summary()), marks)
        if "shift" not in stored:
            raise ValueError(
                f"{path} keeps no summary of its rows, so none can be added exactly. Fit all the "
                "files once more, with `gpupca fit --updatable`."
            )
        return cls(Stream.of(summary_from(stored)), marks)

    def save(self, model: Any, path: Path) -> None:
        """Save the model with this history, which `gpupca.load` passes over."""
        summary = None if isinstance(model, IncrementalPCA) else self.stream.summary()
        stored = {"files": self.marks} | ({} if summary is None else stored_summary(summary))
        storage.save(model, path, {_PREFIX + name: value for name, value in stored.items()})

    def new_files(self, dataset: Dataset) -> tuple[Dataset, tuple[Mark, ...]]:
        """Return the files that have not been fitted, and all the marks with theirs added."""
        files = {mark.file for mark in self.marks}
        heads = {(mark.head_rows, mark.head) for mark in self.marks}
        lengths = {rows for rows, _ in heads}
        shards, marks = [], list(self.marks)
        for shard in dataset.shards:
            if (file := _file_digest(shard)) in files or len(head := _head(dataset, shard)) == 0:
                continue
            if any((rows, _digest(head[:rows])) in heads for rows in lengths):
                raise ValueError(
                    f"{shard.path} begins with the rows of a file that the model has fitted, but "
                    "is not that file, so they would count twice. Pass only files of new rows, or "
                    "fit all the files without --update."
                )
            shards.append(shard)
            marks.append(Mark(file, len(head), _digest(head)))
        return replace(dataset, shards=shards), tuple(marks)


def _file_digest(shard: Shard) -> str:
    [source] = as_sources([shard])
    return hashlib.sha256(f"{source.digest} {source.array}".encode()).hexdigest()[:32]


def _head(dataset: Dataset, shard: Shard) -> HostArray:
    parts, count = [np.empty((0, dataset.width))], 0
    for values in replace(dataset, shards=[shard]):
        parts.append(values[: _HEAD_ROWS - count])
        if (count := count + len(parts[-1])) == _HEAD_ROWS:
            break
    return np.concatenate(parts, dtype=np.float64)


def _digest(values: HostArray) -> str:
    """Digest values as float32, in which text that was written from them reads back the same."""
    with np.errstate(over="ignore"):
        return hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()[:32]
