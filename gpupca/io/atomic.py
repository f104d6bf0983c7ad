"""Write a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path in a hidden folder, and rename it over `path` if the block succeeds.

    A link is written through, and a replaced file keeps its permissions.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {target.parent} first.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    _remove_abandoned(target.parent)
    workspace = target.parent / f".gpupca.{secrets.token_hex(6)}.partial"
    try:
        workspace.mkdir()
        with locked(workspace / "lock", timeout=0):
            (temporary := workspace / "0.partial").touch()
            permissions = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            # Without this, a power cut after the rename can leave an empty file under the name.
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.chmod(permissions)  # Some writers replace the file with a private one.
            temporary.replace(target)
    except OSError as error:  # The system names no file when a disk is full.
        is_own = str(error.filename or workspace).startswith(str(workspace))
        cause = error.strerror if is_own and error.strerror else error
        raise type(error)(f"Could not write {path}: {cause}") from error
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


@contextmanager
def locked(path: Path, timeout: float) -> Iterator[bool]:
    """Try to hold a lock that the system frees however the process ends. Yield whether it did."""
    from filelock import FileLock  # It imports asyncio, which reading files can do without.

    with ExitStack() as stack:
        is_held = False
        with suppress(OSError, NotImplementedError):  # It is in use, or the disk has no locks.
            is_held = bool(stack.enter_context(FileLock(path, timeout)))
        yield is_held


def _remove_abandoned(folder: Path) -> None:
    """Remove what a killed process left. A workspace gets its file only once it is locked."""
    for temporary in list(folder.glob(".gpupca.*.partial/0.partial")):
        with locked(temporary.with_name("lock"), timeout=0) as is_abandoned:
            pass
        if is_abandoned:
            shutil.rmtree(temporary.parent, ignore_errors=True)
