"""Refusing work that cannot fit in memory before it starts."""

from gpupca.backends import Backend

ALWAYS_FITS = 2**26


def fits(backend: Backend, entries: float) -> bool:
    """Whether that many float64 entries can be allocated."""
    return 8 * entries <= ALWAYS_FITS or 8 * entries <= backend.free_memory()


def too_large(backend: Backend, entries: float, what: str, remedy: str) -> ValueError:
    need, free = 8 * entries / 1e9, backend.free_memory() / 1e9
    limit = (
        f"only {free:,.1f} GB is free" if need > free else "that is past the solver's size limit"
    )
    return ValueError(
        f"{what} needs {need:,.1f} GB of memory on {backend.name}, and {limit}. {remedy}"
    )


def require(backend: Backend, entries: float, what: str, remedy: str) -> None:
    if not fits(backend, entries):
        raise too_large(backend, entries, what, remedy)
