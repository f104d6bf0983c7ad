"""A cut between equal variances, which leaves the subspace undetermined."""

import warnings

from gpupca.data.precision import Precision


class TiedVariancesWarning(UserWarning):
    """The last component kept has the same variance as the first one dropped."""


def are_tied(kept: float, dropped: float, precision: Precision) -> bool:
    """Whether two singular values are closer than the accuracy contract tells apart."""
    return bool(kept - dropped < precision.rtol * kept)


def warn_of_tie(k: int, variance: float) -> None:
    """Warn the program that called the function that called this one's caller."""
    warnings.warn(
        f"k={k} cuts through tied variances (both {variance:.4g}), so the subspace is not unique. "
        "Keep all the tied components, or none of them.",
        TiedVariancesWarning,
        stacklevel=4,
    )
