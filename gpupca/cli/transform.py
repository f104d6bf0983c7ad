"""`gpupca transform` writes the scores of files under a saved model, and prints a summary."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpupca.cli import options

PURPOSE = "write the scores of files under a saved model"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model that `fit` saved")
    options.add_input_options(parser)
    options.add_output_options(parser)
    options.add_device_option(parser)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.guard import Guard
    from gpupca.cli.inputs import input_files, open_inputs
    from gpupca.cli.scores import write_outputs
    from gpupca.cli.targets import check_targets, plan_output
    from gpupca.estimators.storage import load

    started = time.perf_counter()
    model = load(args.model)
    if "device" in model.get_params():
        model.set_params(device=args.device)
    model.set_output(transform="default")
    dataset = open_inputs(args)
    fitted = model._fitted_schema()
    # A DataFrame's labels 0, 1, 2 are not feature names, but a file has them as text.
    has_labels = sorted(fitted.labels or ()) == sorted(dataset.feature_names or ())
    names = fitted.names or (fitted.labels if has_labels else None)
    dataset = dataset.matching(fitted.width, names, f"the model {args.model}")
    plan = plan_output(dataset, args)
    check_targets(plan.paths, [args.model, *input_files(dataset)], plan.folder)
    guard = Guard(plan)
    written = write_outputs(model, plan, guard, resume=plan.folder is not None)
    lines = summary.describe_run(plan, written, args.output)
    summary.print_summary(lines, [*dataset.notes, *guard.notes], started)
