"""The report as one HTML page, which loads nothing and runs nothing."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from html import escape
from importlib.resources import files

from gpupca.model.fitted import TiedVariancesWarning
from gpupca.report import figures
from gpupca.report.findings import Finding, counted, percent
from gpupca.report.study import TARGET, Outliers, Study, count_for
from gpupca.select.spectrum import Spectrum, by_elbow, by_gap

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LONGEST_CELL = 120  # characters, or about a sentence


class Markup(str):
    """HTML that is already escaped. `tag` escapes every other string."""


def start_tag(name: str, /, **attributes: str) -> Markup:
    """Return an opening tag. `class_` is written as class, and `http_equiv` as http-equiv."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value
    )
    return Markup(f"<{name}{written}>")


def tag(name: str, /, *children: object, **attributes: str) -> Markup:
    inner = "".join(c if isinstance(c, Markup) else escape(str(c)) for c in children)
    end = "\n" if name in ("tr", "li", "dd", "p", "figure", "section") else ""
    return Markup(f"{start_tag(name, **attributes)}{inner}</{name}>{end}")


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    text: Collection[int] = (),
    marked: int | None = None,
) -> Markup:
    """Return a table of numbers, with text in the columns `text` and row `marked` highlighted."""

    def cells(name: str, values: Sequence[object]) -> list[Markup]:
        return [tag(name, cell, class_="text" * (i in text)) for i, cell in enumerate(values)]

    body = [
        tag("tr", *cells("td", row), class_="marked" * (index == marked))
        for index, row in enumerate(rows)
    ]
    head = tag("thead", tag("tr", *cells("th", headings)))
    return tag("div", tag("table", head, tag("tbody", *body)), class_="scrolls")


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
        start_tag("meta", charset="utf-8"),
        start_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        start_tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Markup(files("gpupca.report").joinpath("page.css").read_text("utf-8"))),
    )
    items = [
        tag("li", tag("strong", one.headline), f" {one.detail}", class_="warning" * one.is_warning)
        for one in found
    ]
    read = [tag("div", tag("dt", label), tag("dd", text)) for label, text in facts]
    outliers = tag("div", *_outlier_tables(study), class_="wraps")
    places = "Rows count from 0 in each file, after any header."
    body = tag(
        "main",
        tag("header", tag("h1", title), tag("p", size, class_="note")),
        _section("Findings", tag("ul", *items, class_="findings")),
        _section("What was read", tag("dl", *read)),
        _section("Choosing k", _grid(figures.curves(study)), *_k_table(study), _rule_table(study)),
        *([_code_section(study)] if study.code_curves else []),
        _section("Components", _grid(figures.components(study))),
        _section("Outlying rows", outliers, tag("p", places, class_="note")),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _section(heading: str, *children: Markup) -> Markup:
    return tag("section", tag("h2", heading), *children)


def _grid(drawn: Iterable[figures.Picture], *more: Markup) -> Markup:
    shown = []
    for title, caption, source in drawn:
        words = tag("figcaption", tag("strong", f"{title}."), f" {caption}")
        shown.append(tag("figure", start_tag("img", src=source, alt=title), words))
    return tag("div", *shown, *more, class_="grid")


def _k_table(study: Study) -> list[Markup]:
    dataset = study.dataset
    headings = [f"{curve.measure.capitalize()} {curve.name}" for curve in study.curves]
    rows = []
    for k in study.ks:
        recalls = study.recalls(k)
        cells = [f"{recalls[c.name]:.3f}" if recalls else "" for c in study.curves]
        rows.append([f"{k:,}", percent(study.explained(k), 1), *cells, f"{4 * k:,}", f"{2 * k:,}"])
    sizes = [f"Bytes per vector, {dtype}" for dtype in ("float32", "float16")]
    stored = dataset.width * dataset.dtype.itemsize
    truth = "standardised input" if study.model.columns.standardize else "input"
    recall = (
        f"Recall is of held-out queries among all the rows, against their neighbours by cosine in "
        f"the {truth}."
        if study.curves
        else study.no_recall and f"Recall was not measured. {study.no_recall}"
    )
    note = f"An input row takes {stored:,} bytes as {dataset.dtype}. {recall}"
    return [
        table(["k", "Variance kept", *headings, *sizes], rows, marked=study.ks.index(study.k)),
        tag("p", note, class_="note"),
    ]


def _code_section(study: Study) -> Markup:
    curves = study.code_curves
    recalls = [dict(zip(c.ks.tolist(), c.values, strict=True)) for c in curves]
    rows = [
        [f"{size:,}", *(f"{each[size]:.3f}" if size in each else "" for each in recalls)]
        for size in sorted(set().union(*recalls))
    ]
    rescored = f", after rescoring {study.rescore}" * bool(study.rescore)
    note = f"{curves[0].measure.capitalize()} of the codes that --dtype writes{rescored}."
    listed = table(["Bytes a row", *(curve.name for curve in curves)], rows)
    beside = tag("div", listed, tag("p", note, class_="note"))
    return _section("Codes for search", _grid([figures.codes(study)], beside))


def _rule_table(study: Study) -> Markup:
    model, spectrum = study.model, Spectrum.of_model(study.model)

    def row(rule: str, k: int | None, remark: str = "") -> list[str]:
        if k is None:
            return [rule, "none", "", "no k reaches it"]
        tie = "cuts through tied variances" if spectrum.is_tied_after(k) else ""
        return [rule, f"{k:,}", percent(study.explained(k), 1) * (k <= model.size), tie or remark]

    rows = []
    if study.explained(model.size) > 0.95:
        rows.append(row("95% of the variance", count_for(model, 0.95)))
    with warnings.catch_warnings(action="ignore", category=TiedVariancesWarning):
        rows += [row("Largest gap", by_gap(study.pca)), row("Elbow", by_elbow(study.pca))]
    if (validated := study.cross_validated) is not None:
        flat = "the variances never level off into noise" * (validated >= study.pca.rank_ - 1)
        remark = flat if validated else "no component stands above the noise"
        rows.append(row("Cross-validation", validated, remark))
    for curve in study.curves:
        name = f"{curve.measure.capitalize()} of {TARGET}, {curve.name}"
        rows.append(row(name, study.least_k[curve.name]))
    return table(["Rule", "k", "Variance kept", "Remark"], rows, text={0, 3})


def _outlier_tables(study: Study) -> list[Markup]:
    kept = f"the first {counted(study.k, 'component')}" if study.k > 1 else "the first component"
    parts = [(f"Furthest along {kept}", "Hotelling's T²", study.by_t2)]
    if Spectrum.of_model(study.model).dropped[study.k] > 0:
        parts.append((f"Furthest from {kept}", "Squared error", study.by_error))
    return [_outlier_table(study, *part) for part in parts]


def _outlier_table(study: Study, title: str, measure: str, outliers: Outliers) -> Markup:
    several = len(study.dataset.shards) > 1
    rows = []
    for distance, file, index, cells in outliers.rows:
        place = [*[file] * several, index]
        texts = ["" if cell is None else str(cell) for cell in cells.values()]
        kept = [t if len(t) <= _LONGEST_CELL else f"{t[: _LONGEST_CELL - 1]}…" for t in texts]
        rows.append([*place, *kept, f"{distance:.4g}", f"{distance / (outliers.mean or 1):,.1f}"])
    text = [*["File"] * several, "Row", *outliers.rows[0][-1]]
    ranked = table([*text, measure, "Times the mean"], rows, text=range(len(text)))
    return tag("div", tag("h3", title), ranked)
