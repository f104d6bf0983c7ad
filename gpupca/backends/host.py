"""NumPy on the CPU, with threads that each take a run of row blocks.

Those threads work in place of the BLAS's own, and within its limit.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, cached_property
from itertools import takewhile
from math import isqrt
from typing import Any, Generic, TypeVar

import numpy as np
from scipy.linalg import eigh_tridiagonal, lapack
from threadpoolctl import ThreadpoolController

from gpupca.backends.base import (
    PRODUCT_ROWS,
    SUM_ROWS,
    Array,
    Backend,
    HostArray,
    concat_blocks,
    even_slices,
    numpy_dtype,
    rounded_up,
    to_numpy,
)

T = TypeVar("T")

SMALL_PRODUCT = 10**6  # Up to this many multiply-adds, OpenBLAS sums in one long accumulator.
LONGEST_VIEW = 2**15  # rows: OpenBLAS adds up its short accumulators in float32
SMALLEST_THREADED = 64  # OpenBLAS keeps a product of up to this side on one thread.

# Tuning choices, not hard limits.
LAPACK_PANEL = 64  # columns of workspace, with which LAPACK takes its blocked algorithms
QR_PANEL, REDUCTION_PANEL = 16, 16  # the fastest block tau for dtpqrt and dsytrd
FEW_PAIRS = 1 / 5  # Inverse iteration for a quarter of the pairs is as slow as finding them all.
WORST_RESIDUAL, WORST_OVERLAP = 8 * 2.0**-52, 1e-13  # Its vectors must match a full solve's.
WORKSPACE_PER_THREAD = 2**26  # bytes: a pass that needs more runs on the BLAS's threads
LARGEST_SERIAL_EIGH = 1024  # A larger eigensolve gains too much from threads to run on one.
CACHED = 2**13  # Below this many entries, a temporary copy costs less than a second call.
# The multiply-adds that repay a thread: one with its own accumulator, and one that fills a slice.
WORTH_A_THREAD, WORTH_A_WAKING = 10**8, 5 * 10**6


class Host(Backend):
    has_float64 = True
    tile_side = 256  # A tile and its temporaries stay in cache.

    def __init__(self) -> None:
        super().__init__(np, "cpu")

    @cached_property
    def has_short_sums(self) -> bool:  # type: ignore[override]
        return {library.internal_api for library in _blas().lib_controllers} == {"openblas"}

    def __reduce__(self) -> str:
        return "HOST"  # Dask's workers send back summaries that name their backend.

    def dtype(self, name: str) -> np.dtype[Any]:
        return numpy_dtype(name)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype.type.__name__ if array.dtype.kind == "f" else array.dtype.name)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def can_assign(self, array: Array) -> bool:
        return True

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        array = array if type(array) is np.ndarray else to_numpy(array)
        return array if dtype is None else array.astype(self.dtype(dtype), copy=False)

    def take_rows(self, array: Array, indices: Array) -> Array:
        return array[self.asarray(indices)]  # np.take would copy an array that is not in C order.

    def smallest(self, block: Array, count: int) -> Array:
        """Take the minimum of each group of columns, and partition only the best groups."""
        rows, width = block.shape
        depth = isqrt(width // count) // 2
        if depth < 4:
            return super().smallest(block, count)
        groups = width // depth
        minima = block[:, : depth * groups].reshape(rows, depth, groups)
        chosen = super().smallest(np.fmin.reduce(minima, axis=1), count)
        members = (chosen[:, :, None] + groups * np.arange(depth)).reshape(rows, count * depth)
        left_over = np.broadcast_to(np.arange(depth * groups, width), (rows, width % depth))
        columns = np.hstack([members, left_over])
        places = super().smallest(np.take_along_axis(block, columns, axis=1), count)
        return np.take_along_axis(columns, places, axis=1)

    def medians(self, block: Array) -> Array:
        columns = block.T.copy()  # NumPy sorts contiguous rows several times as fast.
        columns.sort()
        return columns[:, len(block) // 2]

    def absmax(self, block: Array) -> Array:
        # NumPy compares 16-bit floats several times more slowly than it converts them.
        block = block.astype(np.float32) if block.itemsize <= 2 else block
        return abs(block).max() if block.size < CACHED else np.maximum(block.max(), -block.min())

    def packed_bits(self, bits: Array) -> Array:
        return np.packbits(bits, axis=1)

    def row_blocks(
        self, rows: int, width: int, result_rows: int = 1, are_views: bool = False
    ) -> list[slice]:
        count = -(-rows // self._block_rows(rows, width, result_rows))
        if count > 1 or (rows >= result_rows and rows * width * result_rows > WORTH_A_THREAD):
            limit = thread_limit()
            count += -count % min(max(count, 2), limit)
            if are_views:
                count = min(count, rounded_up(max(count // 4, -(-rows // LONGEST_VIEW)), limit))
        return even_slices(rows, count)

    def map_blocks(
        self, work: Callable[[Iterable[slice]], Any], blocks: Sequence[slice], workspace: int = 0
    ) -> list[Any]:
        workers = _workers(blocks, workspace)
        return _run_partitioned(work, blocks, workers) if workers > 1 else [work(blocks)]

    def subtract(self, block: Array, shift: Array | None, dtype: str) -> Array:
        if shift is not None and block.dtype in (dtype, np.float64):
            return (block - shift).astype(dtype, copy=False)
        converted = block.astype(dtype, copy=False)
        if shift is not None:
            converted -= shift
        # NumPy multiplies without the BLAS unless one axis is contiguous.
        if converted.itemsize not in converted.strides or min(converted.strides) <= 0:
            return np.ascontiguousarray(converted)
        return converted

    def scale(self, block: Array, factors: Array) -> Array:
        scaled = block * factors
        (erased,) = np.nonzero(factors.reshape(-1) == 0)
        (scaled if factors.ndim == 2 else scaled.T)[erased] = 0
        return scaled

    def weighted(self, block: Array, roots: Array) -> tuple[Array, Array | None]:
        counts = roots[:, 0] != 0
        if not counts.all():
            block, roots = block[counts], roots[counts]
        return (block, None) if (roots == 1).all() else (block * roots, roots)

    def column_sums(self, block: Array, factors: Array | None = None) -> Array:
        rows, width = block.shape
        factors = np.ones(rows, block.dtype) if factors is None else factors[:, 0]
        if block.dtype == np.float64 and rows <= 2 * PRODUCT_ROWS:
            return factors @ block
        whole = rows - rows % SUM_ROWS
        stack = block[:whole].reshape(-1, SUM_ROWS, width)
        partial = factors[:whole].reshape(-1, 1, SUM_ROWS) @ stack
        return partial.sum(axis=(0, 1), dtype=np.float64) + factors[whole:] @ block[whole:]

    def column_squares(self, block: Array) -> Array:
        rows, width = block.shape
        whole = rows - rows % SUM_ROWS
        stack, rest = block[:whole].reshape(-1, SUM_ROWS, width), block[whole:]
        partial = np.einsum("sij,sij->sj", stack, stack)
        return partial.sum(axis=0, dtype=np.float64) + np.einsum("ij,ij->j", rest, rest)

    def row_squares(self, block: Array) -> Array:
        return np.einsum("ij,ij->i", block, block)

    def row_norms(self, block: Array) -> Array:
        return np.sqrt(np.vecdot(block, block))

    def _longest_run(self, block: Array, count: int) -> int:
        """OpenBLAS keeps its accumulators short, except in a small product of strided rows."""
        if not isinstance(block, np.ndarray):
            return int(block.shape[1])
        if block.strides[1] != block.itemsize and block.size * count <= SMALL_PRODUCT:
            return 256
        return block.shape[1] if self.has_short_sums else super()._longest_run(block, count)

    def threaded_product(self, matrix: Array, vectors: Array) -> Array:
        workers = min(_borrowed_threads(), matrix.size * vectors.shape[1] // WORTH_A_WAKING)
        if workers < 2:
            return matrix @ vectors
        blocks = even_slices(len(matrix), workers)
        return concat_blocks(self, lambda rows: self.product(matrix[rows], vectors), blocks)

    def symmetric_product(self, block: Array) -> Array:
        # Operands that share a buffer make this a syrk, and OpenBLAS keeps its accumulators short.
        if self.has_short_sums:
            return block.T @ block
        return super().symmetric_product(block)

    def plus_diagonal(self, matrix: Array, diagonal: Array) -> Array:
        matrix.flat[:: len(matrix) + 1] += diagonal
        return matrix

    def eigh(self, matrix: Array, count: int | None = None) -> tuple[HostArray, Array]:
        """Reduce the matrix to a tridiagonal one, and transform only the wanted vectors back."""
        size, largest = matrix.shape[0], float(np.abs(matrix.diagonal()).max(initial=0))
        if count is None or not 2 * count < size <= LARGEST_SERIAL_EIGH or not 0 < largest < np.inf:
            return super().eigh(matrix)
        # The default driver of SciPy's older versions can fail on tied values.
        with _threads_for_scipy(size), suppress(np.linalg.LinAlgError):
            # Unlike LAPACK's drivers, its steps do not guard against overflow and underflow.
            reflectors, diagonal, off_diagonal, tau, _ = lapack.dsytrd(
                matrix.T / largest, lower=1, lwork=REDUCTION_PANEL * size, overwrite_a=1
            )
            values, vectors = _top_of_tridiagonal(diagonal, off_diagonal, count)
            vectors = vectors[:, ::-1].copy()
            vectors[1:] = lapack.dormqr(
                "L", "N", reflectors[1:, :-1], tau, vectors[1:], LAPACK_PANEL * (count + 65)
            )[0]
            return largest * values[::-1], vectors
        return super().eigh(matrix)

    def r_factor(self, matrix: Array) -> Array:
        # LAPACK's recursive QR took half the time, but erred three times as much on repeated rows.
        return np.linalg.qr(matrix, mode="r")

    def joint_r_factor(self, first: Array, second: Array) -> Array:
        """Skip the zeros of square triangles, which saves four fifths of the arithmetic."""
        side = first.shape[1]
        if first.size < CACHED or not len(first) == len(second) == side:
            return super().joint_r_factor(first, second)
        with _threads_for_scipy(side):
            return np.ascontiguousarray(lapack.dtpqrt(side, QR_PANEL, first, second)[0])


HOST = Host()


def _workers(blocks: Sequence[slice], workspace: int) -> int:
    # Products with large results keep the BLAS's threads busy, and need only one workspace.
    if len(blocks) < 2 or workspace > WORKSPACE_PER_THREAD:
        return 1
    limit = thread_limit()
    return min(limit, len(blocks)) if 2 * len(blocks) >= limit else 1


def serial_blas(
    backend: Backend, blocks: Sequence[slice] | None = None, workspace: int = 0
) -> AbstractContextManager[Any]:
    """Return a context that keeps the BLAS's threads asleep, if ours will work on these blocks.

    Once woken by small algebra, they spin for a tenth of a second on the cores that ours need.
    """
    is_threaded = backend is HOST and (blocks is None or _workers(blocks, workspace) > 1)
    return single_threaded_blas() if is_threaded else nullcontext()


def _threads_for_scipy(side: int) -> AbstractContextManager[Any]:
    """SciPy has its own BLAS, whose threads would compete with NumPy's idle, spinning ones."""
    is_serial = SMALLEST_THREADED < side <= LARGEST_SERIAL_EIGH
    return single_threaded_blas() if is_serial else nullcontext()


