"""`gpupca report` writes one HTML page about the data and the k to keep."""

import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpupca.cli import options

if TYPE_CHECKING:
    from gpupca.io.dataset import Dataset

# Data with more than _WHOLE_SPECTRUM components has only the _LEADING ones fitted. Both numbers
# were chosen to bound the time.
_WHOLE_SPECTRUM, _LEADING = 2048, 1024
PURPOSE = "write an HTML page of plots, findings and what each k keeps"


def add_options(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    add = parser.add_argument_group("report").add_argument
    add("-o", "--output", required=True, type=_page_path, help="the .html file")
    add("--label", metavar="NAME", help="colour the rows by this column, which is not data")
    purpose = "the cut to examine: a count or a share of the variance (default: 0.95)"
    add("-k", "--n-components", type=_count_or_share, default=0.95, metavar="K", help=purpose)
    add("--no-center", action="store_true", help="do not subtract the mean")
    add("--standardize", action="store_true", help="scale each input column to unit variance")
    purpose = "the neighbours that recall counts (default: 10)"
    add("--neighbors", type=options.positive, default=10, metavar="N", help=purpose)
    add("--image-shape", type=_sides, metavar="HxW", help="draw rows as images: 28x28, or 32x32x3")
    options.add_device_option(parser)
    options.add_sample_options(parser)
    options.add_overwrite_option(parser)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.fitting import fit_pca
    from gpupca.cli.inputs import counted, input_files, open_inputs, progress_bar, sampled
    from gpupca.cli.targets import check_kind, check_targets, naming_failed_write
    from gpupca.io.atomic import atomic_path
    from gpupca.plot.images import image_shape
    from gpupca.report.findings import findings
    from gpupca.report.page import page
    from gpupca.report.study import Request, Study

    started = time.perf_counter()
    with _offering_label():
        dataset = open_inputs(args, [] if args.label is None else [args.label])
    check_targets([args.output], input_files(dataset))
    check_kind(args.output, "report", args.overwrite)
    shape = args.image_shape and image_shape(args.image_shape, dataset.width)
    request = Request(args.n_components, args.label, args.neighbors, shape, args.seed)
    rows = sampled(dataset, args)
    with _offering_label():
        pca = fit_pca(rows, _parameters(args, rows))
    with progress_bar(rows, "measuring") as bar:
        study = Study.of(rows, counted(rows.batches(), bar), pca, request)
    read = summary.describe_input(dataset, dataset.n_rows)
    read += summary.describe_fit(pca, dataset)[1:]  # The findings give the variance kept.
    notes = [*dataset.notes, *summary.advice(dataset, centred=False)]
    found = findings(study)
    text = page(study, found, [*read, *(("note", note) for note in notes)])
    with naming_failed_write(args.output), atomic_path(args.output) as temporary:
        temporary.write_text(text, "utf-8", errors="replace")  # A file's name may not be Unicode.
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


def _parameters(args: Namespace, rows: "Dataset") -> dict[str, Any]:
    most = min(rows.n_rows, rows.width)
    count = args.n_components if isinstance(args.n_components, int) else 0
    if count > most > 1 or count > rows.width:
        raise ValueError(
            f"-k {count} is more than the {most} components of {rows.n_rows} rows and "
            f"{rows.width} columns. Ask for fewer."
        )
    return {
        "n_components": None if most <= _WHOLE_SPECTRUM else min(max(_LEADING, count + 1), most),
        "center": not args.no_center,
        "standardize": args.standardize,
        "device": args.device,
    }


def _page_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise ArgumentTypeError(f"{text!r} does not end in .html")
    return Path(text)


def _count_or_share(text: str) -> int | float:
    count = options.component_count(text)
    if isinstance(count, str):
        raise ArgumentTypeError("pass a count such as 128, or a share such as 0.95")
    return count


def _sides(text: str) -> tuple[int, ...]:
    return tuple(map(options.positive, text.lower().split("x")))
