"""The report's tables: each k, the k that each rule picks, and the outlying rows."""

import warnings

from gpupca.model.fitted import TiedVariancesWarning
from gpupca.report.codes import MOST_LEARNED_BITS, CodeCurves
from gpupca.report.markup import Markup, table, tag
from gpupca.report.measures import TARGET
from gpupca.report.study import Study, count_for
from gpupca.report.survey import Ranking
from gpupca.report.wording import counted, percent
from gpupca.select.rules import by_elbow, by_gap
from gpupca.select.spectrum import Spectrum

_LONGEST_CELL = 120  # Longer text is cut. This was chosen to show about a sentence.


def k_table(study: Study) -> list[Markup]:
    measures, dataset = study.measures, study.dataset
    headings = [f"{curve.measure.capitalize()} {curve.name}" for curve in measures.curves]
    rows = []
    for k in study.ks:
        recalls = measures.recalls(k)
        cells = [f"{recalls[c.name]:.3f}" if recalls else "" for c in measures.curves]
        rows.append([f"{k:,}", percent(study.share(k), 1), *cells, f"{4 * k:,}", f"{2 * k:,}"])
    sizes = [f"Bytes per vector, {dtype}" for dtype in ("float32", "float16")]
    stored = dataset.width * dataset.dtype.itemsize
    truth = "standardised input" if study.model.columns.standardize else "input"
    recall = (
        f"Recall is of {measures.queries:,} held-out queries among {measures.searched:,} other "
        f"rows, against their neighbours by cosine in the {truth}."
        if measures.curves
        else measures.no_recall and f"Recall was not measured. {measures.no_recall}"
    )
    note = f"An input row takes {stored:,} bytes as {dataset.dtype}. {recall}"
    return [
        table(["k", "Variance kept", *headings, *sizes], rows, marked=study.ks.index(study.k)),
        tag("p", note, class_="note"),
    ]


def code_table(codes: CodeCurves) -> Markup:
    recalls = [dict(zip(c.ks.tolist(), c.values, strict=True)) for c in codes.curves]
    rows = [
        [f"{size:,}", *(f"{each[size]:.3f}" if size in each else "" for each in recalls)]
        for size in sorted(set().union(*recalls))
    ]
    note = f"{codes.curves[0].measure.capitalize()} of the codes that --dtype writes."
    if 8 * codes.curves[0].ks[-1] > MOST_LEARNED_BITS:
        note += (
            f" Past {MOST_LEARNED_BITS} bits the rotation here is random, and ITQ may do better."
        )
    listed = table(["Bytes a row", *(curve.name for curve in codes.curves)], rows)
    return tag("div", listed, tag("p", note, class_="note"))


def rule_table(study: Study) -> Markup:
    model, measures, spectrum = study.model, study.measures, Spectrum.of_model(study.model)

    def row(rule: str, k: int | None, remark: str = "") -> list[str]:
        if k is None:
            return [rule, "none", "", "no k reaches it"]
        tie = "cuts through tied variances" if spectrum.is_tied_after(k) else ""
        return [rule, f"{k:,}", percent(study.share(k), 1) * (k <= model.size), tie or remark]

    rows = []
    if study.share(model.size) > 0.95:
        rows.append(row("95% of the variance", count_for(model, 0.95)))
    with warnings.catch_warnings(action="ignore", category=TiedVariancesWarning):
        rows += [row("Largest gap", by_gap(study.pca)), row("Elbow", by_elbow(study.pca))]
    if (validated := measures.cross_validated) is not None:
        flat = "the variances never level off into noise" * (validated >= study.pca.rank_ - 1)
        remark = flat if validated else "no component stands above the noise"
        rows.append(row("Cross-validation", validated, remark))
    for curve in measures.curves:
        name = f"{curve.measure.capitalize()} of {TARGET}, {curve.name}"
        rows.append(row(name, measures.least[curve.name]))
    return table(["Rule", "k", "Variance kept", "Remark"], rows, text={0, 3})


def outlier_tables(study: Study) -> list[Markup]:
    kept = f"the first {counted(study.k, 'component')}" if study.k > 1 else "the first component"
    parts = [(f"Furthest along {kept}", "Hotelling's T²", study.survey.inside)]
    if Spectrum.of_model(study.model).dropped[study.k] > 0:
        parts.append((f"Furthest from {kept}", "Squared error", study.survey.outside))
    return [_ranked(study, *part) for part in parts]


def _ranked(study: Study, title: str, measure: str, ranking: Ranking) -> Markup:
    several = len(study.dataset.shards) > 1
    rows = []
    for outlier in ranking.rows:
        file, index = outlier.file, outlier.index
        texts = ["" if cell is None else str(cell) for cell in outlier.kept.values()]
        kept = [t if len(t) <= _LONGEST_CELL else f"{t[: _LONGEST_CELL - 1]}…" for t in texts]
        times = outlier.distance / (ranking.mean or 1.0)
        rows.append([*[file] * several, index, *kept, f"{outlier.distance:.4g}", f"{times:,.1f}"])
    text = [*["File"] * several, "Row", *ranking.rows[0].kept]
    ranked = table([*text, measure, "Times the mean"], rows, text=range(len(text)))
    return tag("div", tag("h3", title), ranked)
