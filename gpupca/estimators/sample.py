"""A seeded sample of any input, which bounds what a measurement costs however large that is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import unit_vectors
from gpupca.data.batches import Batches, check_no_weights
from gpupca.data.inputs import as_matrix, kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64, Precision
from gpupca.data.reservoir import Reservoir
from gpupca.data.schema import Schema
from gpupca.model.fitted import Model
from gpupca.model.projection import project
from gpupca.solvers.fit import fit_pca


@dataclass(frozen=True)
class Sample:
    """Dense float64 rows in random order, on the input's device if that has float64."""

    rows: Array
    backend: Backend
    precision: Precision  # This is the precision of the input, before it became float64.
    schema: Schema

    @classmethod
    def of(cls, X: Any, max_rows: int | None = None, seed: int = 0, device: Any = None) -> "Sample":
        sampler = Sampler(max_rows, seed)
        for matrix, schema in parts_of(X, device=device):
            sampler.add(matrix, schema)
        return sampler.sample()

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    def part(self, span: slice) -> "Sample":
        start, stop, _ = span.indices(len(self))
        return replace(self, rows=self.rows[start:stop, :])

    def take(self, indices: HostArray) -> "Sample":
        return replace(self, rows=self.backend.take_rows(self.rows, indices))

    def fingerprints(self) -> HostArray:
        """Return a number for each row, which its copies share and other rows hardly ever do."""
        width = self.schema.width
        factors = self.backend.put(np.random.default_rng(0).random(width) / width)
        # A matrix product might round a row differently by its place.
        return self.backend.to_host(self.backend.xp.sum(self.rows * factors, axis=1))

    def at_unit_length(self) -> "Sample":
        with self.backend.scope():
            return replace(self, rows=unit_vectors(self.backend.xp, self.rows, 1)[0])

    def fit(self, center: bool, standardize: bool, most: int | None = None) -> Model:
        """Fit all the components of these rows, or the first `most`."""
        options = Options(most and min(most, len(self)), bool(center), bool(standardize))
        return fit_pca(Matrix.of(self.rows, self.backend, self.precision), options)

    @property
    def exact(self) -> Matrix:
        """The rows as a matrix whose results stay in float64."""
        return Matrix.of(self.rows, self.backend, FLOAT64)

    def scores(self, model: Model, whiten: bool = False, normalize: bool = False) -> Array:
        return project(self.exact, model.affine(whiten), normalize)


class Sampler:
    """A sample in the making, for a caller that has other uses for the same pass."""

    def __init__(self, max_rows: int | None = None, seed: int = 0) -> None:
        self._settings = max_rows, seed
        self._drawn: tuple[Reservoir, Schema] | None = None

    def add(self, matrix: Matrix, schema: Schema) -> None:
        self._drawn = self._drawn or (Reservoir(matrix, *self._settings), schema)
        self._drawn[0].add(matrix)

    def sample(self) -> Sample:
        if self._drawn is None or len(self._drawn[0]) == 0:
            raise ValueError(
                "Found 0 sample(s), or every sample weight is zero. Pass rows; a generator can be "
                "read only once."
            )
        reservoir, schema = self._drawn
        return Sample(reservoir.rows(), reservoir.backend, reservoir.precision, schema)


def parts_of(
    X: Any, sample_weight: Any = None, device: Any = None
) -> Iterator[tuple[Matrix, Schema]]:
    """Yield an array as one matrix, or each batch or Dask chunk as one, with their columns."""
    if (kind := kind_of(X)) == "dask":
        from gpupca.distributed.dask_rows import DaskRows

        X = (chunk.compute() for chunk in DaskRows.of(X).array.to_delayed().flat)
    elif kind != "batches":
        matrix = as_matrix(X, sample_weight, device=device)
        yield matrix, Schema.of(X, matrix)
        return
    check_no_weights(sample_weight)
    for matrix in (batches := Batches(X, device, "the first batch")):
        assert batches.schema is not None
        yield matrix, batches.schema
