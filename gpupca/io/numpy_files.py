"""Read .npy and .npz files, without pickle."""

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

from gpupca.io.arrays import StoredArray
from gpupca.io.raw import column_major_blocks, row_major_blocks
from gpupca.io.shard import damage_named


def npy_arrays(path: Path) -> dict[str, StoredArray]:
    """Describe the one array of a .npy file."""
    with damage_named(path), path.open("rb") as file:
        return {"": _describe(path, file, path.stat().st_size, lambda: path.open("rb"))}


def npz_arrays(path: Path) -> dict[str, StoredArray]:
    """Describe the arrays of a .npz file, compressed or not."""
    arrays = {}
    with damage_named(path), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                reopen = partial(_open_member, path, member.filename)
                name = member.filename.removesuffix(".npy")
                arrays[name] = _describe(path, file, member.file_size, reopen)
    if {"format", "data", "shape"} <= arrays.keys():
        raise ValueError(f"{path} is a SciPy sparse matrix. Load it and pass it to gpupca.PCA.")
    return arrays


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        yield file


def _describe(
    path: Path, file: IO[bytes], size: int, reopen: Callable[[], AbstractContextManager[IO[bytes]]]
) -> StoredArray:
    version = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    offset = file.tell()
    # A longer file is refused too: a second np.save to one handle adds rows past the shape.
    expected = offset + math.prod(shape) * dtype.itemsize
    if size != expected and not dtype.hasobject:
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
