"""Keep new scores from destroying other files, and from lying among those of another model.

Two rules apply. A file that the run replaces must hold scores of the same inputs, and the scores
that stay in the folder must come from the same model and have the same dtype. Nothing here writes.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpupca.backends import HOST
from gpupca.cli.inputs import input_files
from gpupca.cli.scoring import agreeing_scores, open_as_scores
from gpupca.cli.targets import OutputPlan, check_replaced_scores, other_kind
from gpupca.io.dataset import open_dataset
from gpupca.io.model_file import is_model
from gpupca.io.record import (
    RECORD_NAME,
    Entry,
    Record,
    Records,
    as_sources,
    content_digest,
    file_identity,
)
from gpupca.io.score_schema import ScoreSchema, stored_fingerprint
from gpupca.io.shard import listing
from gpupca.io.suffixes import WRITTEN


class Guard:
    """The checks of one run. The constructor makes those that need no model, `admit` the rest."""

    def __init__(self, plan: OutputPlan, has_codes: bool = False) -> None:
        self.records = Records()
        self.notes: list[str] = []
        self._plan = plan
        self._folder = plan.folder or plan.paths[0].resolve().parent
        self._has_codes = has_codes
        self._inputs = {file_identity(path) for path in input_files(plan.rows)}
        self._staying: dict[Path, str] = {}  # These scores stay. The values are their fingerprints.
        self._strangers: list[Path] = []  # These files stay too, and nothing says what they are.
        self._entries: dict[Path, Entry] = {}  # These describe staying and replaced scores.
        # The folder is listed before its record is read, since other runs record a file first.
        for path in self._neighbours():
            entry = self.records.entry(path)
            # Single files are not a set, so those of several models may share a folder.
            if entry and (plan.folder or (entry.is_shard and not path.is_symlink())):
                self._entries[path] = entry
                self._staying[path] = entry.model
            elif plan.folder and (fingerprint := stored_fingerprint(path)):
                self._staying[path] = fingerprint
            elif plan.folder and not (is_model(path) or file_identity(path) in self._inputs):
                self._strangers.append(path)
        self._outside = self._shards_outside()
        self._entries |= self._outside
        self._staying |= {path: entry.model for path, entry in self._outside.items()}
        self._entries |= {path: entry for path in plan.paths if (entry := self.records.entry(path))}
        # A target that is not on record must already hold the numbers that the run would write.
        self._unrecorded = check_replaced_scores(plan, self.records)

    def check_before_fit(self, n_components: object) -> None:
        """Refuse now what `admit` is sure to refuse, so that no fit is wasted."""
        width = n_components if isinstance(n_components, int) else None
        for path, rows in self._unrecorded:
            stored = open_as_scores(path, rows, self._has_codes)
            if not stored or stored.n_rows != rows.n_rows or width not in (None, stored.width):
                raise other_kind(path)
        self._refuse_strangers(width)
        if self._staying and not self._unrecorded:
            # A fit that shares no input with the earlier one gives another model.
            old = [source for entry in self._entries.values() for source in entry.sources]
            known = {source.path for source in old} | {source.digest for source in old}
            if not any({s.path, s.digest} & known for s in as_sources(self._plan.rows.shards)):
                self._remove_or_refuse(list(self._staying))

    def admit(self, model: Any, schema: ScoreSchema) -> list[Path]:
        """Refuse the model's scores, or return the files that --overwrite removes for them."""
        alike = {schema.fingerprint}  # These models give the same scores, to rounding.
        for path, rows in self._unrecorded:
            if (found := agreeing_scores(model, rows, path, schema.dtype)) is None:
                raise other_kind(path)
            if found.any() and (former := stored_fingerprint(path)):
                alike.add(former)
        self._refuse_strangers(len(schema.names))
        others = set(self._staying.values()) - alike
        others = {other for other in others if not self._agrees(model, other)}
        removed = self._remove_or_refuse([p for p, by in self._staying.items() if by in others])

        # Without --dtype, scores take their input's precision, so float32 may lie beside float64.
        is_fixed = self._plan.dtype or schema.dtype.kind in "iu"
        suitable = {schema.dtype.name, *(() if is_fixed else ("float32", "float64"))}
        dtypes = {p: entry.dtype for p, entry in self._entries.items() if p in self._staying}
        for dtype in sorted(set(dtypes.values()) - suitable):
            paths = [path for path in dtypes if dtypes[path] == dtype]
            removed |= self._remove_or_refuse(paths, f"are {dtype}", f"Pass --dtype {dtype}")

        rest = {*self._staying, *self._strangers} - removed - self._outside.keys()
        if self._plan.folder and rest:
            names = self._listing(sorted(rest))
            self.notes.append(f"{self._folder} also holds {names}, not from these inputs")
        return sorted(removed)

    def _neighbours(self) -> list[Path]:
        """Return the folder's files that could be scores, and that the run does not replace."""
        targets = {file_identity(path) for path in self._plan.paths if path.exists()}
        folders = {self._folder}
        if self._plan.folder:
            folders |= {path.parent for path in self._plan.paths}
            folders |= _subfolders_of_set(self._folder)
        return [path for path in _files_in(folders) if file_identity(path) not in targets]

    def _shards_outside(self) -> dict[Path, Entry]:
        """Return the rest of the set, if the run writes into one of its subfolders."""
        own = self._folder.resolve()
        written = {path.resolve().parent for path in self._plan.paths}
        homes = {home for folder in written for home in _homes(folder) if home in own.parents}
        folders = homes.union(*map(_subfolders_of_set, homes)) - written
        return {
            path: entry
            for path in _files_in(folders)
            if (entry := self.records.entry(path)) and entry.is_shard and entry.home(path) in homes
        }

    def _listing(self, paths: list[Path]) -> str:
        return listing([os.path.relpath(path, self._folder) for path in paths])

    def _refuse_strangers(self, width: int | None) -> None:
        """Refuse files that may be scores of any model, unless the folder has a recorded shard."""
        if any(entry.is_shard for entry in self._entries.values()):
            return
        held_scores = self.records[self._folder.resolve()].has_bare_digests
        opened = {p: open_as_scores(p, self._plan.rows, self._has_codes) for p in self._strangers}
        if found := [p for p, s in opened.items() if s and (held_scores or s.width == width)]:
            raise ValueError(
                f"{self._folder} holds {self._listing(found)}, which may be scores, and no record "
                "of their model. Name their inputs too, move them, or write to another folder."
            )

    def _agrees(self, model: Any, fingerprint: str) -> bool:
        """Return whether `model` gives, to rounding, the scores that have this fingerprint."""
        own = self._plan.rows
        for path, entry in self._entries.items():
            if entry.model != fingerprint:
                continue
            with suppress(ValueError, OSError):  # Its inputs are gone, or are read another way.
                if any(content_digest(Path(s.path)) != s.digest for s in entry.sources):
                    continue
                rows = open_dataset([source.path for source in entry.sources], own.options)
                rows = rows.matching(own.width, own.feature_names, "the model").in_place()
                rows = replace(rows, keep=own.keep)
                found = agreeing_scores(model, rows, path, HOST.dtype(entry.dtype))
                if found is None or found.any():  # Many models agree on scores of 0.
                    return found is not None
        return False

    def _remove_or_refuse(
        self, paths: list[Path], fault: str = "another model wrote", remedy: str = "Use that model"
    ) -> set[Path]:
        """Return these scores if --overwrite may remove them all. Otherwise refuse the run."""
        shards = [path for path in paths if path in self._entries and self._entries[path].is_shard]
        # A single file does not displace a set, and nothing displaces an input.
        free = {p for p in shards if self._plan.folder and file_identity(p) not in self._inputs}
        free -= self._outside.keys()  # --overwrite reaches no further than the folder it is for.
        if stuck := [path for path in paths if not (self._plan.overwrite and path in free)]:
            last = "pass --overwrite to remove them" if free >= set(paths) else "move them"
            raise ValueError(
                f"{self._folder} holds the scores {self._listing(stuck)}, which "
                f"{fault}. {remedy}, write to another folder, or {last}."
            )
        return free


def _files_in(folders: set[Path]) -> list[Path]:
    """Return the visible files whose format scores may have."""
    paths = (path for folder in folders for path in folder.glob("[!.]*"))
    return sorted(path for path in paths if path.suffix.lower() in WRITTEN and path.is_file())


def _homes(folder: Path) -> set[Path]:
    """Return the output folders of the runs that wrote scores in this folder."""
    # This reading is not kept, since the folders must be listed before their records count.
    return {entry.home(folder / entry.name) for entry in Record(folder).latest.values()}


def _subfolders_of_set(home: Path) -> set[Path]:
    """Return the subfolders in which runs into `home` wrote scores."""
    folders = (record.parent for record in home.glob(f"[!.]*/**/{RECORD_NAME}"))
    return {folder for folder in folders if home.resolve() in _homes(folder)}
