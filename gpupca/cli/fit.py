"""`gpupca fit`: fit, and save the model."""

import time
from argparse import ArgumentParser, Namespace

from gpupca.cli import options


def add_parser(commands: options.Commands) -> ArgumentParser:
    """Add the command and its options."""
    purpose = "fit a PCA to files, and save the model"
    parser = commands.add_parser("fit", help=purpose, description=purpose)
    options.add_input_options(parser)
    options.add_pca_options(parser)
    options.add_sample_options(parser)
    parser.add_argument(
        "-o", "--output", required=True, type=options.model_path, help="the .safetensors model file"
    )
    options.add_overwrite_option(parser)
    return parser


def run(args: Namespace) -> None:
    """Fit the inputs, save the model and print a summary."""
    from gpupca.cli import summary
    from gpupca.cli.fitting import fit_pca
    from gpupca.cli.inputs import input_files, open_inputs, sampled
    from gpupca.cli.targets import check_model_target, check_targets

    started = time.perf_counter()
    dataset = open_inputs(args)
    check_targets([args.output], input_files(dataset))
    check_model_target(args.output, args.overwrite)
    model = fit_pca(sampled(dataset, args), options.pca_parameters(args))
    advice = summary.advice(dataset, model.center)
    model.save(args.output)
    lines = [
        *summary.describe_input(dataset, dataset.n_rows),
        ("model", str(args.output)),
        *summary.describe_fit(model, dataset),
    ]
    summary.print_summary(lines, [*dataset.notes, *advice], started)
