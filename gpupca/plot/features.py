"""Plots of the loadings, as bars and as arrows over the scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gpupca.backends import HostArray
from gpupca.backends.base import column_norms
from gpupca.data.validation import as_count
from gpupca.plot.colours import Colouring
from gpupca.plot.inputs import component_indices, component_name, model_of, score_columns
from gpupca.plot.points import draw_points
from gpupca.plot.style import INK, LITERAL, PALETTE, axes_for, legend, open_frame, printable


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
    size = model_of(model).size
    indices = component_indices(range(min(size, 2)) if components is None else components, size)
    values, shown = _heaviest(model, indices, top, names)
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
    open_frame(axes)
    titles = [component_name(index, model) for index in indices]
    legend(axes, bars, titles, loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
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
    model_of(model)
    points, indices = score_columns(model, X, components)
    return draw_biplot(ax, model, points, indices, labels, top, names, legend_title)


def draw_biplot(
    ax: Axes | None,
    model: Any,
    points: HostArray,
    indices: list[int],
    labels: Any,
    top: int,
    names: Sequence[Any] | None,
    legend_title: str | None,
) -> Axes:
    """Draw a `biplot` of scores that have already been computed."""
    if len(indices) != 2:
        raise ValueError(f"components={indices} must be two indices, such as (0, 1).")
    colouring = Colouring.of(labels, len(points))
    values, shown = _heaviest(model, indices, top, names)
    reach = np.abs(points).max(axis=0)
    reach = np.where(reach > 0, reach, reach.max() or 1.0)
    factor = float(f"{0.85 / ((np.abs(values) / reach).max() or 0.85):.2g}")
    axes: Axes = axes_for(ax, (6.4, 4.8))
    draw_points(axes, points, colouring, [component_name(index, model) for index in indices])
    _arrows(axes, values * factor, shown, np.vstack([points.min(axis=0), points.max(axis=0)]))
    axes.set_title(f"Arrows: loadings times {factor:g}", loc="right", fontsize="small")
    colouring.add_key(axes, legend_title)
    return axes


def _heaviest(
    model: Any, indices: list[int], top: int, names: Sequence[Any] | None
) -> tuple[HostArray, list[str]]:
    """Return the loadings of the `top` heaviest columns, (top, indices), and their names."""
    fitted, width = model_of(model), model.n_features_in_
    given = getattr(model, "feature_names_in_", None) if names is None else names
    if given is not None and (isinstance(given, str) or len(given) != width):
        raise ValueError(f"names must hold one name for each of the {width} columns.")
    every_name = [f"column {index}" for index in range(width)] if given is None else list(given)
    values = fitted.loadings(model.whiten)[:, indices]
    order = np.argsort(-column_norms(values.T), kind="stable")
    order = order[:top] if as_count(top, "top") < len(order) else np.sort(order)
    return values[order], [str(every_name[index]) for index in order]


def _arrows(ax: Axes, tips: HostArray, names: list[str], corners: HostArray) -> None:
    extent = np.vstack([corners, tips, [0, 0]])
    low, high = extent.min(axis=0), extent.max(axis=0)
    span = np.where(high > low, high - low, 1.0)
    # Names are written outward from their tips, so leave them room.
    room = np.array([0.04 + 0.016 * len(printable(name)) for name in names]).clip(max=0.6)
    ends = tips[:, 0] + np.where(tips[:, 0] < 0, -room, room) * span[0]
    ax.set_xlim(min(low[0] - span[0] / 25, ends.min()), max(high[0] + span[0] / 25, ends.max()))
    heights = _apart(tips, span[1] / 18)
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


def _apart(tips: HostArray, gap: float) -> HostArray:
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
