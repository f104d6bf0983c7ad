"""Principal axes and scores, with a gradient that stays finite where variances are tied.

Components of similar variance rotate into each other from batch to batch, and a following layer
cannot learn from that. So a layer aligns them with a slowly moving reference: by signs alone, or by
the nearest rotation (orthogonal Procrustes).
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from array_api_compat import torch as xp
from torch import Tensor

from gpupca.model.fitted import sign_flips
from gpupca.nn.moments import Batch, FitFunction, Statistics, all_reduced, gradients, saved_inputs
from gpupca.nn.operators import is_recomputing, operator, to_float64, to_input_dtype
from gpupca.nn.spectrum import (
    InputNoise,
    deflated,
    divided_differences,
    eigh_errors,
    inverse_roots,
    shifted_solve,
    solve,
)

_REFERENCE_MOMENTUM = 0.25  # slow enough that one odd batch cannot reverse the reference
_FINGERPRINT_TOLERANCE = 1e-4  # Fingerprints this close differ only by rounding.
_LARGEST_CPU_SVD = 128  # A GPU spends about 50 microseconds a column on a small SVD.


class Axes(NamedTuple):
    """Variances (..., m), largest first, their directions (..., m, p), and which are only noise.

    The first `k` are the components. Either the m directions hold all the variance, or `gram` has
    the rest: it is the p x p covariance, or the n x n Gram matrix of wide rows.
    """

    values: Tensor
    vectors: Tensor
    errors: Tensor  # the solver's error in each variance, (..., m) or (..., 1)
    noise: Tensor
    k: int
    whiten: bool = False
    gram: Tensor | None = None

    def components(self) -> Tensor:
        """Return a view of the first `k` directions."""
        return self.vectors.narrow(-2, 0, self.k)

    def inverse_stds(self) -> Tensor:
        """Return the factors (..., 1, k) that give scores variance 1, or 0 where they are noise."""
        return inverse_roots(self.values[..., None, : self.k], self.noise[..., None, : self.k])

    def matrix(self) -> Tensor:
        """Return the map (..., p, k) from centred rows to scores."""
        return self.components().mT * self.inverse_stds() if self.whiten else self.components().mT

    def signed(self, guard: Tensor) -> "Axes":
        """Give the components the estimators' signs, or NaN where `guard` (..., 1) is NaN."""
        kept = self.components()
        kept.mul_(sign_flips(xp, kept).add_(guard.unsqueeze(-1)))
        return self


def solve_axes(stats: Statistics, k: int, input_noise: InputNoise, whiten: bool = False) -> Axes:
    """Return the axes of a covariance, with whatever signs the solver gave them."""
    values, vectors = solve(stats.covariance)
    pairs = values, vectors, eigh_errors(values, stats.covariance)
    noise = input_noise.is_noise(pairs, stats.weight, stats.mean, stats.variances())
    return Axes(*pairs, noise, k, whiten)


class Alignment(NamedTuple):
    """A `reference` (k, p), and the SVD of the components' products with it."""

    reference: Tensor
    left: Tensor
    cosines: Tensor
    right: Tensor

    def rotation(self) -> Tensor:
        """Return the orthogonal Q for which `Q.mT @ components` is nearest to the reference."""
        return self.left @ self.right

    def vjp(self, grad: Tensor) -> Tensor:
        """Return the gradient of the components, from the rotation's `grad`."""
        inner = self.left.mT @ grad @ self.right.mT
        sums = self.cosines.unsqueeze(-1) + self.cosines
        # Two directions that are orthogonal to the reference have no derivative.
        skew = (inner - inner.mT) / sums.masked_fill(sums < 1e-8, torch.inf)
        return self.left @ skew @ self.right @ self.reference


def align(components: Tensor, noise: Tensor, reference: Tensor, rotate: bool) -> Alignment:
    """Align by a rotation, which ignores `noise`, or by signs, which are the diagonal of `left`."""
    k, device = len(reference), reference.device
    if not rotate:
        cosines = torch.linalg.vecdot(components, reference)
        identity = torch.eye(k, dtype=cosines.dtype, device=device)
        return Alignment(reference, identity.copysign(cosines), cosines.abs(), identity)
    products = (components @ reference.mT).masked_fill(noise[:k, None], 0).nan_to_num(0)
    factors = torch.linalg.svd(products.cpu() if k <= _LARGEST_CPU_SVD else products)
    return Alignment(reference, *(factor.to(device).contiguous() for factor in factors))


