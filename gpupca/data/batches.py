"""Iterables of batches, as opposed to one array."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from gpupca.backends import backend_of
from gpupca.data.containers import holds_vectors
from gpupca.data.inputs import Schema, as_matrix, is_array, is_sparse, starts_with_data
from gpupca.data.matrix import Matrix
from gpupca.data.validation import check_not_collated, check_type, type_name

MASKED_LOGIT = -1e4  # An additive attention mask holds this, as BERT's does, or less.


def _is_mapping(X: Any) -> bool:
    return isinstance(X, Mapping) and not is_sparse(X)  # SciPy's DOK format is a dict.


def _shape(item: Any) -> tuple[int, ...]:
    return tuple(getattr(item, "shape", ()))


def check_no_mask(batch: Any, name: str) -> None:
    """Refuse what may be a mask beside the data. It cannot be told from binary labels."""
    if not starts_with_data(batch) or len(_shape(batch[0])) <= 2:
        return
    if any(_may_be_mask(item, tuple(batch[0].shape)) for item in batch[1:]):
        raise ValueError(
            f"{name} has what looks like a mask beside its data, which would be ignored. Pass the "
            "rows that it keeps, or call IncrementalPCA.partial_fit(hidden, sample_weight=mask). "
            "If those are labels, pass the data alone."
        )


def _may_be_mask(item: Any, shape: tuple[int, ...]) -> bool:
    """Tell whether an item has a mask's shape, and holds 0 beside fractions or masked logits."""
    if isinstance(item, Mapping):
        return any(_may_be_mask(value, shape) for value in item.values())
    with suppress(ValueError, TypeError):  # Ragged lists and text are no mask.
        item = np.asarray(item, np.float32) if isinstance(item, list) else item
    if not is_array(item) or tuple(item.shape) not in (shape[:-1], (*shape[:-1], 1), shape):
        return False
    backend = backend_of(item)
    with backend.scope():
        xp = backend.xp
        values = xp.astype(item, xp.float32)
        is_zero, is_masked = values == 0, values <= MASKED_LOGIT
        in_range = (values >= 0) & (values <= 1) if item.shape != shape else is_zero | (values == 1)
        is_multiplied = xp.any(is_zero) & xp.all(in_range)
        return bool(is_multiplied) or bool(xp.any(is_masked) & xp.all(is_zero | is_masked))


def data_of(batch: Any) -> Any:
    """Return the data of a batch. In a DataLoader's tuple or list, that is the first item."""
    if starts_with_data(batch):
        return batch[0]
    check_not_collated(batch, "A batch")
    if _is_mapping(batch):
        raise TypeError(
            f"A batch is a mapping, of type {type_name(batch)}, with keys {list(batch)}. Pass the "
            "data of each, for example (batch[key] for batch in batches)."
        )
    return batch


def one_batch(X: Any) -> Any:
    """Return the data of a DataLoader's (data, labels). Arrays of one width stay batches."""
    if _is_mapping(X):
        check_type(X, "X")
    if isinstance(X, list | tuple) and X and starts_with_data(X[0]):
        return X
    data = data_of(X)
    others = [] if data is X else X[1:]
    shapes = [_shape(item) for item in others]
    if shapes and shapes == [_shape(data)] and (isinstance(X, tuple) or is_torch_array(data)):
        raise ValueError(
            "X is a pair of arrays of one shape, which could be two batches, or data and its "
            "targets. Pass iter(X) for both, or X[0] for the first."
        )
    has_width = any(len(shape) >= 2 and shape[-1:] == _shape(data)[-1:] for shape in shapes)
    return X if has_width or any(map(holds_vectors, others)) else data


def _check_not_a_row(item: Any, batches: Iterable[Any]) -> None:
    """Refuse an item that is one vector, or one beside its label, as a data set's items are."""
    first = item[0] if isinstance(item, list | tuple) and item else item
    is_labelled = isinstance(item, tuple) and len(set(map(_shape, item))) > 1
    is_vector = len(_shape(first)) == 1 and (first is item or is_labelled) and is_array(first)
    if isinstance(first, Real) or (is_vector and not holds_vectors(first)):
        raise ValueError(
            f"X is of type {type_name(batches)}, and yields single rows where batches are "
            "expected. Pass np.stack(list(X)), or for a torch data set, "
            "torch.utils.data.DataLoader(X, batch_size=1024)."
        )


def check_no_weights(sample_weight: Any) -> None:
    if sample_weight is not None:
        raise ValueError(
            "sample_weight cannot go with an iterable of batches. Pass each batch with its "
            "weights to IncrementalPCA.partial_fit."
        )


def can_read_again(batches: Iterable[Any]) -> bool:
    return not isinstance(batches, Iterator)


def is_stored(batches: Iterable[Any]) -> bool:
    """Tell whether these are arrays or files. Any other source may compute its rows anew."""
    return isinstance(batches, list | tuple) or hasattr(batches, "is_weighted")


class Batches:
    """The batches of a fit as matrices, each with the columns of the first.

    A source that `is_weighted`, as files with a mask are, has `batches()` of values and weights.
    """

    def __init__(self, batches: Iterable[Any], device: Any, owner: str) -> None:
        check_no_mask(batches, "X")
        self._batches, self._device, self._owner = batches, device, owner
        self.can_read_again, self.is_stored = can_read_again(batches), is_stored(batches)
        self.schema: Schema | None = None

    def __iter__(self) -> Iterator[Matrix]:
        source: Any = self._batches
        if getattr(source, "is_weighted", False):
            pairs = ((batch.values, batch.weights) for batch in source.batches())
        else:
            pairs = ((batch, None) for batch in source)
        for index, (batch, weights) in enumerate(pairs):
            check_no_mask(batch, f"Batch {index}")
            _check_not_a_row(batch, self._batches)
            data = data_of(batch)
            matrix = as_matrix(data, weights, device=self._device, name=f"batch {index}")
            named = self._batches if hasattr(self._batches, "feature_names") else data
            schema = Schema.of(named, matrix)
            self.schema = self.schema or schema
            self.schema.check(schema, self._owner, matrix.name)
            yield matrix


class Mapped:
    """The results of `function(data, name)` for each batch, computed anew at each reading."""

    def __init__(self, function: Callable[[Any, str], Any], batches: Iterable[Any]) -> None:
        self._function, self._batches = function, batches

    def __iter__(self) -> Iterator[Any]:
        index = -1
        for index, batch in enumerate(self._batches):
            _check_not_a_row(batch, self._batches)
            yield self._function(data_of(batch), f"batch {index}")
        if index < 0:
            raise no_batches()


def mapped(function: Callable[[Any, str], Any], batches: Iterable[Any]) -> Iterable[Any]:
    results = Mapped(function, batches)
    return results if can_read_again(batches) else iter(results)


def no_batches() -> ValueError:
    return ValueError("There were no batches. An iterator can be read only once: make a new one.")
