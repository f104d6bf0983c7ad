"""The truncated SVD of tall matrices, with a gradient that stays finite where values are tied."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpupca.data.inputs import as_matrix
from gpupca.data.noise import noise_along
from gpupca.nn.backward import final_gradient
from gpupca.nn.eigh import solver_error
from gpupca.nn.inputs import to_float64, to_input_dtype
from gpupca.nn.leading import LEAST_SIZE, leading_pairs, outside_of, over_gaps
from gpupca.nn.moments import CentredBatch
from gpupca.nn.operators import batched_operator
from gpupca.nn.principal import Axes, tie_width, twist_of
from gpupca.nn.products import gram_of, matmul
from gpupca.nn.rounding import ROUNDINGS
from gpupca.solvers.eigen.deflation import LAST_RATIO

# On a CPU, going through the Gram matrix was faster from this many columns, for up to half of them.
_LEAST_COLUMNS = 16
_SMALLEST_SQUARE = 1e-200  # Squares this far above float64's least lose nothing to underflow.

Factors = tuple[Tensor, Tensor, Tensor]


def _empty_factors(matrix: Tensor, k: int) -> Factors:
    *problems, n, p = matrix.shape
    new = partial(matrix.new_empty, dtype=torch.float64)
    return new((*problems, n, k)), new((*problems, k)), new((*problems, k, p))


@batched_operator(fake=_empty_factors)
def truncated_svd(matrix: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, S and Vh of tall matrices, in float64 and with any signs.

    A matrix that is not finite gets NaN, and no error.
    """
    problems, dtype = matrix.reshape(-1, *matrix.shape[-2:]), matrix.dtype
    if matrix.shape[-1] < max(2 * k, _LEAST_COLUMNS):
        factors = _direct(problems.double(), k)
    else:
        factors = _through_gram(problems, k)
    if not factors[1].to(dtype).isfinite().all() and _overflows(problems, factors[1].to(dtype)):
        wider = "" if dtype == torch.float64 else ", or pass it in a wider dtype"
        raise ValueError(f"The largest singular value of A overflows {dtype}. Scale A down{wider}.")
    u, s, vh = (part.contiguous().view(*matrix.shape[:-2], *part.shape[1:]) for part in factors)
    return u, s, vh


def _overflows(problems: Tensor, values: Tensor) -> bool:
    return bool((problems.isfinite().all((-2, -1)) & ~values.isfinite().all(-1)).any())


def _direct(problems: Tensor, k: int) -> Factors:
    driver = "gesvd" if problems.is_cuda else None  # The default, Jacobi, is less accurate.
    u, s, vh = torch.linalg.svd(problems.nan_to_num(0, 0, 0), full_matrices=False, driver=driver)
    spoilt = (problems * 0).sum((-2, -1), keepdim=True)  # This is 0, or NaN.
    return u[..., :k] + spoilt, s[..., :k] + spoilt[..., 0], vh[..., :k, :] + spoilt


def _through_gram(problems: Tensor, k: int) -> Factors:
    """Find the right subspace from the squares, and the factors from the matrix within it."""
    if problems.shape[-1] < LEAST_SIZE or len(problems) == 0:
        wide = problems.double()
        squares, basis = leading_pairs(gram_of(wide, problems.dtype), k)
        scores = matmul(problems.dtype, wide, basis.mT)
    else:
        found = [_by_passes(problem, k) for problem in problems]
        squares, basis, scores = map(torch.stack, zip(*found, strict=True))
    u, s, turn = _direct(scores, k)
    vh = turn @ basis
    if problems.dtype == torch.float64:  # The squares of narrower input always meet its contract.
        lost = ~(squares[:, -1] >= (LAST_RATIO * squares[:, 0]).clamp(min=_SMALLEST_SQUARE))
        if lost.any():
            u[lost], s[lost], vh[lost] = _direct(problems[lost], k)
    return u, s, vh


def _by_passes(problem: Tensor, k: int) -> Factors:
    """Return one large problem's pairs and scores by the estimators' passes, which copy little."""
    rows = as_matrix(problem)
    passes, put = rows.float64_passes(), rows.home.put
    with rows.scope(), passes.sharing(rows, rows.width):
        squares, basis = leading_pairs(put(passes.moments(rows, None).matrix), k)
        prepared = passes.prepare(np.zeros(rows.width), basis.numpy(force=True), np.zeros(k))
        return squares, basis, put(passes.project(rows, prepared, False, "float64")[0])


