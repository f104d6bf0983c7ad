"""Keep new scores from destroying other files, and from lying among those of another model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.cli.inputs import input_files
from gpupca.cli.scoring import agreeing_scores, open_as_scores
from gpupca.cli.targets import OutputPlan, holds_data, other_kind
from gpupca.io.dataset import Dataset, open_dataset
from gpupca.io.metadata import stored_fingerprint
from gpupca.io.record import Entry, Records, as_sources, content_digest, file_identity
from gpupca.io.safetensors_file import is_model
from gpupca.io.score_schema import ScoreSchema
from gpupca.io.shard import ReadOptions, listing
from gpupca.io.writers import OUTPUT_SUFFIXES

_OWN_SCORES = "known to hold scores of these inputs"


class Guard:
    """Judges the files that a plan replaces, and the scores that would stay beside them.

    Making one runs the checks that need no model, and `admit` runs the rest. None writes.
    """

    def __init__(self, plan: OutputPlan, dtype: str | None, overwrite: bool) -> None:
        self.records = Records()
        self.dtype = dtype  # The option, as it was given
        self.notes: list[str] = []
        self._plan, self._rows, self._overwrite = plan, plan.rows, overwrite
        self._inputs = {file_identity(path) for path in input_files(self._rows)}
        self._folder = plan.folder or plan.paths[0].resolve().parent
        self._entries: dict[Path, Entry] = {}  # Of the targets and of the files that stay
        self._unrecorded: list[tuple[Path, Dataset]] = []  # Targets to judge by their numbers
        self._staying: dict[Path, str] = {}  # Scores, with the fingerprint of their model
        self._strangers: list[Path] = []  # Other files in FOLDER/
        # The folder is listed before its record is read, since other runs record a file first.
        for path in self._neighbours():
            self._judge_neighbour(path)
        for path, rows in plan.parts:
            if holds_data(path):
                self._judge_target(path, rows)

    def check_before_fit(self, n_components: object) -> None:
        """Refuse now what `admit` would refuse of the model that is about to be fitted."""
        width = n_components if isinstance(n_components, int) else None
        for path, rows in self._unrecorded:
            stored = open_as_scores(path, rows.shards[0].options.keep)
            if not stored or stored.n_rows != rows.n_rows or width not in (None, stored.width):
                raise other_kind(path, _OWN_SCORES)
        self._refuse_strangers(width)
        if self._staying and not self._unrecorded:
            known = {
                fact for entry in self._entries.values() for s in entry.sources for fact in s[:2]
            }
            # A fit of other files gives another model.
            if not any(s.path in known or s.digest in known for s in as_sources(self._rows.shards)):
                self._removable(list(self._staying))

    def admit(self, model: Any, schema: ScoreSchema) -> list[Path]:
        """Refuse the model's scores, or return the files that --overwrite removes for them."""
        alike = {schema.model}
        for path, rows in self._unrecorded:
            if (found := agreeing_scores(model, rows, path, schema.dtype)) is None:
                raise other_kind(path, _OWN_SCORES)
            if found.any() and (former := stored_fingerprint(path)):
                alike.add(former)
        self._refuse_strangers(len(schema.names))
        others = set(self._staying.values()) - alike
        alike |= {other for other in others if self._agrees_with(other, model, schema)}
        mixed = [path for path, written_by in self._staying.items() if written_by not in alike]
        removed = self._removable(mixed)
        dtypes = {p: e.dtype for p, e in self._entries.items() if p in self._staying}
        for dtype in sorted({d for d in dtypes.values() if not self._suits(d, schema)}):
            paths = [path for path in dtypes if dtypes[path] == dtype]
            removed |= self._removable(paths, f"are {dtype}", f"Pass --dtype {dtype}")
        if self._plan.folder and (rest := {*self._staying, *self._strangers} - removed):
            names = listing(sorted(path.name for path in rest))
            self.notes.append(f"{self._folder} also holds {names}, not from these inputs")
        return sorted(removed)

    def _judge_target(self, path: Path, rows: Dataset) -> None:
        if entry := self.records.entry(path):
            self._entries[path] = entry
        if self._overwrite:
            return
        entry = entry or self._cut_short(path)
        if entry is None:
            self._unrecorded.append((path, rows))
        elif lost := entry.lost_to(as_sources(rows.shards)):
            names = [f"{s.path} ({s.array})" if s.array else s.path for s in lost]
            raise ValueError(
                f"{path} holds the scores of {listing(names, 4)}, which this run does not read. "
                "Name another output, or pass --overwrite to replace it."
            )

    def _cut_short(self, path: Path) -> Entry | None:
        """Return the entry of a file of scores that has lost its end."""
        real = path.resolve()
        entry = self.records[real.parent].latest.get(real.name)
        if entry and real.stat().st_size < entry.size:
            try:
                open_dataset(path, ReadOptions())
            except ValueError as error:
                return entry if "is truncated" in str(error) else None
        return None

    def _neighbours(self) -> list[Path]:
        targets = {file_identity(path) for path in self._plan.paths if path.exists()}
        files = [path for path in self._folder.glob("[!.]*") if path.is_file()]
        files = [path for path in files if path.suffix.lower() in OUTPUT_SUFFIXES]
        return sorted(path for path in files if file_identity(path) not in targets)

    def _judge_neighbour(self, path: Path) -> None:
        entry = self.records.entry(path)
        # Single files are no set, so those of several models may share a folder.
        if entry and (self._plan.folder or (entry.is_shard and not path.is_symlink())):
            self._entries[path], self._staying[path] = entry, entry.model
        elif self._plan.folder and (written_by := stored_fingerprint(path)):
            self._staying[path] = written_by
        elif self._plan.folder and not (is_model(path) or self._is_input(path)):
            self._strangers.append(path)

    def _refuse_strangers(self, width: int | None) -> None:
        """In a folder with no recorded shard, refuse files that may be scores of any model."""
        if any(entry.is_shard for entry in self._entries.values()):
            return
        held_scores = self.records[self._folder.resolve()].has_bare_digests
        keep = self._rows.shards[0].options.keep
        opened = {path: open_as_scores(path, keep) for path in self._strangers}
        if names := [p.name for p, s in opened.items() if s and (held_scores or s.width == width)]:
            raise ValueError(
                f"{self._folder} holds {listing(names)}, which may be scores, and no record of "
                "their model. Name their inputs too, move them, or write to another folder."
            )

    def _agrees_with(self, other: str, model: Any, schema: ScoreSchema) -> bool:
        """Whether the model gives, to rounding, the scores that the model `other` wrote."""
        for path, entry in self._entries.items():
            if entry.model != other:
                continue
            with suppress(ValueError, OSError):  # Its inputs are gone, or are read another way.
                if any(content_digest(Path(s.path)) != s.digest for s in entry.sources):
                    continue
                rows = open_dataset([s.path for s in entry.sources], self._rows.shards[0].options)
                rows = rows.matching(self._rows.width, self._rows.feature_names, "the model")
                found = agreeing_scores(model, rows, path, np.dtype(entry.dtype))
                if found is None or found.any():  # Many models agree on scores of 0.
                    return found is not None
        return False

    def _suits(self, dtype: str, schema: ScoreSchema) -> bool:
        # By default, the dtype follows that of the input.
        return dtype == schema.dtype.name or (not self.dtype and dtype in ("float32", "float64"))

    def _removable(
        self, paths: list[Path], fault: str = "another model wrote", remedy: str = "Use that model"
    ) -> set[Path]:
        """Return these scores if --overwrite may remove them all, and else refuse to join them."""
        shards = [path for path in paths if path in self._entries and self._entries[path].is_shard]
        # A single file does not displace a set, and nothing displaces an input.
        free = {path for path in shards if self._plan.folder and not self._is_input(path)}
        if stuck := [path for path in paths if not (self._overwrite and path in free)]:
            last = "pass --overwrite to remove them" if free >= set(paths) else "move them"
            raise ValueError(
                f"{self._folder} holds the scores {listing([path.name for path in stuck])}, which "
                f"{fault}. {remedy}, write to another folder, or {last}."
            )
        return free

    def _is_input(self, path: Path) -> bool:
        return file_identity(path) in self._inputs