def _top_of_tridiagonal(diagonal: Array, off_diagonal: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` largest pairs, ascending. Few vectors come by inverse iteration."""
    size = len(diagonal)
    if count <= FEW_PAIRS * size:
        values, failed = lapack.dsterf(diagonal, off_diagonal)
        one_block = np.ones(size, np.int32), np.full(size, size, np.int32)
        vectors, unconverged = lapack.dstein(diagonal, off_diagonal, values[-count:], *one_block)
        images = diagonal[:, None] * vectors
        images[1:] += off_diagonal[:, None] * vectors[:-1]
        images[:-1] += off_diagonal[:, None] * vectors[1:]
        rayleigh = np.vecdot(images.T, vectors.T)  # more accurate than `values`
        # Tied values can defeat inverse iteration, so its vectors are checked.
        residual = np.abs(images - rayleigh * vectors).max() / np.abs(values).max()
        overlap = np.abs(vectors.T @ vectors - np.eye(count)).max()
        if not (failed or unconverged) and residual <= WORST_RESIDUAL and overlap <= WORST_OVERLAP:
            order = np.argsort(rayleigh, kind="stable")
            return rayleigh[order], vectors[:, order]
    values, vectors = eigh_tridiagonal(diagonal, off_diagonal, check_finite=False)
    return values[-count:], vectors[:, -count:]


# Threads


class SharedSwitch(Generic[T]):
    """A process-wide setting. Of overlapping calls, the first sets it and the last restores it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[T]]) -> None:
        self.lock = threading.Lock()
        self.value: T | None = None
        self._setting = setting
        self._users = 0
        self._entered = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self._users == 0:
                self.value = self._entered.enter_context(self._setting())
            self._users += 1
        try:
            yield
        finally:
            with self.lock:
                self._users -= 1
                if self._users == 0:
                    self.value = None
                    self._entered.close()


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@cache
def _libraries(per_thread: bool) -> list[Any]:
    """Return the BLAS libraries in which each thread has a limit of its own, or else the others."""

    def is_per_thread(library: Any) -> bool:
        return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"

    return [library for library in _blas().lib_controllers if is_per_thread(library) == per_thread]


def _current_limit() -> int:
    return min((library.get_num_threads() for library in _blas().lib_controllers), default=1)


def _set_limit(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # threadpoolctl 3.8 then ignores all other threads, one of which may have to restore the limit.
    getattr(library, "clear_controlling_thread", lambda: None)()


@contextmanager
def _single_threaded(per_thread: bool) -> Iterator[None]:
    limits = [(library, library.get_num_threads()) for library in _libraries(per_thread)]
    changed = [(library, count) for library, count in limits if count > 1]
    try:
        for library, _ in changed:
            _set_limit(library, 1)
        yield
    finally:
        for library, count in changed:
            _set_limit(library, count)


@contextmanager
def _borrowing_threads() -> Iterator[int]:
    """Hold the process-wide BLAS libraries to one thread, and yield their earlier limit."""
    before = _current_limit()
    with _single_threaded(per_thread=False):
        yield before


_process_wide = SharedSwitch(_borrowing_threads)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    with _process_wide(), _single_threaded(per_thread=True):
        yield


def thread_limit() -> int:
    """Return how many threads the caller allows the BLAS, even while a fit has borrowed them."""
    with _process_wide.lock:
        return _process_wide.value or _current_limit()


def _borrowed_threads() -> int:
    """Return how many threads a fit has taken from the BLAS, or 0 while the BLAS has them."""
    return _process_wide.value or 0


@cache
def _pool() -> ThreadPoolExecutor:
    """Return a pool that keeps its threads, since a new thread begins on its parent's core."""
    return ThreadPoolExecutor(2**12, "gpupca")  # It starts a thread only when none is idle.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _run_partitioned(
    work: Callable[[Iterable[slice]], Any], slices: Sequence[slice], workers: int
) -> list[Any]:
    """Run `work` on fixed partitions, so that rounding does not depend on the threads' timing."""
    abandoned = threading.Event()

    def run(worker: int) -> Any:
        own = slices[len(slices) * worker // workers : len(slices) * (worker + 1) // workers]
        with np.errstate(all="ignore"), _single_threaded(per_thread=True):
            return work(takewhile(lambda _: not abandoned.is_set(), own))

    with single_threaded_blas():
        others = [_pool().submit(run, worker) for worker in range(1, workers)]
        try:
            return [run(0), *(other.result() for other in others)]
        finally:
            abandoned.set()
            wait(others)
