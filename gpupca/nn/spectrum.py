"""Float64 eigensolvers outside autograd, the noise rule, and the linear solve of their gradient.

Eigenvalues (..., m) are in descending order, and eigenvectors are the rows of (..., m, p). Each
leading index is an independent problem. A matrix that is not finite gives NaN, and no error.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpupca.backends import HostArray, backend_of
from gpupca.data.precision import FLOAT8, FLOAT64, PRECISIONS, NoiseLevels, column_noise, is_noise
from gpupca.nn.operators import operator
from gpupca.solvers.accuracy import singular_values
from gpupca.solvers.eigen.choose import top_eigenpairs
from gpupca.solvers.eigen.conjugate_gradients import conjugate_gradients

# Measured on a CPU: a truncated solve beats `eigh` from this size, for k / size up to this ratio.
LEAST_SIZE, LARGEST_RATIO = 512, 1 / 16
# On a CPU, a full `eigh` costs about as much as this many times `size` matrix-vector products.
_VECTORS_PER_ROW = 4


class InputNoise(NamedTuple):
    """The squares of a dtype's `NoiseLevels`, as a layer's buffer holds them."""

    of_mean: float | Tensor
    of_spread: float | Tensor
    floor: float | Tensor

    def of_features(self, mean: Tensor, deviations: Tensor) -> Tensor:
        """Return the deviation (..., p) that rounding gives each feature."""
        levels = NoiseLevels(self.of_mean**0.5, self.of_spread**0.5, self.floor**0.5)
        noise: Tensor = column_noise(torch, levels, mean, deviations)
        return noise

    def is_noise(
        self, pairs: tuple[Tensor, Tensor, Tensor], weight: Tensor, mean: Tensor, variances: Tensor
    ) -> Tensor:
        """Return which eigenpairs are only the input's rounding, or within the solver's errors."""
        values, vectors, errors = pairs
        deviations, rows = variances.sqrt(), weight.clamp(min=1)
        noise = self.of_features(mean, deviations)
        of_input: Tensor = is_noise(torch, values.sqrt(), vectors, deviations, noise, rows)
        return of_input | (values <= errors)


INPUT_NOISE = {
    getattr(torch, name): InputNoise(*(level**2 for level in precision.noise))
    for name, precision in PRECISIONS.items()
    if name not in FLOAT8
}


def solver_error(size: int) -> float:
    """Return `eigh`'s error relative to the largest eigenvalue. The 8 is a margin."""
    return float(8 + size**0.5) * torch.finfo(torch.float64).eps


def eigh_errors(values: Tensor, matrix: Tensor) -> Tensor:
    """Return the error (..., 1) of these eigenvalues of `matrix`."""
    return values.narrow(-1, 0, 1) * solver_error(matrix.shape[-1])


@operator(fake=lambda x: (x.new_empty(x.shape[:-1]), x.new_empty(x.shape)))
def eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Call `eigh`, which the compiler would put in a CUDA graph although it waits for the GPU."""
    values, vectors = torch.linalg.eigh(matrix.mT, "U")  # MKL is faster from the upper triangle.
    return values.flip(-1), vectors.mT.flip(-2).contiguous()


def solve(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return all eigenvalues and eigenvectors of positive semi-definite matrices."""
    values, vectors = eigenpairs(covariance.nan_to_num(0, 0, 0))
    trace = covariance.diagonal(0, -2, -1).sum(-1, keepdim=True)
    least = trace.fmod(torch.inf).clamp(max=0.0)  # 0, or NaN if the trace is NaN or inf
    return values.maximum(least), vectors


def inverse_roots(values: Tensor, noise: Tensor | None) -> Tensor:
    """Return `values ** -0.5`, or 0 where `noise` is true."""
    return values.rsqrt() if noise is None else values.rsqrt().masked_fill(noise, 0)


def divided_differences(values: Tensor, noise: Tensor | None) -> Tensor:
    """Return `(f[i] - f[j]) / (values[i] - values[j])` for f = `inverse_roots`, also at ties.

    In the eigenbasis, these are the derivative of the matrix function (Daleckii and Krein).
    """
    roots, inverses = values.sqrt(), inverse_roots(values, noise)
    sums = roots.unsqueeze(-1) + roots.unsqueeze(-2)
    differences = inverses.neg().unsqueeze(-1) * inverses.unsqueeze(-2) / sums
    if noise is None:
        return differences
    to_noise = inverses.unsqueeze(-1) ** 3 + inverses.unsqueeze(-2) ** 3  # (f - 0) / (value - 0)
    return torch.where(noise.unsqueeze(-1) | noise.unsqueeze(-2), to_noise, differences)


