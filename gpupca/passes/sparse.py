"""The passes over SciPy sparse matrices, in float64 and with short accumulators.

SciPy adds a column's entries one by one, which biases a long sum of equal terms.
"""

import operator
from collections.abc import Iterator
from functools import reduce
from math import isqrt

import numpy as np
import scipy.sparse

from gpupca.backends import HOST, Array, HostArray
from gpupca.backends.base import FLOAT64_RUN, PRODUCT_ROWS, even_slices, fits, rounded_up
from gpupca.backends.host import thread_limit
from gpupca.data.matrix import ALL, Matrix
from gpupca.data.sparse import sparse_array, sparse_matrix, sparse_rounded_off
from gpupca.passes.blocks import Passes

ENTRIES_PER_BLOCK = 2**21  # 24 MB in float64
ENTRIES_PER_THREAD = 2**16  # Fewer would not repay a thread's waking.
MOST_BLOCKS = 16  # Slicing across the compressed axis reads every index.
RESULT_COPIES = 8  # A thread holds about 3 copies of its result, and the rest is headroom.
EVEN_RATIO = 2  # Counts that follow Zipf's law have 5, and uniform ones 1.
COST_WITH_DENSE, COST_WITH_SPARSE = 30, 300  # of a multiply-add, in dense float32 ones
FULL_RATIO = 1 / 14  # A column with entries in more of the rows is faster to multiply as dense.
ENTRIES_PER_RESULT = 16  # With this many for each column, adding up runs of rows costs little.
ENTRIES_PER_PANEL = 2**14  # With fewer, a panel's calls cost more than its symmetry saves.


