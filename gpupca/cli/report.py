"""`gpupca report` writes one HTML page about the data and the k to keep."""

import time
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpupca.cli import options

if TYPE_CHECKING:
    from gpupca.cli.blueprint import Blueprint
    from gpupca.estimators.pca import PCA
    from gpupca.io.dataset import Dataset

# Data with more than _WHOLE_SPECTRUM components has only the _LEADING ones fitted. Both numbers
# were chosen to bound the time.
_WHOLE_SPECTRUM, _LEADING = 2048, 1024
_SHARE, _NEIGHBORS = 0.95, 10
PURPOSE = "write an HTML page of plots, findings and what each k keeps"


def add_options(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_fitting_options(parser, default_k=str(_SHARE))
    options.add_sample_options(parser)
    add = parser.add_argument_group("report").add_argument
    add("-o", "--output", required=True, type=_page_path, help="the .html file")
    add("--label", metavar="NAME", help="colour the rows by this column, which is not data")
    purpose = "measure recall among N neighbours, whatever the input (default: 10, for embeddings)"
    add("--neighbors", type=options.positive, metavar="N", help=purpose)
    add("--image-shape", type=_sides, metavar="HxW", help="draw rows as images: 28x28, or 32x32x3")
    purpose = "as in `reduce`, so that one command serves for both; a report writes no scores"
    options.add_form_options(parser.add_argument_group("scores", purpose).add_argument)
    options.add_model_option(parser)
    options.add_overwrite_option(parser)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.blueprint import Blueprint
    from gpupca.cli.device import device_for
    from gpupca.cli.inputs import counted, input_files, open_inputs, progress_bar, sampled
    from gpupca.cli.targets import check_kind, check_targets, naming_failed_write
    from gpupca.io.atomic import atomic_path
    from gpupca.plot.images import image_shape
    from gpupca.report.findings import findings
    from gpupca.report.kind import holds_embeddings
    from gpupca.report.page import page
    from gpupca.report.study import Request, Study

    started = time.perf_counter()
    with _offering_label():
        dataset = open_inputs(args, [] if args.label is None else [args.label])
    args.device = device_for(args.device, dataset)
    blueprint = Blueprint.of(args)
    dataset = blueprint.matching(dataset, args)
    check_targets([args.output, *filter(None, [args.model])], input_files(dataset))
    check_kind(args.output, "report", args.overwrite)
    if args.model:
        check_kind(args.model, "model", args.overwrite)
    shape = args.image_shape and image_shape(args.image_shape, dataset.width)
    rows = sampled(dataset, args)
    with _offering_label():
        pca, made = _fit(rows, blueprint)
    is_searched = blueprint.gives_codes or args.cosine or holds_embeddings(dataset)
    neighbors = args.neighbors or (_NEIGHBORS if is_searched else None)
    request = Request(made, args.label, neighbors, shape, args.seed)
    with progress_bar(rows, "measuring") as bar:
        study = Study.of(rows, counted(rows.batches(), bar), pca, request)
    read = summary.describe_input(dataset, dataset.n_rows)
    read += summary.describe_fit(pca, dataset)[1:]  # The findings give the variance kept.
    read += summary.describe_rotation(made, blueprint)
    notes = [*dataset.notes, *summary.advice(dataset)]
    found = findings(study)
    text = page(study, found, [*read, *(("note", note) for note in notes)])
    with naming_failed_write(args.output), atomic_path(args.output) as temporary:
        temporary.write_text(text, "utf-8", errors="replace")  # A file's name may not be Unicode.
    if args.model:
        made.save(args.model)
        read.append(("model", str(args.model)))
    headlines = [("finding", finding.headline) for finding in found]
    summary.print_summary([*read, *headlines, ("wrote", str(args.output))], notes, started)


@contextmanager
def _offering_label() -> Iterator[None]:
    """Suggest --label wherever a reader suggests --keep for a column of text."""
    try:
        yield
    except ValueError as error:
        if "--keep" not in str(error):
            raise
        raise ValueError(f"{error} To colour the rows by a column, pass --label NAME.") from None


def _fit(rows: "Dataset", blueprint: "Blueprint") -> tuple["PCA", Any]:
    """Return a plain PCA of the whole spectrum, and the model that `reduce` would fit."""
    from sklearn.base import clone

    from gpupca.cli.fitting import fit_model
    from gpupca.model.fitted import TiedVariancesWarning
    from gpupca.report.study import count_for

    made = fit_model(rows, blueprint) if blueprint.gives_codes else None
    asked = made.pca_ if made else blueprint.estimator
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
    pca = fit_model(rows, replace(blueprint, estimator=plain, rotation=None, reference=None))
    if pca.rank_ == 0:
        raise ValueError("Every row is the same, so there is nothing to report. Check the input.")
    if made is None:
        with warnings.catch_warnings(action="ignore", category=TiedVariancesWarning):
            cut = pca.truncate(count_for(pca.model_, asked.n_components or _SHARE))
        cut.set_params(whiten=asked.whiten, normalize=asked.normalize)
        made = blueprint.finished(cut, rows)
    return pca, made


def _page_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise ArgumentTypeError(f"{text!r} does not end in .html")
    return Path(text)


def _sides(text: str) -> tuple[int, ...]:
    return tuple(map(options.positive, text.lower().split("x")))
