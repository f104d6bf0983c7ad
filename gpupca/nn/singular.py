"""The truncated SVD of tall matrices, with a gradient that stays finite where values are tied."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupca.data.precision import noise_along
from gpupca.nn.moments import FitFunction, gradients, saved_inputs
from gpupca.nn.operators import gram_matrix, matmul, operator, to_float64, to_input_dtype
from gpupca.nn.principal import skew_part, tie_width
from gpupca.nn.spectrum import (
    INPUT_NOISE,
    deflated,
    eigh_errors,
    leading_pairs,
    shifted_solve,
    solver_error,
)
from gpupca.solvers.eigen.krylov import LAST_RATIO

# Measured on a CPU: the Gram matrix beats a full SVD from this many columns, for k up to half.
_LEAST_COLUMNS = 16
SMALLEST_SQUARE = 1e-200  # Neither its rounding nor its power -1.5 leaves the range of float64.


class SVDResult(NamedTuple):
    """Left vectors U (..., n, k), singular values S (..., k) and right vectors Vh (..., k, p)."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _empty_factors(matrix: Tensor, k: int) -> tuple[Tensor, ...]:
    *problems, n, p = matrix.shape
    new = partial(matrix.new_empty, dtype=torch.float64)
    return new((*problems, n, k)), new((*problems, k)), new((*problems, k, p))


