"""The report's pictures, each an SVG image for the page."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

import gpupca.plot as plot
from gpupca.plot.components import draw_arrows
from gpupca.plot.points import draw_points
from gpupca.report.study import TARGET, Study, holds_embeddings

# The browser renders the text, as it has fonts for every script. The salt keeps the ids the same.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpupca", "font.size": 10.5}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])

Picture = tuple[str, str, str]  # title, caption, data URL


def _svg(draw: Callable[..., Any], solid: bool = False) -> str:
    svg = BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = Figure((6.4, 4.5), layout="constrained")
        draw(ax=figure.add_subplot(projection="3d" if solid else None))
        box = "tight" if solid else None  # The layout can lose a legend beside 3-D axes.
        figure.savefig(svg, format="svg", dpi=160, metadata=_NO_METADATA, bbox_inches=box)
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"


def curves(study: Study) -> Iterator[Picture]:
    ratios = study.model.ratios
    log = bool(ratios[0] > 30 * ratios[min(9, study.pca.rank_ - 1)] and len(ratios) > 10)
    caption = "Each component's share of the variance" + ", on a log scale" * log + "."
    yield "Scree", caption, _svg(partial(plot.scree, study.pca, k=study.k, log=log))
    if study.curves:
        caption = f"The share of each query's {study.neighbors} cosine neighbours that survive."
        yield "Recall", caption, _svg(partial(plot.recall, study.curves, target=TARGET))


def codes(study: Study) -> Picture:
    def draw(ax: Any) -> None:
        plot.recall(study.code_curves, target=TARGET, ax=ax).set_xlabel("Bytes a row")

    caption = f"What each kind of code keeps of the {study.metric} neighbours, for its size."
    return "Recall against bytes", caption, _svg(draw)


def components(study: Study) -> Iterator[Picture]:
    pca, points, dataset = study.pca, study.points, study.dataset
    shown = min(points.shape[1], pca.rank_)
    drawn = f"A sample of {len(points):,} rows" if len(points) < dataset.n_rows else "The rows"

    def scores(count: int, ax: Any) -> Any:
        indices = list(range(count))
        return draw_points(ax, study.shown, points[:, :count], indices, study.labels, study.label)

    def biplot(ax: Any) -> None:
        draw_arrows(scores(2, ax), study.shown, points[:, :2], [0, 1])

    if shown >= 2:
        yield "Scores", f"{drawn}, on the first two components.", _svg(partial(scores, 2))
    if shown >= 3:
        yield "Scores in 3-D", f"{drawn}, on the first three.", _svg(partial(scores, 3), True)
    if shown >= 2 and dataset.feature_names is not None and not holds_embeddings(dataset):
        yield "Biplot", "Each arrow points where its column grows.", _svg(biplot)
    caption = "How much each column moves with one standard deviation of a component."
    yield "Loadings", caption, _svg(partial(plot.loadings, study.shown, range(shown)[:2], top=12))
    if (shape := study.image_shape) is not None:
        images = partial(plot.eigenimages, pca, shape, count=min(18, pca.rank_))
        yield "Eigenimages", "The first components, as images.", _svg(images)
        images = partial(plot.reconstructions, pca.truncate(study.k), study.first_rows, shape)
        yield "Reconstructions", "The first rows, rebuilt from k components.", _svg(images)
