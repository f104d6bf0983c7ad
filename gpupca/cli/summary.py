"""Build the summary that a command ends with."""

from collections import Counter
from typing import Any

import numpy as np

from gpupca.cli.estimator import FitSpec
from gpupca.cli.outputs import Outputs
from gpupca.cli.scores import Written
from gpupca.compress.compressor import Compressor
from gpupca.io.dataset import Dataset
from gpupca.io.shard import listing
from gpupca.select.spectrum import compare

_ADVICE_ROWS = 1000  # enough to rule out chance
_UNIT_TOLERANCE = 0.01  # the rounding of bfloat16

Lines = list[tuple[str, str]]
Summary = tuple[Lines, list[str]]  # with the notes


def describe_input(dataset: Dataset, n_rows: int) -> Lines:
    """Say what was read, and from which columns."""
    shards = dataset.shards
    source = shards[0].path if len(shards) == 1 else _files(len(shards))
    lines = [("read", f"{n_rows} x {dataset.width} {dataset.dtype} from {source}")]
    if len(folders := Counter(path.parent for path in dataset.paths)) > 1:
        lines.append(("folders", listing([f"{n}: {_files(c)}" for n, c in folders.items()], 20)))
    columns = (name for shard in shards if not shard.is_empty for name in shard.columns)
    used = dataset.feature_names or list(dict.fromkeys(columns))
    if used:
        lines.append(("columns", listing(used, 40)))
    if kept := dataset.keep:
        lines.append(("kept", listing(kept)))
    return lines


def describe_update(dataset: Dataset, new: Dataset, earlier: int) -> Lines:
    """Say which of the dataset's files were added to a model of `earlier` rows."""
    lines = describe_input(new, new.n_rows) if new.shards else []
    if known := len(dataset.shards) - len(new.shards):
        lines.append(("skipped", f"{_files(known)}, already fitted or empty"))
    return [*lines, ("updated", f"from {earlier} to {earlier + new.n_rows} rows")]


def describe_rotation(model: Any, spec: FitSpec) -> Lines:
    if spec.reference is not None:
        overlap = compare(spec.reference, model).overlap
        return [("aligned", f"with the earlier model, {overlap:.2%} of whose variance it spans")]
    return [("rotation", spec.rotation)] if spec.rotation else []


def describe_fit(model: Any, dataset: Dataset, earlier: int = 0) -> Lines:
    """Say how much variance the model keeps, and how it was found. It had `earlier` rows."""
    if isinstance(model, Compressor):
        lines = [*describe_fit(model.pca_, dataset, earlier), ("codes", model.summary())]
        if model.recall_ is not None and "fitted on" in dict(lines):
            lines.append(("codes", "that recall is among the sample's rows; others may keep less"))
        return lines
    ratios = np.asarray(model.explained_variance_ratio_)
    kept = f"{ratios.sum():.2%} in {len(ratios)} of {dataset.width} components"
    lines = [("variance kept", kept)]
    if not dataset.shards:
        return lines
    if (count := model.model_.columns.count) != earlier + dataset.n_rows:
        lines.append(("fitted on", f"a sample of {count} rows"))
    if dataset.is_weighted:
        lines.append(("weights", repr(dataset.options.mask)))
    if left_out := (total := dataset.in_place().n_rows) - dataset.n_rows:
        causes = {"a null or NaN": dataset.options.skip_missing, "weight 0": dataset.is_weighted}
        cause = " or ".join(text for text, applies in causes.items() if applies)
        lines.append(("left out", f"{left_out} of {total} rows, for {cause}"))
    attempts = [("solver", line) for line in model.explain().splitlines()]
    return [*lines, *attempts, ("device", model.device_)]


def describe_scores(outputs: Outputs, written: Written) -> Lines:
    """Say what was read, and which scores were written."""
    schema, count = written.schema, written.files
    where = f"{_files(count)} in {outputs.output}/" if outputs.is_folder else outputs.output
    lines = describe_input(outputs.rows, written.rows)
    lines.append(("wrote", f"{written.rows} x {len(schema.names)} {schema.dtype} to {where}"))
    if written.missing:
        lines.append(("no scores", f"for {written.missing} of the rows, which lack a value"))
    if skipped := len(outputs.parts) - count:
        lines.append(("skipped", f"{_files(skipped)}, finished in an earlier run"))
    if written.removed:
        lines.append(("removed", f"the earlier scores {listing(written.removed)}"))
    return lines


def advice(dataset: Dataset, model: Any = None) -> list[str]:
    """Point out what the first rows suggest: a column that counts rows, or unit-length rows."""
    first = next(iter(dataset))[:_ADVICE_ROWS].astype(np.float64)
    notes = []
    tables = (shard for shard in dataset.shards if shard.is_table and not shard.is_empty)
    if len(first) > 2 and (table := next(tables, None)):
        names = dataset.feature_names or table.columns
        with np.errstate(over="ignore"):
            counts = (np.diff(first, axis=0) == 1).all(axis=0) & (first[0] % 1 == 0)
        if counters := [names[index] for index in np.flatnonzero(counts).tolist()]:
            notes.append(f"{listing(counters)} only counts rows, but was data: see --drop")
    is_centred = getattr(model, "center", False)
    if is_centred and np.allclose(np.hypot.reduce(first, axis=1), 1, atol=_UNIT_TOLERANCE):
        notes.append("the rows have unit length: for cosine search, --cosine keeps more neighbours")
    return notes


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count} files"
