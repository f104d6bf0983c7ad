"""`gpupca fit` fits a PCA to files, saves the model and prints a summary."""

import time
from argparse import ArgumentParser, Namespace

from gpupca.cli import options

PURPOSE = "fit a PCA to files, and save the model"


def add_options(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_pca_options(parser)
    options.add_sample_options(parser)
    parser.add_argument(
        "-o", "--output", required=True, type=options.model_path, help="the .safetensors model file"
    )
    options.add_overwrite_option(parser)


def run(args: Namespace) -> None:
    from gpupca.cli import summary
    from gpupca.cli.fitting import fit_pca
    from gpupca.cli.inputs import input_files, open_inputs, sampled
    from gpupca.cli.targets import check_kind, check_targets

    started = time.perf_counter()
    dataset = open_inputs(args)
    check_targets([args.output], input_files(dataset))
    check_kind(args.output, "model", args.overwrite)
    model = fit_pca(sampled(dataset, args), options.pca_parameters(args))
    advice = summary.advice(dataset, model.center)
    model.save(args.output)
    lines = summary.describe_input(dataset, dataset.n_rows)
    lines += [("model", str(args.output)), *summary.describe_fit(model, dataset)]
    summary.print_summary(lines, [*dataset.notes, *advice], started)
