"""Groups of options that several commands share."""

import argparse
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def add_input_options(parser: ArgumentParser) -> None:
    """Add INPUT... and the options that `inputs.open_inputs` reads."""
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help=".npy, .npz, .safetensors, .pt, .parquet, .arrow, .jsonl, .csv, .tsv, .fvecs or "
        ".fbin files, or folders of them",
    )
    add = parser.add_argument_group("reading").add_argument
    for flag, purpose in [
        ("--column", "the tensor or column that holds the data; repeat it for a table's columns"),
        ("--keep", "carry a column to the output, or with '*' all the others; may be repeated"),
        ("--drop", "leave a column out; may be repeated"),
    ]:
        add(flag, action="append", default=[], metavar="NAME", help=purpose)
    purpose = "leave rows with a null or NaN out of the fit, and keep their place in the output"
    add("--skip-missing", action="store_true", help=purpose)
    add("--mask", metavar="NAME", help="weigh the rows of a fit by this column; 0 leaves a row out")
    add(
        "--input-dtype",
        choices=["bfloat16", "float16", "int16", "uint16"],
        help="what stored 16-bit integers really are",
    )
    add("--header", action=BooleanOptionalAction, help="whether a CSV's first row is a header")
    add("--encoding", default="utf-8-sig", help="a text file's encoding (default: UTF-8)")


def add_sample_options(parser: ArgumentParser) -> None:
    """Add the options that `inputs.sampled` reads."""
    add = parser.add_argument_group("sampling").add_argument
    add("--sample", type=positive, metavar="N", help="fit on N rows drawn from all the files")
    add("--seed", type=_whole, default=0, help="the seed of that draw (default: 0)")


def add_fitting_options(parser: ArgumentParser, default_k: str = "all") -> None:
    """Add the options that `Blueprint.of` reads, but for --dtype."""
    add = parser.add_argument_group("PCA").add_argument
    purpose = f"a count (128), a share of the variance (0.95) or mle (default: {default_k})"
    add("-k", "--n-components", type=_component_count, metavar="K", help=purpose)
    add("--cosine", action="store_true", help="for cosine search: --no-center and --normalize")
    add("--no-center", action="store_true", help="do not subtract the mean")
    add("--normalize", action="store_true", help="scale each output row to unit length")
    add("--standardize", action="store_true", help="scale each input column to unit variance")
    add("--whiten", action="store_true", help="scale each score to unit variance")
    add("--rotate", choices=["random", "itq", "varimax"], help="rotate the scores")
    purpose = "rotate the scores to match MODEL's, whose options become the defaults"
    add("--align", type=Path, metavar="MODEL", help=purpose)
    add("--ddof", type=int, help="variances divide by rows - DDOF (default: 1)")
    add("--svd-solver", metavar="NAME", help="the route to start from")
    add("--tol", type=float, help="accept this relative error in the variances")
    add("--iterated-power", type=int, metavar="N", help="stop an iterative route after N steps")
    add = parser.add_argument_group("codes for search").add_argument
    purpose = "choose -k and --dtype for this recall@10, such as 0.9, in the fewest bytes"
    add("--recall", type=_recall, metavar="R", help=purpose)
    purpose = "choose -k and --dtype for the best recall in B bytes a row"
    add("--max-bytes", type=positive, metavar="B", help=purpose)
    purpose = "the search that the codes serve (default: cosine)"
    add("--metric", choices=["cosine", "euclidean", "dot"], help=purpose)
    add_device_option(parser)


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:N or mps (default: a GPU for a large job)"
    )


def add_output_options(parser: ArgumentParser) -> None:
    """Add the options that `targets.plan_output` reads."""
    add = parser.add_argument_group("writing").add_argument
    add(
        "-o",
        "--output",
        required=True,
        help="a .npy, .safetensors, .parquet, .arrow, .csv or .tsv file, or FOLDER/ for a file a "
        "shard",
    )
    add_form_options(add)
    add_overwrite_option(parser)


def add_form_options(add: Callable[..., Any]) -> None:
    add(
        "--format",
        choices=["npy", "safetensors", "parquet", "arrow", "csv", "tsv"],
        help="the format of the files in FOLDER/ (default: each shard's own, else npy)",
    )
    add(
        "--dtype",
        choices=["float64", "float32", "float16", "bfloat16", "int8", "binary"],
        help="the dtype of the scores or codes (default: float32 for float32 or narrower input "
        "and for bytes, else float64)",
    )


def add_model_option(parser: ArgumentParser) -> None:
    purpose = "save the model too, to reduce queries with"
    parser.add_argument("--model", type=model_path, metavar="PATH", help=purpose)


def add_overwrite_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace any file at the output's name but an input, and in FOLDER/ remove the "
        "shards of another model",
    )


def model_path(text: str) -> Path:
    """Parse the name of a model to write, refusing one that looks meant for scores."""
    path = Path(text)
    if path.suffix.lower() in (".npy", ".npz", ".pt", ".parquet", ".arrow", ".csv", ".tsv"):
        raise argparse.ArgumentTypeError(
            f"a model is a .safetensors file, not {path.suffix}; `gpupca reduce -o` writes scores"
        )
    return path


def _whole(text: str) -> int:
    return 0 if text == "0" else positive(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _recall(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a recall above 0 and up to 1, such as 0.9")


def _component_count(text: str) -> int | float | str:
    if text == "mle":
        return text
    try:
        return float(text) if 0 < float(text) < 1 else positive(text)
    except (ValueError, argparse.ArgumentTypeError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count such as 128, a share between 0 and 1 such as 0.95, or mle"
        ) from None
