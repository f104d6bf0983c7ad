"""The digits that 64-bit integers lose as float64, which matter under a large mean."""

from gpupca.backends.base import Array, Backend

LONG_INTEGERS = ("int64", "uint64")
LARGEST_EXACT = 2.0**53
LOW_PART = 2**11  # Without its last 11 bits, every 64-bit integer is a float64.
# Integers whose range is under this fraction of their size keep at most half of float64's 53 bits.
LEAST_RANGE = 2.0**-26


def check_integer_range(least: int, largest: int, place: str) -> None:
    """Refuse integers with these extremes if converting them to float64 would blur them."""
    size = max(largest, -least)
    if size > LARGEST_EXACT and 0 < largest - least < LEAST_RANGE * size:
        raise ValueError(
            f"{place} holds integers from {least} to {largest}, which float64 cannot tell apart "
            f"accurately. Subtract {least} from them first."
        )


def rounded_off(backend: Backend, block: Array) -> Array | None:
    """Return `block - float64(block)` exactly, or None if that is all zeros."""
    xp = backend.xp
    if backend.dtype_name(block) not in LONG_INTEGERS or 0 in block.shape:
        return None
    if max(float(xp.max(block)), -float(xp.min(block))) < LARGEST_EXACT:
        return None
    low = block % LOW_PART
    return backend.to_f64(low) - (backend.to_f64(block) - backend.to_f64(block - low))
