"""A seeded sample of rows, drawn in one pass however they are batched."""

import numpy as np

from gpupca.backends import Array, HostArray, Products
from gpupca.data.arguments import as_count
from gpupca.data.matrix import Matrix
from gpupca.data.memory import require
from gpupca.data.precision import coarser

# These limits were chosen to bound a default sample at 256 MiB, unless that leaves too few rows.
MOST_ROWS, MOST_ENTRIES, LEAST_ROWS = 20_000, 2**25, 200
_KEYS_AT_ONCE = 2**20  # This was chosen to keep the random keys at 8 MiB.
_COPIES = 6  # A measurement is taken to hold this many copies of the sample at its peak.


class Reservoir:
    """The `size` rows with the smallest random keys so far, and as many again that await a trim.

    A row's chance goes by its weight, and a row of weight 0 is never drawn.
    """

    def __init__(self, first: Matrix, max_rows: int | None = None, seed: int = 0) -> None:
        usual = min(MOST_ROWS, max(MOST_ENTRIES // first.width, LEAST_ROWS))
        self.size = usual if max_rows is None else as_count(max_rows, "max_rows")
        self.backend, self.precision = first.backend.f64, first.precision
        self._random = np.random.default_rng(as_count(seed, "seed", least=0))
        self._blocks: list[Array] = []
        self._keys: list[HostArray] = []
        self._held = 0
        self._bar = np.inf  # A row whose key is not under this can no longer enter the sample.

    def __len__(self) -> int:
        return min(self._held, self.size)

    def add(self, matrix: Matrix) -> None:
        with matrix.scope():
            weights = matrix.host_weights() if matrix.weights and matrix.count else None
            for start in range(0, matrix.rows if matrix.count else 0, _KEYS_AT_ONCE):
                keys = -np.log1p(-self._random.random(min(_KEYS_AT_ONCE, matrix.rows - start)))
                if weights is not None:
                    keys /= weights[start : start + len(keys)]
                self._offer(matrix, start, keys)

    def _offer(self, matrix: Matrix, start: int, keys: HostArray) -> None:
        chosen = np.flatnonzero(keys < self._bar)
        if len(chosen) > self.size:
            chosen = np.sort(chosen[np.argpartition(keys[chosen], self.size)[: self.size]])
        if len(chosen) == 0:
            return
        self._held += len(chosen)
        require(
            self.backend,
            _COPIES * len(self) * matrix.width,
            "The sample",
            "Pass a smaller max_rows.",
        )
        taken = Matrix.of(matrix.reader.take(start + chosen), matrix.storage, matrix.precision)
        block = self.backend.put(taken.block(slice(0, len(chosen)), Products.DOUBLE))
        if self.backend.non_finite(block) is not None:
            matrix.refuse_non_finite()
        self.precision = coarser(self.precision, matrix.precision)
        self._blocks.append(block)
        self._keys.append(keys[chosen])
        if self._held > 2 * self.size:
            self.rows()

    def rows(self) -> Array:
        """Drop the surplus, and return the rest as dense float64 rows in random order."""
        keys = np.concatenate(self._keys)
        order = np.argsort(keys)[: self.size]
        with self.backend.scope():
            rows = self.backend.take_rows(self.backend.xp.concat(self._blocks), order)
        self._blocks, self._keys, self._held = [rows], [keys[order]], len(order)
        self._bar = keys[order[-1]] if len(order) == self.size else np.inf
        return rows
