"""`gpupca reduce` fits a PCA to files, writes their scores and prints a summary."""

import time
from argparse import ArgumentParser, Namespace

from gpupca.cli import options

PURPOSE = "fit a PCA to files, and write their scores"


def add_options(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_pca_options(parser)
    options.add_sample_options(parser)
    options.add_output_options(parser)
    purpose = "save the model too, to reduce queries with"
    parser.add_argument("--model", type=options.model_path, metavar="PATH", help=purpose)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.fitting import fit_pca
    from gpupca.cli.guard import Guard
    from gpupca.cli.inputs import input_files, open_inputs, sampled
    from gpupca.cli.scores import write_outputs
    from gpupca.cli.targets import check_kind, check_targets, plan_output

    started = time.perf_counter()
    dataset = open_inputs(args)
    plan = plan_output(dataset, args)
    targets = [*plan.paths, args.model] if args.model else plan.paths
    check_targets(targets, input_files(dataset), plan.folder)
    if args.model:
        check_kind(args.model, "model", args.overwrite)
    guard = Guard(plan)
    guard.check_before_fit(args.n_components)
    model = fit_pca(sampled(dataset, args), options.pca_parameters(args))
    advice = summary.advice(dataset, model.center)
    written = write_outputs(model, plan, guard, model_path=args.model)
    lines = summary.describe_run(plan, written, args.output)
    lines += [("model", str(args.model))] if args.model else []
    lines += summary.describe_fit(model, dataset)
    summary.print_summary(lines, [*dataset.notes, *advice, *guard.notes], started)
