"""`Backend`: the primitives that the array API lacks or does slowly, with generic versions.

Each array library has a module that overrides some of them, and `lookup.py` finds the right one.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from importlib import import_module
from math import inf, sqrt
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import array_api_compat as compat
import array_api_extra as xpx
import numpy as np

from gpupca.backends.arithmetic import MatmulPrecision
from gpupca.backends.costs import CPU, Costs
from gpupca.backends.host_memory import available_memory

Array: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
T = TypeVar("T")

# The error estimate in docs/accuracy.md holds only if no float32 accumulator runs over more rows
# than these. Longer ones missed the contract unnoticed, by up to 9.7 and 8.6 times.
SUM_ROWS, PRODUCT_ROWS = 128, 512
FLOAT64_RUN = 4096  # Sums of 80,000 repeated rows missed float64's contract by 4 times.
LEAST_FLOAT32_COLUMNS = 16  # torch's float32 product on a CPU is strongly biased at 8 columns.

# Tuning choices, not hard limits.
MOST_SLICES, STACKED_ENTRIES = 128, 2**25  # per batched product
THIN = 32  # A product with at most this many vectors is bound by memory, not arithmetic.
CACHED_BLOCK = 2**18  # entries: 1 MB of float32, which stays in a core's cache
LARGE_BLOCK = 2**22  # entries: 32 MB of float64 for each thread
ROWS_PER_RESULT, ROWS_PER_THIN_RESULT = 32, 8  # Long blocks make summing their results cheap.
ALWAYS_FITS = 2**26  # bytes assumed to be free, which spares small fits a slow query

SAFE_NORM = 1e-140  # Above this, no square that matters underflows float64.
_SAFE_NORMS = {np.float64: SAFE_NORM, np.float32: 1e-12}
FOREIGN_FLOATS = ("bfloat16", "float8")  # prefixes of the dtypes that NumPy gets from ml_dtypes


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(FOREIGN_FLOATS):
        import_module("ml_dtypes")  # It adds their names. Version 0.7 takes 0.4 s to load.
    return np.dtype(name)


def to_numpy(array: Array) -> HostArray:
    """Return an array of any library as a NumPy array, which shares a CPU array's memory."""
    if isinstance(array, np.ndarray | np.generic) or compat.is_jax_array(array):
        return np.asarray(array)
    if compat.is_cupy_array(array):
        return np.asarray(array.get())
    if not compat.is_torch_array(array):
        return np.from_dlpack(array, device="cpu")
    if (name := str(array.dtype).removeprefix("torch.")).startswith(FOREIGN_FLOATS):
        integers = getattr(compat.array_namespace(array), f"int{8 * array.itemsize}")
        return to_numpy(array.detach().view(integers)).view(numpy_dtype(name))
    return np.asarray(array.numpy(force=True))


