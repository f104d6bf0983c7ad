"""Sums over the rows of a SciPy sparse block, in which no accumulator runs long.

SciPy adds a column's entries one by one, which biases a long sum of equal terms.
"""

from collections.abc import Iterator
from math import isqrt

import numpy as np

from gpupca.backends import HOST, Array, HostArray
from gpupca.backends.base import PRODUCT_ROWS, even_spans

# A column with entries in over this share of the rows is made dense. A multiply-add of two sparse
# factors took about 14 times as long as one with a dense factor.
FULL_SHARE = 1 / 14
ENTRIES_PER_PANEL = 2**14  # With fewer, the calls for a panel cost more than its symmetry saves.


def row_span(block: Array, span: slice) -> Array:
    """Return these rows. Unlike SciPy's slice, those of a CSR array share its entries."""
    start, stop, _ = span.indices(block.shape[0])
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
    for rows in even_spans(block.shape[0], count):
        yield from short_columns(row_span(block, rows), start + rows.start)


def column_counts(block: Array) -> HostArray:
    if block.format == "csc":
        return np.asarray(np.diff(block.indptr))
    return np.bincount(block.indices, minlength=block.shape[1])


def symmetric_product(block: Array) -> HostArray:
    """Return `block.T @ block`, dense. Columns such as the commonest words go to the BLAS."""
    block, (rows, width) = block.tocsr(), block.shape
    is_full = column_counts(block) > FULL_SHARE * rows
    full_places, rest = np.flatnonzero(is_full), block
    full = block[:, full_places]
    if len(full_places):
        rest = with_values(block, np.where(is_full[block.indices], 0, block.data)).copy()
        rest.eliminate_zeros()
    panels = isqrt(min(rest.nnz // max(rows, 1), rest.nnz // ENTRIES_PER_PANEL))
    spans = even_spans(width, max(panels, 1))
    total, with_full = np.zeros((width, width)), np.zeros((width, len(full_places)))
    for run_rows, run in short_columns(rest):
        _add_upper(total, run, spans)
        _add_products(with_full, run, row_span(full, run_rows), full_places)
    for span in spans:
        total[span.stop :, span] = total[span, span.stop :].T
    total[:, full_places], total[full_places] = with_full, with_full.T
    return total


def _add_upper(total: HostArray, run: Array, spans: list[slice]) -> None:
    """Add each panel of rows of `run.T @ run`, from the diagonal rightwards."""
    columns = run.T.tocsr()
    for span in spans:
        product, panel = row_span(columns, span) @ run, total[span, span.start :]
        if 24 * product.nnz > panel.size:  # Adding by index costs about 24 times as much an entry.
            panel += product.toarray()
        else:
            entries = product.tocoo()
            panel[entries.coords] += entries.data
        run = run[:, span.stop - span.start :]


def _add_products(total: HostArray, run: Array, full: Array, places: HostArray) -> None:
    """Add the products of every column with the full ones, which are at these places."""
    for span in HOST.spans(run.shape[0], len(places), len(places)) if len(places) else ():
        dense = row_span(full, span).toarray()
        total += row_span(run, span).T @ dense
        total[places] += HOST.symmetric_product(dense)
