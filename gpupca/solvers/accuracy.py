"""Estimates of rounding error, and whether a result is within the contract."""

from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends import HostArray
from gpupca.backends.arithmetic import NOISE_DEVIATIONS, SMALLEST_NORMAL, UNIT, ErrorBound
from gpupca.data.options import Options
from gpupca.data.precision import PRECISIONS
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments

# A variance counts as resolved at this many times its error, whatever `tol` allows. The figure was
# chosen so that whitening is right to 0.1% even if the whole estimated error occurs.
CLEAR_OF_ERROR = 1000
SOLVER_ERROR = 4 * UNIT["float64"]  # LAPACK's eigenvalues err by about this share of the largest.


@dataclass(frozen=True)
class Rounding:
    """What a pass stated about its products. docs/accuracy.md derives the errors from this."""

    bound: ErrorBound
    sizes: HostArray  # (p,): These are the columns' summed squares, before centring.
    noise: HostArray  # (p,): No entry was rounded at random with a larger deviation.
    offset: HostArray  # (p,): Centring subtracts this vector's outer square.
    terms: int  # Each sum has this many.
    mean_squares: float = 0.0  # Uncentred products also hold these squares of the mean.

    @classmethod
    def of(cls, moments: Moments, columns: Columns) -> "Rounding":
        """Describe these products, for the columns as they are scaled."""
        _, sums, diagonal, *stated = moments.read_back
        (sizes, noise), scale = stated or (diagonal, 0 * sums), columns.scale
        offset = sums / np.sqrt(moments.weight)
        return cls(moments.bound, sizes / scale**2, noise / scale, offset / scale, moments.count)

    def without_noise(self) -> "Rounding":
        return replace(self, noise=0 * self.noise)

    def errors(self, values: HostArray, vectors: HostArray, kept: int) -> HostArray:
        """Return the error of each eigenvalue, and last that of any direction outside `vectors`.

        The error of a kept value also covers its vector's angle, times the gap to its neighbour.
        """
        bound, shares = self.bound, vectors**2
        offsets = (self.offset @ vectors) ** 2
        offsets = np.append(offsets, max(self.offset @ self.offset - offsets.sum(), 0))
        uncentred = np.append(values, values[-1]) + offsets
        spreads = np.append(self.sizes @ shares, self.sizes.max())
        errors = bound.unit * (bound.of_columns * spreads + bound.of_value * uncentred)
        errors += SOLVER_ERROR * values[0] + self.terms * SMALLEST_NORMAL[bound.dtype]
        if self.noise.any():
            errors += self._of_noise(values, shares, np.sqrt(uncentred), min(kept, len(values)))
        return np.asarray(errors)

    def _of_noise(
        self, values: HostArray, shares: HostArray, lengths: HostArray, kept: int
    ) -> HostArray:
        """Return the part of `errors` that comes from rounding the entries at random.

        Their errors are independent. So to first order, in the axes of the eigenvectors, entry
        (i, j) has a deviation of at most `lengths[i] * noise[j] + lengths[j] * noise[i]`.
        """
        variances, unseen = self.noise**2 @ shares, shares.shape[0] - shares.shape[1]
        of_unseen = max(self.noise @ self.noise - variances.sum(), 0) if unseen else 0.0
        noise = np.sqrt(np.append(variances, min(of_unseen, self.noise.max() ** 2)))
        errors = 2 * NOISE_DEVIATIONS * lengths * noise

        # A vector turns toward each other one by that entry over the gap between their values.
        # So a lone eigenvalue, which is about as far from all the others, collects all their noise.
        roots = np.sqrt(np.append(values, values[-1]))
        apart = np.abs(roots[:kept, None] - roots) + np.finfo(np.float64).tiny
        apart[np.arange(kept), np.arange(kept)] = np.inf
        apart[:, -1] = apart[:, -1] if unseen else np.inf
        sums = roots[:kept, None] + roots + np.finfo(np.float64).tiny
        weights = apart.min(axis=1, keepdims=True, initial=np.finfo(np.float64).max) / apart / sums
        turns = weights * (lengths[:kept, None] * noise + lengths * noise[:kept, None])
        of_rest = lengths[:kept] * np.sqrt(of_unseen) + lengths[-1] * noise[:kept] * np.sqrt(unseen)
        typical = np.hypot(np.linalg.norm(turns[:, :-1], axis=1), weights[:, -1] * of_rest)
        angles = typical + (NOISE_DEVIATIONS - 1) * turns.max(axis=1)
        errors[:kept] = np.maximum(errors[:kept], 2 * roots[:kept] * angles)
        return np.asarray(errors)

    def dropped_error(self, dropped: float, total: float) -> float:
        """Return the error of `dropped`, which is the total less the kept eigenvalues."""
        bound, uncentred = self.bound, np.sqrt(dropped + self.offset @ self.offset)
        of_products = bound.of_trace * self.sizes.sum() + bound.of_value * self.mean_squares
        of_noise = 2 * NOISE_DEVIATIONS * self.noise.max() * uncentred
        return float(bound.unit * of_products + of_noise + SOLVER_ERROR * total)


def dropped_tolerance(options: Options) -> float:
    """Return the relative error allowed in the dropped variance: that of a float32 variance."""
    return max(2 * PRECISIONS["float32"].rtol, options.tol)


def allowed_errors(singular_values: HostArray, columns: Columns, options: Options) -> HostArray:
    """Return the error that the contract allows in each singular value."""
    precision = columns.precision
    return np.asarray(
        options.rtol(precision) * singular_values + precision.atol * singular_values[0]
    )


def in_range(
    sums: HostArray, diagonal: HostArray, dtype: str, columns: Columns, options: Options
) -> bool:
    """Tell whether squares in that dtype neither overflowed nor vanished where it matters.

    A column whose squares vanished looks constant. In narrow products that is harmless while the
    other columns hold every kept component and more, as the error estimate covers underflow.
    """
    if not np.isfinite(sums.sum() + diagonal.sum() + columns.total_norm * columns.total_norm):
        return False
    is_narrow = dtype != "float64"
    if columns.precision.is_narrow and not is_narrow:
        return True
    vanished = diagonal < columns.count * SMALLEST_NORMAL[dtype] / UNIT[dtype]
    if is_narrow and columns.standardize:
        return not vanished.any()
    wanted = options.most_components(columns.weight, columns.count, columns.width)
    is_share = isinstance(options.n_components, float)
    if is_narrow and (1 if is_share else wanted) < np.count_nonzero(~vanished):
        return True
    return not (vanished.all() or (vanished & (sums != 0)).any())


def meets_contract(
    values: HostArray, errors: HostArray, kept: int, columns: Columns, options: Options
) -> bool:
    """Tell whether each kept eigenvalue is accurate, and no dropped one could displace it."""
    if columns.width - columns.rank_bound > 1:  # Any directions serve for tied zeros.
        kept = min(kept, columns.rank_bound)
    if kept == 0:
        return True
    if kept > len(values):
        return False
    if len(values) == columns.width:
        errors = errors[:-1]
    else:
        values = np.append(values, values[-1])
    last = values[kept - 1]
    allowed = 2 * options.rtol(columns.precision) * np.maximum(values, last)
    return bool(np.all(errors <= allowed + np.maximum(last - values, 0)))
