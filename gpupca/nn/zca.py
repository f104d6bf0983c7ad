"""ZCA whitening, whose gradient has no eigenvalue gap in it."""

from typing import Any, NamedTuple

from torch import Tensor

from gpupca.nn import eigh
from gpupca.nn.backward import FitFunction, add_product, gradients, restore
from gpupca.nn.inputs import narrow, widen
from gpupca.nn.inverse_root import gains_of, slopes_of
from gpupca.nn.moments import Centred, Statistics
from gpupca.nn.rounding import Rounding


class InverseRoot(NamedTuple):
    """`(covariance + eps I) ** -0.5`, and the spectrum of the sum."""

    matrix: Tensor
    values: Tensor
    vectors: Tensor
    noise: Tensor | None


def solve_zca(moments: Statistics, eps: float, rounding: Rounding) -> InverseRoot:
    """The whitening matrix; with `eps=0`, it sends directions of mere rounding to 0."""
    spectrum, noise = eigh.solve(moments.covariance), None
    if eps == 0:
        noise = rounding.is_noise(spectrum, moments.weight, moments.mean, moments.variances())
    values, vectors = spectrum.values + eps, spectrum.vectors
    matrix = vectors.mT @ (vectors * gains_of(values, noise).unsqueeze(-1))
    return InverseRoot(matrix, values, vectors, noise)


def whiten_batch(batch: Centred, root: InverseRoot) -> Tensor:
    """The rows whitened by `root`, with gradients through the solve that gave it.

    For wide rows X, `root` may be that of the smaller XX', since X f(X'X) equals f(XX') X.
    """
    white: Tensor = _Whiten.run(batch, root)
    return white


class _Whiten(FitFunction):
    @staticmethod
    def forward(rows: Tensor, batch: Centred, root: InverseRoot) -> Tensor:
        centred, matrix = batch.centred, root.matrix
        return narrow(matrix @ centred if _is_wide(batch, root) else centred @ matrix, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        batch, fields = restore(ctx)
        root, grad = InverseRoot(*fields), batch.through_centring(widen(grad))
        if _is_wide(batch, root):
            return gradients(_to_rows(batch, root, batch.centred.mT, grad.mT).mT, batch)
        return gradients(_to_rows(batch, root, batch.centred, grad), batch)


def _is_wide(batch: Centred, root: InverseRoot) -> bool:
    return root.matrix.shape[-1] < batch.centred.shape[-1]


def _to_rows(batch: Centred, root: InverseRoot, centred: Tensor, grad: Tensor) -> Tensor:
    matrix, values, vectors, noise = root
    rotated = (vectors @ batch.summed(centred.mT @ grad) @ vectors.mT).mul_(
        slopes_of(values, noise)
    )
    grad_scatter = vectors.mT @ (rotated + rotated.mT).div_(batch.freedom) @ vectors
    return add_product(grad @ matrix, batch.weighted(centred), grad_scatter)
