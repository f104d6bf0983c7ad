"""Components and reconstructions of rows that are flattened images."""

from collections.abc import Iterable, Sequence
from math import isqrt, prod
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gpupca.backends import HostArray
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import ALL
from gpupca.data.schema import Schema
from gpupca.data.validation import as_count
from gpupca.plot.inputs import component_name, host_block, model_of
from gpupca.plot.style import axes_for


def eigenimages(
    model: Any, shape: Sequence[int] | None = None, *, count: int = 12, ax: Axes | None = None
) -> Axes:
    """Draw the first `count` components as images: red is positive and blue is negative.

    `shape` is (height, width) or (height, width, 3), and by default a square. In a colour image,
    grey is zero.
    """
    fitted = model_of(model)
    shape = image_shape(shape, fitted.columns.width)
    components = fitted.rotated(fitted.components)[: as_count(count, "count")]
    if len(components) == 0:
        raise ValueError("The model has no components to draw. Fit at least one.")
    images = components / np.abs(components).max(axis=1, keepdims=True) / 2 + 0.5
    across = min(len(images), max(6, isqrt(len(images))))
    titles = [component_name(index, model) for index in range(len(images))]
    return _mosaic(ax, images.reshape(-1, *shape), across, titles, "RdBu_r")


def reconstructions(
    model: Any,
    X: Any,
    shape: Sequence[int] | None = None,
    *,
    ks: Iterable[int] | None = None,
    count: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """Draw the first `count` rows of X as images, beside what each k of `ks` rebuilds of them.

    `shape` is as in `eigenimages`. By default k runs from 1 to all the model's components.
    """
    fitted, matrix = model_of(model), as_matrix(X)
    fitted.refuse_rotated("Rebuilding from the first k components", "Pass the unrotated model.")
    model.schema_.check(Schema.of(X, matrix), type(model).__name__)
    shape = image_shape(shape, matrix.width)
    if ks is None:
        ks = np.unique(np.geomspace(1, fitted.size or 1, 6).round().astype(int))
    counts = [as_count(k, "k", least=0) for k in ks]
    if max(counts, default=0) > fitted.size:
        raise ValueError(
            f"k={max(counts)} is more than the model's {fitted.size} components. Fit more."
        )
    rows = host_block(matrix, as_count(count, "count"), [ALL])
    if len(rows) == 0:
        raise ValueError("There are no rows to draw. Pass at least one.")
    columns = fitted.columns
    centred = (rows - columns.centre) / columns.scale
    rebuilt = [
        centred @ fitted.components[:k].T @ fitted.components[:k] * columns.scale + columns.centre
        for k in counts
    ]
    images = (np.stack([*rebuilt, rows], axis=1) - rows.min()) / (np.ptp(rows) or 1.0)
    titles = [*(f"k = {k}" for k in counts), "original"]
    return _mosaic(ax, images.clip(0, 1).reshape(-1, *shape), len(titles), titles, "gray")


def image_shape(shape: Sequence[int] | None, width: int) -> tuple[int, ...]:
    """Return the shape of one image, after checking it against the number of columns."""
    if shape is None:
        if isqrt(width) ** 2 != width:
            raise ValueError(f"{width} columns make no square image. Pass shape=(height, width).")
        return isqrt(width), isqrt(width)
    sides = tuple(as_count(side, "A side of the image") for side in np.atleast_1d(shape).tolist())
    if len(sides) < 2 or sides[2:] not in ((), (1,), (3,)) or prod(sides) != width:
        raise ValueError(
            f"An image of shape {sides} does not fit the {width} columns. Give its height and "
            "width, and then 3 if it is in colour."
        )
    return sides if sides[2:] == (3,) else sides[:2]


def _mosaic(
    ax: Axes | None, images: HostArray, across: int, titles: list[str], colours: str
) -> Axes:
    """Draw images with values from 0 to 1 as a grid on one axes, and title the first ones."""
    height = images.shape[1] / images.shape[2]  # Each image is drawn 1 unit across.
    step = 1.08, height + (0.3 if len(titles) > across else 0.08)
    width, depth = across * step[0], -(-len(images) // across) * step[1]
    axes: Axes = axes_for(ax, (1.05 * width, min(1.05 * (depth + 0.3), 12)))
    for index, image in enumerate(images):
        left, top = index % across * step[0], index // across * step[1]
        extent = (left, left + 1, top + height, top)
        axes.imshow(image, cmap=colours, vmin=0, vmax=1, extent=extent)
        if index < len(titles):
            axes.text(left + 0.5, top - 0.03, titles[index], ha="center", va="bottom", size="small")
    axes.set(xlim=(-0.04, width - 0.04), ylim=(depth - step[1] + height + 0.04, -0.26))
    axes.set_axis_off()
    return axes
