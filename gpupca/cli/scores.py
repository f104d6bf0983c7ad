"""Stream rows through a model into the planned files."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.cli.guard import Guard
from gpupca.cli.inputs import counted, progress_bar
from gpupca.cli.journal import Journal
from gpupca.cli.scoring import fingerprint, output_dtype, scored
from gpupca.cli.signals import stops_handled_by
from gpupca.cli.targets import OutputPlan, naming_failed_write
from gpupca.io.atomic import Staging, remove_abandoned
from gpupca.io.dataset import Dataset
from gpupca.io.score_schema import ScoreSchema
from gpupca.io.shard import Batch
from gpupca.io.suffixes import TYPED_TABLES
from gpupca.io.writers import write_scores


@dataclass
class Written:
    """The counts of what a run wrote, for its summary."""

    dtype: np.dtype[Any]
    width: int
    skipped: int
    removed: list[Path]
    rows: int = 0
    gaps: int = 0  # So many of the rows lack a value, and have no scores.


def write_outputs(
    model: Any, plan: OutputPlan, guard: Guard, model_path: Path | None = None, resume: bool = False
) -> Written:
    """Write the scores, and the model if `model_path` is given. A failure leaves no new file.

    With `resume`, finished files are skipped, and new ones stay as each is finished. Files that
    replace old ones still change together, so that a folder never mixes the scores of two models.
    """
    schema = ScoreSchema(
        names=[str(name) for name in model.get_feature_names_out()],
        dtype=output_dtype(model, plan.rows, plan.dtype),
        fingerprint=fingerprint(model),
        keep=plan.rows.keep,
        may_have_gaps=plan.rows.options.may_leave_out,
    )
    displaced = guard.admit(model, schema)
    journal = Journal(guard.records, schema, plan)
    todo = [(path, rows) for path, rows in plan.parts if not (resume and journal.has(path, rows))]
    together = not resume or bool(displaced) or any(path.exists() for path, _ in todo)
    written = Written(schema.dtype, len(schema.names), len(plan.parts) - len(todo), displaced)
    remaining = replace(plan.rows, shards=[shard for _, rows in todo for shard in rows.shards])
    is_typed = any(path.suffix.lower() in TYPED_TABLES for path, _ in todo)
    kept_types = _kept_types(plan) if is_typed else {}
    with (
        naming_failed_write(plan.folder or plan.paths[0]),
        _created(plan),
        progress_bar(remaining, "writing") as bar,
        Staging() as staging,
    ):
        for folder in {path.parent for path in plan.paths}:
            remove_abandoned(folder)  # Staging does so only if a file is written.
        if model_path is not None:
            _save_model(model, model_path, staging)
        for path, rows in todo:
            with staging.writing(path) as temporary:
                scores = _scores(model, counted(rows.batches(), bar), written)
                shaped = _shaped_like(rows, replace(schema, kept_types=kept_types.get(path, {})))
                write_scores(temporary, path.suffix, shaped, scores)
            journal.add(path, temporary, rows)
            if not together:
                _commit(journal, staging, [])
        _commit(journal, staging, displaced)
    return written


def _commit(journal: Journal, staging: Staging, displaced: list[Path]) -> None:
    # Stopping between two renames would mix old and new files.
    with stops_handled_by(signal.SIG_IGN):
        journal.commit()  # This comes first, so that SIGKILL cannot leave a file off the record.
        for path in displaced:
            path.unlink(missing_ok=True)
        staging.commit()


def _save_model(model: Any, path: Path, staging: Staging) -> None:
    with naming_failed_write(path), staging.writing(path) as temporary:
        try:
            model.save(temporary)
        except OSError as error:
            raise OSError(str(error).removeprefix(f"Cannot write {temporary}: ")) from error


def _shaped_like(rows: Dataset, schema: ScoreSchema) -> ScoreSchema:
    """Give the output its input's form, which is a list column or the shape (..., k)."""
    shards = [shard for shard in rows.shards if not shard.is_empty] or rows.shards
    inner_shapes = {shard.inner_shape for shard in shards}
    inner_shape = inner_shapes.pop() if len(inner_shapes) == 1 else ()
    # An array's batches may end inside a matrix, which a list of lists cannot take.
    has_array = inner_shape and not all(shard.list_column for shard in shards)
    list_column = None if has_array else shards[0].list_column
    return replace(schema, list_column=list_column, inner_shape=inner_shape)


def _kept_types(plan: OutputPlan) -> dict[Path, dict[str, Any]]:
    """Type each output's kept columns, by all the files where they have a type in common."""
    from gpupca.io.kept_types import KeptTypeError, common_types

    try:
        return dict.fromkeys(plan.paths, common_types(plan.rows.shards, plan.rows.keep))
    except KeptTypeError:
        return {path: common_types(rows.shards, rows.keep) for path, rows in plan.parts}


def _scores(model: Any, batches: Iterator[Batch], written: Written) -> Iterator[Batch]:
    for batch in batches:
        written.rows += len(batch.values)
        written.gaps += 0 if batch.missing is None else int(batch.missing.sum())
        yield scored(model, batch, written.dtype)


@contextmanager
def _created(plan: OutputPlan) -> Iterator[None]:
    """Create the output's folders, and take away again those that the run leaves empty."""
    new = sorted({f for path in plan.paths if plan.folder for f in path.parents if not f.exists()})
    try:
        for folder in new:
            folder.mkdir(exist_ok=True)  # Runs on different shards may start together.
        yield
    finally:
        for folder in reversed(new):
            with suppress(OSError):
                folder.rmdir()
