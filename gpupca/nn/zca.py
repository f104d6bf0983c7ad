"""ZCA whitening, with a gradient that never divides by a gap between eigenvalues."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupca.backends.costs import DATA_CENTRE_CARDS, OTHER_CARDS
from gpupca.data.noise import LOST_SHARE
from gpupca.nn import eigh
from gpupca.nn.backward import FitFunction, gradients, restore
from gpupca.nn.eigh import gains_of, slopes_of
from gpupca.nn.inputs import to_float64, to_input_dtype
from gpupca.nn.iteration import PRODUCTS, IteratedRoot, inverse_root
from gpupca.nn.moments import CentredBatch, Statistics
from gpupca.nn.rounding import Rounding, is_hidden

# A total weight stands in for the number of rows on all ranks, but may be far larger than any.
_MOST_TERMS = 2**20


class InverseRoot(NamedTuple):
    """The matrix `(covariance + eps I) ** -0.5`, and the spectrum of `covariance + eps I`."""

    matrix: Tensor
    values: Tensor
    vectors: Tensor
    noise: Tensor | None

    def pull_back(self, grad: Tensor) -> Tensor:
        """Return the gradient of the covariance plus its transpose, from the matrix's `grad`."""
        rotated = self.vectors @ grad @ self.vectors.mT
        rotated.mul_(slopes_of(self.values, self.noise))
        return self.vectors.mT @ (rotated + rotated.mT) @ self.vectors


Root = InverseRoot | IteratedRoot


def solve_zca(stats: Statistics, eps: float, rounding: Rounding) -> InverseRoot:
    """Return the whitening matrix. With `eps=0`, it sends directions of rounding noise to 0."""
    spectrum, noise = eigh.solve(stats.covariance), None
    if eps == 0:
        noise = rounding.is_noise(spectrum, stats.weight, stats.mean, stats.variances())
    values, vectors = spectrum.values + eps, spectrum.vectors
    matrix = vectors.mT @ (vectors * gains_of(values, noise).unsqueeze(-1))
    return InverseRoot(matrix, values, vectors, noise)


def should_iterate(device: torch.device, size: int, eps: float) -> bool:
    """Return whether to take `iterate_zca`, which never waits for the device, over `solve_zca`.

    On a card it is taken unless its products cost more than `eigh`. Launches are left out of that
    price, since a host that does not wait queues them while the card works.
    """
    if eps == 0 or device.type == "cpu":
        return False
    costs = DATA_CENTRE_CARDS[9, 0]  # A device of unknown speed is priced as an H100.
    if device.type == "cuda":
        if not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            return True  # A CUDA graph cannot hold `eigh`.
        card = torch.cuda.get_device_properties(device)
        costs = DATA_CENTRE_CARDS.get((card.major, card.minor), OTHER_CARDS)
    return PRODUCTS * size**3 * costs.double <= costs.eigh(size)


def iterate_zca(batch: CentredBatch, stats: Statistics, eps: float) -> IteratedRoot:
    """Return the whitening matrix for `eps > 0`, or NaN where it would hide a feature."""
    (n, p), weights, covariance = batch.centred.shape[-2:], batch.weights, stats.covariance
    # All ranks must find the same matrix, whatever rows each holds.
    terms = batch.total.clamp(p, _MOST_TERMS) if batch.sync else covariance.new_full((), max(n, p))
    root = inverse_root(covariance, eps, terms)
    hidden = is_hidden(root.largest, batch.mean, stats.variances(), batch.rows.dtype, eps)
    is_refused = hidden.any(-1)[..., None, None]
    if not batch.sync and n <= p:
        # If all directions that the rows span come out white, no other can hide anything.
        rank = (n if weights is None else (weights != 0).sum(-2, keepdim=True)) - 1
        squares = batch.weighted(_applied(root.matrix, batch).square())
        is_white = squares.sum((-2, -1), keepdim=True) / batch.freedom > rank - LOST_SHARE
        is_refused = is_refused & ~is_white
    return root._replace(matrix=root.matrix.masked_fill(is_refused, torch.nan))


class Whiten(FitFunction):
    """The rows whitened by an `InverseRoot` or an `IteratedRoot`.

    For wide rows X, the root may be that of the smaller XX', since X f(X'X) equals f(XX') X.
    """

    @staticmethod
    def forward(rows: Tensor, batch: CentredBatch, root: Root) -> Tensor:
        return to_input_dtype(_applied(root.matrix, batch), rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        batch, fields = restore(ctx)
        root = IteratedRoot(*fields) if ctx.is_iterated else InverseRoot(*fields)
        grad = batch.through_centring(to_float64(grad))
        if _is_wide(root.matrix, batch):
            return gradients(_to_rows(batch, root, batch.centred.mT, grad.mT).mT, batch)
        return gradients(_to_rows(batch, root, batch.centred, grad), batch)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        FitFunction.setup_context(ctx, inputs, output)
        ctx.is_iterated = isinstance(inputs[2], IteratedRoot)


def _is_wide(matrix: Tensor, batch: CentredBatch) -> bool:
    return matrix.shape[-1] < batch.centred.shape[-1]


def _applied(matrix: Tensor, batch: CentredBatch) -> Tensor:
    # The matrix is symmetric but for rounding. An iterated one rounds each column in proportion
    # to that column, so a feature must meet its column and not its row.
    rows = batch.centred
    return batch.matmul(matrix, rows) if _is_wide(matrix, batch) else batch.matmul(rows, matrix.mT)


def _to_rows(batch: CentredBatch, root: Root, centred: Tensor, grad: Tensor) -> Tensor:
    grad_scatter = root.pull_back(batch.summed(batch.matmul(centred.mT, grad))).div_(batch.freedom)
    return batch.matmul(grad, root.matrix, batch.weighted(centred), grad_scatter)
