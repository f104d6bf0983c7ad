"""`gpupca demo` runs `reduce` on the sentence embeddings that ship with the package."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpupca.cli import options, reduce

SAMPLE = Path(__file__).with_name("sample") / "minilm.npy"
PURPOSE = "reduce a sample of real sentence embeddings"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("-k", default="128", help="the components to keep (default: 128)")
    parser.add_argument("-o", "--output", help="keep the scores here (default: a temporary file)")
    options.add_device_option(parser)
    options.add_overwrite_option(parser)


def run(args: Namespace) -> None:
    parser = ArgumentParser(prog="gpupca demo", usage="%(prog)s [-k K] [-o OUTPUT] [--device D]")
    reduce.add_options(parser)
    print("Reducing all-MiniLM-L6-v2 embeddings of Python's docstrings.")
    with tempfile.TemporaryDirectory() as folder:
        output = args.output or Path(folder, "reduced.npy")
        flags = [f"-k={args.k}", f"--output={output}", f"--device={args.device}"]
        flags += ["--overwrite"] if args.overwrite else []
        reduce.run(parser.parse_args([str(SAMPLE), *flags]))
    print("For your own files: gpupca reduce INPUT... -k 128 -o reduced.npy")
