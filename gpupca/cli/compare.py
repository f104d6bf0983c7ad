"""`gpupca compare` says how alike the subspaces of two saved models are."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

PURPOSE = "say how alike the subspaces of two saved models are"
_CLOSE_DEGREES = 10  # This was chosen as an angle that keeps 97% of a direction's variance.


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs=2, type=Path, metavar="MODEL", help="one that `fit` saved")


def run(args: Namespace) -> None:
    import numpy as np

    from gpupca.cli.blueprint import as_fittable, load_for
    from gpupca.cli.summary import print_summary
    from gpupca.select.comparison import compare

    started, (first, second) = time.perf_counter(), args.models
    a, b = (as_fittable(load_for(path, "cpu"), path) for path in args.models)
    if a.n_features_in_ != b.n_features_in_:
        raise ValueError(
            f"{first} has {a.n_features_in_} columns and {second} has {b.n_features_in_}. "
            "Compare models of the same columns."
        )
    names = a.schema_.names, b.schema_.names
    if None not in names and names[0] != names[1]:
        raise ValueError(
            f"The columns of {first} and {second} differ in their names or order. Fit both with "
            "the same --column options."
        )
    forward, backward = compare(a, b), compare(b, a)
    angles = np.degrees(forward.angles)
    spread = f"least {angles[0]:.3g}, median {np.median(angles):.3g}, largest {angles[-1]:.3g}"
    close = f"{np.count_nonzero(angles < _CLOSE_DEGREES)} of {len(angles)}"
    lines = [
        ("components", f"{a.n_components_} in {first}, {b.n_components_} in {second}"),
        ("overlap", f"{forward.overlap:.2%} of the first's variance lies in the second's subspace"),
        ("overlap", f"{backward.overlap:.2%} of the second's lies in the first's"),
        ("angles", f"{spread} degrees; {close} are under {_CLOSE_DEGREES}"),
    ]
    print_summary(lines, [], started)
