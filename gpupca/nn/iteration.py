"""An inverse square root and its derivative in a fixed number of steps, with no host read.

Eigenvalues that rounding hides are lifted to the size of that rounding, which bounds the condition
number, and so the steps that any matrix needs. Both iterations work on the root, whose condition
number is the square root of the matrix's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDING = torch.finfo(torch.float64).eps
# At least this share of the Frobenius norm is added to each diagonal entry, counting eps. A
# constant feature has no rounding to lift it, and its gradient is exact while eps is above this.
_FLOOR = 1e-22
# This is the series of (1 - e) ** -0.5, which takes a lift back from the eigenvalues well above it.
_UNLIFT = (1, 1 / 2, 3 / 8, 5 / 16)
# This bounds the smallest singular value of a normalised factor, for matrices of up to 4,096 rows.
# The series raises the largest by at most 3, and the norm exceeds that by at most 4,096 ** 0.25.
_LEAST = math.sqrt(_FLOOR) / (3 * 8)
# A step scaled by sqrt(3) would send a singular value of 1 to 0. This keeps clear of that.
_LARGEST_SCALE = 1.7
# The iteration has failed if the squared singular values miss 1 by more than this on average.
_CONVERGED = 1e-13
# After d doublings, the terms left out of Smith's sum are exp(-4 * sqrt(_LEAST) * 2**d) of it.
_DOUBLINGS = math.ceil(math.log2(-math.log(_ROUNDING) / (4 * math.sqrt(_LEAST))))


def _step_scales(least: float) -> list[float]:
    """Return the scales (Chen and Chow, 2014) that take singular values in [least, 1] to 1."""
    scales = []
    while 1 - least > 4 * _ROUNDING:
        scales.append(min(math.sqrt(3 / (1 + least + least**2)), _LARGEST_SCALE))
        least = scales[-1] * least * (3 - (scales[-1] * least) ** 2) / 2
    return scales


_SCALES = _step_scales(_LEAST)
# The root and its derivative take this many matrix products, of which 20 are outside the loops.
PRODUCTS = 2 * len(_SCALES) + 3 * _DOUBLINGS + 20


class IteratedRoot(NamedTuple):
    """The matrix `(covariance + eps I) ** -0.5`, which is NaN if it could not be found.

    `whitener` is the matrix times a rotation, and has its large entries in rows of their own.
    `middle` (..., 1, 1) is the geometric mean of an upper and a lower bound on its eigenvalues.
    `share` is `matrix @ inverse(matrix + middle I)`. It is found here so that the backward pass,
    which has a thread of its own, need not set up a solver while a CUDA graph is being captured.
    `largest` (..., 1) estimates the largest eigenvalue of `covariance + eps I`, from below.
    """

    matrix: Tensor
    whitener: Tensor
    middle: Tensor
    share: Tensor
    largest: Tensor

    def pull_back(self, grad: Tensor) -> Tensor:
        """Return the gradient of the covariance plus its transpose, from the matrix's `grad`.

        For the matrix W and `B = W @ grad`, that is `W @ (R - B @ W)`, where R solves
        `W R + R W = W (B - B') W`. Smith's iteration sums a series for R, doubling its terms.
        """
        matrix, share = self.matrix, self.share
        inner = matrix @ grad
        total = share @ (inner - inner.mT) @ share.mT * (2 * self.middle)
        ratio = 2 * share - _identity(share)
        for _ in range(_DOUBLINGS):
            total = total + ratio @ total @ ratio.mT
            ratio = ratio @ ratio
        # In `W @ B @ W`, the large gains of directions without spread would round off the others.
        return matrix @ total - self.whitener.mT @ (self.whitener @ grad @ matrix)


def inverse_root(covariance: Tensor, eps: float, terms: Tensor) -> IteratedRoot:
    """Return the root for each `covariance` (..., p, p), whose entries are sums of `terms` terms.

    The inverse T of a Cholesky factor whitens, and is the symmetric root times an orthogonal
    matrix. Newton-Schulz steps find that matrix.
    """
    identity = _identity(covariance)
    shifted = covariance + eps * identity
    trace = shifted.diagonal(0, -2, -1).sum(-1)[..., None, None]
    shifted = shifted / trace  # No square can now overflow or vanish.
    norm = _norm(shifted)
    lift = (_least_shift(shifted, norm, terms) - torch.full_like(trace, eps) / trace).clamp(min=0)
    inverse = _inverse_factor(shifted + lift * identity)
    lifted = (inverse * lift.mT) @ inverse.mT  # This is 0 wherever eps is large enough.
    whitener = _UNLIFT[-1] * inverse
    for coefficient in _UNLIFT[-2::-1]:
        whitener = torch.add(lifted @ whitener, inverse, alpha=coefficient)
    bound = _norm(whitener.mT @ whitener).sqrt()
    rotation = _orthogonalised(whitener / bound)
    squares = rotation.square().sum((-2, -1), keepdim=True)  # `vector_norm` rounds far more.
    converged = (squares / identity.shape[0] - 1).abs() < _CONVERGED
    unit = torch.where(converged, trace.rsqrt(), torch.nan)
    largest = _norm(shifted @ shifted) / norm * trace
    middle = (bound * norm.rsqrt()).sqrt() * unit
    whitener = whitener * unit
    matrix = rotation.mT @ whitener
    half = _inverse_factor(matrix + middle * identity)
    return IteratedRoot(matrix, whitener, middle, half.mT @ (half @ matrix), largest.squeeze(-1))


def _least_shift(matrix: Tensor, norm: Tensor, terms: Tensor) -> Tensor:
    """Return what each diagonal entry (..., p, 1) needs, to outweigh the rounding of its row.

    An entry's rounding is in proportion to the entry, and grows as the root of its `terms`. So a
    small feature is not lifted by the rounding of a large one. The 8 is a margin for short sums.
    """
    diagonal = matrix.diagonal(0, -2, -1).unsqueeze(-1).clamp(min=_FLOOR * norm)
    size = torch.linalg.vector_norm(matrix * diagonal.mT.rsqrt(), dim=-1, keepdim=True)
    rounding: Tensor = (8 + terms.sqrt()) * _ROUNDING * size * diagonal.sqrt()
    return rounding.clamp(min=_FLOOR * norm)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Return the orthogonal polar factor of matrices with singular values in [_LEAST, 1]."""
    stack = matrix.reshape(-1, *matrix.shape[-2:])
    for scale in _SCALES:
        stack = stack.baddbmm(stack, stack.mT.bmm(stack), beta=1.5 * scale, alpha=-0.5 * scale**3)
    return stack.reshape(matrix.shape)


def _inverse_factor(matrix: Tensor) -> Tensor:
    """Return the inverse of the lower Cholesky factor, or NaN if there is none."""
    factor, failure = torch.linalg.cholesky_ex(matrix)
    inverse = torch.linalg.solve_triangular(factor, _identity(matrix), upper=False)
    return torch.where(failure[..., None, None] == 0, inverse, torch.nan)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _norm(matrix: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(matrix, dim=(-2, -1), keepdim=True)
    return norm