class Backend:
    """An array library on one device."""

    largest_dense = 30_000  # LAPACK's 32-bit workspace sizes overflow near 32,768.
    dense_eigh_below = 512  # For smaller matrices, a dense eigensolve beats an iterative one.
    is_gpu = False
    has_short_sums = False  # whether the BLAS is known to keep its accumulators short
    tile_side = 4096  # of an n x n matrix: enough work to hide a tile's launches
    is_mutable = True
    copy_traffic = 0  # Memory transfers for each converted entry. On a CPU it stays in cache.

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp, self.device = xp, device
        self._cache: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()

    @property
    def name(self) -> str:
        return str(self.device)

    @cached_property
    def has_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @property
    def f64(self) -> "Backend":
        """The backend that does this one's float64 work: itself, or NumPy if it has no float64."""
        return self

    @property
    def costs(self) -> Costs:
        return CPU

    def for_matmul(self, matmul: MatmulPrecision) -> "Backend":
        return self.f64 if matmul is MatmulPrecision.FLOAT64 else self

    def low_precisions(self, stored: str) -> list[MatmulPrecision]:
        """Return the precisions below float64 in which the library can multiply this dtype."""
        return [MatmulPrecision.FLOAT32]

    def scope(self) -> AbstractContextManager[Any]:
        """Return a context with this device current, no TF32 or autocast, and no NumPy warnings."""
        return np.errstate(all="ignore")

    def cacheable(self) -> AbstractContextManager[bool]:
        """Return a context for making arrays to cache. It yields whether they may be kept."""
        return nullcontext(True)

    def cached(self, owner: Any, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, which is kept for as long as `owner` lives, to save uploads."""
        kept, key = self._cache.setdefault(owner, {}), (key, self.has_float64)
        found: T | None = kept.get(key)
        if found is None:
            with self.cacheable() as may_keep:
                found = make()
            if may_keep:
                kept[key] = found
        return found

    def free_memory(self) -> int:
        return available_memory()

    # Arrays in and out

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, "float32" if name == "float64" and not self.has_float64 else name)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def view(self, array: Array, differentiable: bool) -> tuple["Backend", Array]:
        """Return the fastest backend that can read the array in place, and its view of it."""
        return self, array

    def is_contiguous(self, array: Array) -> bool:
        return False

    def can_assign(self, array: Array) -> bool:
        """Tell whether results computed from this array can be written into place."""
        return bool(compat.is_writeable_array(array))

    def to_host(self, array: Array) -> HostArray:
        return to_numpy(array)

    def number(self, scalar: Array) -> float:
        return float(scalar)

    def from_host(self, array: HostArray) -> Array:
        return self.xp.asarray(array, device=self.device)

    def holds(self, array: Array) -> bool:
        return compat.array_namespace(array) is self.xp and compat.device(array) == self.device

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        """Return an array of any backend on this one. It may share memory with the original."""
        if not self.holds(array):
            array = to_numpy(array)
            if array.dtype == np.float64 and (dtype == "float32" or not self.has_float64):
                array = array.astype(np.float32)
            array = self.from_host(array)
        return array if dtype is None else self.xp.astype(array, self.dtype(dtype), copy=False)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float64") -> Array:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def take_rows(self, array: Array, indices: Array) -> Array:
        return self.xp.take(array, self.asarray(indices), axis=0)

    def smallest(self, block: Array, count: int) -> Array:
        """Return the column indices of each row's `count` smallest entries, in any order."""
        order = xpx.argpartition(block, count - 1, axis=1, xp=self.xp)
        return self.xp.asarray(order[:, :count], copy=True)  # A view would keep all of `order`.

    def medians(self, block: Array) -> Array:
        """Return the median of each column. The number of rows must be odd."""
        return self.xp.sort(block, axis=0, stable=False)[block.shape[0] // 2, :]

    def absmax(self, block: Array) -> Array:
        """Return the largest magnitude in a block of floats, or NaN. It stays on the device."""
        return self.xp.maximum(self.xp.max(block), -self.xp.min(block))

    def largest(self, scalars: Sequence[Array]) -> Array:
        """Return the largest of some 0-D arrays, or NaN. It stays on the device."""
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
        places = self.asarray(np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8))
        octets = xp.reshape(bits, (rows, bits.shape[1] // 8, 8))
        return xp.sum(octets * places, axis=2, dtype=xp.uint8)

    def differ(self, first: Array, second: Array) -> bool:
        return first.shape != second.shape or bool(self.xp.any(first != second))

    # Blocks

    def _block_rows(self, rows: int, width: int, result_rows: int) -> int:
        is_thin = result_rows <= THIN
        wanted = result_rows * (ROWS_PER_THIN_RESULT if is_thin else ROWS_PER_RESULT)
        # Very long rows would leave the block too short for its result, so it gets twice the room.
        most = 2 * LARGE_BLOCK if not is_thin and width > 16 * result_rows else LARGE_BLOCK
        return max(CACHED_BLOCK // width, min(wanted, most // width), 2 * result_rows)

    def row_blocks(
        self, rows: int, width: int, result_rows: int = 1, are_views: bool = False
    ) -> list[slice]:
        """Cut the rows into blocks, for a product whose result has shape (result_rows, width).

        Blocks that `are_views` take no memory of their own, and may be longer.
        """
        return even_slices(rows, -(-rows // self._block_rows(rows, width, result_rows)))

    def map_blocks(
        self, work: Callable[[Iterable[slice]], T], blocks: Sequence[slice], workspace: int = 0
    ) -> list[T]:
        """Return `work` of each thread's run of blocks. A thread needs `workspace` bytes."""
        return [work(blocks)]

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
        dtype = None if self.dtype_name(block) == "float64" else xp.float32
        stacks = stacks_of(xp, block, SUM_ROWS, block.shape[0])
        partial = xp.concat([xp.sum(stack, axis=1, dtype=dtype) for stack in stacks])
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
        """Return `block @ vectors`, for a block of data in either memory order.

        A long sum is cut into runs, since one accumulator rounds equal terms all the same way.
        """
        (rows, inner), count, xp = block.shape, vectors.shape[1], self.xp
        if inner <= 2 * (run := self._longest_run(block, count)):
            return block @ vectors
        runs, whole = inner // run, inner // run * run
        stack = xp.permute_dims(xp.reshape(block[:, :whole], (rows, runs, run)), (1, 0, 2))
        total = xp.sum(stack @ xp.reshape(vectors[:whole, :], (runs, run, count)), axis=0)
        return total if whole == inner else total + block[:, whole:] @ vectors[whole:, :]

    def _longest_run(self, block: Array, count: int) -> int:
        """Return how many terms one accumulator may add, in a product with `count` vectors."""
        return FLOAT64_RUN if self.dtype_name(block) == "float64" else int(block.shape[1])

    def threaded_product(self, matrix: Array, vectors: Array) -> Array:
        """Return `matrix @ vectors`, on all threads even while a fit holds the BLAS to one."""
        return matrix @ vectors

    def symmetric_product(self, block: Array) -> Array:
        """Return `block.T @ block`."""
        if self.dtype_name(block) == "float64":
            return block.T @ block
        return self.sliced_product(block, PRODUCT_ROWS)

    def sliced_product(self, block: Array, rows: int) -> Array:
        """Return `block.T @ block`, with no accumulator running over more than `rows` rows."""
        most = min(MOST_SLICES, max(1, STACKED_ENTRIES // block.shape[1] ** 2))
        products = map(self.stacked_product, stacks_of(self.xp, block, rows, most))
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

    def r_factor(self, matrix: Array) -> Array:
        """Return the R of a QR decomposition."""
        return self.xp.linalg.qr(matrix)[1]

    def joint_r_factor(self, first: Array, second: Array) -> Array:
        """Return the R of two such upper triangles, one above the other."""
        return self.r_factor(self.xp.concat([first, second]))


def concat_blocks(
    backend: Backend, function: Callable[[slice], Array], blocks: Sequence[slice]
) -> Array:
    """Return `function` of each block, one under another."""
    runs = backend.map_blocks(lambda run: list(map(function, run)), blocks)
    return backend.xp.concat([result for run in runs for result in run])


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def even_slices(rows: int, count: int) -> list[slice]:
    """Cut the rows into at most `count` nearly equal slices, aligned to the accumulators."""
    size = max(1, -(-rows // max(count, 1)))
    unit = PRODUCT_ROWS if size >= 16 * PRODUCT_ROWS else SUM_ROWS if size >= SUM_ROWS else 1
    size = rounded_up(size, unit)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def stacks_of(xp: Any, block: Array, rows: int, most: int) -> Iterable[Array]:
    """Yield the block as stacks of at most `most` slices of `rows` rows, and then the remainder."""
    length, width = block.shape
    whole = length - length % rows
    for start in range(0, whole, rows * most):
        yield xp.reshape(block[start : min(start + rows * most, whole), :], (-1, rows, width))
    if whole < length:
        yield block[whole:, :][None, :, :]


# Memory, counted in float64 entries


def fits(backend: Backend, entries: float) -> bool:
    return 8 * entries <= ALWAYS_FITS or 8 * entries <= backend.free_memory()


def too_large(backend: Backend, entries: float, what: str, remedy: str) -> ValueError:
    need, free = 8 * entries / 1e9, backend.free_memory() / 1e9
    limit = f"only {free:,.1f} GB is free"
    cause = limit if need > free else "that is past the solver's size limit"
    message = f"{what} needs {need:,.1f} GB of memory on {backend.name}, and {cause}."
    return ValueError(f"{message} {remedy}")


def require(backend: Backend, entries: float, what: str, remedy: str) -> None:
    if not fits(backend, entries):
        raise too_large(backend, entries, what, remedy)


# Euclidean norms that neither overflow nor underflow


def unit_vectors(xp: Any, array: Array, axis: int) -> tuple[Array, Array]:
    """Return the vectors along `axis` at length 1, and their lengths. A zero vector stays zero."""
    if type(array) is np.ndarray and array.dtype.type in _SAFE_NORMS:
        # On the host, checking the plain norms costs no wait and saves three passes.
        with np.errstate(all="ignore"):
            plain = np.sqrt(np.einsum("...i,...i", *[np.moveaxis(array, axis, -1)] * 2))
        if np.all((plain > _SAFE_NORMS[array.dtype.type]) & (plain < inf)):
            return array / np.expand_dims(plain, axis), plain
    largest = xp.max(xp.abs(array), axis=axis, keepdims=True)
    is_zero = largest == 0
    scaled = array / xp.where(is_zero, 1.0, largest)
    relative = xp.where(is_zero, 1.0, xp.linalg.vector_norm(scaled, axis=axis, keepdims=True))
    return scaled / relative, xp.squeeze(largest * relative, axis=axis)


def column_norms(array: Array) -> Any:
    """Return the length of each column, on the host."""
    if isinstance(array, np.ndarray):
        plain = np.sqrt(np.einsum("ij,ij->j", array, array))  # einsum raises no warnings.
        if array.dtype == np.float64 and SAFE_NORM < plain.min(initial=1) <= plain.sum() < inf:
            return plain
    return to_numpy(unit_vectors(compat.array_namespace(array), array, 0)[1])


def norm(array: Array) -> float:
    """Return the root of the summed squares of a float64 array."""
    xp = np if isinstance(array, np.ndarray) else compat.array_namespace(array)
    flat = array if array.ndim == 1 else xp.reshape(array, (-1,))
    with np.errstate(all="ignore"):
        plain = sqrt(float(flat @ flat))
        if SAFE_NORM < plain < inf or flat.shape[0] == 0:
            return plain
        return float(unit_vectors(xp, flat, 0)[1])
