"""ZCA whitening, with a gradient that never divides by a gap between eigenvalues."""

from typing import Any, NamedTuple

from torch import Tensor

from gpupca.nn import eigh
from gpupca.nn.backward import FitFunction, gradients, restore
from gpupca.nn.eigh import gains_of, slopes_of
from gpupca.nn.inputs import to_float64, to_input_dtype
from gpupca.nn.moments import CentredBatch, Statistics
from gpupca.nn.rounding import Rounding


class InverseRoot(NamedTuple):
    """The matrix `(covariance + eps I) ** -0.5`, and the spectrum of `covariance + eps I`."""

    matrix: Tensor
    values: Tensor
    vectors: Tensor
    noise: Tensor | None


def solve_zca(stats: Statistics, eps: float, rounding: Rounding) -> InverseRoot:
    """Return the whitening matrix. With `eps=0`, it sends directions of rounding noise to 0."""
    spectrum, noise = eigh.solve(stats.covariance), None
    if eps == 0:
        noise = rounding.is_noise(spectrum, stats.weight, stats.mean, stats.variances())
    values, vectors = spectrum.values + eps, spectrum.vectors
    matrix = vectors.mT @ (vectors * gains_of(values, noise).unsqueeze(-1))
    return InverseRoot(matrix, values, vectors, noise)


class Whiten(FitFunction):
    """The rows whitened by an `InverseRoot`.

    For wide rows X, the root may be that of the smaller XX', since X f(X'X) equals f(XX') X.
    """

    @staticmethod
    def forward(rows: Tensor, batch: CentredBatch, root: InverseRoot) -> Tensor:
        centred, matrix = batch.centred, root.matrix
        return to_input_dtype(matrix @ centred if _is_wide(batch, root) else centred @ matrix, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        batch, fields = restore(ctx)
        root, grad = InverseRoot(*fields), batch.through_centring(to_float64(grad))
        if _is_wide(batch, root):
            return gradients(_to_rows(batch, root, batch.centred.mT, grad.mT).mT, batch)
        return gradients(_to_rows(batch, root, batch.centred, grad), batch)


def _is_wide(batch: CentredBatch, root: InverseRoot) -> bool:
    return root.matrix.shape[-1] < batch.centred.shape[-1]


def _to_rows(batch: CentredBatch, root: InverseRoot, centred: Tensor, grad: Tensor) -> Tensor:
    matrix, values, vectors, noise = root
    rotated = vectors @ batch.summed(centred.mT @ grad) @ vectors.mT
    rotated.mul_(slopes_of(values, noise))
    grad_scatter = vectors.mT @ (rotated + rotated.mT).div_(batch.freedom) @ vectors
    direct, rows = grad @ matrix, batch.weighted(centred)
    return direct.addmm(rows, grad_scatter) if grad.ndim == 2 else direct.add_(rows @ grad_scatter)