class SparsePasses(Passes):
    """The generic loops, over sparse blocks. They are bound by memory, so float32 gains little."""

    def seconds(self, matrix: Matrix, multiply_adds: float) -> float:
        cost = COST_WITH_DENSE * self.backend.costs.single
        return float(cost * sparse_array(matrix).nnz * multiply_adds)

    def syrk_seconds(self, matrix: Matrix) -> float:
        side, other = sorted((matrix.rows, matrix.width))
        multiply_adds = sparse_array(matrix).nnz ** 2 / other + side**2
        return float(COST_WITH_SPARSE * self.backend.costs.single * multiply_adds)

    def shift_for(self, mean: HostArray, deviation: HostArray) -> HostArray:
        # Only a column that is mostly filled already can have a mean this far above its spread.
        return np.where(np.abs(mean) > 2 * deviation, mean, 0)

    def _blocks(
        self, matrix: Matrix, result_rows: int, are_views: bool = False, transposed: bool = False
    ) -> tuple[list[slice], int]:
        """SciPy has no threads of its own, so ours share the blocks whenever memory allows."""
        length, width = (matrix.width, matrix.rows) if transposed else (matrix.rows, matrix.width)
        entries, limit = sparse_array(matrix).nnz, thread_limit()
        count = min(MOST_BLOCKS, -(-entries // ENTRIES_PER_BLOCK)) or 1
        count = rounded_up(count, min(limit, entries // ENTRIES_PER_THREAD) or 1)
        needed = RESULT_COPIES * result_rows * width
        return even_slices(length, count), 0 if fits(HOST, limit * needed) else 8 * needed

    def transposed(self, matrix: Matrix, shift: Array | None, factors: Array | None) -> Matrix:
        """Return Y.T as a sparse matrix of its own."""
        return sparse_matrix(self._columns(matrix, ALL, shift, factors).T.tocsr(), matrix.name)

    def _projection_blocks(self, matrix: Matrix, size: int) -> list[slice]:
        return self._blocks(matrix, 1)[0]

    def _read(
        self, matrix: Matrix, part: slice, shift: Array | None, columns: slice = ALL
    ) -> Array:
        block = row_slice(sparse_array(matrix), part)
        return shifted(block if columns is ALL else block[:, columns], shift)

    def _scaled(self, block: Array, factors: Array) -> Array:
        # A sparse diagonal holds no zeros, so a factor of 0 erases even NaN.
        diagonal = scipy.sparse.diags_array(factors.ravel(), format="csr")
        diagonal.eliminate_zeros()
        return diagonal @ block if factors.ndim == 2 else block @ diagonal

    def _block_moments(
        self, matrix: Matrix, part: slice, shift: Array | None, diagonal: bool
    ) -> list[Array]:
        block, roots = self._read(matrix, part, shift), matrix.root_weights(part, self.matmul)
        block = block if roots is None else self._scaled(block, roots)
        roots = np.ones(block.shape[0]) if roots is None else roots[:, 0]
        runs = list(short_columns(block))
        sums = sum(roots[part] @ run for part, run in runs)
        if diagonal:
            return [sums, sum(run.multiply(run).sum(axis=0) for _, run in runs)]
        return [sums, symmetric_product(block)]

    def _back_product(self, block: Array, scores: Array) -> Array:
        rows, width = block.shape
        runs = min(rows // FLOAT64_RUN, block.nnz // (ENTRIES_PER_RESULT * width))
        block = block.tocsr() if runs > 1 else block
        parts = (row_slice(block, run).T @ scores[run] for run in even_slices(rows, runs))
        return reduce(operator.iadd, parts)

    def _symmetric_product(self, block: Array) -> Array:
        return symmetric_product(block)


def shifted(block: Array, shift: HostArray | None) -> Array:
    """Return a sparse block less `shift`, in float64. Only the shifted columns are filled."""
    result = with_values(block, block.data.astype(np.float64, copy=False))
    if shift is None or not shift.any():
        return result
    ones = scipy.sparse.csr_array(np.ones((block.shape[0], 1)))
    result, rest = result - ones @ scipy.sparse.csr_array(shift[None, :]), sparse_rounded_off(block)
    return result if rest is None else result + rest


def has_even_columns(matrix: Matrix, count: int) -> bool:
    """Tell whether the `count` fullest columns are hardly fuller than the next, unlike words."""
    counts = np.sort(column_counts(sparse_array(matrix)))[::-1]
    return bool(counts[:count].mean() < EVEN_RATIO * counts[: 8 * count].mean())


def row_slice(block: Array, part: slice) -> Array:
    """Return these rows. Unlike SciPy's slice, those of a CSR array share its entries."""
    start, stop, _ = part.indices(block.shape[0])
    if stop - start == block.shape[0]:
        return block
    if block.format != "csr":
        return block[start:stop]
    entries, starts = slice(*block.indptr[[start, stop]]), block.indptr[start : stop + 1]
    parts = block.data[entries], block.indices[entries], starts - starts[0]
    return _sharing(type(block)((stop - start, block.shape[1])), *parts)


def with_values(block: Array, values: HostArray) -> Array:
    """Return a block with other values in the same places, whose indices it shares."""
    return _sharing(type(block)(block.shape), values, block.indices, block.indptr)


def _sharing(empty: Array, *parts: HostArray) -> Array:
    """Fill a block with views, which its constructor would copy. SciPy must never sort them."""
    empty.data, empty.indices, empty.indptr = (np.broadcast_to(part, part.shape) for part in parts)
    return empty


def short_columns(block: Array, start: int = 0) -> Iterator[tuple[slice, Array]]:
    """Yield runs of rows in which no column has many entries."""
    longest = min(block.shape[0], block.nnz)
    longest = column_counts(block).max() if longest > PRODUCT_ROWS else longest
    if longest <= PRODUCT_ROWS:
        yield slice(start, start + block.shape[0]), block
        return
    # A little room makes it likely that no run has to be cut again.
    block, count = block.tocsr(), -(-longest * 5 // (4 * PRODUCT_ROWS))
    for rows in even_slices(block.shape[0], count):
        yield from short_columns(row_slice(block, rows), start + rows.start)


def column_counts(block: Array) -> HostArray:
    if block.format == "csc":
        return np.asarray(np.diff(block.indptr))
    return np.bincount(block.indices, minlength=block.shape[1])


def symmetric_product(block: Array) -> HostArray:
    """Return `block.T @ block`, dense. Columns such as the commonest words go to the BLAS."""
    block, (rows, width) = block.tocsr(), block.shape
    is_full = column_counts(block) > FULL_RATIO * rows
    full_places, rest = np.flatnonzero(is_full), block
    full = block[:, full_places]
    if len(full_places):
        rest = with_values(block, np.where(is_full[block.indices], 0, block.data)).copy()
        rest.eliminate_zeros()
    panels = isqrt(min(rest.nnz // max(rows, 1), rest.nnz // ENTRIES_PER_PANEL))
    slices = even_slices(width, max(panels, 1))
    total, with_full = np.zeros((width, width)), np.zeros((width, len(full_places)))
    for run_rows, run in short_columns(rest):
        _add_upper(total, run, slices)
        _add_products(with_full, run, row_slice(full, run_rows), full_places)
    for part in slices:
        total[part.stop :, part] = total[part, part.stop :].T
    total[:, full_places], total[full_places] = with_full, with_full.T
    return total


def _add_upper(total: HostArray, run: Array, slices: list[slice]) -> None:
    """Add each panel of rows of `run.T @ run`, from the diagonal rightwards."""
    columns = run.T.tocsr()
    for part in slices:
        product, panel = row_slice(columns, part) @ run, total[part, part.start :]
        if 24 * product.nnz > panel.size:  # Adding by index costs about 24 times as much an entry.
            panel += product.toarray()
        else:
            entries = product.tocoo()
            panel[entries.coords] += entries.data
        run = run[:, part.stop - part.start :]


def _add_products(total: HostArray, run: Array, full: Array, places: HostArray) -> None:
    """Add the products of every column with the full ones, which are at these places."""
    for part in HOST.row_blocks(run.shape[0], len(places), len(places)) if len(places) else ():
        dense = row_slice(full, part).toarray()
        total += row_slice(run, part).T @ dense
        total[places] += HOST.symmetric_product(dense)
