"""Estimates of rounding error, and whether a result is within the contract."""

from dataclasses import dataclass

import numpy as np

from gpupca.backends import HostArray, Products
from gpupca.core.columns import Columns
from gpupca.core.options import Options

UNIT = {"float32": 2.0**-24, "float64": 2.0**-53}
SMALLEST_NORMAL = {"float32": 2.0**-126, "float64": 2.0**-1022}


@dataclass(frozen=True)
class Rounding:
    """The size of the terms that were multiplied, from which their rounding error follows."""

    products: Products
    diagonal: HostArray  # of the summed products, before centring
    offset: HostArray  # the shifted column sums over the root of the weight, which centring removes
    terms: int  # in each sum

    @property
    def unit(self) -> float:
        return UNIT[self.products.dtype]

    def errors(self, values: HostArray, vectors: HostArray) -> HostArray:
        """The error of each eigenvalue, and a last entry for the directions not among `vectors`."""
        offsets = (self.offset @ vectors) ** 2
        spreads = np.append(self.diagonal @ vectors**2, self.diagonal.max())
        offsets = np.append(offsets, max(self.offset @ self.offset - offsets.sum(), 0))
        coherent = 128 if self.products is Products.DOUBLE else 64
        of_products = 128 * spreads + coherent * (np.append(values, values[-1]) + offsets)
        underflow = self.terms * SMALLEST_NORMAL[self.products.dtype]
        return np.asarray(self.unit * of_products + 4 * UNIT["float64"] * values[0] + underflow)

    @property
    def trace_error(self) -> float:
        return 16 * self.unit * float(self.diagonal.sum())


def allowed_errors(singular_values: HostArray, columns: Columns, options: Options) -> HostArray:
    """The contract, for each singular value."""
    precision = columns.precision
    return np.asarray(
        options.rtol(precision) * singular_values + precision.atol * singular_values[0]
    )


def in_range(
    sums: HostArray, diagonal: HostArray, count: int, products: Products, columns: Columns
) -> bool:
    """Whether the squares neither overflowed nor vanished: then a zero means a constant column."""
    if not np.isfinite(diagonal.sum() + columns.total_norm * columns.total_norm):
        return False
    if products is Products.DOUBLE and columns.precision.is_narrow:
        return True
    vanished = diagonal < count * SMALLEST_NORMAL[products.dtype] / UNIT[products.dtype]
    if products is not Products.DOUBLE and columns.standardize:
        return not vanished.any()
    return not (vanished.all() or (vanished & (sums != 0)).any())


def meets_contract(
    values: HostArray, errors: HostArray, kept: int, columns: Columns, options: Options
) -> bool:
    """Whether every kept eigenvalue is accurate, and no dropped one could displace or turn one."""
    if columns.width - columns.rank_bound > 1:  # tied exact zeros, in any directions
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
