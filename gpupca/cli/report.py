"""`gpupca report` writes one HTML page about the data and the k to keep."""

import warnings
from argparse import Namespace
from dataclasses import replace
from typing import Any

from sklearn.base import clone

from gpupca.cli import summary
from gpupca.cli.estimator import FitSpec
from gpupca.cli.parser import REPORT_VARIANCE_RATIO
from gpupca.cli.summary import Summary
from gpupca.estimators.pca import PCA
from gpupca.io.atomic import atomic_path
from gpupca.io.dataset import Dataset
from gpupca.model.fitted import TiedVariancesWarning
from gpupca.plot.components import image_shape
from gpupca.report.findings import findings
from gpupca.report.page import page
from gpupca.report.study import Study, count_for, holds_embeddings

# To bound the time, data with more components than the first number has only the second fitted.
_WHOLE_SPECTRUM, _LEADING = 2048, 1024
_NEIGHBORS = 10


def write_report(dataset: Dataset, rows: Dataset, spec: FitSpec, args: Namespace) -> Summary:
    """Study `rows`, which may be a sample of `dataset`. Return the summary's lines and notes."""
    shape = args.image_shape and image_shape(args.image_shape, dataset.width)
    pca, model = _fit(rows, spec)
    is_searched = spec.gives_codes or args.cosine or holds_embeddings(dataset)
    neighbors = args.neighbors or (_NEIGHBORS if is_searched else None)
    rows = replace(rows, task="measuring")
    study = Study(rows, pca, model, args.label, neighbors, shape, args.seed)
    lines = summary.describe_input(dataset, dataset.n_rows)
    lines += summary.describe_fit(pca, dataset)[1:]  # The findings give the variance kept.
    lines += summary.describe_rotation(model, spec)
    notes, found = [*dataset.notes, *summary.advice(dataset)], findings(study)
    text = page(study, found, [*lines, *(("note", note) for note in notes)])
    with atomic_path(args.output) as temporary:
        temporary.write_text(text, "utf-8", errors="replace")  # A file's name may not be Unicode.
    if args.model:
        model.save(args.model)
        lines.append(("model", str(args.model)))
    lines += [("finding", finding.headline) for finding in found]
    return [*lines, ("wrote", str(args.output))], notes


def _fit(rows: Dataset, spec: FitSpec) -> tuple[PCA, Any]:
    """Return a plain PCA of the whole spectrum, and the model that `reduce` would fit."""
    model = spec.fit(rows) if spec.gives_codes else None
    asked = model.pca_ if model else spec.estimator
    most = min(rows.n_rows, rows.width)
    count = asked.n_components if isinstance(asked.n_components, int) else 0
    if count > most > 1 or count > rows.width:
        raise ValueError(
            f"-k {count} is more than the {most} components of {rows.n_rows} rows and "
            f"{rows.width} columns. Ask for fewer."
        )
    is_whole = most <= _WHOLE_SPECTRUM or asked.n_components == "mle"
    size = None if is_whole else min(max(_LEADING, count + 1), most)
    plain: PCA = clone(asked).set_params(n_components=size, whiten=False, normalize=False)
    pca = FitSpec(plain, None, None).fit(rows)
    if pca.rank_ == 0:
        raise ValueError("Every row is the same, so there is nothing to report. Check the input.")
    if model is None:
        with warnings.catch_warnings(action="ignore", category=TiedVariancesWarning):
            cut = pca.truncate(count_for(pca.model_, asked.n_components or REPORT_VARIANCE_RATIO))
        cut.set_params(whiten=asked.whiten, normalize=asked.normalize)
        model = spec.rotated(cut, rows, rows)
    return pca, model
