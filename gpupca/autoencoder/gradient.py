"""One step of gradient descent on `|X - X @ E.T @ D.T|²`, scaled by the curvature.

With C = X.T @ X, half the gradients are `(D @ E - I) @ C @ E.T` for the decoder D, and
`D.T @ (D @ E - I) @ C` for the encoder E. Unscaled, they need as many steps as the ratio of the
largest variance to the smallest, which is 1e12 for tables whose columns have their own units.
So each is divided by its layer's curvature (the natural gradient):

- The encoder's is `D.T @ D` on one side and C on the other. The data cancels, and the step lands
  on D's pseudo-inverse, which for tied weights is `D.T`. The encoder always takes this step whole.
- The decoder's is the covariance of the codes, which is k x k.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.norms import unit_vectors
from gpupca.solvers.eigen.orthonormal import orthonormalise

# In units of the total deviation. Less spread than this is rounding, and moves no weight.
RESOLUTION = 1e-13
# Keeps the curvature positive while the codes are copies of one another.
RIDGE = 1e-11
# A worse conditioned decoder would spend the digits of float32 codes.
WORST_MIXING = 100.0


@dataclass(frozen=True)
class Rule:
    """How weights are trained."""

    codes: int
    tied: bool
    ordered: bool
    learning_rate: float
    seed: int

    @property
    def is_orthonormal(self) -> bool:
        """Both the best tied weights and the components are, so steps are projected onto that."""
        return self.tied or self.ordered


def orthonormal(backend: Backend, columns: Array) -> Array:
    """Orthonormal columns that point the way these do, as momentum needs."""
    xp, basis = backend.xp, orthonormalise(backend, columns)
    return xp.where(xp.sum(basis * columns, axis=0) < 0, -basis, basis)


def normalised(backend: Backend, decoder: Array, rule: Rule) -> Array:
    """A decoder with the same span, and so the same loss."""
    if not rule.is_orthonormal:
        decoder = unit_vectors(backend.xp, decoder, 0)[0]
        gram = backend.to_host(decoder.T @ decoder)
        try:
            np.linalg.cholesky(gram - np.eye(len(gram)) / WORST_MIXING**2)
        except np.linalg.LinAlgError:
            return orthonormal(backend, decoder)
        return decoder
    return orthonormal(backend, decoder)


def frame_of(backend: Backend, decoder: Array, spread: Array, rule: Rule) -> Array:
    """Orthonormal axes of the decoder's span, those of larger `spread` first.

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
        """Its Cholesky factor, and the k x k matrix that whitens the codes."""
        deviations = np.sqrt(self.covariance.diagonal() + RESOLUTION**2)
        correlation = self.covariance / deviations / deviations[:, None]
        np.fill_diagonal(correlation, 1 + RIDGE)
        factor = np.linalg.cholesky(correlation)
        whitener = np.tril(np.linalg.inv(factor)).T / deviations[:, None]
        return factor * deviations[:, None], self.backend.put(whitener)

    @cached_property
    def spread(self) -> Array:
        """p x k, whose outer product is the covariance of what the codes can rebuild."""
        return self.cross @ self._curvature[1]

    @cached_property
    def _downhill(self) -> Array:
        """Minus half the decoder's gradient, for white codes."""
        return (self.cross - self.frame @ (self.frame.T @ self.cross)) @ self._curvature[1]

    def step(self, rule: Rule) -> Array:
        """What to add to the decoder."""
        (factor, whitener), put = self._curvature, self.backend.put
        if not rule.ordered:
            step = self._downhill @ (whitener.T @ (self.frame.T @ self.decoder))
            return rule.learning_rate * step
        # The rotation-augmented gradient of Bao et al. (2020): each code also turns toward
        # the later ones that it is correlated with, which leaves the loss as it is.
        rotation = self.frame @ put(np.tril(factor, -1))
        return (self._downhill + rotation) * put(rule.learning_rate / factor.diagonal())

    def has_converged(self, loss: float, rule: Rule, tol: float, excess: float) -> bool:
        """Whether each code has settled to `tol`, and the loss is within `excess` of its least.

        The first test keeps going near a saddle, where the second alone could stop.
        """
        factor = self._curvature[0]
        deviations = factor.diagonal()
        slopes = self.backend.to_host(self.backend.xp.linalg.vector_norm(self._downhill, axis=0))
        turns = np.linalg.norm(np.tril(factor, -1), axis=0) if rule.ordered else 0.0
        settled = np.all(np.hypot(slopes, turns) <= tol * deviations + RESOLUTION)
        # What each code can gain by turning toward a dropped direction. Such a direction has
        # no more variance than the loss and, away from a saddle, no more than the code.
        coupling, gap = slopes * deviations, np.maximum(deviations**2 - loss, 0)
        gains = 2 * coupling**2 / (gap + np.hypot(gap, 2 * coupling) + RESOLUTION**4)
        return bool(settled and gains.sum() <= excess * loss + RESOLUTION**2)
