"""How much memory this machine lets a process use. A user's environment may lack psutil, so this reads /proc."""

import re
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")


def host_memory() -> int:
    """Return the machine's memory, or the tightest limit on this process's control groups."""
    return min([_sum_of(_MEMINFO, "MemTotal:") << 10, *(limit for limit, _ in _limits())])


def free_host_memory() -> int:
    """Return what this process could still take. Cached files count as free, since the kernel drops them."""
    free = [limit - _sum_of(folder / "memory.stat", "anon|shmem|total_rss") for limit, folder in _limits()]
    return min([_sum_of(_MEMINFO, "MemAvailable:") << 10, *free])


def _sum_of(path: Path, names: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^(?:{names}) +(\d+)", path.read_text()))) if path.exists() else 0


def _limits() -> Iterator[tuple[int, Path]]:
    for entry in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = entry.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUP_ROOT / "memory", "memory.limit_in_bytes") if controllers else (CGROUP_ROOT, "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            try:
                yield int((root / folder / name).read_text()), root / folder
            except (OSError, ValueError):
                continue
