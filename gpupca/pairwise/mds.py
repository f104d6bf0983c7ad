"""Classical multidimensional scaling, and how well its coordinates fit the distances."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.backends import Array, Backend
from gpupca.backends.base import SAFE_NORM, norm, require
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import FLOAT64
from gpupca.model.projection import map_rows, project
from gpupca.pairwise import spectral
from gpupca.pairwise.embedding import (
    Embedding,
    check_exact_integers,
    project_pairs,
    signal_of_points,
)
from gpupca.pairwise.functions import DISCRETE, Metric
from gpupca.pairwise.pairs import KeptRows, Pairs, Pairwise, Points, origin_of, squared_distances
from gpupca.pairwise.precomputed import distance_tiles, largest_distance, storage_noise, unit_near
from gpupca.pairwise.tiles import Tiles
from gpupca.solvers.fit import fit_pca


@dataclass(frozen=True, eq=False)
class MdsModel:
    """A fit of MDS. It keeps its input, so that n x n measures are computed only when read."""

    embedding: Embedding
    rows: KeptRows  # points, or their distances if metric="precomputed"
    metric: Metric
    unit: float = 1.0  # Distances are divided by this before they are squared.
    noise: float = 0.0  # In those units, an eigenvalue within this of 0 is only rounding.

    def place(self, matrix: Matrix) -> Array:
        """Place rows by Gower's (1968) formula, which gives fitted points their own coordinates."""
        affine, f64 = self.embedding.affine, matrix.backend.f64
        if self.metric.is_euclidean:
            return project(matrix, affine)
        if self.metric.name != "precomputed":
            return project_pairs(matrix, self.rows, self._entries, None, affine)
        with matrix.scope():
            largest_distance(matrix)  # It refuses invalid distances.
            centre, linear = f64.asarray(affine.centre), f64.asarray(affine.linear)

            def scores(block: Array) -> Array:
                return (-0.5 * (block / self.unit) ** 2 - centre) @ linear.T

            return map_rows(matrix, scores, self.embedding.size)

    @cached_property
    def _measure(self) -> Metric:
        return self.metric.measured_on(self.rows)

    def _entries(self, left: Points, right: Points) -> Array:
        return -0.5 * (self._measure(left, right) / self.unit) ** 2

    def _pairs(self, matrix: Matrix, function: Pairwise) -> Tiles:
        if self.metric.is_euclidean and self.unit < SAFE_NORM:
            raise ValueError("The squared distances vanish in float64. Scale the points toward 1.")
        check_exact_integers(matrix)
        origin = origin_of(matrix) if self.metric.is_euclidean else None
        return Pairs(matrix.backend.f64, self.rows, function, origin).tiles()

    def _tiles(self, matrix: Matrix) -> Tiles:
        """Return `-(D / unit)**2 / 2`."""
        if self.metric.name == "precomputed":
            return distance_tiles(matrix.backend.f64, self.rows, self.unit, None)
        tiles = self._pairs(matrix, self._entries)
        return tiles if self.metric.is_euclidean else tiles.keep()

    def distances(self, device: Any) -> KeptRows:
        if self.metric.name == "precomputed":
            return self.rows
        matrix, size = self.rows.matrix(device), self.rows.count
        _require_distances(matrix.backend.f64, size)
        with matrix.scope():
            tiles = self._pairs(matrix, self._measure)
            return KeptRows(tiles.dense(self.rows.precision.result), self.rows.precision)

    def lowest_value(self, device: Any) -> float:
        if self.metric.is_euclidean or self.embedding.rank == 0:
            return 0.0
        matrix, largest = self.rows.matrix(device), (self.embedding.roots[0] / self.unit) ** 2
        with matrix.scope():
            lowest = spectral.lowest_value(spectral.prepared(self._tiles(matrix), 1), largest)
        return lowest * self.unit * self.unit if lowest < -self.noise else 0.0

    def strain(self, device: Any) -> float:
        matrix = self.rows.matrix(device)
        f64 = matrix.backend.f64
        if self.metric.is_euclidean and matrix.rows > matrix.width:
            check_exact_integers(matrix)
            roots = fit_pca(matrix, Options(ddof=0)).singular_values / self.unit
            dropped = roots[np.count_nonzero(self.embedding.roots) :]
            return norm(dropped**2) / (norm(roots**2) or 1.0)
        with matrix.scope():
            tiles = self._tiles(matrix)
            scores = f64.asarray(self.embedding.scores / self.unit)
            halves = f64.asarray(tiles.means - tiles.means.mean() / 2)

            def centred(rows: slice, columns: slice, tile: Array) -> Array:
                return tile - halves[rows][:, None] - halves[columns]

            def missed(rows: slice, columns: slice, tile: Array) -> Array:
                return centred(rows, columns, tile) - scores[rows, :] @ scores[columns, :].T

            return tiles.norm_of(missed) / (tiles.norm_of(centred) or 1.0)

    def stress(self, device: Any) -> float:
        matrix = self.rows.matrix(device)
        f64, xp = matrix.backend.f64, matrix.backend.f64.xp
        with matrix.scope():
            tiles, scores = self._tiles(matrix), f64.asarray(self.embedding.scores / self.unit)

            def missed(rows: slice, columns: slice, tile: Array) -> Array:
                ends = Points(f64, scores[rows, :]), Points(f64, scores[columns, :])
                return xp.sqrt(-2 * tile) - xp.sqrt(squared_distances(*ends))

            total = tiles.size * float(-2 * tiles.means.sum())
            return tiles.norm_of(missed) / (total**0.5 or 1.0)

    def stored(self) -> dict[str, Any]:
        sizes = {"unit": self.unit, "noise": self.noise}
        metric = {"metric": self.metric.name, "metric_params": self.metric.parameters}
        return {**self.embedding.stored(), **self.rows.stored("rows"), **metric, **sizes}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "MdsModel":
        parts = Embedding.restored(stored), KeptRows.restored(stored, "rows")
        metric = Metric(stored["metric"], stored["metric_params"])
        return cls(*parts, metric, stored["unit"], stored["noise"])


