"""Predicting from a survey which arithmetic the error estimate will accept, to waste no pass."""

import numpy as np

from gpupca.backends import Array, Products
from gpupca.backends.arithmetic import PACKED, ROUNDING_NOISE
from gpupca.backends.passes import Passes
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.solvers.accuracy import CLEAR_OF_ERROR, dropped_tolerance
from gpupca.solvers.survey import Spread, Survey
from gpupca.solvers.tier import Tier

# These constants were fitted to the estimate's verdicts. A wrong one costs time, never accuracy.
# A mean whose square is within this many times the total variance need not be subtracted.
SMALL_MEAN = 6.0
# Some component has about this many times the usual share of a mean that is not subtracted.
MEAN_ALIGNMENT = 6
# All the rows reach this much further than the sample: a normal column, from 3.7 to 5 deviations.
PEAK_GROWTH = 1.35
# The estimate charges about this many deviations of a column's random rounding, for the angles.
# That predicted its verdict on white noise, on variances 1/i and on real embeddings.
ANGLE_DEVIATIONS = 11
# A sample overstates the dropped variance by up to this factor, unless the spectrum has a cliff.
OVERSTATED = 2


class Forecast:
    def __init__(self, matrix: Matrix, options: Options, survey: Survey) -> None:
        self.matrix, self.options, self.survey = matrix, options, survey
        self.largest_root = 1.0 if matrix.weights is None else matrix.checked_weights().most ** 0.5
        self.is_16_bit = matrix.precision.name != "float32"

    def tier(self, route: str, passes: Passes) -> Tier | None:
        """Return how those passes would take that route, or None if they are expected to fail."""
        survey, products = self.survey, passes.products
        heavy_rows = 0 if route == "gram" else survey.heavy_rows
        if not self._applies(route, products, heavy_rows):
            return None
        spread = survey.light if heavy_rows else survey.every
        # A shift costs the loops a copy, and costs 16-bit values the bits that float16 holds.
        gains_unshifted = self.is_16_bit or products not in PACKED
        # The estimate does not see the column norms that give the scale, or the Gram route's total.
        may_skip = gains_unshifted and route != "gram" and not self.options.standardize
        choices = [False] if may_skip and survey.shift_square <= SMALL_MEAN * spread.trace else []
        for is_shifted in choices if products is Products.STORED else [*choices, True]:
            # The other routes subtract the exact mean, or nothing if the rows are not centred.
            keeps_mean = not (is_shifted if route == "covariance" else self.options.center)
            if self._is_enough(passes, spread, keeps_mean):
                shift = survey.shift if is_shifted else None
                is_packed = route == "covariance" and products in PACKED
                reach = self._reach(is_shifted) if is_packed else None
                return Tier(self.matrix, passes, shift, reach, heavy_rows)
        return None

    def _reach(self, is_shifted: bool) -> Array:
        survey = self.survey
        assert survey.reach is not None
        mean = 0.0 if is_shifted else abs(self.matrix.storage.put(survey.shift, "float32"))
        return (survey.reach + mean) * self.largest_root

    def _applies(self, route: str, products: Products, heavy_rows: int) -> bool:
        if products is Products.STORED:
            return route == "covariance" and self.matrix.weights is None and not heavy_rows
        # Random rounding blurs the norm of a rare column, which standardising would divide by.
        if products is Products.ROUNDED:
            return route != "krylov" and not self.options.standardize
        return True

    def _is_enough(self, passes: Passes, spread: Spread, keeps_mean: bool) -> bool:
        """Apply the error estimate to a typical column and to the predicted variances."""
        matrix, survey, bound = self.matrix, self.survey, passes.bound
        mean_square = survey.shift_square if keeps_mean else 0.0
        trace = spread.trace + mean_square
        of_products = bound.of_columns * trace + bound.of_value * MEAN_ALIGNMENT * mean_square
        error = bound.unit * of_products / min(matrix.rows, matrix.width)
        # Float16 holds unshifted 16-bit values exactly, if each weight is 0 or 1.
        has_mask = self.largest_root == 1 and matrix.weight == matrix.count
        if passes.products is Products.ROUNDED and not (self.is_16_bit and keeps_mean and has_mask):
            peak = spread.peak * PEAK_GROWTH + np.sqrt(mean_square / matrix.width)
            noise = ANGLE_DEVIATIONS * ROUNDING_NOISE * (peak * self.largest_root)
            error += 2 * noise * np.sqrt(survey.last / matrix.weight)
        allowed = min(2 * self.options.rtol(matrix.precision), 1 / CLEAR_OF_ERROR) * survey.last
        allowed_in_trace = dropped_tolerance(self.options) * survey.dropped / OVERSTATED
        return bool(error < allowed and bound.of_trace * bound.unit * trace < allowed_in_trace)
