"""Plots of the components: loadings as bars and as arrows, and rows that are images."""

from collections.abc import Iterable, Sequence
from math import isqrt, prod
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gpupca.backends import HostArray
from gpupca.backends.base import column_norms
from gpupca.data.inputs import Schema, as_matrix
from gpupca.data.validation import as_count
from gpupca.estimators.base import described
from gpupca.estimators.pca import PCABase
from gpupca.model.fitted import Model
from gpupca.plot import common
from gpupca.plot.common import INK, LITERAL, PALETTE, axes_for, component_name, printable
from gpupca.plot.points import draw_points, score_columns


def _model_of(estimator: Any) -> Model:
    if not isinstance(estimator, PCABase):
        raise TypeError(
            f"Expected a fitted gpupca.PCA or IncrementalPCA, but got {described(estimator)}. "
            "Pass gpupca.PCA().fit(X)."
        )
    return estimator.model_


def loadings(
    model: Any,
    components: int | Sequence[int] | None = None,
    *,
    top: int = 15,
    names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the loadings of the `top` columns that weigh most on these components, as bars.

    `components` are indices, by default the first two. `names` replace the fitted column names.
    """
    size = _model_of(model).size
    indices = common.component_indices(range(size)[:2] if components is None else components, size)
    values, shown = _top_loadings(model, indices, top, names)
    axes: Axes = axes_for(ax, (6.4, max(2.6, 1.2 + 0.13 * len(shown) * max(len(indices), 2))))
    height, bars = 0.8 / len(indices), []
    for place, column in enumerate(values.T):
        middles = np.arange(len(shown)) - 0.4 + height * (place + 0.5)
        bars.append(axes.barh(middles, column, height, color=PALETTE[place % len(PALETTE)])[0])
    axes.set_yticks(range(len(shown)), [printable(name) for name in shown], **LITERAL)
    axes.axvline(0, color=INK, linewidth=0.8)
    of_all = f" (the {len(shown)} heaviest of {model.n_features_in_:,} columns)"
    axes.set_xlabel("Loading" + of_all * (len(shown) < model.n_features_in_))
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    titles = [component_name(index, model) for index in indices]
    common.legend(axes, bars, titles, loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    return axes


def biplot(
    model: Any,
    X: Any,
    *,
    labels: Any = None,
    components: Sequence[int] = (0, 1),
    top: int = 8,
    names: Sequence[Any] | None = None,
    legend_title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the scores of X, under arrows for the loadings of the `top` heaviest columns.

    One factor, which the picture states, stretches every arrow to the size of the scores.
    The other arguments are those of `scores` and `loadings`.
    """
    _model_of(model)
    points, indices = score_columns(model, X, components)
    if len(indices) != 2:
        raise ValueError(f"components={indices} must be two indices, such as (0, 1).")
    axes = draw_points(ax, model, points, indices, labels, legend_title)
    return draw_arrows(axes, model, points, indices, top, names)


def _top_loadings(
    model: Any, indices: list[int], top: int, names: Sequence[Any] | None
) -> tuple[HostArray, list[str]]:
    """Return the loadings of the `top` heaviest columns, (top, indices), and their names."""
    fitted, width = _model_of(model), model.n_features_in_
    given = getattr(model, "feature_names_in_", None) if names is None else names
    if given is not None and (isinstance(given, str) or len(given) != width):
        raise ValueError(f"names must hold one name for each of the {width} columns.")
    every_name = [f"column {index}" for index in range(width)] if given is None else list(given)
    values = fitted.loadings(model.whiten)[:, indices]
    order = np.argsort(-column_norms(values.T), kind="stable")
    order = order[:top] if as_count(top, "top") < len(order) else np.sort(order)
    return values[order], [str(every_name[index]) for index in order]


def draw_arrows(
    ax: Axes, model: Any, points: HostArray, indices: list[int], top: int = 8, names: Any = None
) -> Axes:
    """Draw the loadings over these scores, stretched to 85% of their range."""
    values, names = _top_loadings(model, indices, top, names)
    limits = np.abs(points).max(axis=0)
    limits = np.where(limits > 0, limits, limits.max() or 1.0)
    factor = float(f"{0.85 / ((np.abs(values) / limits).max() or 0.85):.2g}")
    ax.set_title(f"Arrows: loadings times {factor:g}", loc="right", fontsize="small")
    tips = values * factor
    extent = np.vstack([points.min(axis=0), points.max(axis=0), tips, [0, 0]])
    low, high = extent.min(axis=0), extent.max(axis=0)
    span = np.where(high > low, high - low, 1.0)
    # Names are written outward from their tips, so leave them room.
    room = np.array([0.04 + 0.016 * len(printable(name)) for name in names]).clip(max=0.6)
    ends = tips[:, 0] + np.where(tips[:, 0] < 0, -room, room) * span[0]
    ax.set_xlim(min(low[0] - span[0] / 25, ends.min()), max(high[0] + span[0] / 25, ends.max()))
    heights = _label_heights(tips, span[1] / 18)
    ax.set_ylim(min(low[1], *heights) - span[1] / 14, max(high[1], *heights) + span[1] / 14)
    arrow = {"arrowstyle": "-|>", "color": INK, "linewidth": 1, "shrinkA": 0, "shrinkB": 0}
    backing = {"facecolor": "white", "alpha": 0.9, "linewidth": 0, "pad": 1}
    for (x, y), height, name in zip(tips, heights, names, strict=True):
        ax.annotate("", (x, y), (0, 0), arrowprops=arrow)
        side = -1 if x < 0 else 1
        start = x + side * span[0] / (80 if height == y else 25)
        if height != y:
            ax.plot([x, start], [y, height], color="grey", linewidth=0.6)
        align: dict[str, Any] = {"ha": "right" if x < 0 else "left", "va": "center"}
        text = ax.text(start, height, printable(name), bbox=backing, **align, **LITERAL)
        # Long names would squeeze the axes if they were laid out, and no arrow may cross one.
        text.set(size="small", in_layout=False, zorder=4)
    return ax


def _label_heights(tips: HostArray, gap: float) -> HostArray:
    """Return a height near each tip for its name, at least `gap` from the others on its side."""
    heights = tips[:, 1].copy()
    for side in (tips[:, 0] < 0, tips[:, 0] >= 0):
        placed: list[float] = []
        for index in sorted(np.flatnonzero(side), key=lambda index: abs(tips[index, 1])):
            if placed and heights[index] >= placed[0]:
                heights[index] = max(heights[index], max(placed) + gap)
            elif placed:
                heights[index] = min(heights[index], min(placed) - gap)
            placed.append(heights[index])
    return heights


def eigenimages(
    model: Any, shape: Sequence[int] | None = None, *, count: int = 12, ax: Axes | None = None
) -> Axes:
    """Draw the first `count` components as images: red is positive and blue is negative.

    `shape` is (height, width) or (height, width, 3), and by default a square. In a colour image,
    grey is zero.
    """
    fitted = _model_of(model)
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
    fitted, matrix = _model_of(model), as_matrix(X)
    fitted.check_not_rotated("Rebuilding from the first k components", "Pass the unrotated model.")
    model.schema_.check(Schema.of(X, matrix), type(model).__name__)
    shape = image_shape(shape, matrix.width)
    if ks is None:
        ks = np.unique(np.geomspace(1, fitted.size or 1, 6).round().astype(int))
    counts = [as_count(k, "k", least=0) for k in ks]
    if max(counts, default=0) > fitted.size:
        raise ValueError(
            f"k={max(counts)} is more than the model's {fitted.size} components. Fit more."
        )
    rows = common.host_block(matrix, as_count(count, "count"), [slice(None)])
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
