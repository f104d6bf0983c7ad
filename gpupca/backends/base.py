"""The primitives that the algorithms need, written for any array API library."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeAlias

import array_api_extra as xpx
import numpy as np
from array_api_compat import is_writeable_array

from gpupca.backends.arithmetic import Products
from gpupca.backends.costs import CPU, Costs
from gpupca.backends.host_memory import available_memory
from gpupca.backends.lookup import backend_of, restore

Array: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# The error estimate holds only while no float32 accumulator runs over more rows than these.
SUM_ROWS = 128
PRODUCT_ROWS = 512
MOST_SLICES = 128
# Some libraries' float32 products are strongly biased on fewer columns.
NARROW_PRODUCT_COLUMNS = 16
THIN = 32  # result rows, up to which a product waits on memory


class Backend:
    """An array library on one device."""

    largest_dense = 30_000  # LAPACK's 32-bit workspace sizes overflow near 32,768
    takes_whole_spectrum = 512  # below this size a dense eigensolve beats an iterative one
    is_card = False
    tile_side = 4096  # A tile of an n x n matrix has enough work to hide its launches.
    is_mutable = True  # whether its arrays can be written into
    copy_traffic = 0  # how often a converted block crosses the memory bus: here it stays in cache

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.xp.__name__, self.name)

    @property
    def name(self) -> str:
        return str(self.device)

    @cached_property
    def has_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @property
    def f64(self) -> "Backend":
        """The backend that does this one's float64 work. It is another if this has no float64."""
        return self

    def for_products(self, products: Products) -> "Backend":
        return self.f64 if products is Products.DOUBLE else self

    @property
    def costs(self) -> Costs:
        return CPU

    @property
    def kernels(self) -> Any:
        """The kernels that replace the generic passes on this device, if there are any."""
        return None

    def narrow_products(self, stored: str) -> list[Products]:
        """What the generic passes can use in place of float64, on data stored in that dtype."""
        return [Products.SINGLE]

    def lasting(self) -> AbstractContextManager[bool]:
        """A context in which to make arrays for later calls. It gives whether they may be kept."""
        return nullcontext(True)

    def scope(self) -> AbstractContextManager[Any]:
        """Full-precision arithmetic on this device. Overflow is found in results, not warned of."""
        return np.errstate(all="ignore")

    def free_memory(self) -> int:
        return available_memory()

    # Arrays in and out

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, "float32" if name == "float64" and not self.has_float64 else name)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def view(self, array: Array, differentiable: bool) -> tuple["Backend", Array]:
        """The caller's array as it is best read, and the backend of that view."""
        return self, array

    def is_contiguous(self, array: Array) -> bool:
        return False

    def can_assign(self, array: Array) -> bool:
        """Whether results computed from this array can be written into place."""
        return bool(is_writeable_array(array))

    def to_host(self, array: Array) -> HostArray:
        return np.from_dlpack(array, device="cpu")

    def number(self, scalar: Array) -> float:
        return float(scalar)

    def from_host(self, array: HostArray) -> Array:
        return self.xp.asarray(array, device=self.device)

    def put(self, array: Array, dtype: str | None = None) -> Array:
        """An array of any backend, here. It may share memory with the original."""
        origin = backend_of(array)
        if origin is not self:
            array = origin.to_host(array)
            if array.dtype == np.float64 and (dtype == "float32" or not self.has_float64):
                array = array.astype(np.float32)
            array = self.from_host(array)
        return array if dtype is None else self.xp.astype(array, self.dtype(dtype), copy=False)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float64") -> Array:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def take_rows(self, array: Array, indices: Array) -> Array:
        return self.xp.take(array, self.put(indices), axis=0)

    def smallest(self, block: Array, count: int) -> Array:
        """The columns of each row's `count` smallest entries, in any order."""
        order = xpx.argpartition(block, count - 1, axis=1, xp=self.xp)
        return self.xp.asarray(order[:, :count], copy=True)  # a view would keep all of `order`

    def medians(self, block: Array) -> Array:
        """The median of each column, for an odd number of rows."""
        return self.xp.sort(block, axis=0, stable=False)[block.shape[0] // 2, :]

    def peak(self, block: Array) -> Array:
        """The largest magnitude in a block of floats, or NaN, without waiting for the device."""
        return self.xp.maximum(self.xp.max(block), -self.xp.min(block))

    def largest(self, scalars: Sequence[Array]) -> Array:
        """The largest of some arrays of one entry, or NaN, without waiting for the device."""
        return scalars[0] if len(scalars) == 1 else self.xp.max(self.xp.stack(scalars))

    def non_finite(self, block: Array) -> tuple[HostArray, ...] | None:
        """The rows and columns of NaN and infinite entries, if there are any."""
        if "float" not in self.dtype_name(block):
            return None
        finite = self.xp.isfinite(block)
        return None if bool(self.xp.all(finite)) else np.nonzero(~self.to_host(finite))

    def differ(self, first: Array, second: Array) -> bool:
        return first.shape != second.shape or bool(self.xp.any(first != second))

    # Blocks

    def block_rows(self, rows: int, width: int, result_rows: int) -> int:
        """Rows in a block, from which `result_rows` rows of the same width are computed.

        For a thin result, a block stays in cache. Otherwise it outweighs the cost of adding that.
        """
        if result_rows <= THIN:
            return max(2**18 // width, min(8 * result_rows, 2**22 // width), 2 * result_rows)
        entries = 2**23 if width > 16 * result_rows else 2**22
        return max(2**18 // width, min(32 * result_rows, entries // width), 2 * result_rows)

    def spans(self, rows: int, width: int, result_rows: int = 1) -> list[slice]:
        return even_spans(rows, -(-rows // self.block_rows(rows, width, result_rows)))

    def result_spans(self, rows: int, width: int) -> list[slice]:
        """The spans in which to compute something of each row."""
        return self.spans(rows, width, THIN)

    def longer(self, spans: list[slice]) -> list[slice]:
        """The spans to use where a block is a view, and so costs no memory."""
        return spans

    def share_out(
        self, work: Callable[[Iterable[slice]], Any], spans: Sequence[slice], workspace: int
    ) -> list[Any]:
        """`work` on each worker's share of the spans. A worker needs `workspace` bytes."""
        return [work(spans)]

    def sharing(self, spans: Sequence[slice], workspace: int) -> AbstractContextManager[Any]:
        """Held over a whole task that calls `share_out` like this, with small algebra between."""
        return nullcontext()

    def sparing_threads(self) -> AbstractContextManager[Any]:
        """Held over small algebra that comes just before a pass."""
        return nullcontext()

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        block = self.xp.astype(block, self.dtype(dtype), copy=False)
        return block if shift is None else block - shift

    def scale(self, block: Array, factors: Array) -> Array:
        """Multiply by a row or column of factors. A factor of 0 erases even NaN."""
        return self.xp.where(factors != 0, block * factors, 0.0)

    def weighted(self, block: Array, roots: Array) -> tuple[Array, Array | None]:
        """The rows times this column, and the column. Rows that it erases may be left out."""
        return self.scale(block, roots), roots

    # Products

    def column_sums(self, block: Array, factors: Array | None = None) -> Array:
        """The sum of the rows, each times its entry in a column of `factors`."""
        xp, block = self.xp, block if factors is None else block * factors
        if self.dtype_name(block) == "float64":
            return xp.sum(block, axis=0)
        stacks = slices(xp, block, SUM_ROWS, block.shape[0])
        partial = xp.concat([xp.sum(stack, axis=1, dtype=xp.float32) for stack in stacks])
        if self.has_float64:
            return xp.sum(partial, axis=0, dtype=xp.float64)
        while (half := partial.shape[0] // 2) > 0:
            paired = partial[:half, :] + partial[half : 2 * half, :]
            partial = xp.concat([paired, partial[-1:, :]]) if partial.shape[0] % 2 else paired
        return partial[0, :]

    def column_squares(self, block: Array) -> Array:
        return self.column_sums(block * block)

    def row_norms(self, block: Array) -> Array:
        return self.xp.linalg.vector_norm(block, axis=1)

    def product(self, block: Array, vectors: Array) -> Array:
        return block @ vectors

    def square_product(self, matrix: Array, vectors: Array) -> Array:
        """The product of a formed float64 matrix with a few vectors."""
        return matrix @ vectors

    def transposed_product(self, block: Array, scores: Array) -> Array:
        return block.T @ scores

    def symmetric_product(self, block: Array) -> Array:
        """`block.T @ block`."""
        if self.dtype_name(block) == "float64":
            return block.T @ block
        return self.sliced_product(block, PRODUCT_ROWS)

    def sliced_product(self, block: Array, rows: int) -> Array:
        """`block.T @ block`, with no accumulator running over more than `rows` rows."""
        most = min(MOST_SLICES, max(1, 2**25 // block.shape[1] ** 2))
        products = map(self.stacked_product, slices(self.xp, block, rows, most))
        total = next(products)
        for product in products:
            total = self.to_f64(total) + self.to_f64(product)
        return total

    def stacked_product(self, stack: Array) -> Array:
        return self.xp.sum(stack.mT @ stack, axis=0)

    def to_f64(self, array: Array) -> Array:
        return self.xp.astype(array, self.dtype("float64"), copy=False)

    # Decompositions, all in float64

    def eigh(self, matrix: Array, count: int | None = None) -> tuple[HostArray, Array]:
        """Eigenvalues from the largest down, and their vectors as columns: `count` or more."""
        values, vectors = self.xp.linalg.eigh(matrix)
        return self.to_host(values)[::-1], self.xp.flip(vectors, axis=1)

    def cholesky(self, matrix: Array) -> Array:
        """The upper factor of a positive definite matrix. Of any other, its diagonal has a NaN."""
        try:
            return self.xp.linalg.cholesky(matrix).T
        except ValueError:  # the libraries' LinAlgError is one
            return matrix * float("nan")

    def inverse_of_upper(self, upper: Array) -> Array:
        """The inverse of a factor that `cholesky` gave."""
        return self.xp.triu(self.xp.linalg.inv(upper))

    def svd(self, matrix: Array) -> tuple[HostArray, Array]:
        """Singular values, and the right singular vectors as columns."""
        _, values, rows = self.xp.linalg.svd(matrix, full_matrices=False)
        return self.to_host(values), rows.T

    def triangle(self, matrix: Array) -> Array:
        """The R of a QR decomposition."""
        return self.xp.linalg.qr(matrix)[1]


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def even_spans(rows: int, count: int) -> list[slice]:
    """At most `count` spans of nearly equal length, in whole slices where they are long."""
    size = max(1, -(-rows // max(count, 1)))
    unit = PRODUCT_ROWS if size >= 16 * PRODUCT_ROWS else SUM_ROWS if size >= SUM_ROWS else 1
    size = rounded_up(size, unit)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def slices(xp: Any, block: Array, rows: int, most: int) -> Iterable[Array]:
    """The block as stacks of at most `most` slices of `rows` rows, and then the remainder."""
    length, width = block.shape
    whole = length - length % rows
    for start in range(0, whole, rows * most):
        yield xp.reshape(block[start : min(start + rows * most, whole), :], (-1, rows, width))
    if whole < length:
        yield block[whole:, :][None, :, :]