def resolved(axes: Axes, batch: CentredBatch) -> Axes:
    """Return the axes within the contract, which a covariance misses for steep float64 rows."""
    if batch.rows.dtype != torch.float64:
        return axes
    values, vectors = resolve_steep(batch.scaled(), axes.values, axes.vectors, axes.k)
    return axes._replace(values=values, vectors=vectors)


@batched_operator(fake=lambda _, *pairs: tuple(x.new_empty(x.shape) for x in pairs[:2]))
def resolve_steep(rows: Tensor, values: Tensor, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the eigenpairs of `rows.mT @ rows`, from an SVD where squares lose the `k`-th."""
    values, vectors = (x.clone(memory_format=torch.contiguous_format) for x in (values, vectors))
    lost, count = values[..., k - 1] < LAST_RATIO * values[..., 0], values.shape[-1]
    if lost.any():
        padding = 0, 0, 0, max(count - rows.shape[-2], 0)  # Each pair needs a row.
        _, s, vectors[lost] = _direct(torch.nn.functional.pad(rows[lost], padding), count)
        values[lost] = s.square()
    return values, vectors


class Factorise(torch.autograd.Function):
    """The factors that were solved from a tall matrix outside autograd, as a function of it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> tuple[Tensor, ...]:
        return tuple(to_input_dtype(part, matrix, copy=True) for part in (u, s, vh))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        matrix, u, s, vh = ctx.saved_tensors
        grad_u, grad_s, grad_vh = (
            torch.zeros_like(part) if grad is None else to_float64(grad.detach())
            for part, grad in zip((u, s, vh), grads, strict=True)
        )
        if grads[0] is None and grads[2] is None:
            grad = (u * grad_s.unsqueeze(-2)) @ vh
        else:
            # With a largest value of 1, no square below can overflow.
            scale = torch.where(s[..., :1] > 0, s[..., :1], 1).unsqueeze(-1)
            scaled = to_float64(matrix.detach()) / scale
            factors = u.mT, s.unsqueeze(-1) / scale, vh
            left, right = _turning(scaled, factors, grad_u.mT, grad_vh, matrix.dtype)
            left = left / scale + grad_s.unsqueeze(-1) * u.mT
            grad = torch.cat([left, u.mT], -2).mT @ torch.cat([vh, right / scale], -2)
        return final_gradient(grad, matrix), None, None, None


@batched_operator(fake=lambda _, vh, __: vh.new_empty(vh.shape[:-1]))
def rounding_along(matrix: Tensor, vh: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the singular value (..., k) that rounding to `dtype` gives each row of `vh`."""
    lengths = torch.linalg.vector_norm(matrix, dim=-2)
    noise = ROUNDINGS[dtype]._replace(floor=0.0).of_features(torch.zeros_like(lengths), lengths)
    along: Tensor = noise_along(vh, noise, matrix.shape[-2])
    return along.contiguous()


def _turning(
    matrix: Tensor, factors: Factors, grad_uh: Tensor, grad_vh: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return L and R such that the vectors give the matrix a gradient of `L' Vh + U R`.

    The factors are U' (..., k, n), S (..., k, 1) and Vh (..., k, p), and the largest value is 1.
    """
    (uh, s, vh), p, resolution = factors, matrix.shape[-1], torch.finfo(dtype).eps
    is_noise = s <= rounding_along(matrix, vh, dtype).unsqueeze(-1) + solver_error(p)
    both_noise, ties = is_noise & is_noise.mT, tie_width(resolution) / 2 * s + solver_error(p)

    # Two kept pairs turn in the same sense over their gap, and in opposite senses over their sum.
    of_u, of_v = grad_uh @ uh.mT, grad_vh @ vh.mT
    size = grad_uh.square() @ uh.square().mT + grad_vh.square() @ vh.square().mT
    gaps = (s - s.mT).masked_fill(
        ((s - s.mT).abs() <= ties.maximum(ties.mT)) | both_noise, torch.inf
    )
    sums = (s + s.mT).masked_fill(both_noise, torch.inf)
    apart = of_v - of_u
    among = twist_of(of_u + of_v, size, resolution) / gaps + (apart - apart.mT) / (2 * sums)
    left, right = grad_uh - of_u @ uh, among @ vh
    if vh.shape[-2] < p:
        # Without the kept part, the squares resolve gaps beside even the smallest kept value.
        rest = outside_of(matrix, vh)
        pulls = (s * grad_vh + left @ rest).masked_fill(is_noise, 0)
        values, widths = (s * s)[..., 0], (2 * s * ties)[..., 0]
        outside = over_gaps(gram_of(rest, dtype), vh, values, widths, pulls, resolution)
        left, right = left + outside @ rest.mT, right + outside
    return left / s.masked_fill(is_noise, torch.inf), right
