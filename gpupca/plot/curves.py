"""Plots of variance and recall against k."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter, StrMethodFormatter

from gpupca.data.validation import as_count
from gpupca.estimators.sample import Sampler
from gpupca.plot.common import INK, PALETTE, axes_for, legend
from gpupca.select.recall import COMPARED, Reduction
from gpupca.select.search import Search
from gpupca.select.spectrum import Curve, Spectrum

_MOST_BARS = 40  # More components are drawn as one filled outline.


def scree(
    variances: Any, *, k: int | None = None, log: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw each component's share of the variance, and the cumulative share on a second axis.

    `variances` is an array or a fitted model, whose shares are of all the data's variance.
    `k` marks a cut. `log` puts the shares on a logarithmic axis.
    """
    spectrum = Spectrum.of(variances)
    ratios, numbers = spectrum.ratios, np.arange(1, len(spectrum.ratios) + 1)
    if k is not None and as_count(k, "k") > len(ratios):
        raise ValueError(f"k={k} is more than the {len(ratios)} components. Mark one of them.")
    axes: Axes = axes_for(ax)
    few = len(ratios) <= _MOST_BARS
    blue, orange = PALETTE[:2]
    if few:
        axes.bar(numbers, ratios, color=blue, alpha=0.7)
    else:
        edges = np.arange(len(ratios) + 1) + 0.5
        axes.stairs(ratios, edges, color=blue, alpha=0.7, fill=True)
        axes.plot(numbers[:5], ratios[:5], ".", color=blue)  # A lone tall bar is too thin to see.
    axes.set_xlabel("Component")
    whole = "the variance" if spectrum.unlisted is not None else "the kept eigenvalues"
    axes.set_ylabel(f"Share of {whole}", color=blue)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    margin = max(0.6, len(ratios) / 60)
    axes.set_xlim(1 - margin, len(ratios) + margin)
    if log and ratios[0] > 0:
        axes.set_yscale("log")
    elif ratios[0] > 0.4:
        axes.set_ylim(0, 1.04)  # This matches the scale of the cumulative axis.
    axes.yaxis.set_major_formatter(_percent)

    right, reached = axes.twinx(), np.cumsum(ratios)
    right.plot(numbers, reached, color=orange, marker="o" if few else None, markersize=4)
    right.set_ylim(0, 1.04)
    right.set_ylabel("Cumulative share", color=orange)
    right.yaxis.set_major_formatter(PercentFormatter(1))
    for each in (axes, right):
        each.spines["top"].set_visible(False)
    if k is not None:
        right.axvline(k + 0.5, color=INK, linestyle="--", linewidth=0.8)
        axes.set_title(f"k = {k} keeps {reached[k - 1]:.1%}", loc="right", fontsize="small")
    return axes


def _percent(share: float, _: float) -> str:
    return np.format_float_positional(100 * share, 4, fractional=False, trim="-") + "%"


def recall(
    source: Any,
    ks: Iterable[int] | None = None,
    *,
    neighbors: int = 10,
    target: float | None = None,
    max_rows: int | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the share of cosine neighbours that survive, against k.

    `source` is the data, for which centred, uncentred and whitened PCA are measured as in
    `select.recall_curve`, or one or more curves from that function. `target` marks a recall.
    """
    curves = [source] if isinstance(source, Curve) else source
    if not (isinstance(curves, list | tuple) and curves and isinstance(curves[0], Curve)):
        search = Search(Sampler(source, max_rows=max_rows, seed=seed).sample(), neighbors)
        counts = None if ks is None else list(ks)
        curves = [Reduction(search, *way).curve(counts) for way in COMPARED]
    axes: Axes = axes_for(ax)
    lines = []
    for index, curve in enumerate(curves):
        order = np.argsort(curve.ks)
        colour, marker = PALETTE[index % len(PALETTE)], "os^DvP"[index % 6]
        lines += axes.plot(curve.ks[order], curve.values[order], color=colour, marker=marker, ms=4)
    if target is not None:
        axes.axhline(target, color=INK, linestyle="--", linewidth=0.8)
    if max(curve.ks.max() for curve in curves) > 16:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set(xlabel="Components kept, k", ylabel=curves[0].measure.capitalize(), ylim=(0, 1.03))
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    legend(axes, lines, [curve.name for curve in curves], loc="best")
    return axes
