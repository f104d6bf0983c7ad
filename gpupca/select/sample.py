"""A seeded sample of rows, which bounds what a measurement costs however large the input is."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import Array, Backend, HostArray, Products
from gpupca.data.batches import Batches, is_stream
from gpupca.data.inputs import as_matrix, is_dask
from gpupca.data.matrix import Matrix
from gpupca.data.memory import require
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, Precision, coarser
from gpupca.model.fitted import Model
from gpupca.model.projection import project
from gpupca.select.arguments import as_count
from gpupca.solvers.fit import fit_matrix

# These limits were chosen to bound a default sample at 256 MiB, unless that leaves too few rows.
MOST_ROWS, MOST_ENTRIES, LEAST_ROWS = 20_000, 2**25, 200
_KEYS_AT_ONCE = 2**20  # This was chosen to keep the random keys at 8 MiB.
_COPIES = 6  # A measurement is taken to hold this many copies of the sample at its peak.


@dataclass(frozen=True)
class Sample:
    """Dense float64 rows in random order, on the input's device if that has float64."""

    rows: Array
    backend: Backend
    precision: Precision  # This is the precision of the input, before it became float64.

    @classmethod
    def of(cls, X: Any, max_rows: int | None, seed: int) -> "Sample":
        """Sample in one pass, however X is batched, by keeping the rows of smallest random key."""
        random = np.random.default_rng(as_count(seed, "seed", least=0))
        if is_dask(X):
            from gpupca.distributed.dask_rows import DaskRows

            X = (chunk.compute() for chunk in DaskRows.of(X).array.to_delayed().flat)
        reservoir = None
        for matrix in Batches(X, None, "gpupca.select") if is_stream(X) else [as_matrix(X)]:
            reservoir = reservoir or _Reservoir(matrix, max_rows)
            with matrix.scope():
                for start in range(0, matrix.rows, _KEYS_AT_ONCE):
                    keys = random.random(min(_KEYS_AT_ONCE, matrix.rows - start))
                    reservoir.offer(matrix, start, keys)
        if reservoir is None or not reservoir.blocks:
            raise ValueError("Found 0 sample(s). Pass rows; a generator can be read only once.")
        with reservoir.backend.scope():
            return cls(reservoir.trim(), reservoir.backend, reservoir.precision)

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    def take(self, indices: HostArray) -> "Sample":
        return replace(self, rows=self.backend.take_rows(self.rows, indices))

    def fit(self, center: bool, standardize: bool) -> Model:
        """Fit all the components of these rows."""
        options = Options(center=bool(center), standardize=bool(standardize))
        return fit_matrix(Matrix.of(self.rows, self.backend, self.precision), options)

    @property
    def exact(self) -> Matrix:
        """The rows as a matrix whose results stay in float64."""
        return Matrix.of(self.rows, self.backend, FLOAT64)

    def scores(self, model: Model) -> Array:
        return project(self.exact, model.affine())


class _Reservoir:
    """The `size` rows with the smallest keys so far, and at most `size` more that await a trim."""

    def __init__(self, first: Matrix, max_rows: int | None) -> None:
        usual = min(MOST_ROWS, max(MOST_ENTRIES // first.width, LEAST_ROWS))
        self.size = usual if max_rows is None else as_count(max_rows, "max_rows")
        self.backend, self.precision = first.backend.f64, first.precision
        self.blocks: list[Array] = []
        self._keys: list[HostArray] = []
        self._held = 0
        self._bar = 1.0  # A row whose key is not under this can no longer enter the sample.

    def offer(self, matrix: Matrix, start: int, keys: HostArray) -> None:
        chosen = np.flatnonzero(keys < self._bar)
        if len(chosen) > self.size:
            chosen = np.sort(chosen[np.argpartition(keys[chosen], self.size)[: self.size]])
        if len(chosen) == 0:
            return
        self._held += len(chosen)
        entries = _COPIES * min(self._held, self.size) * matrix.width
        require(self.backend, entries, "The sample", "Pass a smaller max_rows.")
        taken = Matrix.of(matrix.reader.take(start + chosen), matrix.storage, matrix.precision)
        block = self.backend.put(taken.block(slice(0, len(chosen)), Products.DOUBLE))
        if self.backend.non_finite(block) is not None:
            matrix.refuse_non_finite()
        self.precision = coarser(self.precision, matrix.precision)
        self.blocks.append(block)
        self._keys.append(keys[chosen])
        if self._held > 2 * self.size:
            self.trim()

    def trim(self) -> Array:
        """Drop the surplus, and return the rest in the order of their keys."""
        keys = np.concatenate(self._keys)
        order = np.argsort(keys)[: self.size]
        rows = self.backend.take_rows(self.backend.xp.concat(self.blocks), order)
        self.blocks, self._keys = [rows], [keys[order]]
        self._held, self._bar = len(order), keys[order[-1]]
        return rows
