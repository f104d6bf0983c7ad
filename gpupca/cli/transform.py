"""`gpupca transform` writes the scores of files under a saved model, and prints a summary."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpupca.cli import options

PURPOSE = "write the scores of files under a saved model"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model that `fit` saved")
    options.add_input_options(parser)
    purpose = "write only the first K components"
    parser.add_argument("-k", "--n-components", type=options.positive, metavar="K", help=purpose)
    options.add_output_options(parser)
    options.add_device_option(parser)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.blueprint import load_for, matching
    from gpupca.cli.device import device_for
    from gpupca.cli.guard import Guard
    from gpupca.cli.inputs import input_files, open_inputs
    from gpupca.cli.scores import write_outputs
    from gpupca.cli.targets import check_targets, plan_output
    from gpupca.compress.compressor import Compressor

    started = time.perf_counter()
    model = load_for(args.model, args.device)
    has_codes = isinstance(model, Compressor)
    if args.n_components is not None:
        if not hasattr(model, "truncate"):
            raise ValueError(
                f"{args.model} holds a {type(model).__name__}, whose columns cannot be cut to the "
                "first few. Leave out -k, or fit with it."
            )
        model = model.truncate(args.n_components)
    if has_codes and args.dtype not in (None, model.dtype_):
        raise ValueError(f"{args.model} gives {model.dtype_} codes. Leave out --dtype.")
    if not has_codes and args.dtype in ("int8", "binary"):
        raise ValueError(
            f"{args.model} has no rotation and scale for {args.dtype} codes. Fit it with "
            f"--dtype {args.dtype}."
        )
    dataset = matching(open_inputs(args), model, args.model)
    kept_rows = model.model_.rows.count if hasattr(model.model_, "rows") else 0
    model.set_params(device=device_for(args.device, dataset, kept_rows))
    plan = plan_output(dataset, args)
    check_targets(plan.paths, [args.model, *input_files(dataset)], plan.folder)
    guard = Guard(plan, has_codes)
    written = write_outputs(model, plan, guard, resume=plan.folder is not None)
    lines = summary.describe_run(plan, written, args.output)
    summary.print_summary(lines, [*dataset.notes, *guard.notes], started)
