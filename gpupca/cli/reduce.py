"""`gpupca reduce`: fit, then write the scores."""

import time
from argparse import ArgumentParser, Namespace

from gpupca.cli import options


def add_parser(commands: options.Commands) -> ArgumentParser:
    """Add the command and its options."""
    purpose = "fit a PCA to files, and write their scores"
    parser = commands.add_parser("reduce", help=purpose, description=purpose)
    add_options(parser)
    return parser


def add_options(parser: ArgumentParser) -> None:
    """Add the options that `run` reads."""
    options.add_input_options(parser)
    options.add_pca_options(parser)
    options.add_sample_options(parser)
    options.add_output_options(parser)
    parser.add_argument(
        "--model",
        type=options.model_path,
        metavar="PATH",
        help="save the model too, to reduce queries with",
    )


def run(args: Namespace) -> None:
    """Fit the inputs, write their scores and print a summary."""
    from gpupca.cli import summary
    from gpupca.cli.fitting import fit_pca
    from gpupca.cli.guard import Guard
    from gpupca.cli.inputs import input_files, open_inputs, sampled
    from gpupca.cli.scores import write_outputs
    from gpupca.cli.targets import check_model_target, check_targets, plan_output

    started = time.perf_counter()
    dataset = open_inputs(args)
    plan = plan_output(dataset, args)
    targets = [*plan.paths, args.model] if args.model else plan.paths
    check_targets(targets, input_files(dataset), plan.folder)
    if args.model:
        check_model_target(args.model, args.overwrite)
    guard = Guard(plan, args.dtype, args.overwrite)
    guard.check_before_fit(args.n_components)
    model = fit_pca(sampled(dataset, args), options.pca_parameters(args))
    advice = summary.advice(dataset, model.center)
    written = write_outputs(model, plan, guard, model_path=args.model)
    lines = [
        *summary.describe_input(dataset, written.rows),
        *summary.describe_output(written, args.output, plan.folder is not None),
        *([("model", str(args.model))] if args.model else []),
        *summary.describe_fit(model, dataset),
    ]
    summary.print_summary(lines, [*dataset.notes, *advice, *guard.notes], started)
