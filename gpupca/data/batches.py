"""Iterables of batches, as opposed to one array."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from gpupca.backends import backend_of
from gpupca.data.inputs import as_matrix, is_array, is_dask, is_frame, refuse_collated
from gpupca.data.matrix import Matrix
from gpupca.data.schema import Schema

MASKED_LOGIT = -1e4  # An additive attention mask holds this, as BERT's does, or less.


def _starts_with_data(batch: Any) -> bool:
    is_sequence = isinstance(batch, list | tuple) and bool(batch)
    return is_sequence and len(getattr(batch[0], "shape", ())) >= 2


def refuse_mask(batch: Any, name: str) -> None:
    """Refuse what may be a mask beside the data. It cannot be told from binary labels."""
    if not _starts_with_data(batch) or len(batch[0].shape) == 2:
        return
    if any(_may_be_mask(item, tuple(batch[0].shape)) for item in batch[1:]):
        raise ValueError(
            f"{name} has what looks like a mask beside its data, which would be ignored. Pass the "
            "rows that it keeps, or call IncrementalPCA.partial_fit(hidden, sample_weight=mask). "
            "If those are labels, pass the data alone."
        )


def _may_be_mask(item: Any, shape: tuple[int, ...]) -> bool:
    """Tell whether an item has a mask's shape, and holds 0 beside shares or masked logits."""
    if isinstance(item, Mapping):
        return any(_may_be_mask(value, shape) for value in item.values())
    with suppress(ValueError, TypeError):  # Ragged lists and text are no mask.
        item = np.asarray(item, np.float32) if isinstance(item, list) else item
    if not is_array(item) or tuple(item.shape) not in (shape[:-1], (*shape[:-1], 1), shape):
        return False
    xp = backend_of(item).xp
    values = xp.astype(item, xp.float32)
    is_zero, is_masked = values == 0, values <= MASKED_LOGIT
    is_share = (values >= 0) & (values <= 1) if item.shape != shape else is_zero | (values == 1)
    is_multiplied = xp.any(is_zero) & xp.all(is_share)
    return bool(is_multiplied) or bool(xp.any(is_masked) & xp.all(is_zero | is_masked))


def data_of(batch: Any) -> Any:
    """Return the data of a batch. In a DataLoader's tuple or list, that is the first item."""
    if _starts_with_data(batch):
        return batch[0]
    refuse_collated(batch, "A batch")
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a mapping with keys {list(batch)}. Pass the data of each, for example "
            "(batch[key] for batch in batches)."
        )
    return batch


def is_stream(X: Any) -> bool:
    """Tell whether X holds batches. A list does if its items have two or more axes."""
    if is_array(X):
        return False
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        return _starts_with_data(X) or _starts_with_data(first) or isinstance(first, Mapping)
    if isinstance(X, str | bytes) or hasattr(X, "__fspath__"):
        raise TypeError(
            f"Expected data, but got the text {X!r}. For files, pass gpupca.read(path)."
        )
    if not isinstance(X, Iterable) or isinstance(X, Mapping) or is_frame(X) or is_dask(X):
        return False
    return not (hasattr(X, "__array__") or hasattr(X, "tocsr"))  # Any sparse matrix has `tocsr`.


def one_batch(X: Any) -> Any:
    """Return the data of a DataLoader's (data, labels). Arrays of one width stay a stream."""
    if isinstance(X, list | tuple) and X and _starts_with_data(X[0]):
        return X
    data = data_of(X)
    shapes = [] if data is X else [tuple(getattr(item, "shape", ())) for item in X[1:]]
    if shapes and shapes == [data.shape] and (isinstance(X, tuple) or is_torch_array(data)):
        raise ValueError(
            "X is a pair of arrays of one shape, which could be two batches, or data and its "
            "targets. Pass iter(X) for both, or X[0] for the first."
        )
    return X if any(len(s) >= 2 and s[-1] == data.shape[-1] for s in shapes) else data


def refuse_stream(X: Any) -> None:
    if is_stream(X):
        raise TypeError(
            "Expected one array, but got batches. Call this method on the data of each batch, or "
            "join them into one array."
        )


def can_read_again(batches: Iterable[Any]) -> bool:
    return not isinstance(batches, Iterator)


class Batches:
    """The batches of a fit as matrices, each with the columns of the first."""

    def __init__(self, batches: Iterable[Any], device: Any, owner: str) -> None:
        refuse_mask(batches, "X")
        self._batches, self._device, self._owner = batches, device, owner
        self.can_read_again = can_read_again(batches)
        self.schema: Schema | None = None

    def __iter__(self) -> Iterator[Matrix]:
        for index, batch in enumerate(self._batches):
            refuse_mask(batch, f"Batch {index}")
            data = data_of(batch)
            matrix = as_matrix(data, device=self._device, name=f"batch {index}")
            named = self._batches if hasattr(self._batches, "feature_names") else data
            schema = Schema.of(named, matrix)
            self.schema = self.schema or schema
            self.schema.check(schema, self._owner, matrix.name)
            yield matrix


class Mapped:
    """The results of a function on each batch, which are computed anew each time they are read."""

    def __init__(self, function: Callable[[Any], Any], batches: Iterable[Any]) -> None:
        self._function, self._batches = function, batches

    def __iter__(self) -> Iterator[Any]:
        is_empty = True
        for batch in self._batches:
            is_empty = False
            yield self._function(data_of(batch))
        if is_empty:
            raise no_batches()


def mapped(function: Callable[[Any], Any], batches: Iterable[Any]) -> Iterable[Any]:
    results = Mapped(function, batches)
    return results if can_read_again(batches) else iter(results)


def no_batches() -> ValueError:
    return ValueError("There were no batches. An iterator can be read only once: make a new one.")
