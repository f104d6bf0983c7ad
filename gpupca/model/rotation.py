"""Orthogonal k x k maps that follow a model's scores: random, ITQ, varimax and alignment."""

import numpy as np
from scipy.stats import ortho_group

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import norm
from gpupca.model.fitted import Model, sign_flips
from gpupca.passes.blocks import Affine

# On MiniLM at 256 bits, recall was 0.62 before the first step, 0.672 after 20 and 0.676 after 40.
ITQ_STEPS = 25
# A mean that holds over this share of the squared length gets an axis of its own. That changed
# nothing at MiniLM's 0.08, and raised recall from 0.39 to 0.64 at distilgpt2's 0.67.
_LARGE_MEAN = 0.1
_LEAST_FRACTION = 1e-10  # leaves an alignment about six digits in any direction
_VARIMAX_STEPS, _VARIMAX_TOLERANCE = 1000, 1e-13  # They settle about six digits.


def nearest_orthogonal(matrix: HostArray) -> HostArray:
    """Return the orthogonal polar factor, which solves the Procrustes problem.

    `scipy.linalg.polar` made small ITQ and varimax fits twice as slow, and its BLAS threads fight
    NumPy's in a loop.
    """
    left, _, right = np.linalg.svd(matrix)
    return np.asarray(left @ right)


def random_rotation(size: int, seed: int = 0) -> HostArray:
    """Return a Haar-distributed orthogonal matrix."""
    random = np.random.default_rng(seed)
    if size == 1:  # SciPy 1.14 needs two dimensions.
        return np.sign(random.standard_normal((1, 1)))
    return np.asarray(ortho_group.rvs(size, random_state=random))


def itq(backend: Backend, scores: Array, seed: int = 0, steps: int = ITQ_STEPS) -> HostArray:
    """Return a rotation after which the signs of `scores`, (n, k), lose little of them.

    Iterative quantization (Gong and Lazebnik 2011) runs from a random start. Uncentred scores
    may share a large mean, which would fix most of the signs. It is turned onto the first axis,
    where it fixes one.
    """
    xp, (rows, size) = backend.xp, scores.shape
    scores = scores / (norm(scores) or 1.0)
    mean = backend.to_host(xp.mean(scores, axis=0))
    apart = int(size > 1 and rows * (mean @ mean) > _LARGE_MEAN)
    basis = np.linalg.qr(mean[:, None], mode="complete")[0] if apart else np.eye(size)
    # Only the signs of the products matter, so float32 is enough.
    rest = backend.asarray(
        scores @ backend.asarray(basis[:, apart:], backend.dtype_name(scores)), "float32"
    )
    rotation = random_rotation(size - apart, seed)
    for _ in range(steps):
        signs = xp.sign(rest @ backend.asarray(rotation, "float32"))
        rotation = nearest_orthogonal(backend.to_host(rest.T @ signs))
    if rotation.dtype != np.float64:
        rotation = nearest_orthogonal(rotation.astype(np.float64))
    return np.hstack([basis[:, :apart], basis[:, apart:] @ rotation])


def varimax(model: Model) -> HostArray:
    """Return the rotation under which the squared loadings vary most within each component.

    The components are then ordered by variance, and signed by their loadings.
    """
    loadings = model.components.T * (model.deviations / (model.deviations[0] or 1.0))

    def measured(rotation: HostArray) -> tuple[HostArray, float, HostArray]:
        """Return the rotation with the criterion there, and that criterion's gradient."""
        turned = loadings @ rotation
        squares = turned * turned
        squares -= squares.mean(axis=0)
        return rotation, float(np.vdot(squares, squares)), loadings.T @ (turned * squares)

    rotation, reached, gradient = measured(np.eye(model.size))
    previous, run = gradient, 0
    for _ in range(_VARIMAX_STEPS):
        enough = reached * (1 + _VARIMAX_TOLERANCE)
        ahead = gradient + run / (run + 3) * (gradient - previous)  # Nesterov's momentum
        step, run = measured(nearest_orthogonal(ahead)), run + 1
        if step[1] <= enough:  # The plain update can oscillate, so retry with damping.
            damped = gradient + np.abs(gradient).max() * rotation
            step, run = measured(nearest_orthogonal(damped)), 0
            if step[1] <= enough:
                break
        previous, (rotation, reached, gradient) = gradient, step
    turned = loadings @ rotation
    order = np.argsort(-(turned * turned).sum(axis=0), kind="stable")
    return np.asarray((rotation * sign_flips(np, turned.T).T)[:, order])


def alignment(model: Model, whiten: bool, reference: Affine) -> HostArray:
    """Return the rotation that brings the model's scores closest to `reference`'s, in mean square.

    The mean is over the rows that the model was fitted on. Its components are eigenvectors of
    those rows' scatter, so the products of the two sets of scores follow without the rows.
    """
    columns = model.columns
    gains = model.whitening if whiten else np.ones(model.size)
    unit = model.singular_values[0] or 1.0  # In this unit, no square overflows.
    along = model.components @ (reference.linear * columns.scale).T
    # The rows say nothing of a component without variance, so a floor aligns it by its direction.
    products = np.maximum((model.singular_values / unit)[:, None] ** 2, _LEAST_FRACTION) * along
    if not columns.center:  # Then the scores have a mean, and the reference's bias bears on it.
        mean = model.components @ (columns.mean / columns.scale)
        bias = reference.bias - reference.linear @ reference.centre
        products += columns.weight * np.outer(mean / unit, bias / unit)
    return nearest_orthogonal(gains[:, None] * products)