@operator(fake=_empty_factors)
def truncated_svd(matrix: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, S and Vh of tall matrices, in float64 and with any signs, or NaN if not finite."""
    problems, dtype = matrix.reshape(-1, *matrix.shape[-2:]), matrix.dtype
    if matrix.is_cpu and dtype == torch.float32:  # NumPy's huge pages make this 5 times faster.
        problems = torch.from_numpy(problems.numpy(force=True).astype("float64"))
    problems = problems.double()
    if matrix.shape[-1] < max(2 * k, _LEAST_COLUMNS):
        u, s, vh = _full_svd(problems, k)
    else:  # Rayleigh-Ritz: an SVD within the leading eigenspace of the Gram matrix
        squares, basis = leading_pairs(gram_matrix(problems, dtype, True), k)
        u, s, rotation = _full_svd(matmul(dtype, problems, basis.mT), k)
        vh = rotation @ basis
        if dtype == torch.float64:  # For other dtypes, a float64 Gram matrix meets the contract.
            redo = ~(squares[:, -1] >= (LAST_RATIO * squares[:, 0]).clamp(min=SMALLEST_SQUARE))
            if redo.any():
                u[redo], s[redo], vh[redo] = _full_svd(problems[redo], k)
    if problems[~s.to(dtype).isfinite().all(-1)].isfinite().all((-2, -1)).any():
        wider = "" if dtype == torch.float64 else ", or pass it in a wider dtype"
        raise ValueError(f"The largest singular value of A overflows {dtype}. Scale A down{wider}.")
    u, s, vh = (x.contiguous().view(*matrix.shape[:-2], *x.shape[1:]) for x in (u, s, vh))
    return u, s, vh


def _full_svd(problems: Tensor, k: int) -> SVDResult:
    driver = "gesvd" if problems.is_cuda else None  # The default, Jacobi, is less accurate.
    u, s, vh = torch.linalg.svd(problems.nan_to_num(0, 0, 0), full_matrices=False, driver=driver)
    nans = (problems * 0).sum((-2, -1), keepdim=True)  # 0, or NaN
    return SVDResult(u[..., :k] + nans, s[..., :k] + nans[..., 0], vh[..., :k, :] + nans)


@operator(fake=lambda _, *parts: tuple(x.new_empty(x.shape) for x in (*parts[:3], parts[0])))
def refine_by_svd(
    rows: Tensor, values: Tensor, vectors: Tensor, gram: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the pairs, their `gram` matrix and errors, redone by an SVD if value k is too small.

    A redone `gram` lacks the pairs, whose rounding would swamp the variance outside them.
    """
    parts = values, vectors, gram, eigh_errors(values, gram).expand_as(values)
    values, vectors, gram, errors = (x.clone(memory_format=torch.contiguous_format) for x in parts)
    redo, count = values[..., k - 1] < LAST_RATIO * values[..., 0], values.shape[-1]
    if redo.any():
        padding = 0, 0, 0, max(count - rows.shape[-2], 0)  # Each pair needs a row.
        _, s, vh = _full_svd(torch.nn.functional.pad(rows[redo], padding), count)
        error = s[..., :1] * solver_error(gram.shape[-1])
        values[redo], vectors[redo], errors[redo] = s.square(), vh, error * (2 * s + error)
        if count < gram.shape[-1]:
            rest = deflated(rows[redo], vh)
            is_wide = rest.shape[-2] < rest.shape[-1]
            gram[redo] = gram_matrix(rest.mT if is_wide else rest, rows.dtype, True)
    return values, vectors, gram, errors


class Factorise(FitFunction):
    """The factors of a tall matrix, as a function of it."""

    @staticmethod
    def forward(matrix: Tensor, parts: tuple[SVDResult]) -> tuple[Tensor, ...]:
        return tuple(to_input_dtype(factor, matrix, copy=True) for factor in parts[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None]:
        matrix, (u, s, vh) = saved_inputs(ctx)
        grad_u, grad_s, grad_vh = (
            torch.zeros_like(part) if grad is None else to_float64(grad.detach())
            for part, grad in zip((u, s, vh), grads, strict=True)
        )
        if grads[0] is None and grads[2] is None:
            return gradients(matmul(matrix.dtype, u * grad_s.unsqueeze(-2), vh), matrix)
        # With a largest value of 1, no square below can overflow.
        scale = torch.where(s[..., :1] > 0, s[..., :1], 1).unsqueeze(-1)
        scaled, factors = to_float64(matrix.detach()) / scale, (u.mT, s.unsqueeze(-1) / scale, vh)
        left, right = _vectors_vjp(scaled, factors, grad_u.mT, grad_vh, matrix.dtype)
        left = torch.cat([left / scale + grad_s.unsqueeze(-1) * u.mT, u.mT], -2)
        return gradients(matmul(matrix.dtype, left.mT, torch.cat([vh, right / scale], -2)), matrix)


@operator(fake=lambda _, vh, __: vh.new_empty(vh.shape[:-1]))
def rounding_along(matrix: Tensor, vh: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the singular value (..., k) that rounding to `dtype` gives each row of `vh`."""
    lengths = torch.linalg.vector_norm(matrix, dim=-2)
    noise = INPUT_NOISE[dtype]._replace(floor=0.0).of_features(torch.zeros_like(lengths), lengths)
    along: Tensor = noise_along(vh, noise, matrix.shape[-2])
    return along.contiguous()


def _vectors_vjp(
    matrix: Tensor,
    factors: tuple[Tensor, ...],
    grad_uh: Tensor,
    grad_vh: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return L and R such that the vectors give the matrix a gradient of `L' Vh + U R`.

    The factors are U' (..., k, n), S (..., k, 1) and Vh (..., k, p), and the largest value is 1.
    """
    (uh, s, vh), p, eps = factors, matrix.shape[-1], torch.finfo(dtype).eps
    is_noise = s <= rounding_along(matrix, vh, dtype).unsqueeze(-1) + solver_error(p)
    both_noise, ties = is_noise & is_noise.mT, tie_width(eps) / 2 * s + solver_error(p)

    # Among kept triplets, a joint rotation of U and V divides by s[i] - s[j], and an opposite one
    # by s[i] + s[j].
    of_u, of_v = grad_uh @ uh.mT, grad_vh @ vh.mT
    squares = grad_uh.square() @ uh.square().mT + grad_vh.square() @ vh.square().mT
    gaps, sums, apart = s - s.mT, (s + s.mT).masked_fill(both_noise, torch.inf), of_v - of_u
    gaps = gaps.masked_fill((gaps.abs() <= ties.maximum(ties.mT)) | both_noise, torch.inf)
    among = skew_part(of_u + of_v, squares, eps) / gaps + (apart - apart.mT) / (2 * sums)
    left, right = grad_uh - of_u @ uh, among @ vh
    if vh.shape[-2] < p:
        # Deflated, the Gram matrix is accurate enough even beside the smallest kept value.
        rest = deflated(matrix, vh)
        targets = (s * grad_vh + left @ rest).masked_fill(is_noise, 0)
        values, widths = (s * s)[..., 0], (2 * s * ties)[..., 0]
        outside = shifted_solve(gram_matrix(rest, dtype, True), vh, values, widths, targets, eps)
        left, right = left + outside @ rest.mT, right + outside
    return left / s.masked_fill(is_noise, torch.inf), right
