"""The commands. Each takes its parsed options, and returns the lines and notes of its summary."""

import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np

from gpupca.cli import summary
from gpupca.cli.estimator import FitSpec, device_for, load_fit, load_model, matching, names_codes
from gpupca.cli.outputs import Outputs, check_outputs, check_writable
from gpupca.cli.parser import MAX_UPDATABLE_WIDTH, make_parser
from gpupca.cli.scores import write_scores
from gpupca.cli.summary import Summary
from gpupca.cli.update import UpdateState
from gpupca.compress.compressor import Compressor
from gpupca.io.dataset import Dataset, open_dataset
from gpupca.io.shard import ReadOptions
from gpupca.select import spectrum

SAMPLE = Path(__file__).with_name("sample") / "minilm.npy"
_CLOSE_DEGREES = 10  # At this angle a direction keeps 97% of its variance.


def run(args: Namespace) -> None:
    started = time.perf_counter()
    lines, notes = globals()[args.command](args)
    elapsed = ("time", f"{time.perf_counter() - started:.2f} s")
    for label, text in [*lines, elapsed, *(("note", note) for note in notes)]:
        # A name that the terminal cannot show must not fail a run whose files are written.
        encoding = sys.stdout.encoding or "utf-8"
        print(f"{label:<14} {text}".encode(encoding, "backslashreplace").decode(encoding))


def reduce(args: Namespace) -> Summary:
    dataset, spec = _open_to_fit(args)
    outputs = Outputs(dataset, args, [*filter(None, [args.align]), *dataset.paths])
    outputs.pending(None)  # Refuse before the fit.
    if args.model:
        check_outputs([args.model, *outputs.paths], dataset.paths, args.overwrite)
        if args.model.parent != outputs.output:  # which is yet to be made
            check_writable(args.model.parent)
    model = spec.fit(_sampled(dataset, args))
    notes = dataset.notes + summary.advice(dataset, model)
    lines = summary.describe_scores(outputs, write_scores(model, outputs, args.dtype, args.model))
    lines += [("model", str(args.model))] if args.model else []
    lines += summary.describe_fit(model, dataset) + summary.describe_rotation(model, spec)
    return lines, notes


def fit(args: Namespace) -> Summary:
    if args.sample and (args.update or args.updatable):
        raise ValueError("An update adds every row, so it cannot go with --sample. Leave one out.")
    old = args.update and load_fit(args.update)
    state = UpdateState.load(args.update, old) if old else UpdateState()
    notes = state.apply_read_options(args)
    try:
        dataset = _open_inputs(args)
    except ValueError as error:  # The options at fault may be the model's.
        raise ValueError(" ".join([str(error), *(f"Note: {note}." for note in notes)])) from error
    args.device = device_for(args.device, dataset)
    is_in_place = old and args.output.exists() and args.output.samefile(args.update)
    check_outputs([args.output], dataset.paths, args.overwrite or is_in_place)
    check_writable(args.output.parent)
    spec = FitSpec.from_args(args, old)
    if args.dtype and not spec.gives_codes:
        raise ValueError(
            f"A model has no dtype of its own. Pass --dtype {args.dtype} to transform."
        )
    dataset = matching(dataset, old, args.update) if old else spec.matching(dataset)
    by_default = not args.sample and (old or dataset.width <= MAX_UPDATABLE_WIDTH)
    is_updatable = by_default if args.updatable is None else args.updatable
    earlier, new = state.n_rows, state.add_files(dataset) if old or is_updatable else dataset
    if old:
        model = state.update(old, new, dataset, spec)
        lines = summary.describe_update(dataset, new, earlier)
    else:
        model = state.fit(dataset, spec) if is_updatable else spec.fit(_sampled(dataset, args))
        notes += summary.advice(dataset, model)
        lines = summary.describe_input(dataset, dataset.n_rows)
    if is_updatable:
        state.save(model, args.output)
    else:
        model.save(args.output)
    lines += [("model", str(args.output)), *summary.describe_fit(model, new, earlier)]
    lines += summary.describe_rotation(model, spec)
    return lines, dataset.notes + notes


