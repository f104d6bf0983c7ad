"""Data as the solvers see it: rows, with the caller's precision, library and column names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from gpupca.backends import Array, Backend, HostArray, Products
from gpupca.backends.dispatch import exact_passes, kernel_passes
from gpupca.backends.passes import Passes
from gpupca.backends.rows import ALL, ArrayReader, Rows
from gpupca.backends.weights import WeightTotals
from gpupca.data.precision import Precision

SMALL_ENTRIES = 100_000  # Below this chosen size, narrow products save less than their checks cost.
LARGEST_WEIGHT = 1e100  # This was chosen to leave room in float64 for weighted sums of squares.
_JITTER = np.random.default_rng(0).random(2**16)  # It keeps samples out of step with periodic rows.


@dataclass(frozen=True, kw_only=True)
class Matrix(Rows):
    precision: Precision
    home: Backend  # Results go to this backend, which is the caller's library and device.
    labels: Sequence[Any] | None = None
    name: str = "X"
    origin: tuple[int, ...] | None = None  # A chunk starts here, in the array that errors name.
    is_sparse = False

    @classmethod
    def of(cls, array: Array, backend: Backend, precision: Precision) -> "Matrix":
        """Wrap an array that is known to be valid."""
        reader, shape = ArrayReader(array, backend), tuple(array.shape)
        return cls(reader, shape, backend, backend, precision=precision, home=backend)

    @property
    def is_small(self) -> bool:
        return self.rows * self.width < SMALL_ENTRIES

    @property
    def weight(self) -> float:
        return float(self.rows) if self.weights is None else self.checked_weights().weight

    @property
    def count(self) -> int:
        """The number of rows whose weight is not 0."""
        return self.rows if self.weights is None else self.checked_weights().count

    def checked_weights(self) -> WeightTotals:
        """Return the totals of the weights, or raise an error that names an invalid weight."""
        assert self.weights is not None
        totals = self.weights.totals
        if not (totals.least >= 0 and totals.most < np.inf) or np.isnan(totals.weight):
            values = self.host_weights()
            row = int(np.argmin(np.isfinite(values) & (values >= 0)))
            place = self.place(row, 0).partition(", column")[0]
            raise ValueError(
                f"sample_weight is {values[row]} at {place}. Negative and non-finite weights have "
                "no meaning: use 0 to leave a row out."
            )
        if totals.most >= LARGEST_WEIGHT:
            raise ValueError("sample_weight is so large that sums would overflow. Scale it down.")
        return totals

    def host_weights(self) -> HostArray:
        """Return every row's weight. This copies them from their device, so a PCA fit avoids it."""
        weights = self.weights
        return np.ones(self.rows) if weights is None else weights.backend.to_host(weights.values)

    def read_back(self, vector: Array) -> HostArray:
        """Copy a float64 vector from `storage.f64` to the host, along with the weights' totals."""
        weights = self.weights
        return self.storage.f64.to_host(vector) if weights is None else weights.read_beside(vector)

    def parts(self) -> Iterator["Matrix"]:
        yield self

    def float64_passes(self) -> Passes:
        if self.backend.is_card and self.precision.is_narrow:
            return exact_passes(self)
        return Passes(self.backend, Products.DOUBLE)

    def narrow_passes(self) -> list[Passes]:
        """Return the passes in less than float64 that the device offers for these rows."""
        backend = self.backend
        offered = [Passes(backend, p) for p in backend.narrow_products(self.reader.dtype)]
        if not backend.is_card:
            return offered
        seconds = min(passes.square_seconds(self) for passes in [*offered, self.float64_passes()])
        return [*kernel_passes(self, min(self.rows, self.width) / 2, seconds), *offered]

    def dense_spans(self, transposed: bool = False) -> list[slice]:
        """Return spans of the rows, or of the columns, that are short enough to hold in float64."""
        length, width = (self.width, self.rows) if transposed else (self.rows, self.width)
        return self.backend.f64.spans(length, width, min(length, width))

    def rows_at(self, indices: Array) -> "Matrix":
        """Return this matrix with a copy of those rows to read. Its shape is left to the caller."""
        return replace(self, reader=ArrayReader(self.reader.take(indices), self.storage))

    def sample(self, size: int) -> "Matrix":
        """Draw rows by weight, spread over the whole matrix. They are the same ones every time."""
        positions = (np.arange(size) + _JITTER[:size]) / size
        if self.weights is None:
            indices = (positions * self.rows).astype(np.int64)
        else:
            f64, reached = self.weights.backend, self.weights.running_sums
            # Without the last sum, no weights can give an index past the end, however wrong.
            wanted = f64.put(positions) * reached[-1]
            indices = f64.xp.searchsorted(reached[:-1], wanted, side="right")
        return replace(self.rows_at(indices), shape=(size, self.width), weights=None)

    def peak(self) -> float:
        """Return the largest magnitude in any row, whatever its weight, or NaN. Integers give 0."""
        storage = self.storage
        is_view = storage.is_card and self.reader.whole is not None  # Blocks would save no memory.
        spans = [ALL] if is_view else storage.spans(self.rows, self.width)
        blocks = (self.reader.read(rows, ALL) for rows in spans)
        peaks = [storage.peak(block) for block in blocks if "float" in self.reader.dtype]
        return storage.number(storage.largest(peaks)) if peaks else 0.0

    def is_exact_as_floats(self) -> bool:
        if not any(self.precision.long_integers):
            return True
        spans = self.storage.spans(self.rows, self.width)
        return all(self.reader.rounded_off(rows, ALL) is None for rows in spans)

    def refuse_non_finite(self) -> None:
        """Raise, naming the first NaN or infinity in a row that carries weight."""
        weights = None
        for bad_rows, bad_columns in self._non_finite():
            weights = self.host_weights() if weights is None else weights
            if len(counted := np.flatnonzero(weights[bad_rows] > 0)):
                row, column = int(bad_rows[counted[0]]), int(bad_columns[counted[0]])
                entry = self.reader.read(slice(row, row + 1), ALL)[0, column]
                kind = "NaN" if bool(self.storage.xp.isnan(entry)) else "infinity"
                raise ValueError(
                    f"Input {self.name} contains {kind} at {self.place(row, column)}. Remove or "
                    "impute it, or in a fit give its row a sample_weight of 0."
                )

    def _non_finite(self) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield the rows and columns of NaN and infinite entries, in order."""
        for rows in self.storage.spans(self.rows, self.width):
            if (found := self.storage.non_finite(self.reader.read(rows, ALL))) is not None:
                yield rows.start + found[0], found[1]

    def place(self, row: int, column: int) -> str:
        index = tuple(np.add(np.unravel_index(row, self.shape[:-1]), self.origin or 0).tolist())
        label = "" if self.labels is None else f" ({self.labels[column]!r})"
        return f"row {index[0] if len(index) == 1 else index}, column {column}{label}"


class Source(Protocol):
    """Rows that can be read many times: one matrix, or batches."""

    @property
    def width(self) -> int: ...

    def float64_passes(self) -> Passes: ...

    def parts(self) -> Iterator[Matrix]: ...
