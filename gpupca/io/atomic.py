"""Write a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it over `path` when the block ends.

    On any failure, Ctrl-C included, the temporary file is removed and `path` stays as it was.
    A link is written through, and a replaced file keeps its permissions.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {target.parent} first.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    # Hidden, so that a reader of the folder passes it over.
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
    try:
        temporary.touch(exist_ok=False)
        permissions = temporary.stat().st_mode
        yield temporary
        # Without this, a power cut after the rename can leave an empty file under the final name.
        flush_to_disk(temporary)
        if target.exists():
            shutil.copymode(target, temporary)
        else:
            temporary.chmod(permissions)  # Some writers replace the file with a private one.
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Wait until the file is stored. A network disk may only then report that it is full."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
