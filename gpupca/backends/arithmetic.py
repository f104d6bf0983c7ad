"""The kinds of arithmetic in which rows are multiplied, and the rounding error of each."""

from dataclasses import dataclass
from enum import Enum

UNIT = {"float32": 2.0**-24, "float64": 2.0**-53}
SMALLEST_NORMAL = {"float32": 2.0**-126, "float64": 2.0**-1022}


class Products(Enum):
    """The arithmetic in which blocks are multiplied. Their products are summed in float64."""

    STORED = "16-bit as stored"
    ROUNDED = "rounded float16"  # It takes one product, of values that were rounded at random.
    SPLIT = "split float16"  # It takes three products, of a high and a low part.
    SINGLE = "float32"
    DOUBLE = "float64"

    @property
    def dtype(self) -> str:
        """The dtype in which the shift is subtracted, and in which short sums are held."""
        return "float64" if self is Products.DOUBLE else "float32"


PACKED = Products.ROUNDED, Products.SPLIT  # These scale each column into float16's range.


@dataclass(frozen=True)
class ErrorBound:
    """The rounding error that a pass states, in multiples of the unit roundoff of `dtype`.

    The factors are empirical. docs/accuracy.md has the estimate that uses them, and the search that
    confirms them.
    """

    dtype: str
    of_columns: float = 128  # An eigenvalue errs by this much of the squared sizes of its columns.
    of_value: float = 64  # It also errs by this much of itself.
    of_trace: float = 16  # The sum of all eigenvalues errs by this much of itself.
    of_scores: float = 16  # A score errs by this much of its row's length times its direction's.

    @property
    def unit(self) -> float:
        return UNIT[self.dtype]


FLOAT64_BOUND = ErrorBound("float64", of_value=128)
# A triangle that was factored from products may have used half of the contract already.
SQUARED_TRIANGLE_BOUND = ErrorBound("float64", of_columns=256, of_value=256, of_trace=32)
FLOAT32_BOUND = ErrorBound("float32")
# Tensor cores truncate as they add, so the errors of the diagonal all have the same sign.
TENSOR_CORE_BOUND = ErrorBound("float32", of_trace=64)
# The kernels move their sums out of the tensor cores at least twice as often as cuBLAS can.
KERNEL_BOUND = ErrorBound("float32", of_trace=32)

# Rounding a value at random to float16 has a standard deviation of at most this share of it.
ROUNDING_NOISE = 2.0**-11
NOISE_DEVIATIONS = 5  # The estimate allows for this many. The same search confirms the choice.