def new_history(k: int, p: int) -> Tensor:
    """Return a record of 8 to 128 forward passes, in about 16 MiB, for activation checkpointing.

    Each has its reference (k, p), a fingerprint (k,) of its components, and a serial number.
    """
    passes = min(max(2**21 // (k * p), 8), 128)
    return torch.zeros(passes, k, p + 2, dtype=torch.float64, device="cpu")


def _empty_alignment(components: Tensor, *_: Any) -> tuple[Tensor, ...]:
    k, p = components.shape
    return tuple(components.new_empty(shape) for shape in ((k, p), (k, k), (k,), (k, k)))


@operator("reference", "history", fake=_empty_alignment)
def track_alignment(
    components: Tensor,
    variances: Tensor,
    noise: Tensor,
    weight: Tensor,
    rotate: bool,
    reference: Tensor,
    history: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `Alignment` with `reference`, and move that towards the aligned components.

    The first batch keeps its components, with the estimators' signs. The alignment is NaN if the
    `variances` are. A batch of one row or none leaves the reference alone. A pass that activation
    checkpointing repeats is found in `history` by its fingerprint, and gets the reference it had.
    """
    is_finite, is_repeat = not math.isnan(variances.tolist()[0]), is_recomputing()
    is_tracked = is_finite and weight.item() > 1
    used = reference.clone() if reference.any() else components * sign_flips(xp, components)
    fingerprint = abs((components @ _probe(used.shape[1], used.device)).numpy(force=True))
    past = history.numpy()
    references, fingerprints, serials = past[..., :-2], past[..., -2], past[:, 0, -1]
    if is_tracked and is_repeat:
        distances = abs(fingerprints - fingerprint).max(-1)
        if not distances.min() < _FINGERPRINT_TOLERANCE:
            raise RuntimeError(
                f"A checkpoint repeated a pass that is not among the last {len(history)} of this "
                "gpupca.nn.PCA layer, so its gradient would be wrong. Call backward after fewer "
                "passes, or leave the layer out of the checkpoint."
            )
        newest_of_nearest = (serials * (distances == distances.min())).argmax()
        used = used.new_tensor(references[newest_of_nearest])
    alignment = align(components, noise, used.contiguous(), rotate)
    if is_tracked and not is_repeat:
        oldest = serials.argmin()
        references[oldest], fingerprints[oldest] = used.numpy(force=True), fingerprint
        serials[oldest] = serials.max() + 1
        rotation, start = (alignment.rotation(), used) if rotate else (alignment.left, reference)
        step = components.addmm(rotation, start, alpha=-1).masked_fill_(noise[: len(used), None], 0)
        torch.addmm(start, rotation.mT, step, alpha=_REFERENCE_MOMENTUM, out=reference)
    if not is_finite:
        alignment.left.fill_(torch.nan)
    return alignment


@cache
def _probe(width: int, device: torch.device) -> Tensor:
    """Return a fixed direction for fingerprints, to which real data is hardly ever orthogonal."""
    return torch.arange(width, dtype=torch.float64, device=device).square().cos()


class Scores(FitFunction):
    """The scores of a batch on its own `Axes`, after any `Alignment`."""

    @staticmethod
    def forward(rows: Tensor, parts: tuple[Any, ...]) -> Tensor:
        batch, axes, *alignment = parts
        matrix = axes.matrix() @ alignment[0].rotation() if alignment else axes.matrix()
        return to_input_dtype(batch.matmul(batch.centred, matrix), rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows, batch, axes, *alignment = saved_inputs(ctx)
        return gradients(_pca_vjp(batch, axes, None, None, None, grad, *alignment), rows)


class Project(FitFunction):
    """The mean, components, variances and scores of a batch without `sync`. `Scores` is faster."""

    @staticmethod
    def forward(rows: Tensor, parts: tuple[Batch, Axes]) -> tuple[Tensor, ...]:
        batch, axes = parts
        fit = batch.mean, axes.components(), axes.values.narrow(-1, 0, axes.k)
        return *[to_input_dtype(x, rows, copy=True) for x in fit], Scores.forward(rows, parts)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None]:
        rows, batch, axes = saved_inputs(ctx)
        return gradients(_pca_vjp(batch, axes, *grads), rows)


def _pca_vjp(
    batch: Batch,
    axes: Axes,
    grad_mean: Tensor | None,
    grad_components: Tensor | None,
    grad_variances: Tensor | None,
    grad_scores: Tensor | None,
    alignment: Alignment | None = None,
) -> Tensor:
    """Return the gradient of the rows, from the gradients of a PCA's parts."""
    centred, kept, k = batch.centred, axes.components(), axes.k
    if grad_scores is None:
        grad_scores = torch.zeros_like(centred[..., :k])
    grad_scores = batch.centring_vjp(to_float64(grad_scores))
    grad_map = all_reduced(batch.matmul(grad_scores.mT, centred), batch.sync)
    if alignment is not None:
        rotation, grad_rotation = alignment.rotation(), (grad_map @ axes.matrix()).mT
        grad_components = alignment.vjp(grad_rotation).masked_fill(axes.noise[:k, None], 0)
        grad_map, grad_scores = rotation @ grad_map, grad_scores @ rotation.mT
    # The covariance's gradient is `kept.mT @ factor`, where `factor` is the sum of these terms.
    terms = [] if grad_variances is None else [to_float64(grad_variances).unsqueeze(-1) * kept]
    if axes.whiten:
        # The map is taken as `(V C V') ** -0.5 @ V`. Dividing by the roots gives the same value,
        # but between tied variances it lacks the term that keeps the scores uncorrelated.
        values, inner = axes.values[..., :k], grad_map @ kept.mT
        inner = (inner + inner.mT) * divided_differences(values, axes.noise[..., :k])
        grad_map = axes.inverse_stds().mT * grad_map + (inner * values.unsqueeze(-2)) @ kept
        grad_scores, terms = grad_scores * axes.inverse_stds(), [*terms, inner @ kept / 2]
    if grad_components is not None:
        grad_map = grad_map + to_float64(grad_components)
    factor = sum(terms, _components_vjp(grad_map, axes, batch))
    grad_rows = _rows_vjp(batch, kept, factor / batch.divisor, grad_scores)
    if grad_mean is not None and batch.center:
        grad_rows = grad_rows + batch.mean_vjp(to_float64(grad_mean).unsqueeze(-2))
    return grad_rows


def _components_vjp(grad: Tensor, axes: Axes, batch: Batch) -> Tensor:
    """Return F such that the covariance's gradient is `V' F`, given the `grad` of components V."""
    vectors, kept, eps = axes.vectors, axes.components(), torch.finfo(batch.dtype).eps
    along = grad @ vectors.mT  # [i, j]: d loss / d angle, from component i towards direction j
    outside = None if vectors.shape[-2] == vectors.shape[-1] else grad - along @ vectors
    among = along.narrow(-1, 0, axes.k)
    among.copy_(skew_part(among, (grad * grad) @ (kept * kept).mT, eps))
    factor = along.div_(_gaps(axes, eps)) @ vectors
    if outside is None:
        return factor
    # The rows would multiply any rounding along a large axis by that axis's spread.
    return factor + deflated(_outside_vjp(outside, axes, batch, eps), vectors)


def skew_part(products: Tensor, squares: Tensor, eps: float) -> Tensor:
    """Return the antisymmetric part of `products` (..., k, k), with rounding errors set to 0.

    `squares` sums each product's squared terms. If the loss depends only on the span of two
    components, their entries cancel, and the rounding that is left would be divided by a small gap.
    """
    skew, rounding = products - products.mT, (squares + squares.mT).mul_((4 * eps) ** 2)
    return skew.masked_fill_(skew * skew < rounding, 0.0).mul_(0.5)


def tie_width(eps: float) -> float:
    """Return the relative gap under which two variances count as equal.

    The floor covers the error of float64 arithmetic. The cap keeps the real gaps of 16-bit input,
    whose rounding averages out over the rows.
    """
    return min(max(8 * eps, 1e-11), 5e-4)


def _outside_vjp(grad: Tensor, axes: Axes, batch: Batch, eps: float) -> Tensor:
    """Return the part of `_components_vjp` for a `grad` that is orthogonal to all the axes."""
    inverses, gram, values = axes.inverse_stds().mT.square(), axes.gram, axes.values
    if gram is None:  # Those directions have no variance, so the gap is the component's own.
        return inverses * grad
    grad = grad.detach().masked_fill(axes.noise.unsqueeze(-1), 0)
    ties = axes.errors + tie_width(eps) * values
    if gram.shape[-1] == grad.shape[-1]:
        return shifted_solve(gram, axes.vectors, values, ties, grad, eps)
    # For wide rows Y, the inverse of `v - Y'Y` is `(I + Y' inverse(v - YY') Y) / v`.
    rows = batch.scaled()
    left = axes.inverse_stds().mT * (axes.vectors @ rows.mT)
    inner = shifted_solve(gram, left, values, ties, grad @ rows.mT, eps)
    return inverses * (grad + inner @ rows)


def _gaps(axes: Axes, eps: float) -> Tensor:
    """Return `values[i] - values[j]` for i < k, or inf where the two are tied or both noise."""
    values, noise = axes.values.unsqueeze(-2), axes.noise.unsqueeze(-2)
    kept = values.narrow(-1, 0, axes.k).mT
    gaps = kept - values
    tied = gaps.abs() <= axes.errors.unsqueeze(-2).add(kept, alpha=tie_width(eps))
    return gaps.masked_fill_(tied | (noise & noise.narrow(-1, 0, axes.k).mT), torch.inf)


def _rows_vjp(batch: Batch, components: Tensor, factor: Tensor, grad_scores: Tensor) -> Tensor:
    """Return `grad_scores @ V + rows @ (V' F + F' V)`, in the order that takes less work."""
    (k, p), rows = components.shape[-2:], batch.weighted(batch.centred)
    if 3 * k > p:
        grad_scatter = components.mT @ factor
        return batch.matmul(rows, grad_scatter + grad_scatter.mT, grad_scores, components)
    left = batch.matmul(torch.cat([factor, components], dim=-2), rows.mT)
    left.narrow(-2, 0, k).add_(grad_scores.mT)
    return batch.matmul(left.mT, torch.cat([components, factor], dim=-2))
