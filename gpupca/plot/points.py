"""Plots of scores, as points where they are few and as a density where they are many."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.ndimage import uniform_filter

from gpupca.backends import HostArray
from gpupca.plot.colours import Colouring
from gpupca.plot.inputs import component_name, score_columns
from gpupca.plot.style import axes_for, open_frame

# These limits were chosen to keep a picture legible, quick to draw and small as a file.
MOST_MARKERS = 20_000
_MOST_VECTOR_MARKERS = 1000
_MOST_CELLS = 360  # A density has at most this many cells along each side.
_EXTREMES = 100  # A 3-D sample always includes this many rows from each end of each axis.


def scores(
    source: Any,
    X: Any = None,
    *,
    labels: Any = None,
    components: Sequence[int] | None = None,
    legend_title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw rows by two or three of their scores: `scores(model, X)`, or `scores(Z)`.

    Past 20,000 rows a flat picture is a density of all of them, and a 3-D one shows a fixed
    sample with the extreme rows.

    Parameters
    ----------
    source, X
        A fitted model and the rows to transform, or an array of scores alone.
    labels : array or list, optional
        Each row has one. Text and a few whole numbers get a legend, other numbers a colour bar.
    components : two or three indices
        The default is (0, 1), or (0, 1, 2) on 3-D axes.
    legend_title : str, optional
        It says what the labels are.
    """
    if components is None:
        components = (0, 1, 2) if ax is not None and ax.name == "3d" else (0, 1)
    points, indices = score_columns(source, X, components)
    if len(indices) not in (2, 3):
        raise ValueError(f"components={components!r} must be two or three indices, such as (0, 1).")
    colouring = Colouring.of(labels, len(points))
    axes: Axes = axes_for(ax, (6.4, 4.8), solid=len(indices) == 3)
    draw_points(axes, points, colouring, [component_name(index, source) for index in indices])
    colouring.add_key(axes, legend_title)
    return axes


def draw_points(ax: Any, points: HostArray, colouring: Colouring, names: Sequence[str]) -> None:
    ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), names, strict=False)))
    if points.shape[1] == 3:
        _markers(ax, points, colouring.colours, depthshade=False)
        ax.set_box_aspect(None, zoom=0.8)  # The z label would otherwise fall off the figure.
        ax.set_anchor("W")  # This leaves the spare width to the legend.
        ax.locator_params(nbins=4)
        ax.tick_params(labelsize="small")
        for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
            axis.labelpad = 14  # A 3-D label is placed with no regard for the ticks' labels.
        return
    open_frame(ax)
    (_markers if len(points) <= MOST_MARKERS else _density)(ax, points, colouring.colours)


def _markers(ax: Any, points: HostArray, colours: HostArray, **options: Any) -> None:
    # The rows are drawn in random order, so that the last class does not cover the others.
    order = np.random.default_rng(0).permutation(len(points))[:MOST_MARKERS]
    if len(order) < len(points):
        ends = np.argpartition(points, (_EXTREMES, -_EXTREMES), axis=0)
        extremes = np.setdiff1d([ends[:_EXTREMES], ends[-_EXTREMES:]], order)
        order = np.concatenate([order, extremes])
        note = f"{len(order):,} of {len(points):,} rows, with the extremes"
        ax.text2D(0, 0, note, transform=ax.transAxes, fontsize="small", color="dimgrey")
    ax.scatter(
        *points[order].T,
        c=colours[order],
        s=np.clip(500 / np.sqrt(len(order)), 3, 28),
        alpha=0.8 if len(order) <= _MOST_VECTOR_MARKERS else 0.6,
        linewidths=0,
        rasterized=len(order) > _MOST_VECTOR_MARKERS,
        **options,
    )


def _density(ax: Any, points: HostArray, colours: HostArray) -> None:
    """Draw a grid of cells in their rows' mean colour, with opacity by the log of their count."""
    side = min(_MOST_CELLS, isqrt(len(points)))
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, high - low, np.maximum(np.abs(low), 1)) * 0.04
    low, high = low - margin, high + margin
    across, up = ((points - low) / (high - low) * side).astype(int).clip(0, side - 1).T
    cells = up * side + across
    counts = np.bincount(cells, minlength=side**2).reshape(side, side)
    image = np.zeros((side, side, 4))
    for channel in range(3):
        totals = np.bincount(cells, colours[:, channel], side**2).reshape(side, side)
        image[..., channel] = totals / np.maximum(counts, 1)
    depth = np.log(np.maximum(counts, 1)) / np.log(max(counts.max(), 2))
    if (colours == colours[0]).all():  # With one colour, the shade can show the density too.
        image[..., :3] *= 1 - 0.5 * depth[..., None] ** 3
    image[..., 3] = np.where(counts > 0, 0.3 + 0.7 * depth, 0)
    extent = (low[0], high[0], low[1], high[1])
    ax.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="hanning")
    # One cell is too small to see, so rows far from the crowd get markers too.
    lonely = (uniform_filter((counts > 0).astype(float), 9, mode="constant") < 0.1)[up, across]
    shown = np.flatnonzero(lonely)[np.unique(cells[lonely], return_index=True)[1]]
    ax.scatter(*points[shown].T, c=colours[shown], s=3, linewidths=0, alpha=0.7, rasterized=True)
