"""Read .npy and .npz files, without pickle."""

import io
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from gpupca.io.arrays import Members, StoredArray
from gpupca.io.limits import UnreadableError, check_limit, zip_members
from gpupca.io.raw import column_major_blocks, row_major_blocks
from gpupca.io.shard import damage_named

_MOST_HEADER_BYTES = 10_000  # This is NumPy's own limit, which it checks only after reading.


def npy_arrays(path: Path) -> dict[str, StoredArray]:
    """Describe the one array of a .npy file."""
    with damage_named(path), path.open("rb") as file:
        return {"": _describe(path, file, path.stat().st_size, lambda: path.open("rb"))}


def npz_arrays(path: Path) -> Members:
    """Describe the arrays of a .npz file, compressed or not."""
    arrays: dict[str, StoredArray | ValueError] = {}
    with damage_named(path):
        members = zip_members(path)
    with damage_named(path), zipfile.ZipFile(path) as archive:
        for member in members:
            name = member.filename.removesuffix(".npy")
            # NumPy gives other files in the archive as bytes, and macOS adds twins of its own.
            if name == member.filename or name.startswith("__MACOSX/"):
                arrays[member.filename] = StoredArray((), None, lambda _: iter(()))
                continue
            reopen = partial(_open_member, path, member.filename)
            try:
                with damage_named(path), archive.open(member) as file:
                    arrays[name] = _describe(path, file, member.file_size, reopen)
            except ValueError as error:
                arrays[name] = error
    return arrays


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        yield file


def _describe(
    path: Path, file: IO[bytes], size: int, reopen: Callable[[], AbstractContextManager[IO[bytes]]]
) -> StoredArray:
    """Read the header of an array that takes `size` bytes. `reopen` gives the file again later."""
    is_first_version = npy.read_magic(file) == (1, 0)
    prefix = file.read(2 if is_first_version else 4)
    length = int.from_bytes(prefix, "little")
    check_limit(path, "bytes of header", length, _MOST_HEADER_BYTES)
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = parse(io.BytesIO(prefix + file.read(length)))
    except MemoryError:  # Python's parser raises this at its limit of nesting.
        raise ValueError("its header is nested too deeply") from None
    offset = file.tell()
    # A longer file is refused too: a second np.save to one handle adds rows past the shape.
    expected = offset + math.prod(shape) * dtype.itemsize
    if size != expected and not dtype.hasobject:
        file.seek(min(size, expected))
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise UnreadableError(
                f"{path} holds several arrays, saved one after another: it has {size:,} bytes, "
                f"where shape {shape} takes {expected:,}. Save each to a file of its own."
            )
        raise EOFError(f"it has {size:,} bytes, where shape {shape} takes {expected:,}")

    def blocks(step: int) -> Iterator[NDArray[Any]]:
        with damage_named(path), reopen() as source:
            source.seek(offset)
            if not fortran_order:
                yield from row_major_blocks(source, shape, dtype, step)
            elif isinstance(source, zipfile.ZipExtFile):
                # Each seek back in an archive would unpack it from the start.
                with tempfile.TemporaryFile() as unpacked:
                    shutil.copyfileobj(source, unpacked)
                    unpacked.seek(0)
                    yield from column_major_blocks(unpacked, shape, dtype, step)
            else:
                yield from column_major_blocks(source, shape, dtype, step)

    return StoredArray(shape, None if dtype.hasobject else dtype, blocks)
