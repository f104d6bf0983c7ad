"""Fit a model to files, or add them to one."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from gpupca.backends import HOST
from gpupca.cli.blueprint import Blueprint, Fittable
from gpupca.cli.inputs import counted, input_files, load_rows, progress_bar
from gpupca.compress.compressor import Compressor
from gpupca.compress.reading import fitted_rows
from gpupca.data.matrix import Matrix
from gpupca.data.schema import Schema
from gpupca.estimators.incremental import IncrementalPCA
from gpupca.estimators.pca import PCA
from gpupca.estimators.sample import parts_of
from gpupca.io.dataset import Dataset
from gpupca.io.shard import Batch
from gpupca.passes.stream import Stream
from gpupca.solvers.fit import solve_stream
from gpupca.solvers.stream import extended

_HELD_BYTES = 2**27  # This was chosen as a size that any machine can spare.


def fit_model(dataset: Dataset, blueprint: Blueprint) -> Any:
    with _rows_of(dataset) as (rows, weights):
        return blueprint.finished(clone(blueprint.estimator).fit(rows, sample_weight=weights), rows)


def fit_with_stream(dataset: Dataset, blueprint: Blueprint) -> tuple[Any, Stream]:
    """Return the model, and the stream of its rows, to which `update_model` can add."""
    model = clone(blueprint.estimator)
    with _rows_of(dataset) as (rows, weights):
        parts = parts_of(rows, weights, model.device)
        if isinstance(model, Compressor):
            stream = model._fit(rows, sample_weight=weights)
        elif isinstance(rows, _Batches):
            stream = _fit_stream(model, Stream(), parts)
        else:  # Rows in memory can take any route, as they do in `reduce`.
            model.fit(rows, sample_weight=weights)
            stream = Stream().with_batch(next(parts)[0])
        return blueprint.finished(model, rows), stream


def update_model(
    old: Fittable, stream: Stream, new: Dataset, given: Dataset, blueprint: Blueprint
) -> tuple[Any, Stream]:
    """Return the model and the stream of the old rows and the `new` ones together.

    ITQ learns from the `given` files, which include any that the model had fitted.
    """
    if not new.shards and blueprint.describes(old):
        return old, stream
    model = clone(old.pca_ if isinstance(old, Compressor) else blueprint.estimator)
    with ExitStack() as bars:
        rows = _Batches(new, bars)
        if isinstance(old, IncrementalPCA):
            shared = old.get_params().keys() & model.get_params().keys()
            old.set_params(**{name: getattr(model, name) for name in shared})
            model = old.partial_fit(rows) if new.shards else old
            stream = Stream.of(model._stream.summary())
        else:
            parts = parts_of(rows, None, model.device) if new.shards else ()
            if isinstance(old, Compressor):
                parts = ((p, s) for matrix, s in parts for p in fitted_rows(matrix, old._metric))
            stream = _fit_stream(model, stream, parts, old.schema_)
        if isinstance(old, Compressor):
            model = old._with_model(model.model_, old._rounding)
        return blueprint.finished(model, _Batches(given, bars)), stream


def _fit_stream(
    pca: PCA, stream: Stream, parts: Iterable[tuple[Matrix, Schema]], schema: Schema | None = None
) -> Stream:
    """Fit the PCA to the stream's rows and these, and return the stream of both."""
    options, device_name = pca._options(), HOST.name
    for matrix, columns in parts:
        stream, schema = extended(stream, matrix, options), schema or columns
        device_name = matrix.backend.name
    model = solve_stream(stream, options)
    assert schema is not None
    pca._accept(model, schema, HOST, device_name)
    return stream


@contextmanager
def _rows_of(dataset: Dataset) -> Iterator[tuple[Any, NDArray[Any] | None]]:
    """Give the rows and their weights in memory where they are few, and else as a stream."""
    _check_size(dataset, dataset.most_rows)
    if _worth_holding(dataset):
        values, weights = load_rows(dataset)
        _check_size(dataset, len(values))
        rows = values.view(_NamedRows)
        rows.feature_names = dataset.feature_names
        yield rows, weights
    else:
        with ExitStack() as bars:
            yield _Batches(dataset, bars), None


def _check_size(dataset: Dataset, n_rows: int) -> None:
    if n_rows < 2:
        cause = " that were not left out" if n_rows < dataset.most_rows else ""
        raise ValueError(
            f"A fit needs at least 2 rows, and {input_files(dataset)[0]} gave {n_rows}{cause}."
        )


class _NamedRows(np.ndarray[Any, Any]):
    """An array with the names of its columns, which `PCA.fit` records."""

    feature_names: list[str] | None = None


class _Batches:
    """The rows as a stream, with a progress bar for each pass."""

    def __init__(self, dataset: Dataset, bars: ExitStack) -> None:
        self.feature_names = dataset.feature_names
        self.is_weighted = bool(dataset.shards) and dataset.is_weighted
        self._dataset = dataset
        self._bars = bars  # The stack closes a bar before an error is printed over it.

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (batch.values for batch in self.batches())

    def batches(self) -> Iterator[Batch]:
        with self._bars.enter_context(progress_bar(self._dataset, "fitting")) as bar:
            yield from counted(self._dataset.batches(), bar)


def _worth_holding(dataset: Dataset) -> bool:
    if len(dataset.dtypes) > 1:
        return False  # One array would hide which rows carry the rounding of a narrow dtype.
    size = dataset.most_rows * dataset.width * dataset.dtype.itemsize
    # Wide data is smaller than the p x p matrix that a stream would gather.
    wide = dataset.most_rows < dataset.width and size < HOST.free_memory() / 4
    return size <= _HELD_BYTES or wide
