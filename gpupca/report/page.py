"""The report as one HTML page, which loads nothing and runs nothing."""

from collections.abc import Sequence
from importlib.resources import files

from gpupca.report.figures import code_figure, component_figures, curve_figures
from gpupca.report.findings import Finding
from gpupca.report.markup import Markup, tag, void
from gpupca.report.study import Study
from gpupca.report.tables import code_table, k_table, outlier_tables, rule_table
from gpupca.report.wording import counted

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(study: Study, found: Sequence[Finding], facts: Sequence[tuple[str, str]]) -> str:
    """Return the whole page. `facts` are labelled lines about what was read."""
    dataset, columns = study.dataset, study.model.columns
    first, others = dataset.shards[0].path.name, len(dataset.shards) - 1
    title = f"PCA of {first}" + f" and {counted(others, 'other file')}" * (others > 0)
    prepared = "centred" if columns.center else "uncentred"
    prepared += ", standardised" * columns.standardize
    size = f"{counted(dataset.n_rows, 'row')} of {counted(dataset.width, 'column')}, {prepared}"
    head = tag(
        "head",
        void("meta", charset="utf-8"),
        void("meta", name="viewport", content="width=device-width, initial-scale=1"),
        void("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Markup(files("gpupca.report").joinpath("page.css").read_text("utf-8"))),
    )
    items = [
        tag("li", tag("strong", one.headline), f" {one.detail}", class_="warning" * one.is_warning)
        for one in found
    ]
    read = [tag("div", tag("dt", label), tag("dd", text)) for label, text in facts]
    curves = tag("div", *curve_figures(study), class_="grid")
    outliers = tag("div", *outlier_tables(study), class_="wraps")
    places = "Rows count from 0 in each file, after any header."
    body = tag(
        "main",
        tag("header", tag("h1", title), tag("p", size, class_="note")),
        _section("Findings", tag("ul", *items, class_="findings")),
        _section("What was read", tag("dl", *read)),
        _section("Choosing k", curves, *k_table(study), rule_table(study)),
        *_codes(study),
        _section("Components", tag("div", *component_figures(study), class_="grid")),
        _section("Outlying rows", outliers, tag("p", places, class_="note")),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _codes(study: Study) -> list[Markup]:
    if (codes := study.measures.codes) is None:
        return []
    parts = code_figure(study, codes), code_table(codes)
    return [_section("Codes for search", tag("div", *parts, class_="grid"))]


def _section(heading: str, *children: Markup) -> Markup:
    return tag("section", tag("h2", heading), *children)
