"""Rules that need only the variances, given as an array of any library or as a fitted model."""

from typing import Any

import numpy as np

from gpupca.data.validation import as_real
from gpupca.estimators.base import described
from gpupca.select.spectrum import Spectrum

_FIT_MORE = "Fit more components, or all of them with n_components=None."


def by_error(variances: Any, budget: float) -> int:
    """Return the least k whose dropped variances sum to at most `budget`. It may be 0.

    That sum is the squared reconstruction error per row. What a model did not keep counts too.

    >>> by_error([8.2, 3.1, 1.4, 0.9, 0.4], 1.5)
    3
    """
    spectrum, budget = Spectrum.of(variances), as_real(budget, "budget")
    if not budget >= 0:
        raise ValueError(f"budget={budget} is not a variance. Pass 0 or more.")
    if spectrum.unlisted is None:
        raise ValueError(
            f"The model is {described(variances)}, which does not know how much it dropped. "
            "Fit all its components, and pass its eigenvalues_."
        )
    rounding = 4 * np.finfo(spectrum.precision.result).eps.item()  # Let 0.1 + 0.2 be within 0.3.
    within = spectrum.dropped <= budget * (1 + rounding)
    if not within.any():
        raise ValueError(
            f"The model's {len(spectrum.variances)} components leave out a variance of "
            f"{spectrum.unlisted:.4g}, which is over budget={budget:g}. {_FIT_MORE}"
        )
    return spectrum.cut(int(within.argmax()))


def by_gap(variances: Any, *, relative: bool = False) -> int:
    """Return the k after which the variance falls most, by difference or, if `relative`, by ratio.

    Only the gaps between a model's own components are seen.

    >>> by_gap([100, 40, 20, 0.1, 0.09]), by_gap([100, 40, 20, 0.1, 0.09], relative=True)
    (1, 3)
    """
    spectrum = _with_at_least(2, variances, "A gap")
    before, after = spectrum.variances[:-1], spectrum.variances[1:]
    gaps = before - after
    if relative:
        gaps = gaps / np.where(before > 0, before, 1.0)
    return spectrum.cut(int(gaps.argmax()) + 1 if len(gaps) else 1)


def by_elbow(variances: Any) -> int:
    """Return the number of components before the scree plot's elbow.

    The elbow is the variance that lies furthest under the line from the first to the last.

    >>> by_elbow([9, 7, 4, 0.3, 0.2, 0.2, 0.1])
    3
    """
    spectrum = _with_at_least(3, variances, "An elbow")
    values = spectrum.variances
    depths = (np.linspace(values[0], values[-1], len(values)) - values)[1:]
    return spectrum.cut(int(depths.argmax()) + 1 if len(depths) else 1)


def effective_rank(variances: Any) -> float:
    """Return how many equal variances would be as spread out as these: `exp(-sum(q * log(q)))`.

    q is each variance's share of their sum. The result is between 1 and the rank, or 0 for no
    variance at all. It needs every variance, so a model must have all its components.

    >>> round(effective_rank([5, 5, 5, 0]), 2), round(effective_rank([100, 1, 1, 1]), 2)
    (3.0, 1.18)
    """
    spectrum = Spectrum.of(variances)
    if spectrum.unlisted != 0:
        raise ValueError(
            f"The effective rank depends on every variance, and the model kept "
            f"{len(spectrum.variances)}. Fit all its components, with n_components=None."
        )
    shares = spectrum.shares[spectrum.shares > 0]
    return float(np.exp(-shares @ np.log(shares))) if len(shares) else 0.0


def _with_at_least(count: int, variances: Any, what: str) -> Spectrum:
    spectrum = Spectrum.of(variances)
    if len(spectrum.variances) < count and spectrum.unlisted != 0:
        raise ValueError(
            f"{what} takes {count} variances to see, and the model kept "
            f"{len(spectrum.variances)}. {_FIT_MORE}"
        )
    return spectrum