def transform(args: Namespace) -> Summary:
    model = load_model(args.model)
    if args.n_components is not None:
        if not hasattr(model, "truncate"):
            raise ValueError(
                f"{args.model} holds a {type(model).__name__}, whose columns cannot be cut to the "
                "first few. Leave out -k, or fit with it."
            )
        model = model.truncate(args.n_components)
    if isinstance(model, Compressor) and args.dtype not in (None, model.dtype_):
        raise ValueError(f"{args.model} gives {model.dtype_} codes. Leave out --dtype.")
    if not isinstance(model, Compressor) and names_codes(args.dtype):
        raise ValueError(
            f"{args.model} has no rotation and scale for {args.dtype} codes. Fit it with "
            f"--dtype {args.dtype}."
        )
    dataset = matching(_open_inputs(args), model, args.model)
    kernel_rows = model.model_.rows.count if hasattr(model.model_, "rows") else 0
    model.set_params(device=device_for(args.device, dataset, kernel_rows))
    outputs = Outputs(dataset, args, [args.model, *dataset.paths])
    lines = summary.describe_scores(outputs, write_scores(model, outputs, args.dtype, None))
    return lines, dataset.notes


def compare(args: Namespace) -> Summary:
    first, second = args.models
    a, b = map(load_fit, args.models)
    if a.n_features_in_ != b.n_features_in_:
        raise ValueError(
            f"{first} has {a.n_features_in_} columns and {second} has {b.n_features_in_}. "
            "Compare models of the same columns."
        )
    if len({tuple(m.feature_names_in_) for m in (a, b) if hasattr(m, "feature_names_in_")}) > 1:
        raise ValueError(
            f"The columns of {first} and {second} differ in their names or order. Fit both with "
            "the same --column options."
        )
    forward, backward = spectrum.compare(a, b), spectrum.compare(b, a)
    angles = np.degrees(forward.angles)
    spread = f"least {angles[0]:.3g}, median {np.median(angles):.3g}, largest {angles[-1]:.3g}"
    close = f"{np.count_nonzero(angles < _CLOSE_DEGREES)} of {len(angles)}"
    lines = [
        ("components", f"{a.n_components_} in {first}, {b.n_components_} in {second}"),
        ("overlap", f"{forward.overlap:.2%} of the first's variance lies in the second's subspace"),
        ("overlap", f"{backward.overlap:.2%} of the second's lies in the first's"),
        ("angles", f"{spread} degrees; {close} are under {_CLOSE_DEGREES}"),
    ]
    return lines, []


def report(args: Namespace) -> Summary:
    from gpupca.cli.report import write_report  # It loads Matplotlib.

    args.keep = list(dict.fromkeys([*args.keep, *filter(None, [args.label])]))
    dataset, spec = _open_to_fit(args)
    check_outputs([args.output, *filter(None, [args.model])], dataset.paths, args.overwrite)
    check_writable(args.output.parent)
    return write_report(dataset, _sampled(dataset, args), spec, args)


def demo(args: Namespace) -> Summary:
    print("Reducing all-MiniLM-L6-v2 embeddings of Python's docstrings.")
    with tempfile.TemporaryDirectory() as folder:
        output = args.output or Path(folder, "reduced.npy")
        flags = [f"-k={args.k}", f"--output={output}", f"--device={args.device}"]
        flags += ["--overwrite"] if args.overwrite else []
        lines, notes = reduce(make_parser().parse_args(["reduce", str(SAMPLE), *flags]))
    return lines, [*notes, "for your own files: gpupca reduce INPUT... -k 128 -o reduced.npy"]


def _open_inputs(args: Namespace) -> Dataset:
    given = {name: value for name, value in vars(args).items() if hasattr(ReadOptions, name)}
    return open_dataset(args.inputs, ReadOptions(**given, is_command=True))


def _open_to_fit(args: Namespace) -> tuple[Dataset, FitSpec]:
    args.device = device_for(args.device, dataset := _open_inputs(args))
    spec = FitSpec.from_args(args)
    return spec.matching(dataset), spec


def _sampled(dataset: Dataset, args: Namespace) -> Dataset:
    return dataset if args.sample is None else dataset.sample(args.sample, args.seed)
