"""Stream rows through a model into the planned files."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.cli.inputs import counted, progress_bar
from gpupca.cli.journal import Journal
from gpupca.cli.signals import stops_handled_by
from gpupca.cli.targets import OutputPlan, naming_failed_write
from gpupca.io.atomic import atomic_path, flush_to_disk
from gpupca.io.dataset import Dataset
from gpupca.io.score_schema import ScoreSchema
from gpupca.io.shard import Batch
from gpupca.io.writers import write_scores


@dataclass
class Written:
    """What a run wrote."""

    dtype: np.dtype[Any]
    width: int
    rows: int = 0
    files: int = 0
    skipped: int = 0


def write_outputs(
    model: Any,
    plan: OutputPlan,
    dtype: str | None,
    *,
    model_path: Path | None = None,
    journal: Journal | None = None,
) -> Written:
    """Write the scores, and the model if `model_path` is given: every file, or none.

    With a journal, finished files are skipped, and new ones stay as each is finished. Files that
    replace old ones still change together, so that a folder never mixes the scores of two models.
    """
    todo = [(path, rows) for path, rows in plan.parts if not (journal and journal.has(path, rows))]
    together = journal is None or any(path.exists() for path, _ in todo)
    whole = replace(plan.parts[0][1], shards=[s for _, rows in plan.parts for s in rows.shards])
    schema = _schema(model, whole, dtype)
    written = Written(schema.dtype, len(schema.names), skipped=len(plan.parts) - len(todo))
    remaining = replace(whole, shards=[shard for _, rows in todo for shard in rows.shards])
    if any(path.suffix.lower() == ".parquet" for path, _ in todo):
        schema = replace(schema, kept_dtypes=_kept_dtypes(whole))
    with (
        naming_failed_write(plan.folder or plan.paths[0]),
        _created(plan.folder),
        progress_bar(remaining, "writing") as bar,
        ExitStack() as staged,
    ):
        if model_path is not None:
            _save_model(model, model_path, staged)
        for path, rows in todo:
            temporary = staged.enter_context(atomic_path(path))
            scores = _scores(model, counted(rows.batches(), bar), written)
            write_scores(temporary, path.suffix, _shaped_like(rows, schema), scores)
            flush_to_disk(temporary)  # Now, so that no wait or failure parts the renames.
            written.files += 1
            if journal and not together:
                staged.close()
                journal.add([(path, rows)])
        # Stopping between two renames would mix old and new files.
        with stops_handled_by(signal.SIG_IGN):
            staged.close()
            if journal and together:
                journal.add(todo)
    return written


def _save_model(model: Any, path: Path, staged: ExitStack) -> None:
    """Write the model, to be put in place when `staged` closes."""
    with naming_failed_write(path):
        temporary = staged.enter_context(atomic_path(path))
        try:
            model.save(temporary)
        except OSError as error:
            raise OSError(str(error).removeprefix(f"Cannot write {temporary}: ")) from error


def _schema(model: Any, dataset: Dataset, dtype: str | None) -> ScoreSchema:
    narrow = dataset.dtype.kind in "fV" and dataset.dtype.itemsize <= 4
    return ScoreSchema(
        names=[str(name) for name in model.get_feature_names_out()],
        dtype=np.dtype(dtype or (np.float32 if narrow else np.float64)),
        keep=dataset.shards[0].options.keep,
    )


def _shaped_like(rows: Dataset, schema: ScoreSchema) -> ScoreSchema:
    """Give the output the input's form: a list column for a list column, (..., k) for (..., p)."""
    inner_shapes = {shard.inner_shape for shard in rows.shards}
    inner_shape = inner_shapes.pop() if len(inner_shapes) == 1 else ()
    return replace(schema, list_column=rows.shards[0].list_column, inner_shape=inner_shape)


def _kept_dtypes(dataset: Dataset) -> dict[str, np.dtype[Any]]:
    """Type each kept text column by all its files, so that every output has one schema."""
    dtypes: dict[str, np.dtype[Any]] = {}
    for shard in dataset.shards:
        for name, dtype in shard.kept_text_dtypes().items():
            dtypes[name] = dtype if dtypes.get(name, dtype) == dtype else np.dtype(object)
    return dtypes


def _scores(model: Any, batches: Iterator[Batch], written: Written) -> Iterator[Batch]:
    for batch in batches:
        rows = batch.values
        if written.dtype == np.float64:
            rows = rows.astype(np.float64, copy=False)  # Narrow rows would get narrow arithmetic.
        with warnings.catch_warnings():
            # The columns were matched to the model's names when the files were opened.
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            exact = model.transform(rows)
        with np.errstate(over="ignore"):
            scores = exact.astype(written.dtype, copy=False)
        if scores is not exact and not np.isfinite(scores).all():
            raise ValueError(
                f"A score of {np.abs(exact).max():.3g} is too large for {written.dtype}. "
                "Choose a wider --dtype, or fit with --whiten or --normalize."
            )
        written.rows += len(scores)
        yield Batch(scores, batch.kept)


@contextmanager
def _created(folder: Path | None) -> Iterator[None]:
    """Create the output folder, and take it away again if the run leaves it empty."""
    if folder is None or folder.exists():
        yield
        return
    folder.mkdir()
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()
