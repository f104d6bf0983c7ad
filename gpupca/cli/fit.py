"""`gpupca fit` fits a PCA to files, saves the model and prints a summary."""

import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from gpupca.cli import options

PURPOSE = "fit a PCA to files, and save the model"
_WIDEST_UPDATABLE = 2048  # This was chosen to keep what a model gains by default to 32 MiB.


def add_options(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_fitting_options(parser)
    options.add_sample_options(parser)
    add = parser.add_argument_group("writing").add_argument
    add(
        "-o", "--output", required=True, type=options.model_path, help="the .safetensors model file"
    )
    purpose = "the dtype of the model's codes; the floats go with --recall or --max-bytes"
    add("--dtype", choices=["float32", "float16", "int8", "binary"], help=purpose)
    add("--update", type=Path, metavar="MODEL", help="add the files that MODEL lacks to its rows")
    purpose = f"store what --update needs (default: up to {_WIDEST_UPDATABLE} columns)"
    add("--updatable", action=BooleanOptionalAction, help=purpose)
    options.add_overwrite_option(parser)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.blueprint import Blueprint, as_fittable, load_for, matching
    from gpupca.cli.device import device_for
    from gpupca.cli.fitting import fit_model, fit_with_stream, update_model
    from gpupca.cli.history import History
    from gpupca.cli.inputs import input_files, open_inputs, sampled
    from gpupca.cli.targets import check_kind, check_targets

    started = time.perf_counter()
    if args.sample and (args.update or args.updatable):
        raise ValueError("An update adds every row, so it cannot go with --sample. Leave one out.")
    dataset = open_inputs(args)
    args.device = device_for(args.device, dataset)
    check_targets([args.output], input_files(dataset))
    check_kind(args.output, "model", args.overwrite)
    old = args.update and as_fittable(load_for(args.update, args.device), args.update)
    blueprint = Blueprint.of(args, old)
    if args.dtype and not blueprint.gives_codes:
        raise ValueError(
            f"A model has no dtype of its own. Pass --dtype {args.dtype} to transform."
        )
    dataset = matching(dataset, old, args.update) if old else blueprint.matching(dataset, args)
    is_usual = not args.sample and (old or dataset.width <= _WIDEST_UPDATABLE)
    is_updatable = is_usual if args.updatable is None else args.updatable
    history = History.of(args.update, old) if old else History()
    notes, earlier = dataset.notes, history.stream.count
    new, marks = history.new_files(dataset) if old or is_updatable else (dataset, ())
    if old:
        model, stream = update_model(old, history.stream, new, dataset, blueprint)
        lines = summary.describe_update(dataset, new, earlier)
        if not history.marks:
            notes.append(f"{args.update} lists no files, so rows passed again count twice")
    else:
        if is_updatable:
            model, stream = fit_with_stream(dataset, blueprint)
        else:
            model = fit_model(sampled(dataset, args), blueprint)
        notes += summary.advice(dataset, model)
        lines = summary.describe_input(dataset, dataset.n_rows)
    if is_updatable:
        History(stream, marks).save(model, args.output)
    else:
        model.save(args.output)
    lines += [("model", str(args.output)), *summary.describe_fit(model, new, earlier)]
    summary.print_summary([*lines, *summary.describe_rotation(model, blueprint)], notes, started)
