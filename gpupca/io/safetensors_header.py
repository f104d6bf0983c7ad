"""The limits on a safetensors header. The library aborts the process if parsing exhausts memory."""

from pathlib import Path

from gpupca.io.limits import MIB, MOST_ITEMS, check_json, check_limit

# A model has at least 16 bytes of arrays for each column, so its names have room at any width.
_BASE_BYTES, _BYTES_PER_ARRAY_BYTE = 64 * MIB, 16
_MOST_BYTES = 100_000_000  # The format's own limit


def check_header(path: Path, shown: Path | None = None) -> None:
    """Refuse a header that is over a limit, naming the file `shown`. Call it before `safe_open`."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        array_bytes = path.stat().st_size - 8 - length
        if array_bytes < 0:
            return  # The library reports a file that is cut short, and parses nothing.
        limit = min(_BASE_BYTES + _BYTES_PER_ARRAY_BYTE * array_bytes, _MOST_BYTES)
        check_limit(shown or path, "bytes of header", length, limit)
        check_json(shown or path, file.read(length), MOST_ITEMS)
