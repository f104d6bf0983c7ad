"""One step of gradient descent on `|X - X @ E.T @ D.T|²`, scaled by the curvature.

With C = X.T @ X, half the gradients are `(D @ E - I) @ C @ E.T` for the decoder D, and
`D.T @ (D @ E - I) @ C` for the encoder E. Unscaled, they need as many steps as the ratio of the
largest variance to the smallest, which is 1e12 for tables whose columns have their own units.
So each is divided by its layer's curvature (the natural gradient):

- The encoder's curvature is `D.T @ D` on one side and C on the other. The data cancels, and the
  step lands on D's pseudo-inverse, which is `D.T` for tied weights. This step is taken in full.
- The decoder's curvature is the covariance of the codes, which is k x k.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.norms import unit_vectors
from gpupca.solvers.eigen.orthonormal import orthonormalise

# A spread under this share of the total deviation moves no weight. It is float64's floor in the
# accuracy contract.
RESOLUTION = 1e-13
RIDGE = 1e-11  # This was chosen to keep the curvature positive while codes copy one another.
WORST_MIXING = 100.0  # This condition number was chosen to cost float32 codes at most two digits.


@dataclass(frozen=True)
class Rule:
    """The settings that decide each step of training."""

    codes: int
    tied: bool
    ordered: bool
    learning_rate: float
    seed: int

    @property
    def is_orthonormal(self) -> bool:
        """Whether steps end on orthonormal weights, as components and the best tied weights are."""
        return self.tied or self.ordered


def normalised(backend: Backend, decoder: Array, rule: Rule) -> Array:
    """Return a well-conditioned decoder with the same span, and so the same loss."""
    xp = backend.xp
    if not rule.is_orthonormal:
        decoder = unit_vectors(xp, decoder, 0)[0]
        gram = backend.to_host(decoder.T @ decoder)
        with suppress(np.linalg.LinAlgError):  # Cholesky fails if the columns are too mixed.
            np.linalg.cholesky(gram - np.eye(len(gram)) / WORST_MIXING**2)
            return decoder
    basis = orthonormalise(backend, decoder)
    # Momentum needs each column to keep pointing the same way.
    return xp.where(xp.sum(basis * decoder, axis=0) < 0, -basis, basis)


def frame_of(backend: Backend, decoder: Array, spread: Array, rule: Rule) -> Array:
    """Return orthonormal axes of the decoder's span, (p, k), with those of larger `spread` first.

    The scaled step is the same in any axes. In mixed ones, rounding would hide small variances.
    """
    if rule.ordered:
        return decoder
    basis = decoder if rule.tied else orthonormalise(backend, decoder)
    return basis @ backend.put(np.linalg.qr(backend.to_host(basis.T @ spread))[0])


@dataclass(frozen=True)
class Gradient:
    """The loss's slope and curvature at a decoder, for the codes `Z = X @ frame`."""

    backend: Backend
    decoder: Array
    frame: Array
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
        return factor * deviations[:, None], self.backend.put(whitener)

    @cached_property
    def spread(self) -> Array:
        """The p x k matrix whose outer product is the covariance of what the codes can rebuild."""
        return self.cross @ self._curvature[1]

    @cached_property
    def _downhill(self) -> Array:
        """Minus half the decoder's gradient, for white codes."""
        return (self.cross - self.frame @ (self.frame.T @ self.cross)) @ self._curvature[1]

    def step(self, rule: Rule) -> Array:
        """Return what to add to the decoder: (p, k)."""
        factor, whitener = self._curvature
        if not rule.ordered:
            step = self._downhill @ (whitener.T @ (self.frame.T @ self.decoder))
            return rule.learning_rate * step
        # This is the rotation-augmented gradient of Bao et al. (2020). Each code also turns toward
        # the later ones that it is correlated with, which leaves the loss as it is.
        rotation = self.frame @ self.backend.put(np.tril(factor, -1))
        rates = self.backend.put(rule.learning_rate / factor.diagonal())
        return (self._downhill + rotation) * rates

    def has_converged(self, loss: float, rule: Rule, tol: float, excess: float) -> bool:
        """Return whether each code has settled to `tol` and the loss is near enough its least.

        Near enough is within a share `excess`. That test alone could stop near a saddle.
        """
        factor = self._curvature[0]
        deviations = factor.diagonal()
        slopes = self.backend.to_host(self.backend.xp.linalg.vector_norm(self._downhill, axis=0))
        turns = np.linalg.norm(np.tril(factor, -1), axis=0) if rule.ordered else 0.0
        settled = np.all(np.hypot(slopes, turns) <= tol * deviations + RESOLUTION)
        # Estimate what each code can gain by turning toward a dropped direction. Such a direction
        # has no more variance than the loss and, away from a saddle, no more than the code.
        coupling, gap = slopes * deviations, np.maximum(deviations**2 - loss, 0)
        gains = 2 * coupling**2 / (gap + np.hypot(gap, 2 * coupling) + RESOLUTION**4)
        return bool(settled and gains.sum() <= excess * loss + RESOLUTION**2)
