"""A seeded sample of rows, drawn in one pass however they are batched."""

import numpy as np

from gpupca.backends import Array, HostArray, Products
from gpupca.backends.base import require
from gpupca.data.matrix import Matrix
from gpupca.data.precision import coarser
from gpupca.data.validation import as_count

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
            self._trim()

    def _trim(self) -> None:
        """Drop the surplus one block at a time, so that no second copy of them all is made."""
        self._bar = np.partition(np.concatenate(self._keys), self.size - 1)[self.size - 1]
        for index, keys in enumerate(self._keys):
            kept = np.flatnonzero(keys <= self._bar)
            self._blocks[index] = self.backend.take_rows(self._blocks[index], kept)
            self._keys[index] = keys[kept]
        self._blocks = [block for block in self._blocks if block.shape[0]]
        self._keys = [keys for keys in self._keys if len(keys)]
        self._held = sum(map(len, self._keys))

    def rows(self) -> Array:
        """Return the sample as dense float64 rows in random order."""
        with self.backend.scope():
            if self._held > self.size:
                self._trim()
            if len(self._blocks) > 1:
                self._blocks = [self.backend.xp.concat(self._blocks)]
                self._keys = [np.concatenate(self._keys)]
            return self.backend.take_rows(self._blocks[0], np.argsort(self._keys[0])[: self.size])
