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

# The error estimate in docs/accuracy.md holds only if no float32 accumulator runs over more rows
# than these. Longer ones silently missed the contract, by up to 9.7 and 8.6 times in trials.
SUM_ROWS, PRODUCT_ROWS = 128, 512
NARROW_PRODUCT_COLUMNS = 16  # torch's float32 product on a CPU was strongly biased at 8 columns.

# The remaining sizes were chosen for the reasons beside them, and follow from no hard limit.
MOST_SLICES, STACKED_ENTRIES = 128, 2**25  # They limit one batched product's float32 sum and size.
THIN = 32  # A product with at most this many result rows waits on memory, not on arithmetic.
CACHED_BLOCK = 2**18  # This many entries take 1 MB in float32, so they stay in a core's cache.
LARGE_BLOCK = 2**22  # This many entries take 32 MB in float64, and each thread holds a block.
# A block has this many rows for each row of its result, so that adding up results costs little.
ROWS_PER_RESULT, ROWS_PER_THIN_RESULT = 32, 8


class Backend:
    """An array library on one device."""

    largest_dense = 30_000  # LAPACK's 32-bit workspace sizes overflow near 32,768.
    takes_whole_spectrum = 512  # Below this chosen size, a dense eigensolve beats an iterative one.
    is_card = False
    tile_side = 4096  # A tile of an n x n matrix has enough work to hide its launches.
    is_mutable = True  # Its arrays can be written into.
    copy_traffic = 0  # A converted block stays in cache, so it never crosses the memory bus.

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

    @cached_property
    def f64(self) -> "Backend":
        """The backend that does this one's float64 work. It is another if this has no float64."""
        return self

    def for_products(self, products: Products) -> "Backend":
        return self.f64 if products is Products.DOUBLE else self

    @property
    def costs(self) -> Costs:
        return CPU

    def narrow_products(self, stored: str) -> list[Products]:
        """Return the narrow arithmetic that the generic passes can use on data of this dtype."""
        return [Products.SINGLE]

    def lasting(self) -> AbstractContextManager[bool]:
        """Return a context for making arrays to cache. It yields whether they may be kept."""
        return nullcontext(True)

    def scope(self) -> AbstractContextManager[Any]:
        """Return a context with full-precision arithmetic and no warnings of overflow."""
        return np.errstate(all="ignore")

    def free_memory(self) -> int:
        return available_memory()

    # Arrays in and out

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, "float32" if name == "float64" and not self.has_float64 else name)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def view(self, array: Array, differentiable: bool) -> tuple["Backend", Array]:
        """Return the backend that reads the caller's array best, and the array as it sees it."""
        return self, array

    def is_contiguous(self, array: Array) -> bool:
        return False

    def can_assign(self, array: Array) -> bool:
        """Tell whether results computed from this array can be written into place."""
        return bool(is_writeable_array(array))

    def to_host(self, array: Array) -> HostArray:
        return np.from_dlpack(array, device="cpu")

    def number(self, scalar: Array) -> float:
        return float(scalar)

    def from_host(self, array: HostArray) -> Array:
        return self.xp.asarray(array, device=self.device)

    def put(self, array: Array, dtype: str | None = None) -> Array:
        """Return an array of any backend on this one. It may share memory with the original."""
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
        """Return the column indices of each row's `count` smallest entries, in any order."""
        order = xpx.argpartition(block, count - 1, axis=1, xp=self.xp)
        return self.xp.asarray(order[:, :count], copy=True)  # A view would keep all of `order`.

    def medians(self, block: Array) -> Array:
        """Return the median of each column. The number of rows must be odd."""
        return self.xp.sort(block, axis=0, stable=False)[block.shape[0] // 2, :]

    def peak(self, block: Array) -> Array:
        """Return the largest magnitude in a block of floats, or NaN. It stays on the device."""
        return self.xp.maximum(self.xp.max(block), -self.xp.min(block))

    def largest(self, scalars: Sequence[Array]) -> Array:
        """Return the largest of some arrays of one entry, or NaN. It stays on the device."""
        return scalars[0] if len(scalars) == 1 else self.xp.max(self.xp.stack(scalars))

    def non_finite(self, block: Array) -> tuple[HostArray, ...] | None:
        """Return the rows and columns of NaN and infinite entries, or None if there are none."""
        if "float" not in self.dtype_name(block):
            return None
        finite = self.xp.isfinite(block)
        return None if bool(self.xp.all(finite)) else np.nonzero(~self.to_host(finite))

    def packed_bits(self, bits: Array) -> Array:
        """Pack each row of booleans into uint8, with its first bit highest, as NumPy does."""
        xp, (rows, count) = self.xp, bits.shape
        padding = self.zeros((rows, -count % 8), "uint8")
        bits = xp.concat([xp.astype(bits, xp.uint8), padding], axis=1)
        places = self.put(np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8))
        octets = xp.reshape(bits, (rows, bits.shape[1] // 8, 8))
        return xp.sum(octets * places, axis=2, dtype=xp.uint8)

    def differ(self, first: Array, second: Array) -> bool:
        return first.shape != second.shape or bool(self.xp.any(first != second))

    # Blocks

    def block_rows(self, rows: int, width: int, result_rows: int) -> int:
        """Return how many rows to put in a block that gives a result of (result_rows, width)."""
        is_thin = result_rows <= THIN
        wanted = result_rows * (ROWS_PER_THIN_RESULT if is_thin else ROWS_PER_RESULT)
        # Very long rows would leave the block too short for its result, so it gets twice the room.
        most = 2 * LARGE_BLOCK if not is_thin and width > 16 * result_rows else LARGE_BLOCK
        return max(CACHED_BLOCK // width, min(wanted, most // width), 2 * result_rows)

    def spans(self, rows: int, width: int, result_rows: int = 1) -> list[slice]:
        return even_spans(rows, -(-rows // self.block_rows(rows, width, result_rows)))

    def result_spans(self, rows: int, width: int) -> list[slice]:
        """Return the spans of rows for a pass that gives a result for each row."""
        return self.spans(rows, width, THIN)

    def longer(self, spans: list[slice]) -> list[slice]:
        """Return the spans to use instead if each block is a view, and so costs no memory."""
        return spans

    def share_out(
        self, work: Callable[[Iterable[slice]], Any], spans: Sequence[slice], workspace: int
    ) -> list[Any]:
        """Return `work(share)` for each worker's share of the spans. It needs `workspace` bytes."""
        return [work(spans)]

    def joined(self, function: Callable[[slice], Array], spans: Sequence[slice]) -> Array:
        """Return `function` of each span, one under another. The workers share the spans."""
        shares = self.share_out(lambda share: list(map(function, share)), spans, 0)
        return self.xp.concat([part for share in shares for part in share])

    def sharing(self, spans: Sequence[slice], workspace: int) -> AbstractContextManager[Any]:
        """Return a context to hold over a task that calls `share_out` with these arguments."""
        return nullcontext()

    def sparing_threads(self) -> AbstractContextManager[Any]:
        """Return a context in which small algebra wakes no threads that would slow a pass."""
        return nullcontext()

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        block = self.xp.astype(block, self.dtype(dtype), copy=False)
        return block if shift is None else block - shift

    def scale(self, block: Array, factors: Array) -> Array:
        """Multiply by a row or column of factors. A factor of 0 erases even NaN."""
        return self.xp.where(factors != 0, block * factors, 0.0)

    def weighted(self, block: Array, roots: Array) -> tuple[Array, Array | None]:
        """Return `block * roots` and `roots`, which is (n, 1). Rows of weight 0 may be dropped."""
        return self.scale(block, roots), roots

    # Products

    def column_sums(self, block: Array, factors: Array | None = None) -> Array:
        """Return the (p,) sum of the rows, each multiplied by its entry of `factors`, (n, 1)."""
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

    def row_squares(self, block: Array) -> Array:
        return self.xp.sum(block * block, axis=1)

    def row_norms(self, block: Array) -> Array:
        return self.xp.linalg.vector_norm(block, axis=1)

    def add_scaled(self, total: Array, term: Array, factor: float) -> Array:
        """Return `total + factor * term`, in the dtype of `total`, which may be overwritten."""
        total += factor * term
        return total

    def product(self, block: Array, vectors: Array) -> Array:
        return block @ vectors

    def square_product(self, matrix: Array, vectors: Array) -> Array:
        """Multiply a float64 matrix of the solver's own, such as a square, by a few vectors."""
        return matrix @ vectors

    def transposed_product(self, block: Array, scores: Array) -> Array:
        return block.T @ scores

    def symmetric_product(self, block: Array) -> Array:
        """Return `block.T @ block`."""
        if self.dtype_name(block) == "float64":
            return block.T @ block
        return self.sliced_product(block, PRODUCT_ROWS)

    def sliced_product(self, block: Array, rows: int) -> Array:
        """Return `block.T @ block`, with no accumulator running over more than `rows` rows."""
        most = min(MOST_SLICES, max(1, STACKED_ENTRIES // block.shape[1] ** 2))
        products = map(self.stacked_product, slices(self.xp, block, rows, most))
        total = next(products)
        for product in products:
            total = self.to_f64(total) + self.to_f64(product)
        return total

    def stacked_product(self, stack: Array) -> Array:
        return self.xp.sum(stack.mT @ stack, axis=0)

    def plus_diagonal(self, matrix: Array, diagonal: Array) -> Array:
        """Return a square matrix with this vector added to its diagonal. It may be overwritten."""
        identity = self.xp.eye(matrix.shape[0], dtype=matrix.dtype, device=self.device)
        return matrix + identity * diagonal

    def to_f64(self, array: Array) -> Array:
        return self.xp.astype(array, self.dtype("float64"), copy=False)

    # Decompositions, all in float64

    def eigh(self, matrix: Array, count: int | None = None) -> tuple[HostArray, Array]:
        """Return at least `count` eigenvalues, largest first, and their vectors as columns."""
        values, vectors = self.xp.linalg.eigh(matrix)
        return self.to_host(values)[::-1], self.xp.flip(vectors, axis=1)

    def cholesky(self, matrix: Array) -> Array:
        """Return the upper factor. Its diagonal has a NaN unless `matrix` is positive definite."""
        try:
            return self.xp.linalg.cholesky(matrix).T
        except ValueError:  # Each library's LinAlgError is a ValueError.
            return matrix * float("nan")

    def inverse_of_upper(self, upper: Array) -> Array:
        return self.xp.triu(self.xp.linalg.inv(upper))

    def svd(self, matrix: Array) -> tuple[HostArray, Array]:
        """Return the singular values, and the right singular vectors as columns."""
        _, values, rows = self.xp.linalg.svd(matrix, full_matrices=False)
        return self.to_host(values), rows.T

    def triangle(self, matrix: Array) -> Array:
        """Return the R of a QR decomposition."""
        return self.xp.linalg.qr(matrix)[1]

    def joint_triangle(self, first: Array, second: Array) -> Array:
        """Return the R of two such upper triangles, one above the other."""
        return self.triangle(self.xp.concat([first, second]))


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def even_spans(rows: int, count: int) -> list[slice]:
    """Cut the rows into at most `count` nearly equal spans. Long ones hold whole slices."""
    size = max(1, -(-rows // max(count, 1)))
    unit = PRODUCT_ROWS if size >= 16 * PRODUCT_ROWS else SUM_ROWS if size >= SUM_ROWS else 1
    size = rounded_up(size, unit)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def slices(xp: Any, block: Array, rows: int, most: int) -> Iterable[Array]:
    """Yield the block as stacks of at most `most` slices of `rows` rows, and then the remainder."""
    length, width = block.shape
    whole = length - length % rows
    for start in range(0, whole, rows * most):
        yield xp.reshape(block[start : min(start + rows * most, whole), :], (-1, rows, width))
    if whole < length:
        yield block[whole:, :][None, :, :]
