"""The largest eigenpairs alone, and the linear solve that their gradient takes.

The iterations read values, so they run inside operators that `torch.compile` does not trace into.
Each takes float64 tensors outside autograd, with one problem for each leading index.
"""

import numpy as np
import torch
from torch import Tensor

from gpupca.backends import HostArray, backend_of
from gpupca.data.precision import FLOAT64
from gpupca.nn import eigh
from gpupca.nn.operators import batched_operator
from gpupca.solvers.eigen.choose import top_eigenpairs

# On a CPU, forward plus backward gained on a full `eigh` from this size, with k up to this share.
LEAST_SIZE, LARGEST_SHARE = 512, 1 / 16
# Conjugate gradients stop at this share of the input's rounding, kept between these chosen limits.
_LEAST_RESIDUAL, _RESIDUAL_ROUNDINGS, _LARGEST_RESIDUAL = 1e-12, 0.1, 1e-6
# On a CPU, a full `eigh` costs about as much as products with this many vectors for each row.
_VECTORS_PER_ROW = 4


def is_few(k: int, size: int) -> bool:
    """Tell whether `k` pairs of a matrix of this size are worth finding without the others."""
    return size >= LEAST_SIZE and k <= LARGEST_SHARE * size


def _empty_pairs(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    *problems, size = matrix.shape[:-1]
    return matrix.new_empty(*problems, k), matrix.new_empty(*problems, k, size)


@batched_operator(fake=_empty_pairs)
def leading_pairs(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `k` eigenvalues (..., k), largest first, and their vectors (..., k, size).

    Each matrix is positive semi-definite. One that is not finite gets NaN values, and no error.
    """
    size = matrix.shape[-1]
    if size < LEAST_SIZE:
        values, vectors = eigh.solve(matrix)
        return values[..., -k:].flip(-1).contiguous(), vectors[..., -k:, :].flip(-2).contiguous()
    values, vectors = _empty_pairs(matrix, k)
    for index in np.ndindex(matrix.shape[:-2]):
        trace = matrix[index].trace().item()
        if 0 < trace < np.inf:
            shares, vectors[index] = _pairs_of_unit_trace(matrix[index] / trace, k)
            values[index] = shares.clamp(min=0) * trace
        else:
            values[index], vectors[index] = trace * 0, torch.eye(k, size, device=matrix.device)
    return values, vectors


def _pairs_of_unit_trace(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    backend, array = backend_of(matrix).view(matrix, differentiable=False)  # NumPy on a CPU
    with backend.scope():
        pairs = top_eigenpairs(backend, array, 1.0, k, _tolerance)
    values, vectors = pairs.values, pairs.vectors
    return torch.tensor(values[:k].copy()), backend_of(matrix).put(vectors[:, :k].T)


def _tolerance(values: HostArray) -> HostArray:
    """Allow half of float64's contract for any input, as a gradient divides the error by gaps."""
    roots = np.sqrt(np.maximum(values, 0))
    return np.asarray(roots * (FLOAT64.rtol * roots + FLOAT64.atol * roots[0]) / 2)


def outside_of(rows: Tensor, vectors: Tensor) -> Tensor:
    """Return `rows` without their parts along the orthonormal rows of `vectors`."""
    return rows - (rows @ vectors.mT) @ vectors


@batched_operator(fake=lambda _, vectors, *__: vectors.new_empty(vectors.shape))
def over_gaps(
    matrix: Tensor, vectors: Tensor, values: Tensor, ties: Tensor, pulls: Tensor, resolution: float
) -> Tensor:
    """Return each row of `pulls` times the inverse of `values[i] - matrix`, outside `vectors`.

    `vectors` and `pulls` are (..., k, size), and `values` and `ties` are (..., k). A direction
    whose eigenvalue is within `ties[i]` of `values[i]` gives 0. `resolution` is the input's eps.
    """
    parts = matrix, vectors, values.unsqueeze(-1), ties.unsqueeze(-1), outside_of(pulls, vectors)
    if not is_few(*vectors.shape[-2:]):
        return _by_eigh(*parts).contiguous()
    residual = min(max(_RESIDUAL_ROUNDINGS * resolution, _LEAST_RESIDUAL), _LARGEST_RESIDUAL)
    result = vectors.new_empty(vectors.shape)
    for index in np.ndindex(matrix.shape[:-2]):
        problem = [part[index] for part in parts]
        found = _by_conjugate_gradients(residual, *problem)
        result[index] = _by_eigh(*problem) if found is None else found
    return result


def _by_eigh(
    matrix: Tensor, vectors: Tensor, values: Tensor, ties: Tensor, pulls: Tensor
) -> Tensor:
    others, directions = eigh.solve(outside_of(outside_of(matrix, vectors).mT, vectors))
    gaps = values - others.unsqueeze(-2)
    return (pulls @ directions.mT / gaps.masked_fill_(gaps <= ties, torch.inf)) @ directions


def _by_conjugate_gradients(
    residual: float, matrix: Tensor, vectors: Tensor, values: Tensor, ties: Tensor, pulls: Tensor
) -> Tensor | None:
    """Solve all rows at once. Return None at a tie, or once that has cost as much as an `eigh`."""
    sizes = pulls.abs().amax(-1, keepdim=True)
    result, rows = pulls * 0, (sizes[:, 0] > 0).nonzero()[:, 0]
    rest = step = pulls[rows] / sizes[rows]
    squares = rest.square().sum(-1, keepdim=True)
    goals, budget = residual**2 * squares, _VECTORS_PER_ROW * len(matrix)
    while len(rows):
        image = values[rows] * step - outside_of(step @ matrix, vectors)
        curvature = (step * image).sum(-1, keepdim=True)
        budget -= len(rows)
        if budget < 0 or not (curvature > ties[rows] * step.square().sum(-1, keepdim=True)).all():
            return None
        result[rows] += squares / curvature * step
        rest = rest - squares / curvature * image
        before, squares = squares, rest.square().sum(-1, keepdim=True)
        step = rest + squares / before * step
        left = (squares > goals)[:, 0].nonzero()[:, 0]
        rows, rest, step, squares, goals = (x[left] for x in (rows, rest, step, squares, goals))
    return result * sizes
