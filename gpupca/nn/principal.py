"""Principal axes and scores, with a gradient that stays finite where variances are tied."""

from typing import Any, NamedTuple

import torch
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.model.signs import sign_flips
from gpupca.nn import eigh
from gpupca.nn.backward import FitFunction, gradients, restore
from gpupca.nn.eigh import gains_of, slopes_of
from gpupca.nn.inputs import to_float64, to_input_dtype
from gpupca.nn.leading import leading_pairs, over_gaps
from gpupca.nn.moments import CentredBatch, Statistics
from gpupca.nn.products import gram_of
from gpupca.nn.rounding import Rounding


class Axes(NamedTuple):
    """Variances (..., m), largest first, their directions (..., m, p), and which are only noise.

    The first `k` are the components. There is no variance outside these directions, unless `gram`
    is given. That is the covariance, or for wide rows the smaller matrix with its eigenvalues.
    """

    values: Tensor
    vectors: Tensor
    noise: Tensor
    k: int
    whiten: bool = False
    gram: Tensor | None = None

    def components(self) -> Tensor:
        """Return a view of the first `k` directions."""
        return self.vectors.narrow(-2, 0, self.k)

    def gains(self) -> Tensor:
        """Return the factors (..., 1, k) that give scores variance 1, or 0 where they are noise."""
        return gains_of(self.values[..., None, : self.k], self.noise[..., None, : self.k])

    def matrix(self) -> Tensor:
        """Return the map (..., p, k) from centred rows to scores."""
        return self.components().mT * self.gains() if self.whiten else self.components().mT


def solve_axes(stats: Statistics, k: int, rounding: Rounding) -> Axes:
    """Return the axes of a covariance, with whatever signs the solver gave them."""
    spectrum = eigh.solve(stats.covariance)
    noise = rounding.is_noise(spectrum, stats.weight, stats.mean, stats.variances())
    return Axes(spectrum.values.flip(-1), spectrum.vectors.flip(-2), noise.flip(-1), k)


def solve_wide_axes(batch: CentredBatch, k: int) -> Axes:
    """Return the axes, solved in a basis that spans the rows so that nothing p x p is formed."""
    rows = batch.scaled()
    padding = 0, max(k - rows.shape[-2], 0)  # The basis needs at least k vectors.
    basis, inside = torch.linalg.qr(torch.nn.functional.pad(rows.mT, padding))
    values, vectors = eigh.solve(inside @ inside.mT)
    spectrum = eigh.Spectrum(values, vectors @ basis.mT)
    noise = batch.rounding().is_noise(spectrum, batch.total, batch.mean, rows.square().sum(-2))
    return Axes(spectrum.values.flip(-1), spectrum.vectors.flip(-2), noise.flip(-1), k)


def solve_leading_axes(batch: CentredBatch, k: int) -> Axes:
    """Return the first `k` axes alone, from the smaller of the rows' two Gram matrices."""
    rows = batch.centred if batch.weights is None else batch.centred * batch.weights.sqrt()
    is_wide = rows.shape[-2] < rows.shape[-1]
    gram = gram_of(rows.mT if is_wide else rows, batch.rows.dtype).div_(batch.freedom)
    values, vectors = leading_pairs(gram, k)
    variances = gram.diagonal(0, -2, -1)
    if is_wide:
        vectors = torch.linalg.qr((vectors @ rows).mT).Q.mT
        variances = (rows.square().sum(-2, keepdim=True) / batch.freedom).squeeze(-2)
    spectrum = eigh.Spectrum(values.flip(-1), vectors.flip(-2))
    noise = batch.rounding().is_noise(spectrum, batch.total, batch.mean, variances)
    return Axes(values, vectors, noise.flip(-1), k, gram=gram)


def signed(axes: Axes, guard: Tensor) -> Axes:
    """Give the components the estimators' signs, or NaN where `guard` (..., 1) is NaN and not 0."""
    kept = axes.components()
    kept.mul_(sign_flips(xp, kept).add_(guard.unsqueeze(-1)))
    return axes


