"""A Dask array as chunks of whole rows, which are mapped lazily or reduced in a fixed tree."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed

from gpupca.backends import HOST, Array, Backend
from gpupca.backends.host import Host, single_threaded_blas
from gpupca.backends.integers import check_integer_range
from gpupca.data.inputs import as_matrix, is_dask
from gpupca.data.matrix import ALL, Matrix
from gpupca.data.validation import check_weight_shape


class _OneThread(Host):
    """The host on one thread. Dask fills the cores, and rounding must not vary between workers."""

    row_blocks = Backend.row_blocks
    map_blocks = Backend.map_blocks


_ONE_THREAD = _OneThread()


@dataclass(frozen=True)
class DaskRows:
    array: Any  # No row is split between chunks.
    weights: Any  # None, one number, or an array that is chunked as the rows are
    frame: Any  # a DataFrame's columns with no rows, or None
    device: Any

    @classmethod
    def of(cls, X: Any, sample_weight: Any = None, device: Any = None) -> "DaskRows":
        frame = X._meta if hasattr(type(X), "columns") and X.ndim == 2 else None
        if frame is not None:
            X = X.map_partitions(_as_one_dtype, meta=_as_one_dtype(frame))
        elif hasattr(type(X), "to_frame") and X.dtype.kind == "O":
            X = _stacked_vectors(X)
        array = _as_array(X, "X")
        if np.isnan(array.shape[-1:]).any():
            raise ValueError("X has an unknown number of columns. Call X.compute_chunk_sizes().")
        as_matrix(_outline(array))  # It refuses a bad shape or dtype.
        if is_dask(sample_weight) or np.ndim(sample_weight) > 0:
            array = _with_sizes(array)  # Pairing rows with their weights needs the sizes.
        array = _with_whole_rows(array)
        weights = None if sample_weight is None else _chunked_like(array, sample_weight)
        return cls(array, weights, frame, device)

    @property
    def outline(self) -> Any:
        """A stand-in with X's shape and column names, for the checks that read no values."""
        return _outline(self.array) if self.frame is None else self.frame

    @property
    def count(self) -> int | None:
        """The number of rows, where Dask knows it."""
        return None if np.isnan(self.array.shape).any() else prod(self.array.shape[:-1])

    @cached_property
    def empty(self) -> Matrix:
        """A matrix with X's columns and no rows, on this machine's CPU."""
        return as_matrix(np.empty((0, self.array.shape[-1]), _outline(self.array).dtype))

    def _on_chunks(self, function: Callable[[Matrix], Any]) -> Any:
        """Return `function` as a task of its own, so that a worker receives a model once."""
        starts = [[0, *accumulate(sizes)] for sizes in self.array.chunks[:-1]]
        labels = None if self.frame is None else list(self.frame.columns)
        work = partial(_on_chunk, function, starts, labels, self.device)
        return delayed(work, pure=False, traverse=False)

    def map(self, function: Callable[[Matrix], Array]) -> Any:
        """Return a lazy array of `function`'s results: one value or vector for each row."""
        array, example = self.array, function(self.empty)
        chunks = (*array.chunks[:-1], *((size,) for size in example.shape[1:]))
        is_sparse = hasattr(array._meta, "nnz")
        like = np.empty(0) if self.frame is not None or is_sparse else array._meta
        weights = self.weights[..., None] if is_dask(self.weights) else self.weights
        return array.map_blocks(
            _mapped,
            weights,
            self._on_chunks(function),
            chunks=chunks,
            drop_axis=None if example.ndim == 2 else array.ndim - 1,
            dtype=example.dtype,
            meta=np.empty_like(like, example.dtype, shape=(0,) * len(chunks)),
        )

    def reduce(self, function: Callable[[Matrix], Any], combine: Callable[..., Any]) -> Any:
        """Return `function` of each chunk, combined in pairs. `combine` gets an odd one alone.

        The tree follows from the chunks alone, so a task that is run again changes nothing.
        """
        blocks = self.array.to_delayed()[..., 0]
        weights = self.weights.to_delayed() if is_dask(self.weights) else None
        work, leaf = self._on_chunks(function), delayed(operator.call)
        level = [
            leaf(work, blocks[index], self.weights if weights is None else weights[index], index)
            for index in np.ndindex(blocks.shape)
        ]
        pair = delayed(combine, name="gpupca-merge")
        while len(level) > 1:
            level = [pair(*level[start : start + 2]) for start in range(0, len(level), 2)]
        try:
            return level[0].compute()
        except ValueError:
            if self.count is not None:
                raise
        # Only a refusal needs the sizes of the chunks, to name its row.
        return replace(self, array=_with_sizes(self.array)).reduce(function, combine)


