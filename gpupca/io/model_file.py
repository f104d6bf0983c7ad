"""Store a model as one safetensors file, with a JSON description, a version and a checksum."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from gpupca.io.atomic import atomic_path
from gpupca.io.shard import check_header_size

FORMAT = "gpupca"
VERSION = 3
# A reader of version 1 would ignore these arrays and give wrong scores. A file without them is
# written as version 1, which earlier releases open.
NEW_IN_VERSION_2 = {"scale", "rotation"}
NEW_IN_VERSION_3 = {"Compressor", "half_life"}  # Version 2 lacks the newer codes and parameters.
FINGERPRINT_KEY = "gpupca.model"  # in the metadata of a file of scores
# A model has 16 bytes of arrays or more for each column, so its names have room at any width.
_BASE_BYTES, _BYTES_PER_ARRAY_BYTE, _FORMAT_LIMIT = 2**26, 16, 100_000_000

Arrays = dict[str, np.ndarray[Any, Any]]


def open_safetensors(path: Path) -> Any:
    """Return `safe_open` of a file whose header is within the limit."""
    _check_header(path, path)
    return safe_open(path, "numpy")


def _check_header(path: Path, shown: Path) -> None:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
    if (array_bytes := path.stat().st_size - 8 - length) >= 0:  # The library refuses any other.
        limit = min(_BASE_BYTES + _BYTES_PER_ARRAY_BYTE * array_bytes, _FORMAT_LIMIT)
        check_header_size(shown, length, limit)


def is_model(path: Path) -> bool:
    with suppress(OSError, ValueError, SafetensorError):
        if path.suffix.lower() == ".safetensors":
            with open_safetensors(path) as file:
                return bool((file.metadata() or {}).get("format") == FORMAT)
    return False


def _checksum(description: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], description: dict[str, Any], arrays: Arrays) -> None:
    text = json.dumps(description, sort_keys=True)
    # The checksum must be of the bytes as they are stored, which are little-endian.
    arrays = {
        name: np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        for name, array in arrays.items()
    }
    names = {*arrays, description.get("class"), *description.get("parameters", ())}
    version = 3 if NEW_IN_VERSION_3 & names else 2 if NEW_IN_VERSION_2 & names else 1
    metadata = {"format": FORMAT, "version": str(version), "description": text}
    with atomic_path(path) as temporary:
        try:
            save_file(arrays, temporary, {**metadata, "sha256": _checksum(text, arrays)})
        except SafetensorError as error:
            raise OSError(error) from None
        _check_header(temporary, Path(path))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with open_safetensors(Path(path)) as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None
    text = metadata.get("description", "")
    if _checksum(text, arrays) != metadata.get("sha256"):
        raise damaged(path, "its checksum does not match")
    try:
        return json.loads(text), arrays
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None


def _check_version(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is not a gpupca model. Pass a file that save() wrote.")
    version = metadata.get("version", "")
    if not version.isdecimal():
        raise damaged(path, "it has no format version")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this gpupca reads up to {VERSION}. "
            "Upgrade gpupca to load this newer file."
        )


def damaged(path: str | os.PathLike[str], cause: object) -> ValueError:
    return ValueError(
        f"{path} is damaged or is not a gpupca model ({cause}). Copy it again, or save it again."
    )
