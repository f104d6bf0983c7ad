"""Read .npy, .npz, .safetensors, .fvecs and .fbin, whose arrays lie in the file as plain bytes.

Files are read and not mapped, since mapped pages count as the process's memory.
"""

import io
import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gpupca.backends import HOST
from gpupca.io.arrays import ArrayShard, Members, StoredArray
from gpupca.io.model_file import FINGERPRINT_KEY, FORMAT, open_safetensors
from gpupca.io.shard import ReadOptions, check_header_size, parsing

SAFETENSORS_DTYPES = {
    **{"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BOOL": "bool"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The little-endian formats of the SIFT1M and Big ANN benchmarks
VECTOR_DTYPES = {".fvecs": "<f4", ".bvecs": "u1", ".fbin": "<f4", ".u8bin": "u1", ".i8bin": "i1"}
_MAX_NPY_HEADER = 10_000  # NumPy's own limit, which it checks only after reading
_MAX_ZIP_DIRECTORY = 2**23  # enough to list over 100,000 arrays

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def open_npy(path: Path, options: ReadOptions) -> ArrayShard:
    with parsing(path), path.open("rb") as file:
        array = _npy_array(path, file, path.stat().st_size, lambda: path.open("rb"))
    return ArrayShard(path, options, {"": array})


def open_npz(path: Path, options: ReadOptions) -> ArrayShard:
    arrays: Members = {}
    with parsing(path), open_zip(path) as archive:
        for member in archive.infolist():
            # NumPy gives other files in the archive as bytes, and macOS adds twins of its own.
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
                name, reopen = member.filename[:-4], partial(_open_member, path, member.filename)
                try:
                    with parsing(path), archive.open(member) as file:
                        arrays[name] = _npy_array(path, file, member.file_size, reopen)
                except ValueError as error:
                    arrays[name] = error
    if {"data", "shape"} <= arrays.keys() and getattr(arrays.get("format"), "shape", None) == ():
        raise ValueError(f"{path} is a sparse matrix. Fit scipy.sparse.load_npz(path) in Python.")
    return ArrayShard(path, options, arrays)


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    class LimitedFile(io.FileIO):  # zipfile takes the directory in one read.
        def read(self, size: int | None = -1, /) -> bytes:
            check_header_size(path, size or 0, _MAX_ZIP_DIRECTORY)
            return super().read(size)

    with LimitedFile(path) as file, zipfile.ZipFile(file) as archive:
        yield archive


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        yield file


def _npy_array(path: Path, file: IO[bytes], size: int, reopen: Opener) -> StoredArray:
    """Read the header of an array that takes `size` bytes, without pickle."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    prefix = file.read(2 if is_version_1 else 4)
    length = int.from_bytes(prefix, "little")
    check_header_size(path, length, _MAX_NPY_HEADER)
    parse = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    header = file.read(length).replace(b"'<f1'", b"'<V1'")  # np.save's name for float8_e5m2
    try:
        shape, is_fortran, dtype = parse(io.BytesIO(prefix + header))
    except MemoryError:  # Python's parser raises this at its limit of nesting.
        raise ValueError("its header is nested too deeply") from None
    offset = file.tell()
    expected = offset + math.prod(shape) * dtype.itemsize
    if size != expected and not dtype.hasobject:
        raise EOFError(f"it has {size:,} bytes, where one array of {shape} takes {expected:,}")
    read = _column_major_blocks if is_fortran else _row_major_blocks
    return _raw_array(path, offset, shape, None if dtype.hasobject else dtype, reopen, read)


def open_tensors(path: Path, options: ReadOptions) -> ArrayShard:
    """Open a .safetensors file. The library checks it, but gives neither offsets nor float8."""
    with parsing(path), open_safetensors(path) as checked, path.open("rb") as file:
        metadata, length = checked.metadata() or {}, int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    if metadata.get("format") == FORMAT:
        raise ValueError(f"{path} is a gpupca model, not data.")
    arrays: Members = {}
    for name in sorted(entries.keys() - {"__metadata__"}):
        kind, offset = entries[name]["dtype"], 8 + length + entries[name]["data_offsets"][0]
        dtype = HOST.dtype(SAFETENSORS_DTYPES[kind]) if kind in SAFETENSORS_DTYPES else None
        arrays[name] = _raw_array(path, offset, tuple(entries[name]["shape"]), dtype)
    shard = ArrayShard(path, options, arrays)
    shard.model = metadata.get(FINGERPRINT_KEY)
    return shard


def open_vectors(path: Path, options: ReadOptions) -> ArrayShard:
    """Open an .fbin, which starts with its shape, or an .fvecs, whose rows start with the width."""
    suffix, size = path.suffix.lower(), path.stat().st_size
    dtype, prefix = np.dtype(VECTOR_DTYPES[suffix]), 4 if suffix.endswith("vecs") else 0
    with parsing(path):
        first = np.fromfile(path, "<u4", 2).tolist()
        width, offset = (sum(first[:1]), 0) if prefix else (first[1], 8)  # An .fvecs may be empty.
        row_bytes = prefix + width * dtype.itemsize
        n_rows = size // row_bytes if prefix else first[0]
        if size != offset + n_rows * row_bytes:
            raise EOFError(f"its {size:,} bytes are not {n_rows:,} rows of {width:,} values")

    def blocks(step: int) -> Iterator[NDArray[Any]]:
        for block in _raw_array(path, offset, (n_rows, row_bytes), np.dtype("u1")).blocks(step):
            if (block[:, :prefix].view("<u4") != width).any():
                raise ValueError(f"{path} has rows of another length than {width}. Write it again.")
            yield np.ascontiguousarray(block[:, prefix:].view(dtype))

    return ArrayShard(path, options, {"": StoredArray((n_rows, width), dtype, blocks)})


def _row_major_blocks(file: Any, shape: tuple[int, ...], dtype: Any, step: int) -> Iterator[Any]:
    n_rows, row_shape = (math.prod(shape[:-1]), shape[-1:]) if len(shape) > 1 else (shape[0], ())
    for start in range(0, n_rows, step):
        block = np.empty((min(step, n_rows - start), *row_shape), dtype)
        _fill(block, file)
        yield block


def _column_major_blocks(file: Any, shape: tuple[int, ...], dtype: Any, step: int) -> Iterator[Any]:
    """Yield about `step` rows at a time of a Fortran-ordered array. The rows come in C order."""
    with ExitStack() as stack:
        if isinstance(file, zipfile.ZipExtFile):  # Each seek back would decompress from the start.
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
            file.seek(0)
        origin, length = file.tell(), shape[0]
        step = max(1, step // max(1, math.prod(shape[1:-1])))
        for start in range(0, length, step):
            runs = np.empty((math.prod(shape[1:]), min(step, length - start)), dtype)
            for index, run in enumerate(runs):
                file.seek(origin + (index * length + start) * dtype.itemsize)
                _fill(run, file)
            yield runs.reshape(*shape[:0:-1], -1).T.reshape(-1, shape[-1])


def _fill(block: NDArray[Any], file: Any) -> None:
    if file.readinto(block.reshape(-1).view(np.uint8)) != block.nbytes:
        raise EOFError("it ends before its last row")


def _raw_array(
    path: Path,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any] | None,
    reopen: Opener | None = None,
    read: Callable[..., Iterator[NDArray[Any]]] = _row_major_blocks,
) -> StoredArray:
    def blocks(step: int) -> Iterator[NDArray[Any]]:
        with parsing(path), reopen() if reopen else path.open("rb") as file:
            file.seek(offset)
            yield from read(file, shape, dtype, step)

    return StoredArray(shape, dtype, blocks)
