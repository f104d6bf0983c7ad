"""The scaled rows X, and one natural-gradient step on `|X - X @ E.T @ D.T|²`.

With C = X.T @ X, half the gradients are `(D @ E - I) @ C @ E.T` for the decoder D, and
`D.T @ (D @ E - I) @ C` for the encoder E. Unscaled, they need as many steps as the ratio of the
largest variance to the smallest, which is 1e12 for tables whose columns have their own units.
So each is divided by its layer's curvature (the natural gradient):

- The encoder's curvature is `D.T @ D` on one side and C on the other. The data cancels, and the
  step lands on D's pseudo-inverse, which is `D.T` for tied weights. This step is taken in full.
- The decoder's curvature is the covariance of the codes, which is k x k.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpupca.backends import Array, Backend, HostArray, MatmulPrecision
from gpupca.backends.base import fits, norm, unit_vectors
from gpupca.data.matrix import Matrix
from gpupca.data.precision import FLOAT64, overflow
from gpupca.moments.moments import ColumnStats
from gpupca.moments.r_factor import RFactor
from gpupca.passes.dispatch import exact_passes
from gpupca.solvers.eigen.subspace import orthonormalise

RESOLUTION = 1e-13  # the accuracy contract's float64 floor, relative to the total deviation
RIDGE = 1e-11  # keeps the curvature positive definite while codes are collinear
MAX_CONDITION = 100.0  # of an untied decoder, so that float32 codes lose at most two digits
QR_COLUMNS_PER_CODE = 64  # up to this, one QR is taken to cost less than a pass in every epoch
CANCELLATION = 1e-5  # a smaller relative difference keeps under 11 of float64's 16 digits
MIN_SCALE, MAX_SCALE = 1e-295, 1e154  # RESOLUTION * scale and scale**2 must be normal floats


@dataclass(frozen=True)
class Config:
    """The parameters of `LinearAutoencoder`, validated."""

    codes: int
    tied: bool
    ordered: bool
    learning_rate: float
    seed: int
    batch_size: int | None
    max_epochs: int
    tol: float

    @property
    def is_orthonormal(self) -> bool:
        """Whether steps end on orthonormal weights, as components and the best tied weights are."""
        return self.tied or self.ordered


def scale_of(columns: ColumnStats) -> float:
    """Return the square root of the total variance, or 1 if there is none."""
    scale = norm(columns.deviation) or 1.0
    if not scale < MAX_SCALE:
        raise overflow("The squared errors", "float64")
    if scale < MIN_SCALE:
        raise ValueError(
            f"The rows spread by only {scale:.1e}, where float64 gradients lose their digits. "
            "Scale the data up."
        )
    return scale


@dataclass(frozen=True)
class ScaledRows:
    """The X of the formulas: `sqrt(weights) * (rows - centre) * factor`, of total variance 1."""

    matrix: Matrix
    centre: HostArray
    deviation: HostArray
    factor: float
    centre_rest: HostArray | float = 0.0  # the low-order part, which float64 rounds off `centre`

    @classmethod
    def of(cls, matrix: Matrix, columns: ColumnStats) -> "ScaledRows":
        """Scale the rows so that `X.T @ X` estimates the covariance of the data of `columns`."""
        factor = 1 / np.sqrt(matrix.weight) / scale_of(columns)
        return cls(matrix, columns.mean, columns.deviation, factor, columns.mean_rest)

    @property
    def backend(self) -> Backend:
        return self.matrix.backend.f64

    def reduced(self, codes: int) -> "ScaledRows":
        """Return the R of a QR where that saves time. Its p rows give the same loss and steps."""
        matrix, width = self.matrix, self.matrix.width
        pays = 2 * width <= matrix.rows and width <= QR_COLUMNS_PER_CODE * max(codes, 8)
        if not (pays and fits(self.backend, 12 * width**2)):
            return self
        factor = Matrix.of(RFactor.of(matrix).root(center=True), self.backend, FLOAT64)
        return replace(self, matrix=factor, centre=np.zeros(width), centre_rest=0.0)

    def batch(self, indices: HostArray) -> "ScaledRows":
        """Return these rows, scaled so that their `X.T @ X` estimates the whole one."""
        whole, chosen = self.matrix, self.matrix.chosen(indices)
        part = replace(chosen, reader=whole.rows_at(indices).reader)
        return replace(self, matrix=part, factor=self.factor * np.sqrt(whole.weight / part.weight))

    def products(self, basis: Array) -> tuple[Array, Array]:
        """Return `X.T @ Z` and `Z.T @ Z`, for the codes `Z = X @ basis`."""
        passes, basis = exact_passes(self.matrix), basis * float(self.factor)
        # Sparse blocks stay sparse, so the rest of the centre is subtracted from the products.
        offset = passes.shift_for(self.centre, self.deviation)
        shift = offset if offset.any() else None
        rest = self.backend.asarray(self.centre - offset + self.centre_rest)
        products = passes.scatter_product(self.matrix, shift, None, basis, rest @ basis, True)
        cross, sums, squares = products
        return (cross - rest[:, None] * sums) * float(self.factor), squares

    def loss(self, basis: Array, total: float, kept: float) -> float:
        """Return the squared distance to an orthonormal basis that explains `kept` of `total`."""
        if total - kept >= CANCELLATION * total:
            return total - kept
        matrix, xp, centre = self.matrix, self.backend.xp, self.backend.asarray(self.centre)
        loss = self.backend.zeros(())
        rest = self.backend.asarray(0 * self.centre + self.centre_rest)
        for rows in matrix.dense_blocks():
            block = matrix.weighted_block(rows, centre)
            roots = matrix.root_weights(rows, MatmulPrecision.FLOAT64)
            block = (block - (rest if roots is None else roots * rest)) * float(self.factor)
            loss = loss + xp.sum((block - block @ basis @ basis.T) ** 2)
        return float(loss)


def normalised(backend: Backend, decoder: Array, config: Config) -> Array:
    """Return a well-conditioned decoder with the same span, and so the same loss."""
    xp = backend.xp
    if not config.is_orthonormal:
        decoder = unit_vectors(xp, decoder, 0)[0]
        gram = backend.to_host(decoder.T @ decoder)
        with suppress(np.linalg.LinAlgError):  # Cholesky fails past MAX_CONDITION.
            np.linalg.cholesky(gram - np.eye(len(gram)) / MAX_CONDITION**2)
            return decoder
    basis = orthonormalise(backend, decoder)
    # Momentum needs each column to keep pointing the same way.
    return xp.where(xp.sum(basis * decoder, axis=0) < 0, -basis, basis)


def basis_of(backend: Backend, decoder: Array, spread: Array, config: Config) -> Array:
    """Return an orthonormal basis (p, k) of the decoder's span, roughly in order of variance.

    The step is the same in any basis, but in a mixed one rounding would hide small variances.
    """
    if config.ordered:
        return decoder
    basis = decoder if config.tied else orthonormalise(backend, decoder)
    return basis @ backend.asarray(np.linalg.qr(backend.to_host(basis.T @ spread))[0])


@dataclass(frozen=True)
class Gradient:
    """The loss's gradient and curvature at a decoder, for the codes `Z = X @ basis`."""

    backend: Backend
    decoder: Array
    basis: Array
    cross: Array  # X.T @ Z
    covariance: HostArray  # Z.T @ Z

    @cached_property
    def _curvature(self) -> tuple[HostArray, Array]:
        """The curvature's Cholesky factor, and the k x k matrix that whitens the codes."""
        deviations = np.sqrt(self.covariance.diagonal() + RESOLUTION**2)
        correlation = self.covariance / deviations / deviations[:, None]
        np.fill_diagonal(correlation, 1 + RIDGE)
        factor = np.linalg.cholesky(correlation)
        whitener = np.tril(np.linalg.inv(factor)).T / deviations[:, None]
        return factor * deviations[:, None], self.backend.asarray(whitener)

    @cached_property
    def spread(self) -> Array:
        """The p x k factor F of the Nyström approximation `C ≈ F @ F.T` in this basis."""
        return self.cross @ self._curvature[1]

    @cached_property
    def _descent(self) -> Array:
        """Minus half the decoder's gradient, for whitened codes."""
        return (self.cross - self.basis @ (self.basis.T @ self.cross)) @ self._curvature[1]

    def step(self, config: Config) -> Array:
        """Return what to add to the decoder: (p, k)."""
        factor, whitener = self._curvature
        if not config.ordered:
            step = self._descent @ (whitener.T @ (self.basis.T @ self.decoder))
            return config.learning_rate * step
        # The rotation-augmented gradient of Bao et al. (2020): each code also rotates toward the
        # later ones that it is correlated with, which leaves the loss as it is.
        rotation = self.basis @ self.backend.asarray(np.tril(factor, -1))
        rates = self.backend.asarray(config.learning_rate / factor.diagonal())
        return (self._descent + rotation) * rates

    def has_converged(self, loss: float, config: Config, tol: float, excess: float) -> bool:
        """Return whether each code moves by at most `tol`, and the loss is near its minimum.

        Near is within the fraction `excess`. That test alone could stop at a saddle point.
        """
        factor = self._curvature[0]
        deviations = factor.diagonal()
        slopes = self.backend.to_host(self.backend.xp.linalg.vector_norm(self._descent, axis=0))
        turns = np.linalg.norm(np.tril(factor, -1), axis=0) if config.ordered else 0.0
        settled = np.all(np.hypot(slopes, turns) <= tol * deviations + RESOLUTION)
        # Each code's gain from a 2 x 2 rotation toward a dropped direction, whose variance is at
        # most the loss and, away from a saddle, at most the code's.
        coupling, gap = slopes * deviations, np.maximum(deviations**2 - loss, 0)
        gains = 2 * coupling**2 / (gap + np.hypot(gap, 2 * coupling) + RESOLUTION**4)
        return bool(settled and gains.sum() <= excess * loss + RESOLUTION**2)
