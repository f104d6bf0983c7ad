"""Read a safetensors header within limits, since the library aborts if it runs out of memory."""

import json
from contextlib import suppress
from pathlib import Path

from gpupca.io.limits import MIB, MOST_ITEMS, check_json, check_limit

# A model has at least 16 bytes of arrays for each column, so its names have room at any width.
_BASE_BYTES, _BYTES_PER_ARRAY_BYTE = 64 * MIB, 16
_MOST_BYTES = 100_000_000  # This is the format's own limit.


def checked_header(path: Path, shown: Path | None = None) -> bytes:
    """Return the header's JSON, or refuse it under the name `shown`. Call it before `safe_open`."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        array_bytes = path.stat().st_size - 8 - length
        if array_bytes < 0:
            return b""  # The library reports a file that is cut short, and parses nothing.
        limit = min(_BASE_BYTES + _BYTES_PER_ARRAY_BYTE * array_bytes, _MOST_BYTES)
        check_limit(shown or path, "bytes of header", length, limit)
        header = file.read(length)
    check_json(shown or path, header, MOST_ITEMS)
    return header


def stored_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file of any name, and {} for any other file."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return dict(json.loads(checked_header(path))["__metadata__"])
    return {}
