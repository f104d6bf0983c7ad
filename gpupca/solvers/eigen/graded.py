"""An SVD in which each value is as accurate as the columns that make it, however small they are."""

import numpy as np
from scipy.linalg import lapack

from gpupca.backends import HostArray

# A correction gains about 16 orders of magnitude, so these rounds cover all that float32 can hold.
CORRECTIONS = 6
FAR_LARGER = 1e3  # The trace of a value that is nearer than this changes no score's variance.
LARGEST_CORRECTION = 1e-10  # A larger correction would spoil the vectors' orthogonality.


def graded_svd(matrix: HostArray) -> tuple[HostArray, HostArray]:
    """Return the singular values, and the right singular vectors as columns.

    It is LAPACK's preconditioned Jacobi method (Drmač and Veselić 2008), for tall matrices.
    """
    is_wide = matrix.shape[0] < matrix.shape[1]
    # The options ask for pivoting of rows and columns, for one side's vectors, and for all values.
    values, left, right, work, _, _ = lapack.dgejsv(
        matrix.T if is_wide else matrix,
        joba=2,
        jobu=0 if is_wide else 3,
        jobv=3 if is_wide else 0,
        jobr=0,
        jobt=0,
        jobp=0,
    )
    values = values * (work[0] / work[1])
    return values, _uncorrelated(matrix, values, left) if is_wide else right


def _uncorrelated(matrix: HostArray, values: HostArray, vectors: HostArray) -> HostArray:
    """Take out of each vector the trace of far larger ones, which would swamp its scores."""
    divisors = np.where(values > 0, values, np.inf)
    is_far_larger = values[:, None] > FAR_LARGER * values
    for _ in range(CORRECTIONS):
        scores = matrix @ vectors
        traces = (scores / divisors).T @ scores / divisors[:, None]
        # The trace of a value that is almost 0 may be infinite, so a mask must not multiply it.
        is_usable = is_far_larger & (abs(traces) < LARGEST_CORRECTION)
        vectors = vectors - vectors @ np.where(is_usable, traces, 0.0)
    return vectors
