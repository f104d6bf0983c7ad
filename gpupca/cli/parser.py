"""The commands and their options."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

MAX_UPDATABLE_WIDTH = 2048  # Up to here, what `fit` stores for --update takes 32 MiB at most.
REPORT_VARIANCE_RATIO = 0.95


def make_parser() -> ArgumentParser:
    purpose = "Exact PCA of files of any size, on a GPU if there is one."
    parser = ArgumentParser(prog="gpupca", description=purpose)
    parser.add_argument("--version", action="version", version=f"gpupca {version('gpupca')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_options, purpose in [
        ("reduce", _reduce, "fit a PCA to files, and write their scores"),
        ("fit", _fit, "fit a PCA to files, and save the model"),
        ("transform", _transform, "write the scores of files under a saved model"),
        ("compare", _compare, "say how alike the subspaces of two saved models are"),
        ("report", _report, "write an HTML page of plots, findings and what each k keeps"),
        ("demo", _demo, "reduce a sample of real sentence embeddings"),
    ]:
        add_options(commands.add_parser(name, help=purpose, description=purpose))
    return parser


def _reduce(parser: ArgumentParser) -> None:
    _add_reading(parser)
    _add_fitting(parser)
    _add_scores(parser)
    _add_model(parser)


def _fit(parser: ArgumentParser) -> None:
    _add_reading(parser)
    _add_fitting(parser)
    add = parser.add_argument_group("writing").add_argument
    add("-o", "--output", required=True, type=_model_path, help="the .safetensors model file")
    purpose = "the dtype of the model's codes; the floats go with --recall or --max-bytes"
    add("--dtype", choices=["float32", "float16", "int8", "binary"], help=purpose)
    add("--update", type=Path, metavar="MODEL", help="add the files that MODEL lacks to its rows")
    purpose = f"store what --update needs (default: up to {MAX_UPDATABLE_WIDTH} columns)"
    add("--updatable", action=BooleanOptionalAction, help=purpose)
    _add_common(parser)


def _transform(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model that `fit` saved")
    _add_reading(parser)
    purpose = "write only the first K components"
    parser.add_argument("-k", "--n-components", type=_positive, metavar="K", help=purpose)
    _add_scores(parser)


def _compare(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs=2, type=Path, metavar="MODEL", help="one that `fit` saved")


def _report(parser: ArgumentParser) -> None:
    _add_reading(parser)
    _add_fitting(parser, default_k=str(REPORT_VARIANCE_RATIO))
    add = parser.add_argument_group("report").add_argument
    add("-o", "--output", required=True, type=_page_path, help="the .html file")
    add("--label", metavar="NAME", help="colour the rows by this column, which is not data")
    purpose = "measure recall among N neighbours, whatever the input (default: 10, for embeddings)"
    add("--neighbors", type=_positive, metavar="N", help=purpose)
    add("--image-shape", type=_sides, metavar="HxW", help="draw rows as images: 28x28, or 32x32x3")
    _add_scores(parser, "as in `reduce`, so that one command serves for both; none are written")
    _add_model(parser)


def _demo(parser: ArgumentParser) -> None:
    purpose = "the components to keep (default: 128)"
    parser.add_argument("-k", default=128, type=_component_count, help=purpose)
    parser.add_argument("-o", "--output", help="keep the scores here (default: a temporary file)")
    _add_common(parser)


def _add_reading(parser: ArgumentParser) -> None:
    """Add INPUT... and an option for each field of `ReadOptions`."""
    formats = ".npy, .npz, .safetensors, .pt, .parquet, .arrow, .jsonl, .csv, .tsv, .vec, .fvecs"
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=f"files ({formats}) or folders")
    add = parser.add_argument_group("reading").add_argument
    repeat = partial(add, action="append", default=[], metavar="NAME")
    repeat("--column", help="the data's tensor, column or dotted path; repeat it for a table's")
    repeat("--keep", help="carry a column to the output, or with '*' all others; may be repeated")
    repeat("--drop", help="leave a column out; may be repeated")
    purpose = "leave rows with a null or NaN out of the fit, and keep their place in the output"
    add("--skip-missing", action="store_true", help=purpose)
    add("--mask", metavar="NAME", help="weigh the rows of a fit by this column; 0 leaves a row out")
    add("--input-dtype", metavar="T", help="what stored raw values really are, such as bfloat16")
    add("--header", action=BooleanOptionalAction, help="whether a CSV's first row is a header")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a CSV's decimal mark: . or ,")
    purpose = "read a CSV's row as data even if it is the sum of the others"
    add("--no-check-totals", dest="check_totals", action="store_false", help=purpose)
    add("--encoding", default="utf-8-sig", help="a text file's encoding (default: UTF-8)")


def _add_fitting(parser: ArgumentParser, default_k: str = "all") -> None:
    add = parser.add_argument_group("PCA").add_argument
    purpose = f"a count (128), a fraction of the variance (0.95) or mle (default: {default_k})"
    add("-k", "--n-components", type=_component_count, metavar="K", help=purpose)
    add("--cosine", action="store_true", help="for cosine search: --no-center and --normalize")
    switch = partial(add, action="store_const", const=True)  # It is None unless it is given.
    switch("--no-center", dest="center", const=False, help="do not subtract the mean")
    switch("--normalize", help="scale each output row to unit length")
    switch("--standardize", help="scale each input column to unit variance")
    switch("--whiten", help="scale each score to unit variance")
    add("--rotate", choices=["random", "itq", "varimax"], help="rotate the scores")
    purpose = "rotate the scores to match MODEL's, whose options become the defaults"
    add("--align", type=Path, metavar="MODEL", help=purpose)
    add("--ddof", type=int, help="variances divide by rows - DDOF (default: 1)")
    add("--svd-solver", metavar="NAME", help="the solver to start from")
    add("--tol", type=float, help="accept this relative error in the variances")
    add("--iterated-power", type=int, metavar="N", help="stop an iterative solver after N steps")
    add = parser.add_argument_group("codes for search").add_argument
    purpose = "choose -k and --dtype for this recall@10, such as 0.9, in the fewest bytes"
    add("--recall", type=_recall, metavar="R", help=purpose)
    purpose = "choose -k and --dtype for the best recall in B bytes a row"
    add("--max-bytes", type=_positive, metavar="B", help=purpose)
    purpose = "the search that the codes serve (default: cosine)"
    add("--metric", choices=["cosine", "euclidean", "dot"], help=purpose)
    add = parser.add_argument_group("sampling").add_argument
    add("--sample", type=_positive, metavar="N", help="fit on N rows drawn from all the files")
    add("--seed", type=_whole, default=0, help="the seed of that draw (default: 0)")


def _add_scores(parser: ArgumentParser, if_unwritten: str | None = None) -> None:
    add = parser.add_argument_group("scores", if_unwritten).add_argument
    formats = ["npy", "safetensors", "parquet", "arrow", "csv", "tsv"]
    if not if_unwritten:
        purpose = f"a file (.{', .'.join(formats)}), or FOLDER/ for a file for each input"
        add("-o", "--output", required=True, help=purpose)
    add("--format", choices=formats, help="the format in FOLDER/ (default: each input's own)")
    purpose = "the dtype to write (default: float32 for bytes and small floats, else float64)"
    dtypes = ["float64", "float32", "float16", "bfloat16", "int8", "binary"]
    add("--dtype", choices=dtypes, help=purpose)
    _add_common(parser)


def _add_model(parser: ArgumentParser) -> None:
    purpose = "save the model too, to reduce queries with"
    parser.add_argument("--model", type=_model_path, metavar="PATH", help=purpose)


def _add_common(parser: ArgumentParser) -> None:
    purpose = "cpu, cuda, cuda:N or mps (default: a GPU for a large job)"
    parser.add_argument("--device", default="auto", help=purpose)
    purpose = "replace outputs that exist, and in FOLDER/ remove another model's scores"
    parser.add_argument("--overwrite", action="store_true", help=purpose)


def _page_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise ArgumentTypeError(f"{text!r} does not end in .html")
    return Path(text)


def _sides(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, text.lower().split("x")))


def _model_path(text: str) -> Path:
    """Parse the name of a model to write, refusing one that looks meant for scores."""
    path = Path(text)
    if path.suffix.lower() in (".npy", ".npz", ".pt", ".parquet", ".arrow", ".csv", ".tsv"):
        raise ArgumentTypeError(
            f"a model is a .safetensors file, not {path.suffix}; `gpupca reduce -o` writes scores"
        )
    return path


def _whole(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _recall(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a recall above 0 and up to 1, such as 0.9")


def _component_count(text: str) -> int | float | str:
    if text == "mle":
        return text
    try:
        return float(text) if 0 < float(text) < 1 else _positive(text)
    except (ValueError, ArgumentTypeError):
        raise ArgumentTypeError(
            f"{text!r} is not a count such as 128, a fraction between 0 and 1 such as 0.95, or mle"
        ) from None
