"""The report's pictures, each an SVG image inside the page."""

import warnings
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

import gpupca.plot as plot
from gpupca.plot.features import draw_biplot
from gpupca.plot.inputs import component_name
from gpupca.report.codes import CodeCurves
from gpupca.report.kind import has_named_columns
from gpupca.report.markup import Markup, tag, void
from gpupca.report.measures import TARGET
from gpupca.report.study import Study

# The browser renders the text, as it has fonts for every script. The salt keeps the ids the same.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpupca", "font.size": 10.5}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


def _figure(title: str, caption: str, draw: Callable[..., Any], solid: bool = False) -> Markup:
    svg = BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = Figure((6.4, 4.5), layout="constrained")
        draw(ax=figure.add_subplot(projection="3d" if solid else None))
        box = "tight" if solid else None  # The layout can lose a legend beside 3-D axes.
        figure.savefig(svg, format="svg", dpi=160, metadata=_NO_METADATA, bbox_inches=box)
    source = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
    words = tag("figcaption", tag("strong", f"{title}."), f" {caption}")
    return tag("figure", void("img", src=source, alt=title), words)


def curve_figures(study: Study) -> list[Markup]:
    shares, curves = study.model.shares, study.measures.curves
    log = bool(shares[0] > 30 * shares[min(9, study.pca.rank_ - 1)] and len(shares) > 10)
    caption = "Each component's share of the variance" + ", on a log scale" * log + "."
    figures = [_figure("Scree", caption, partial(plot.scree, study.pca, k=study.k, log=log))]
    if curves:
        neighbors = study.request.neighbors
        caption = f"The share of each query's {neighbors} cosine neighbours that survive."
        figures.append(_figure("Recall", caption, partial(plot.recall, curves, target=TARGET)))
    return figures


def code_figure(study: Study, codes: CodeCurves) -> Markup:
    def draw(ax: Any) -> None:
        plot.recall(codes.curves, target=TARGET, ax=ax)
        ax.set_xlabel("Bytes a row")

    caption = f"What each kind of code keeps of the {codes.metric} neighbours, for its size."
    return _figure("Recall against bytes", caption, draw)


def _draw_scores(study: Study, count: int, ax: Any) -> None:
    points, labels = study.survey.points[:, :count], study.survey.labels
    plot.scores(points, labels=labels, legend_title=study.request.label, ax=ax)
    ax.set(**{f"{'xyz'[i]}label": component_name(i, study.shown) for i in range(count)})


def _draw_biplot(study: Study, ax: Any) -> None:
    points, labels = study.survey.points[:, :2], study.survey.labels
    draw_biplot(ax, study.shown, points, [0, 1], labels, 8, None, study.request.label)


def component_figures(study: Study) -> list[Markup]:
    pca, points = study.pca, study.survey.points
    shown = min(points.shape[1], pca.rank_)
    is_sample = len(points) < study.dataset.n_rows
    drawn = f"A sample of {len(points):,} rows" if is_sample else "The rows"
    figures = []
    if shown >= 2:
        caption = f"{drawn}, on the first two components."
        figures.append(_figure("Scores", caption, partial(_draw_scores, study, 2)))
        if shown >= 3:
            draw = partial(_draw_scores, study, 3)
            figures.append(_figure("Scores in 3-D", f"{drawn}, on the first three.", draw, True))
        if has_named_columns(study.dataset):
            caption = "Each arrow points where its column grows."
            figures.append(_figure("Biplot", caption, partial(_draw_biplot, study)))
    caption = "How much each column moves with one standard deviation of a component."
    loadings = partial(plot.loadings, study.shown, range(min(shown, 2)), top=12)
    figures.append(_figure("Loadings", caption, loadings))
    if (shape := study.request.image_shape) is not None:
        images = partial(plot.eigenimages, pca, shape, count=min(18, pca.rank_))
        figures.append(_figure("Eigenimages", "The first components, as images.", images))
        caption = "The first rows, rebuilt from k components."
        images = partial(
            plot.reconstructions, pca.truncate(study.k), study.survey.first_rows, shape
        )
        figures.append(_figure("Reconstructions", caption, images))
    return figures
