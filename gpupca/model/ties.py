"""A cut between equal variances, which leaves the subspace undetermined."""

from gpupca.data.precision import Precision
from gpupca.data.warning import warn_user


class TiedVariancesWarning(UserWarning):
    """The last component kept has the same variance as the first one dropped."""


def are_tied(kept: float, dropped: float, precision: Precision) -> bool:
    """Tell whether two singular values are closer than the accuracy contract can separate."""
    return bool(kept - dropped < precision.rtol * kept)


def warn_of_tie(k: int, variance: float) -> None:
    warn_user(
        f"k={k} cuts through tied variances (both {variance:.4g}), so the subspace is not unique. "
        "Keep all the tied components, or none of them.",
        TiedVariancesWarning,
    )