class Scores(FitFunction):
    """The scores of any batch on its own `Axes`."""

    @staticmethod
    def forward(rows: Tensor, batch: CentredBatch, axes: Axes) -> Tensor:
        return to_input_dtype(batch.matmul(batch.centred, axes.matrix()), rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        batch, fields = restore(ctx)
        return rows_gradient(batch, Axes(*fields), None, None, None, grad)


class Project(FitFunction):
    """The mean, components, variances and scores of a batch that has no `sync`."""

    @staticmethod
    def forward(rows: Tensor, batch: CentredBatch, axes: Axes) -> tuple[Tensor, ...]:
        fit = batch.mean, axes.components(), axes.values.narrow(-1, 0, axes.k)
        scores = to_input_dtype(batch.matmul(batch.centred, axes.components().mT), rows)
        return *[to_input_dtype(part, rows, copy=True) for part in fit], scores

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        batch, fields = restore(ctx)
        return rows_gradient(batch, Axes(*fields), *grads)


def rows_gradient(
    batch: CentredBatch,
    axes: Axes,
    grad_mean: Tensor | None,
    grad_components: Tensor | None,
    grad_variances: Tensor | None,
    grad_scores: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Return the result of a `FitFunction`'s `backward`, from the gradients of a PCA's parts."""
    centred, kept = batch.centred, axes.components()
    if grad_scores is None:
        grad_scores = torch.zeros_like(centred[..., : axes.k])
    grad_scores = batch.through_centring(to_float64(grad_scores))
    grad_map = batch.summed(batch.matmul(grad_scores.mT, centred))
    # The covariance's gradient is `kept.mT @ factor`, where `factor` is the sum of these.
    terms = [] if grad_variances is None else [to_float64(grad_variances).unsqueeze(-1) * kept]
    if axes.whiten:
        grad_map, stretching = _through_whitening(grad_map, axes)
        grad_scores, terms = grad_scores * axes.gains(), [*terms, stretching]
    if grad_components is not None:
        grad_map = grad_map + to_float64(grad_components)
    factor = sum(terms, _turning(grad_map, axes, batch))
    grad_rows = _to_rows(batch, kept, factor / batch.freedom, grad_scores)
    if grad_mean is not None and batch.has_mean:
        grad_rows = grad_rows + batch.through_mean(to_float64(grad_mean).unsqueeze(-2))
    return gradients(grad_rows, batch)


def _through_whitening(grad_map: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """Return the components' gradient and a term of the factor, from the whitened map's gradient.

    The map is taken as `(V C V') ** -0.5 @ V`. Dividing by the roots gives the same value, but
    between tied variances it lacks the term that keeps the scores uncorrelated.
    """
    kept, k = axes.components(), axes.k
    values = axes.values[..., :k]
    inner = grad_map @ kept.mT
    inner = (inner + inner.mT) * slopes_of(values, axes.noise[..., :k])
    return axes.gains().mT * grad_map + (inner * values.unsqueeze(-2)) @ kept, inner @ kept / 2


def _turning(grad: Tensor, axes: Axes, batch: CentredBatch) -> Tensor:
    """Return F such that the covariance's gradient is `V' F`, given the `grad` of components V."""
    vectors, kept, resolution = axes.vectors, axes.components(), torch.finfo(batch.rows.dtype).eps
    # pull[i, j] is what the loss gains as component i turns towards direction j.
    pull = grad @ vectors.mT
    outside = None if vectors.shape[-2] == vectors.shape[-1] else grad - pull @ vectors
    among = pull.narrow(-1, 0, axes.k)
    among.copy_(twist_of(among, (grad * grad) @ (kept * kept).mT, resolution))
    factor = pull.div_(_gaps(axes, resolution)) @ vectors
    return factor if outside is None else factor + _outwards(outside, axes, batch, resolution)


def twist_of(pulls: Tensor, sizes: Tensor, resolution: float) -> Tensor:
    """Return the antisymmetric part of `pulls` (..., k, k), whose terms' squares sum to `sizes`.

    Two components turn together. If the loss depends only on their span the two pulls cancel, and
    what rounding leaves of them must not be divided by a small gap.
    """
    twist, rounding = pulls - pulls.mT, (sizes + sizes.mT).mul_((4 * resolution) ** 2)
    return twist.masked_fill_(twist * twist < rounding, 0.0).mul_(0.5)


def tie_width(resolution: float) -> float:
    """Return the relative gap within which variances are tied, for input of this eps.

    That is 8 roundings, kept between chosen limits. Arithmetic breaks a float64 tie by many
    roundings, while 16-bit roundings average out over the rows, and a tie as wide as one of them
    would swallow real gaps.
    """
    narrowest, widest = 1e-11, 5e-4
    return min(max(8 * resolution, narrowest), widest)


def _outwards(pulls: Tensor, axes: Axes, batch: CentredBatch, resolution: float) -> Tensor:
    """Divide the components' `pulls` towards the directions outside the axes by the gaps."""
    inverses, gram, values = axes.gains().mT.square(), axes.gram, axes.values
    if gram is None:  # Those directions have no variance, so the gap is the component's own.
        return inverses * pulls
    pulls = pulls.detach().masked_fill(axes.noise.unsqueeze(-1), 0)
    ties = values[..., :1] * eigh.solver_error(gram.shape[-1]) + tie_width(resolution) * values
    if gram.shape[-1] == pulls.shape[-1]:
        return over_gaps(gram, axes.vectors, values, ties, pulls, resolution)
    # For wide rows Y, the inverse of `v - Y'Y` is `(I + Y' inverse(v - YY') Y) / v`.
    rows = batch.scaled()
    left = axes.gains().mT * (axes.vectors @ rows.mT)
    inner = over_gaps(gram, left, values, ties, pulls @ rows.mT, resolution)
    return inverses * (pulls + inner @ rows)


def _gaps(axes: Axes, resolution: float) -> Tensor:
    """Return each kept variance less each other, or inf where rounding could explain the gap."""
    values, noise = axes.values.unsqueeze(-2), axes.noise.unsqueeze(-2)
    kept = values.narrow(-1, 0, axes.k).mT
    gaps = kept - values
    error = values.narrow(-1, 0, 1) * eigh.solver_error(values.shape[-1])
    tied = gaps.abs() <= error.add(kept, alpha=tie_width(resolution))
    return gaps.masked_fill_(tied | (noise & noise.narrow(-1, 0, axes.k).mT), torch.inf)


def _to_rows(
    batch: CentredBatch, components: Tensor, factor: Tensor, grad_scores: Tensor
) -> Tensor:
    """Return `grad_scores @ V + rows @ (V' F + F' V)`, in the order that takes less work."""
    (k, p), rows, times = components.shape[-2:], batch.weighted(batch.centred), batch.matmul
    if 3 * k > p:
        grad_scatter = components.mT @ factor
        return times(rows, grad_scatter + grad_scatter.mT, grad_scores, components)
    left = times(torch.cat([factor, components], dim=-2), rows.mT)
    left.narrow(-2, 0, k).add_(grad_scores.mT)
    return times(left.mT, torch.cat([components, factor], dim=-2))
