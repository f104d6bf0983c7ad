"""How much more of the host's memory this process may use, also inside a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")

# These name a cgroup's limit and usage, and prefix the statistics that include its children.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_V2 = "memory.max", "memory.current", ""


def available_memory() -> int:
    """Return the bytes that are free on the machine and under each enclosing cgroup's limit."""
    available = int(psutil.virtual_memory().available)  # psutil knows only the machine's.
    for group, version in _groups():
        with suppress(OSError):  # The group is hidden from this process, or has no such controller.
            available = min(available, _room(group, *version, available))
    return max(available, 0)


def _groups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """Yield the folders of this process's memory cgroup and of those above it."""
    try:
        lines = MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:  # Only Linux has cgroups.
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            # A container may have its own group mounted as the root, whatever the path says.
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield CGROUPS / controllers / level, _V1 if controllers else _V2


def _room(group: Path, limit_file: str, usage_file: str, prefix: str, unlimited: int) -> int:
    """Return the group's limit, less what it holds that the kernel cannot take back."""
    limit = (group / limit_file).read_text().strip()
    if limit == "max":
        return unlimited
    usage, statistics = int((group / usage_file).read_text()), {}
    with suppress(OSError):  # Some sandboxes keep no statistics.
        lines = (group / "memory.stat").read_text().splitlines()
        statistics = {name: int(value) for name, value in map(str.split, lines)}
    # Version 1 also states the least limit above the group, which a container cannot see.
    least = min(int(limit), statistics.get("hierarchical_memory_limit", int(limit)))
    # Files that were read count as usage until their memory is needed.
    cached = sum(statistics.get(f"{prefix}{use}_file", 0) for use in ("active", "inactive"))
    return least - usage + cached
