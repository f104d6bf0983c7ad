"""The report's pictures, each an SVG image inside the page."""

import warnings
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

import gpupca.plot as plot
from gpupca.plot.features import draw_biplot
from gpupca.plot.inputs import component_name
from gpupca.report.markup import Markup, tag, void
from gpupca.report.measures import TARGET
from gpupca.report.study import Study

# The browser sets the text, as it has fonts for every script. The salt makes the ids repeat.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpupca", "font.size": 10.5}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


def _figure(title: str, caption: str, draw: Callable[[Any], Any], solid: bool = False) -> Markup:
    svg = BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = Figure((6.4, 4.5), layout="constrained")
        draw(figure.add_subplot(projection="3d" if solid else None))
        box = "tight" if solid else None  # the layout can lose a legend beside 3-D axes
        figure.savefig(svg, format="svg", dpi=160, metadata=_NO_METADATA, bbox_inches=box)
    source = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
    words = tag("figcaption", tag("strong", f"{title}."), f" {caption}")
    return tag("figure", void("img", src=source, alt=title), words)


def curve_figures(study: Study) -> list[Markup]:
    shares, curves = study.model.shares, study.measures.curves
    log = bool(shares[0] > 30 * shares[min(9, study.pca.rank_ - 1)] and len(shares) > 10)
    scree = _figure(
        "Scree",
        "Each component's share of the variance" + ", on a log scale" * log + ".",
        lambda ax: plot.scree(study.pca, k=study.k, log=log, ax=ax),
    )
    if not curves:
        return [scree]
    recall = _figure(
        "Recall",
        f"The share of each query's {study.request.neighbors} cosine neighbours that survive.",
        lambda ax: plot.recall(curves, target=TARGET, ax=ax),
    )
    return [scree, recall]


def component_figures(study: Study) -> list[Markup]:
    pca, points, label = study.pca, study.survey.points, study.request.label
    shown = min(points.shape[1], pca.rank_)
    drawn = "The rows"
    if len(points) < study.dataset.n_rows:
        drawn = f"A sample of {len(points):,} rows"

    def scores(ax: Any, count: int) -> None:
        plot.scores(points[:, :count], labels=study.survey.labels, legend_title=label, ax=ax)
        ax.set(**{f"{'xyz'[i]}label": component_name(i, pca) for i in range(count)})

    def biplot(ax: Any) -> None:
        draw_biplot(ax, pca, points[:, :2], [0, 1], study.survey.labels, 8, None, label)

    figures = []
    if shown >= 2:
        caption = f"{drawn}, on the first two components."
        figures.append(_figure("Scores", caption, lambda ax: scores(ax, 2)))
    if shown >= 3:
        caption = f"{drawn}, on the first three."
        figures.append(_figure("Scores in 3-D", caption, lambda ax: scores(ax, 3), solid=True))
    if shown >= 2:
        figures.append(_figure("Biplot", "Each arrow points where its column grows.", biplot))
    caption = "How much each column moves with one standard deviation of a component."
    leading = range(min(shown, 2))
    figures.append(
        _figure("Loadings", caption, lambda ax: plot.loadings(pca, leading, top=12, ax=ax))
    )
    return figures + _image_figures(study)


def _image_figures(study: Study) -> list[Markup]:
    pca, shape, rows = study.pca, study.request.image_shape, study.survey.first_rows
    if shape is None:
        return []
    return [
        _figure(
            "Eigenimages",
            "The first components, as images.",
            lambda ax: plot.eigenimages(pca, shape, count=min(18, pca.rank_), ax=ax),
        ),
        _figure(
            "Reconstructions",
            "The first rows, rebuilt from k components.",
            lambda ax: plot.reconstructions(pca.truncate(study.k), rows, shape, ax=ax),
        ),
    ]
