"""`gpupca reduce` fits a PCA to files, writes their scores and prints a summary."""

import time
from argparse import ArgumentParser, Namespace

from gpupca.cli import options

PURPOSE = "fit a PCA to files, and write their scores"


def add_options(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_fitting_options(parser)
    options.add_sample_options(parser)
    options.add_output_options(parser)
    options.add_model_option(parser)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.blueprint import Blueprint
    from gpupca.cli.device import device_for
    from gpupca.cli.fitting import fit_model
    from gpupca.cli.guard import Guard
    from gpupca.cli.inputs import input_files, open_inputs, sampled
    from gpupca.cli.scores import write_outputs
    from gpupca.cli.targets import check_kind, check_targets, plan_output

    started = time.perf_counter()
    dataset = open_inputs(args)
    args.device = device_for(args.device, dataset)
    blueprint = Blueprint.of(args)
    dataset = blueprint.matching(dataset, args)
    plan = plan_output(dataset, args)
    targets = [*plan.paths, args.model] if args.model else plan.paths
    check_targets(targets, input_files(dataset), plan.folder)
    if args.model:
        check_kind(args.model, "model", args.overwrite)
    guard = Guard(plan, blueprint.gives_codes)
    guard.check_before_fit(None if blueprint.gives_codes else blueprint.estimator.n_components)
    model = fit_model(sampled(dataset, args), blueprint)
    advice = summary.advice(dataset, model)
    written = write_outputs(model, plan, guard, model_path=args.model)
    lines = summary.describe_run(plan, written, args.output)
    lines += [("model", str(args.model))] if args.model else []
    lines += [*summary.describe_fit(model, dataset), *summary.describe_rotation(model, blueprint)]
    summary.print_summary(lines, [*dataset.notes, *advice, *guard.notes], started)
