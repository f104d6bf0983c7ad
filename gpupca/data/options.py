"""What a caller asks of a fit."""

from dataclasses import dataclass

from gpupca.data.precision import Precision

# Weights that were meant to add up to a whole number may miss it by this fraction, in float32.
WEIGHT_ROUNDING = 1e-6


@dataclass(frozen=True)
class Options:
    n_components: int | float | str | None = None
    center: bool = True
    standardize: bool = False
    ddof: float = 1
    solver: str = "auto"
    tol: float = 0.0  # the variances' relative error, where that is above the contract's
    fixed_passes: int | None = None  # Krylov stops after these, in place of meeting the contract.
    margin: float = 2  # An iteration on float64 input stops this many times inside the contract.
    oversamples: int = 10
    seed: int = 0
    counts_repeats: bool = True  # If so, a row of weight 3 allows 3 components, as 3 rows would.

    def rtol(self, precision: Precision) -> float:
        """Return the relative error that is allowed in a singular value."""
        return max(precision.rtol, self.tol / 2)

    def check_size(self, weight: float, count: int, width: int) -> None:
        """Refuse what cannot be fitted to `count` rows of that total weight."""
        if count == 0:
            raise ValueError(
                "Found array with 0 sample(s), or every sample weight is zero. "
                "Pass at least one row with a non-zero weight."
            )
        if self.ddof and weight * (1 + WEIGHT_ROUNDING) < self.ddof + 1:
            found = f"{count} sample(s)" if weight == count else f"a total weight of {weight:g}"
            raise ValueError(
                f"Found {found}, but variances divide by that less ddof={self.ddof:g}, which "
                "must leave at least 1. Pass more rows, or ddof=0 for weights that are fractions."
            )
        samples = sample_count(weight, count)
        if self.n_components == "mle" and samples < width:
            raise ValueError(
                "n_components='mle' is only supported if n_samples >= n_features, but there are "
                f"{samples} samples and {width} features. Pass a count or a variance ratio."
            )
        if isinstance(self.n_components, int) and self.n_components > min(samples, width):
            raise ValueError(
                f"n_components={self.n_components} must be between 0 and min(n_samples, "
                f"n_features)={min(samples, width)}, as n_samples={samples} and "
                f"n_features={width}. Ask for fewer components."
            )

    def most_components(self, weight: float, count: int, width: int) -> int:
        """Return how many components a solver may have to find."""
        if isinstance(self.n_components, int):
            return self.n_components
        has_all = self.counts_repeats and not isinstance(self.n_components, float)
        return min(sample_count(weight, count) if has_all else count, width)


def sample_count(weight: float, count: int) -> int:
    """Return the number of samples. Weights count repeats, but never under one a row."""
    return max(count, int(weight))
