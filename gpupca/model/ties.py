"""A cut between equal variances, which leaves the subspace undetermined."""

import sys
import warnings

from gpupca.data.precision import Precision


class TiedVariancesWarning(UserWarning):
    """The last component kept has the same variance as the first one dropped."""


def are_tied(kept: float, dropped: float, precision: Precision) -> bool:
    """Tell whether two singular values are closer than the accuracy contract can separate."""
    return bool(kept - dropped < precision.rtol * kept)


def warn_of_tie(k: int, variance: float) -> None:
    """Warn of a tie, at the line of the user's code that called gpupca or scikit-learn."""
    frame, level = sys._getframe(), 1  # From Python 3.12, `skip_file_prefixes` can do this search.
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("gpupca.", "sklearn.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"k={k} cuts through tied variances (both {variance:.4g}), so the subspace is not unique. "
        "Keep all the tied components, or none of them.",
        TiedVariancesWarning,
        stacklevel=level,
    )
