"""What a safetensors or Parquet file says of itself."""

import json
from contextlib import suppress
from pathlib import Path

from gpupca.io.score_schema import MODEL_KEY

_MAX_HEADER_BYTES = 2**24


def stored_fingerprint(path: Path) -> str | None:
    """Return the fingerprint of the model that wrote these scores, if the file holds one."""
    match path.suffix.lower():
        case ".safetensors":
            return safetensors_metadata(path).get(MODEL_KEY)
        case ".parquet":
            # A damaged file or a missing pyarrow is reported when the file is read as data.
            with suppress(Exception):
                import pyarrow as pa
                import pyarrow.parquet as pq

                with pa.OSFile(str(path)) as source:
                    return str(pq.read_metadata(source).metadata[MODEL_KEY.encode()], "ascii")
    return None


def safetensors_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file of any name, and none for any other file."""
    with (
        suppress(OSError, ValueError, TypeError, KeyError, RecursionError),
        path.open("rb") as file,
    ):
        length = int.from_bytes(file.read(8), "little")
        if length <= _MAX_HEADER_BYTES:
            return dict(json.loads(file.read(length))["__metadata__"])
    return {}
