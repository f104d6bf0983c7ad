"""A seeded sample of any input, drawn in one pass however the rows are batched."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

from gpupca.backends import HOST, Array, Backend, HostArray, MatmulPrecision
from gpupca.backends.base import concat_blocks, require, unit_vectors
from gpupca.backends.host import serial_blas
from gpupca.data.batches import Batches, can_read_again, check_no_weights, is_stored, no_batches
from gpupca.data.inputs import Schema, as_matrix, kind_of
from gpupca.data.matrix import ALL, ConvertedReader, Matrix
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, Precision, coarser
from gpupca.data.sparse import SparseReader, sparse_array
from gpupca.data.validation import as_count
from gpupca.model.fitted import Model
from gpupca.model.projection import project
from gpupca.solvers.fit import fit_pca
from gpupca.solvers.stream import BatchParts

# A default sample takes at most 256 MiB in float64, unless that leaves too few rows.
MOST_ROWS, MOST_ENTRIES, LEAST_ROWS = 20_000, 2**25, 200
_KEYS_AT_ONCE = 2**20  # 8 MiB of random keys
_PEAK_COPIES = 6  # of the sample, in memory during a measurement
_SKETCH_COLUMNS = 32
# Rows are duplicates within this fraction of the 10th percentile of the squared distances.
# It covers a text that an encoder repeats in float16.
_DUPLICATE = 1e-6
_UNIT_TOLERANCE = 4  # in eps: rows this near to unit length are used as they are


@dataclass(frozen=True)
class Sample:
    """Dense rows in random order, on the input's device."""

    rows: Array
    backend: Backend
    precision: Precision  # of the input
    schema: Schema
    is_unit: bool  # whether the rows were scaled to unit length
    total: int  # the input's rows that carry weight
    read_all: Callable[[], Iterable[Matrix]]  # gives nothing if the input cannot be read again

    @classmethod
    def of(cls, X: Any, max_rows: int | None = None, seed: int = 0, device: Any = None) -> "Sample":
        """Return a sample of X in float64."""
        return Sampler(X, max_rows=max_rows, seed=seed, device=device).sample().widened()

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    @property
    def is_complete(self) -> bool:
        return len(self) == self.total

    def take(self, indices: HostArray) -> "Sample":
        with self.backend.scope():
            return replace(self, rows=self.backend.take_rows(self.rows, indices))

    def nonzero(self) -> HostArray:
        """Return the indices of the rows that are not all zero."""
        with self.backend.scope():
            return np.flatnonzero(HOST.asarray(self.backend.xp.any(self.rows != 0, axis=1)))

    def widened(self) -> "Sample":
        """Return the rows in float64, on the host if their device has none."""
        f64 = self.backend.f64
        with f64.scope():
            return replace(self, rows=f64.asarray(self.rows, "float64"), backend=f64)

    @property
    def matrix(self) -> Matrix:
        return Matrix.of(self.rows, self.backend, self.precision)

    @property
    def exact(self) -> Matrix:
        """The rows as a matrix whose results are float64."""
        return replace(self.matrix, precision=FLOAT64)

    def fit(self, center: bool, standardize: bool, most: int | None = None) -> Model:
        """Fit all the components of these rows, or the first `most`."""
        options = Options(most and min(most, len(self)), bool(center), bool(standardize))
        return fit_pca(self.matrix, options)

    def scores(self, model: Model, whiten: bool = False, normalize: bool = False) -> Array:
        return project(self.exact, model.affine(whiten), normalize)


