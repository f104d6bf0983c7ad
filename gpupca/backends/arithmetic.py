"""The precisions in which rows are multiplied, and the rounding error of each."""

from dataclasses import dataclass
from enum import Enum

UNIT = {"float32": 2.0**-24, "float64": 2.0**-53}  # the unit roundoff
SMALLEST_NORMAL = {"float32": 2.0**-126, "float64": 2.0**-1022}


class MatmulPrecision(Enum):
    """The precision in which blocks are multiplied. Their products are summed in float64."""

    STORED = "16-bit as stored"
    ROUNDED = "rounded float16"  # one product, of stochastically rounded values
    SPLIT = "split float16"  # three products, of a high and a low part
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, label: str) -> None:
        self.dtype = "float64" if label == "float64" else "float32"  # of shifts and short sums
        self.is_low = label != "float64"


PACKED = MatmulPrecision.ROUNDED, MatmulPrecision.SPLIT  # Rows are scaled and packed as float16.


@dataclass(frozen=True)
class ErrorBound:
    """The estimated rounding error of a pass, in multiples of the unit roundoff of `dtype`.

    The factors are empirical. docs/accuracy.md has the estimate that uses them, and the search that
    confirms them.
    """

    dtype: str
    unit: float
    column_factor: float = 128  # an eigenvalue's error, over the sums of squares of its columns
    value_factor: float = 64  # an eigenvalue's further error, over the eigenvalue
    trace_factor: float = 16  # the trace's error, over the trace
    score_factor: float = 16  # a score's error, over norm(row) * norm(component)


FLOAT64_BOUND = ErrorBound("float64", UNIT["float64"], value_factor=128)
# For R.T @ R. The factors are doubled, as R may itself be the Cholesky factor of such products.
SQUARED_R_BOUND = ErrorBound(
    "float64", UNIT["float64"], column_factor=256, value_factor=256, trace_factor=32
)
FLOAT32_BOUND = ErrorBound("float32", UNIT["float32"])
# Tensor cores truncate as they add, so the errors of the diagonal all have the same sign.
TENSOR_CORE_BOUND = ErrorBound("float32", UNIT["float32"], trace_factor=64)
# The kernels move their sums out of the tensor cores at least twice as often as cuBLAS can.
KERNEL_BOUND = ErrorBound("float32", UNIT["float32"], trace_factor=32)

ROUNDING_NOISE = 2.0**-11  # the largest relative deviation of stochastic rounding to float16
NOISE_DEVIATIONS = 5  # The estimate allows for this many deviations.