def _as_array(X: Any, name: str) -> Any:
    if hasattr(type(X), "to_dask_array"):
        return X.to_dask_array()
    if not isinstance(X, da.Array):
        raise TypeError(
            f"{name} is a lazy {type(X).__name__}, which would have to be computed whole. Pass a "
            "Dask array or DataFrame, such as dask.array.from_delayed(...) or an xarray's .data."
        )
    return X


def _common_dtype(frame: Any) -> str:
    for label, dtype in frame.dtypes.items():
        if dtype.kind not in "biuf":
            raise TypeError(
                f"Column {label!r} of X has dtype {dtype}. Drop it, or convert it to real numbers."
            )
    kinds = {str(dtype) for dtype in frame.dtypes}
    return kinds.pop() if kinds in ({"int64"}, {"uint64"}) else as_matrix(frame).precision.name


def _as_one_dtype(part: Any) -> Any:
    """Convert a partition by its own dtypes, which may not be the declared ones (dask#6947)."""
    dtype = _common_dtype(part)
    for label, column in part.items():
        if dtype == "float64" and column.dtype.kind in "iu" and column.count():
            check_integer_range(int(column.min()), int(column.max()), f"Column {label!r} of X")
    return part.astype(dtype)


def _stacked_vectors(series: Any) -> Any:
    """Return a Series of vectors as a 2-D array. Its first row is computed, for the width."""
    head = series.head(1)
    if len(head) and isinstance(head.iloc[0], str):
        raise TypeError(
            "X is a Dask Series of text. Dask turns vectors into text, unless the Series is made "
            "under dask.config.set({'dataframe.convert-string': False})."
        )
    first = as_matrix(head).reader.read(ALL, ALL)

    def stack(part: Any) -> Any:
        return as_matrix(part).reader.read(ALL, ALL) if len(part) else first[:0]

    shape = (np.nan, first.shape[1])
    parts = (delayed(stack)(part) for part in series.to_delayed())
    return da.concatenate([da.from_delayed(part, shape, first.dtype) for part in parts])


def _outline(array: Any) -> Any:
    dtype = float if array.dtype.kind == "O" else array.dtype
    return np.broadcast_to(np.zeros((), dtype), np.nan_to_num(array.shape).astype(int))


def _with_sizes(array: Any) -> Any:
    # compute_chunk_sizes works in place.
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _with_whole_rows(array: Any) -> Any:
    """Join split columns. That makes the chunks larger, so their rows are cut anew."""
    if array.numblocks[-1] == 1:
        return array
    chunks: dict[int, Any] = {array.ndim - 1: -1}
    if array.size > 0 and array.dtype.kind != "O":  # An unknown size is NaN, and fails this too.
        chunks |= dict.fromkeys(range(array.ndim - 1), "auto")
    return array.rechunk(chunks, method="tasks")


def _chunked_like(array: Any, sample_weight: Any) -> Any:
    if is_dask(sample_weight):
        weights = _with_sizes(_as_array(sample_weight, "sample_weight"))
    else:
        checked = as_matrix(_outline(array), sample_weight).host_weights()
        if np.ndim(sample_weight) == 0:
            return float(sample_weight)
        weights = da.from_array(checked.reshape(array.shape[:-1]), array.chunks[:-1])
    check_weight_shape(weights.shape, array.shape, "X")
    return da.broadcast_to(weights, array.shape[:-1]).rechunk(array.chunks[:-1], method="tasks")


def _on_chunk(
    function: Callable[[Matrix], Any],
    starts: Sequence[Sequence[float]],  # the chunks' offsets on each leading axis, or NaN
    labels: Sequence[Any] | None,
    device: Any,
    values: Any,
    weights: Any,
    index: tuple[int, ...],
) -> Any:
    """Return `function` of the chunk at `index`. An error names its place in the whole array."""
    origin = [offsets[at] for offsets, at in zip(starts, index, strict=True)]
    placing: dict[str, Any] = {"name": f"chunk {index[0] if len(index) == 1 else index} of X"}
    if not np.isnan(origin).any():
        placing = {"origin": tuple(map(int, origin))}
    with single_threaded_blas():
        matrix = as_matrix(values, weights, device=device, labels=labels, **placing)
        return function(replace(matrix, backend=_ONE_THREAD) if matrix.backend is HOST else matrix)


def _mapped(
    values: Any, weights: Any, work: Callable[..., Array], block_id: Sequence[int] = ()
) -> Array:
    index = tuple(block_id[: values.ndim - 1])
    return work(values, weights[..., 0] if np.ndim(weights) else weights, index)
