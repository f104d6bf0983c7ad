"""Write files whole or not at all."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

_UNFINISHED = re.compile(r"\..+\.[0-9a-f]{12}\.partial")


class Staging(ExitStack):
    """Files that wait in a hidden folder beside their targets until `commit` renames them.

    Files that have not been renamed are removed when the block ends, even by Ctrl-C. A link is
    written through, and a replaced file keeps its permissions.
    """

    def __init__(self) -> None:
        super().__init__()
        self._workspaces: dict[Path, Path] = {}
        self._waiting: list[tuple[Path, Path]] = []

    @contextmanager
    def writing(self, path: str | os.PathLike[str]) -> Iterator[Path]:
        """Yield the temporary path at which to write what will become `path`."""
        target = Path(path).resolve()
        if not target.parent.is_dir():
            raise FileNotFoundError(
                f"Cannot write {path}: create the folder {target.parent} first."
            )
        if target.exists() and not target.is_file():
            raise ValueError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if target.parent not in self._workspaces:
            self._workspaces[target.parent] = self.enter_context(_workspace(target.parent))
        temporary = self._workspaces[target.parent] / f"{len(self._waiting)}.partial"
        temporary.touch(exist_ok=False)
        permissions = temporary.stat().st_mode
        yield temporary
        # Without this, a power cut after the rename can leave an empty file under the final name.
        # A network disk may only now report that it is full.
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        # Some writers replace the file with a private one.
        temporary.chmod(target.stat().st_mode if target.exists() else permissions)
        self._waiting.append((temporary, target))

    def commit(self) -> None:
        while self._waiting:
            temporary, target = self._waiting.pop()
            temporary.replace(target)


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and rename it over `path` if the block succeeds."""
    with Staging() as staging:
        with staging.writing(path) as temporary:
            yield temporary
        staging.commit()


def remove_abandoned(folder: Path) -> None:
    """Remove the unfinished files that a killed process left in `folder`."""
    for path in folder.glob(".*.partial"):
        if not _UNFINISHED.fullmatch(path.name):
            continue
        with suppress(OSError):  # It is in use, or is another user's.
            if not path.is_dir():
                path.unlink()
            elif (path / "lock").stat().st_size:
                with (path / "lock").open("rb+") as lock:
                    _lock(lock)
                shutil.rmtree(path)


@contextmanager
def _workspace(folder: Path) -> Iterator[Path]:
    """Yield a new hidden folder with a lock, which the system frees however the process ends."""
    remove_abandoned(folder)
    workspace = folder / f".gpupca.{secrets.token_hex(6)}.partial"
    try:
        workspace.mkdir()
        with (workspace / "lock").open("wb", buffering=0) as lock:
            # The file is empty until it is locked, and stays so on a disk that has no locks.
            with suppress(OSError):
                _lock(lock)
                lock.write(b"locked")
            yield workspace
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _lock(file: IO[bytes]) -> None:
    """Lock the file until it is closed, or raise OSError if it is locked already."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
