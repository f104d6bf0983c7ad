"""Plots of scores, coloured by their labels: as points, or as a density where they are many."""

import re
from collections.abc import Sequence
from math import isqrt
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from scipy.ndimage import uniform_filter

from gpupca.backends import HOST, HostArray
from gpupca.compress.compressor import Compressor
from gpupca.data.inputs import as_matrix, is_array, kind_of
from gpupca.estimators.base import described
from gpupca.estimators.pca import PCABase
from gpupca.plot import common
from gpupca.plot.common import GREY, LITERAL, PALETTE, component_indices

# These keep a picture legible, quick to draw and small as a file.
MOST_MARKERS, _MOST_VECTOR_MARKERS = 20_000, 1000
_MOST_CELLS = 360  # along each side of a density
_EXTREMES = 100  # rows from each end of each axis, which a 3-D sample always includes
MISSING = "(no label)"
_ABSENT = {"", "None", "nan", "<NA>", "NaT"}  # Table libraries print a missing value in these ways.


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
    return draw_points(ax, source, points, indices, labels, legend_title)


def score_columns(source: Any, X: Any, components: Any) -> tuple[HostArray, list[int]]:
    """Return the chosen scores and their indices. `source` holds scores, or is a model of X."""
    if hasattr(source, "fit") == (X is None):
        raise TypeError(
            f"Got {described(source)} {'alone' if X is None else 'and a second argument'}. Pass a "
            "fitted model and the rows to draw, or their scores alone. Labels go by name: labels=y."
        )
    if isinstance(source, Compressor):
        raise TypeError("A Compressor gives codes, which are not scores to draw. Pass its pca_.")
    if isinstance(source, PCABase) and not source.normalize and source.model_.rotation is None:
        source = source.truncate(max(component_indices(components, source.n_components_)) + 1)
    scores = source if X is None else source.transform(X)
    parts = []
    for batch in scores if kind_of(scores) == "batches" else [scores]:
        matrix = as_matrix(batch, name="scores")
        indices = component_indices(components, matrix.width)
        parts.append(common.host_block(matrix, matrix.rows, [slice(i, i + 1) for i in indices]))
    if not any(map(len, parts)):
        raise ValueError("There are no rows to draw. Pass at least one.")
    return np.concatenate(parts), indices


def draw_points(
    ax: Any, model: Any, points: HostArray, indices: list[int], labels: Any, title: str | None
) -> Axes:
    """Draw the scores of these components, with a key beside the axes, where it hides no point."""
    colours, key = _colours(labels, len(points))
    solid, title = len(indices) == 3, title and common.printable(title)
    ax = common.axes_for(ax, (6.4, 4.8), solid)
    names = [common.component_name(index, model) for index in indices]
    ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), names, strict=False)))
    if solid:
        _markers(ax, points, colours, depthshade=False)
        ax.set_box_aspect(None, zoom=0.8)  # The z label would otherwise fall off the figure.
        ax.set_anchor("W")  # leaves the spare width to the legend
        ax.locator_params(nbins=4)
        ax.tick_params(labelsize="small")
        for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
            axis.labelpad = 14  # A 3-D label is placed with no regard for the ticks' labels.
    else:
        ax.spines[["top", "right"]].set_visible(False)
        (_markers if len(points) <= MOST_MARKERS else _density)(ax, points, colours)
    if isinstance(key, ScalarMappable):
        bar = ax.figure.colorbar(key, ax=ax, shrink=0.8, pad=0.12 if solid else 0.03)
        bar.set_label(title or "", **LITERAL)
    elif key:
        dots = [Line2D([], [], marker="o", ls="", color=colour) for colour in key.values()]
        place = {"loc": "upper left", "bbox_to_anchor": (1.1 if solid else 1, 1)}
        spacing = {"alignment": "left", "handletextpad": 0.1, "labelspacing": 0.3}
        common.legend(ax, dots, list(key), title=title, **place, **spacing)
    return ax  # type: ignore[no-any-return]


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


def _colours(labels: Any, rows: int) -> tuple[HostArray, dict[str, Any] | ScalarMappable]:
    """Return (n, 3) colours and their key: classes for text and a few integers, or a scale."""
    if labels is None:
        return np.broadcast_to(PALETTE[0][:3], (rows, 3)), {}
    values = np.asarray(HOST.asarray(labels) if is_array(labels) else labels).reshape(-1)
    if len(values) != rows:
        raise ValueError(f"There are {len(values)} labels for {rows} rows. Pass one a row.")
    if values.dtype.kind == "O":  # Numbers with missing values arrive as objects.
        present = (value for value in values if _name(value) != MISSING)
        if all(isinstance(value, Real) and not isinstance(value, bool) for value in present):
            values = np.array([v if isinstance(v, Real) else np.nan for v in values])
    if values.dtype.kind in "fV":
        values = values.astype(np.float64)
    if values.dtype.kind not in "fiu":
        return _class_colours(values.tolist())
    finite = np.unique(values[np.isfinite(values)])
    if len(finite) <= len(PALETTE) and not (finite % 1).any():
        names = {value: int(value) for value in finite.tolist()}
        return _class_colours([names.get(value) for value in values.tolist()])
    scale = ScalarMappable(Normalize(float(finite[0]), float(finite[-1])), "viridis")
    colours = scale.to_rgba(values.astype(np.float64))[:, :3]
    colours[~np.isfinite(values)] = GREY[:3]
    return colours, scale


def _class_colours(labels: list[Any]) -> tuple[HostArray, dict[str, Any]]:
    """Give the commonest classes their own colours, and make the rest grey."""
    codes: dict[str, int] = {}
    rows = np.array([codes.setdefault(_name(label), len(codes)) for label in labels])
    counts = np.bincount(rows)
    named = sorted(set(codes) - {MISSING}, key=lambda name: (-counts[codes[name]], name))
    shown = sorted(named[: len(PALETTE)], key=_natural_order)
    classes = dict(zip(shown, PALETTE, strict=False))
    table = np.array([classes.get(name, GREY)[:3] for name in codes])
    rest = [f"{len(named) - len(shown):,} others"] if len(named) > len(shown) else []
    if grey := ", ".join(rest + [MISSING] * (MISSING in codes)):
        classes[grey] = GREY
    return table[rows], classes


def _name(label: Any) -> str:
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, str):
        return label or MISSING
    return MISSING if str(label) in _ABSENT else str(label)


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts "layer 2" before "layer 10"."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) * (index % 2), part) for index, part in enumerate(parts)]