def is_truncated(k: int, size: int) -> bool:
    """Tell whether `k` pairs of a matrix of this size are worth finding without the others."""
    return size >= LEAST_SIZE and k <= LARGEST_RATIO * size


def _empty_pairs(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    *problems, size = matrix.shape[:-1]
    return matrix.new_empty(*problems, k), matrix.new_empty(*problems, k, size)


@operator(fake=_empty_pairs)
def leading_pairs(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `k` eigenvalues (..., k), largest first, and their vectors (..., k, size)."""
    size = matrix.shape[-1]
    if size < LEAST_SIZE:
        values, vectors = solve(matrix)
        return values[..., :k].contiguous(), vectors[..., :k, :].contiguous()
    values, vectors = _empty_pairs(matrix, k)
    for index in np.ndindex(matrix.shape[:-2]):
        if not 0 < (trace := matrix[index].trace().item()) < np.inf:
            values[index], vectors[index] = trace * 0, torch.eye(k, size, device=matrix.device)
            continue
        backend, array = backend_of(matrix).view(matrix[index] / trace, differentiable=False)
        with backend.scope():
            pairs = top_eigenpairs(backend, array, 1.0, k, _tolerance)
        values[index] = torch.from_numpy(pairs.values[:k].clip(min=0) * trace)
        vectors[index] = backend_of(matrix).asarray(pairs.vectors[:, :k].T)
    return values, vectors


def _tolerance(values: HostArray) -> HostArray:
    """Allow half of float64's contract for any input, as a gradient divides the error by gaps."""
    roots = singular_values(values)
    return np.asarray(roots * (FLOAT64.rtol * roots + FLOAT64.atol * roots[0]) / 2)


def deflated(rows: Tensor, vectors: Tensor) -> Tensor:
    """Return `rows` without their parts along the orthonormal rows of `vectors`."""
    return rows - (rows @ vectors.mT) @ vectors


@operator(fake=lambda _, vectors, *__: vectors.new_empty(vectors.shape))
def shifted_solve(
    matrix: Tensor, vectors: Tensor, values: Tensor, ties: Tensor, targets: Tensor, eps: float
) -> Tensor:
    """Return `targets[i] @ inverse(values[i] - matrix)` for each i, orthogonally to `vectors`.

    `vectors` and `targets` are (..., k, size), and `values` and `ties` are (..., k). A direction
    whose eigenvalue is within `ties[i]` of `values[i]` gives 0. `eps` is the input's.
    """
    parts = matrix, vectors, values.unsqueeze(-1), ties.unsqueeze(-1), deflated(targets, vectors)
    if not is_truncated(*vectors.shape[-2:]):
        return _by_eigh(*parts).contiguous()
    result, rtol = vectors.new_empty(vectors.shape), min(max(eps / 10, 1e-12), 1e-6)
    for index in np.ndindex(matrix.shape[:-2]):
        problem = [part[index] for part in parts]
        found = _by_iteration(rtol, *problem)
        result[index] = _by_eigh(*problem) if found is None else found
    return result


def _by_eigh(
    matrix: Tensor, vectors: Tensor, values: Tensor, ties: Tensor, targets: Tensor
) -> Tensor:
    others, directions = solve(deflated(deflated(matrix, vectors).mT, vectors))
    gaps = values - others.unsqueeze(-2)
    return (targets @ directions.mT / gaps.masked_fill_(gaps <= ties, torch.inf)) @ directions


def _by_iteration(
    rtol: float, matrix: Tensor, vectors: Tensor, values: Tensor, ties: Tensor, targets: Tensor
) -> Tensor | None:
    """Return None at a tie, or once conjugate gradients have cost as much as an `eigh`."""
    budget = _VECTORS_PER_ROW * len(matrix)

    def multiply(steps: Tensor, rows: Tensor) -> Tensor | None:
        nonlocal budget
        budget -= len(rows)
        image = values[rows] * steps - deflated(steps @ matrix, vectors)
        is_definite = (steps * image).sum(-1) > ties[rows, 0] * steps.square().sum(-1)
        return image if budget >= 0 and is_definite.all() else None

    return conjugate_gradients(multiply, targets, rtol, budget + 1)
