"""Which passes can serve some rows: a card's kernels, and the generic loops."""

from collections.abc import Iterator
from dataclasses import replace

from gpupca.backends.arithmetic import Products
from gpupca.backends.base import Array, Backend
from gpupca.backends.passes import Passes
from gpupca.backends.rows import Rows


def float64_passes(backend: Backend) -> Passes:
    return Passes(backend, Products.DOUBLE)


def narrow_passes(rows: Rows) -> list[Passes]:
    """The passes in less than float64 that the device offers for these rows."""
    backend = rows.backend
    kernels = [] if backend.kernels is None else backend.kernels.passes_for(rows)
    loops = backend.narrow_products(rows.reader.dtype)
    return [*kernels, *(Passes(backend, products) for products in loops)]


def projection_passes(rows: Rows, dtype: str, is_small: bool) -> Iterator[Passes]:
    """The passes to try in turn for results of that dtype. The last are float64.

    On small input, float32 loops save less than their error check costs.
    """
    backend = rows.backend
    if dtype != "float64":
        if backend.kernels is not None and backend.kernels.passes_for(rows):
            yield backend.kernels.split
        is_worthwhile = not (is_small and backend.has_float64)
        if is_worthwhile and Products.SINGLE in backend.narrow_products("float32"):
            yield Passes(backend, Products.SINGLE)
    yield float64_passes(backend)


def row_lengths(rows: Rows, shift: Array | None, passes: Passes) -> Array:
    """The lengths of the shifted rows. Host rows are measured on the host, and not sent twice."""
    if rows.is_sent:
        rows, passes = replace(rows, backend=rows.storage), Passes(rows.storage, Products.SINGLE)
    return passes.row_lengths(rows, shift)
