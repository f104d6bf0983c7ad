"""Conjugate gradients for many right-hand sides at once."""

from collections.abc import Callable

from array_api_compat import array_namespace, device

from gpupca.backends import Array


def conjugate_gradients(
    multiply: Callable[[Array, Array], Array | None], targets: Array, rtol: float, max_steps: int
) -> Array | None:
    """Solve `A[i] @ x = targets[i]` for each row i, to a relative residual of `rtol`.

    `multiply(vectors, indices)` returns the rows `A[indices[j]] @ vectors[j]`, and is given only
    the systems that are still unsolved. If it returns None, so does this function. After
    `max_steps`, the last iterates are returned.
    """
    xp = array_namespace(targets)
    peaks = xp.max(xp.abs(targets), axis=1, keepdims=True)
    residual = direction = targets / xp.where(peaks > 0, peaks, 1.0)  # No square can overflow.
    solution, indices = 0 * targets, xp.arange(targets.shape[0], device=device(targets))
    squares = xp.sum(residual * residual, axis=1, keepdims=True)
    goals, solved, order = rtol**2 * squares, [], []
    for _ in range(max_steps):
        is_active = (squares > goals)[:, 0]
        if not bool(xp.all(is_active)):
            solved.append(solution[~is_active])
            order.append(indices[~is_active])
            state = solution, indices, residual, direction, squares, goals
            solution, indices, residual, direction, squares, goals = (x[is_active] for x in state)
        if indices.shape[0] == 0:
            break
        if (image := multiply(direction, indices)) is None:
            return None
        step = squares / xp.sum(direction * image, axis=1, keepdims=True)
        solution, residual = solution + step * direction, residual - step * image
        before, squares = squares, xp.sum(residual * residual, axis=1, keepdims=True)
        direction = residual + squares / before * direction
    positions = xp.argsort(xp.concat([*order, indices]))
    return xp.take(xp.concat([*solved, solution]), positions, axis=0) * peaks