def _require_distances(backend: Backend, size: int) -> None:
    what = f"The matrix of distances between {size:,} points"
    require(backend, size**2, what, "Fit a sample of them, and place the rest with transform.")


def fit_mds(matrix: Matrix, metric: Metric, count: int) -> tuple[MdsModel, float]:
    """Return the fit, and an upper bound on its lowest eigenvalue as a fraction of the largest."""
    if metric.is_euclidean:
        embedding = spectral.linear_embedding(matrix, count, Options()).finished(count)
        return MdsModel(embedding, KeptRows.of(matrix), metric, unit_near(embedding.roots[0])), 0.0
    with matrix.scope():
        if metric.name == "precomputed":
            model, lowest = _fit_distances(matrix, KeptRows.of(matrix), metric, count)
            is_signal = (model.embedding.roots / model.unit) ** 2 > model.noise
            embedding = model.embedding.with_signal(is_signal, erases_noise=True)
            return replace(model, embedding=embedding.finished(count)), lowest
        matrix.check_finite()
        check_exact_integers(matrix)
        points, f64 = KeptRows.of(matrix), matrix.backend.f64
        _require_distances(f64, matrix.rows)
        dense = Pairs(f64, points, metric.measured_on(points), None).tiles().dense()
        name = f"the matrix of {getattr(metric.name, '__name__', metric.name)} distances"
        distances = replace(Matrix.of(dense, f64, matrix.precision), name=name)
        model, lowest = _fit_distances(distances, KeptRows(dense, FLOAT64), metric, count)
        model = replace(model, rows=points)
        embedding = model.embedding
        # The noise rule needs a smooth metric, and a callable or a discrete one may not be.
        if not (callable(metric.name) or metric.name in DISCRETE):
            pairs = Pairs(f64, points, model._entries, None)
            embedding = embedding.with_signal(signal_of_points(matrix, pairs, embedding))
    return replace(model, embedding=embedding.finished(count)), lowest


def _fit_distances(
    matrix: Matrix, distances: KeptRows, metric: Metric, count: int
) -> tuple[MdsModel, float]:
    """Return what `fit_mds` does, before the noise rule, the signs and the padding."""
    wanted = spectral.EigenOptions(min(count, matrix.rows), matrix.precision, Options())
    f64, unit = matrix.backend.f64, unit_near(largest_distance(matrix))
    tiles = spectral.prepared(distance_tiles(f64, distances, unit, matrix), wanted.count)
    resolution = spectral.ARITHMETIC_NOISE * tiles.norm
    # Squaring a distance doubles its relative error.
    noise = resolution + 2 * tiles.norm * storage_noise(matrix.precision, matrix.rows)
    embedding, values = spectral.embed(tiles, wanted, resolution, tiles.means)
    embedding = replace(embedding, roots=embedding.roots * unit, linear=embedding.linear * unit)
    lowest = spectral.lowest_value_bound(tiles, values[0]) if embedding.size else 0.0
    fraction = lowest / values[0] if lowest < -noise else 0.0
    return MdsModel(embedding, distances, metric, unit, noise), fraction