class Sampler:
    """An input as matrices, whose first reading also fills a reservoir.

    Each row gets an exponential random key over its weight, and the `size` smallest keys win
    (Efraimidis and Spirakis 2006). With `unit_length`, every reading scales the rows to length 1.
    """

    def __init__(
        self,
        X: Any,
        sample_weight: Any = None,
        *,
        max_rows: int | None = None,
        seed: int = 0,
        device: Any = None,
        unit_length: bool = False,
    ) -> None:
        read = partial(parts_of, X, sample_weight, device, unit_length)
        parts = read()
        if (head := next(parts, None)) is None:
            raise no_batches()
        self.first, self.schema = head
        self.is_batched = (kind := kind_of(X)) in ("dask", "batches")
        self.is_stored = kind == "batches" and is_stored(X)
        self.can_read_again, self._is_unit = can_read_again(X), unit_length
        self._read = read if self.is_batched else lambda: iter([head])
        self._unread = chain([head], parts)
        usual = min(MOST_ROWS, max(MOST_ENTRIES // self.first.width, LEAST_ROWS))
        self.size = usual if max_rows is None else as_count(max_rows, "max_rows")
        self._random = np.random.default_rng(as_count(seed, "seed", least=0))
        self._precision, self._total, self._is_started = self.first.precision, 0, False
        self._backend = self.first.backend if self._precision.is_low else self.first.backend.f64
        self._blocks: list[tuple[HostArray, Array]] = []  # (keys, rows)
        self._held, self._threshold = 0, np.inf  # Only a key under the threshold can still win.

    def __iter__(self) -> Iterator[Matrix]:
        is_first, self._is_started = not self._is_started, True
        for matrix, _ in self._unread:  # A first reading that was broken off is finished here.
            self._add(matrix)
            if is_first:
                yield matrix
        if not is_first:
            yield from _matrices(self._read)

    def fit(self, options: Options) -> Model:
        """Return the PCA of all the rows. Batches are sampled in its first pass."""
        batches: Any = self
        return fit_pca(BatchParts(batches) if self.is_batched else self.first, options)

    def sample(self) -> Sample:
        """Finish the first reading, and return the sample in the dtype of the input's results."""
        for matrix, _ in self._unread:
            self._add(matrix)
        if not self._blocks:
            raise ValueError("Found 0 sample(s), or every sample weight is zero. Pass rows.")
        self._trim()
        read_all = partial(_matrices, self._read if self.can_read_again else tuple)
        facts = self._backend, self._precision, self.schema, self._is_unit, self._total
        return Sample(self._blocks.pop()[1], *facts, read_all)

    def _add(self, matrix: Matrix) -> None:
        self._total += matrix.count
        with matrix.scope():
            weights = matrix.host_weights() if matrix.weights and matrix.count else None
            for start in range(0, matrix.rows if matrix.count else 0, _KEYS_AT_ONCE):
                keys = -np.log1p(-self._random.random(min(_KEYS_AT_ONCE, matrix.rows - start)))
                if weights is not None:
                    keys /= weights[start : start + len(keys)]
                self._offer(matrix, start, keys)

    def _offer(self, matrix: Matrix, start: int, keys: HostArray) -> None:
        chosen = np.flatnonzero(keys < self._threshold)
        if len(chosen) > self.size:
            chosen = np.sort(chosen[np.argpartition(keys[chosen], self.size)[: self.size]])
        if len(chosen) == 0:
            return
        self._held += len(chosen)
        entries = _PEAK_COPIES * min(self._held, self.size) * matrix.width
        require(self._backend, entries, "The sample", "Pass a smaller max_rows.")
        taken = Matrix.of(matrix.reader.take(start + chosen), matrix.storage, matrix.precision)
        block = taken.block(slice(0, len(chosen)), MatmulPrecision(matrix.precision.result))
        block = self._backend.asarray(block)
        if self._backend.non_finite(block) is not None:
            matrix.check_finite()
        self._precision = coarser(self._precision, matrix.precision)
        self._blocks.append((keys[chosen], block))
        if self._held > 1.5 * self.size:
            self._trim()

    def _trim(self) -> None:
        """Keep one block, of the `size` rows with the smallest keys, in their order."""
        keys = np.concatenate([keys for keys, _ in self._blocks])
        order, blocks = np.argsort(keys)[: self.size], [rows for _, rows in self._blocks]
        with self._backend.scope():
            rows = blocks[0] if len(blocks) == 1 else self._backend.xp.concat(blocks)
            self._blocks = blocks = []  # frees them before the next copy
            self._blocks.append((keys[order], self._backend.take_rows(rows, order)))
        self._held, self._threshold = len(order), keys[order[-1]]


def _matrices(read: Callable[[], Iterable[tuple[Matrix, Schema]]]) -> Iterator[Matrix]:
    return (matrix for matrix, _ in read())


def parts_of(
    X: Any, sample_weight: Any = None, device: Any = None, unit_length: bool = False
) -> Iterator[tuple[Matrix, Schema]]:
    """Yield an array as one matrix, or each batch or Dask chunk as one, with their columns."""
    if (kind := kind_of(X)) == "dask":
        from gpupca.distributed.dask_rows import DaskRows

        X = (chunk.compute() for chunk in DaskRows.of(X).array.to_delayed().flat)
    elif kind != "batches":
        matrix = as_matrix(X, sample_weight, device=device)
        yield unit_rows(matrix) if unit_length else matrix, Schema.of(X, matrix)
        return
    check_no_weights(sample_weight)
    for matrix in (batches := Batches(X, device, "the first batch")):
        assert batches.schema is not None
        yield unit_rows(matrix) if unit_length else matrix, batches.schema


def find_duplicates(
    backend: Backend, rows: Array, by_angle: bool
) -> tuple[HostArray, float, float]:
    """Label shuffled rows so that duplicates share a label, by sorting a random projection.

    Also return two squared distances, relative to a typical squared length: the radius within
    which rows are duplicates, and the 10th percentile of the distance to the nearest other row.
    """
    mixing = np.random.default_rng(0).standard_normal((rows.shape[1], _SKETCH_COLUMNS), np.float32)
    with serial_blas(backend):
        sketch = HOST.asarray(rows @ backend.asarray(mixing, backend.dtype_name(rows)), "float64")
    unit, lengths = unit_vectors(np, sketch, 1)
    is_probed = (lengths > 0) | ~lengths.any()
    sketch = unit if by_angle else sketch / (np.median(lengths[is_probed]) or 1.0)
    apart = cdist(sketch[is_probed][:32], sketch[is_probed][:1024], "sqeuclidean")
    radius = _DUPLICATE * float(np.quantile(apart, 0.1))
    nearest = float(np.quantile(np.where(apart > radius, apart, 4).min(axis=1), 0.1))
    order = np.argsort(sketch[:, 0], kind="stable")
    steps = HOST.row_squares(np.diff(sketch[order], axis=0, prepend=np.inf))
    # The floor is the rounding of a float32 product, which may differ between two duplicates.
    return np.cumsum(steps > max(radius, 1e-12))[np.argsort(order)], radius, nearest


def unit_rows(matrix: Matrix) -> Matrix:
    """Return the rows at unit length. A zero row stays zero, and dense rows are not copied."""
    if matrix.rows == 0:
        return matrix
    storage, dtype = matrix.storage, matrix.precision.result
    with matrix.scope():
        if matrix.is_sparse:
            matrix.check_finite()
            rows = sparse_array(matrix).astype(np.float64)
            squares = rows.multiply(rows).sum(axis=1)
            scaling = scipy.sparse.diags_array(np.where(squares > 0, squares, 1.0) ** -0.5)
            return replace(matrix, reader=SparseReader((scaling @ rows).tocsr(), HOST))
        xp, slices = storage.xp, storage.row_blocks(matrix.rows, matrix.width)

        def block(part: slice) -> Array:
            return storage.asarray(matrix.reader.read(part, ALL), dtype)

        lengths = concat_blocks(storage, lambda part: storage.row_norms(block(part)), slices)
        if storage.number(xp.max(xp.abs(lengths - 1))) <= _UNIT_TOLERANCE * np.finfo(dtype).eps:
            return matrix
        # Plain squares may overflow or vanish, so these lengths are found with scaling.
        lengths = concat_blocks(storage, lambda part: unit_vectors(xp, block(part), 1)[1], slices)
        if storage.non_finite(lengths[:, None]) is not None:
            matrix.check_finite()
        divisors = xp.where(lengths > 0, lengths, 1.0)[:, None]
    reader = ConvertedReader(matrix.reader, storage, storage.dtype_name(divisors), divisors)
    return replace(matrix, reader=reader)
