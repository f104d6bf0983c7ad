"""The refusal of work that cannot fit in memory, before it starts."""

from gpupca.backends import Backend

ALWAYS_FITS = 2**26  # This many bytes are taken for granted, to spare small fits a slow query.


def fits(backend: Backend, entries: float) -> bool:
    """Tell whether this many float64 entries can be allocated."""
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
