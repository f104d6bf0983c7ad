"""Limits on the headers of files, checked before a parser can run out of memory or stack."""

import io
import zipfile
from itertools import accumulate
from pathlib import Path

import numpy as np

MIB = 2**20
# These limits were chosen to lie far above what any sound file needs.
MOST_DEPTH = 32
MOST_ITEMS = 2**20
_MOST_DIRECTORY_BYTES = 8 * MIB  # That is enough to list over 100,000 arrays.
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b",[]{}"))


class UnreadableError(ValueError):
    """A file that may be sound has a part that is too large, too deep or of a kind not read."""


def check_limit(path: Path, what: str, found: int, limit: int) -> None:
    """Refuse a file that has more than `limit` of `what`, such as "bytes of header"."""
    if found > limit:
        raise UnreadableError(
            f"{path} has {found:,} {what}, over the limit of {limit:,}. If it is not damaged, "
            "write it again with fewer or shorter names, and with its numbers in a few arrays."
        )


def check_json(path: Path, text: bytes, most_items: int) -> None:
    """Refuse JSON that is nested too deeply or has too many items, without parsing it."""
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_outside_strings = ~np.logical_xor.accumulate(codes == ord('"'))
    marks = codes[is_outside_strings].tobytes().translate(None, _NOT_PUNCTUATION)
    check_limit(path, "commas and brackets in its header", len(marks), most_items)
    depths = accumulate(1 if mark in b"[{" else -1 for mark in marks.replace(b",", b""))
    check_limit(path, "levels of nesting in its header", max(depths, default=0), MOST_DEPTH)


def zip_members(path: Path) -> list[zipfile.ZipInfo]:
    """List an archive's members. zipfile takes the directory in one read, which is limited here."""

    class LimitedFile(io.FileIO):
        def read(self, size: int | None = -1, /) -> bytes:
            check_limit(path, "bytes of directory", size or 0, _MOST_DIRECTORY_BYTES)
            return super().read(size)

    with LimitedFile(path) as file, zipfile.ZipFile(file) as archive:
        return archive.infolist()
