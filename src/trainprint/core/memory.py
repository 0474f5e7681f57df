"""How much memory this machine lets a process use."""

from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def host_memory() -> int:
    """Return the machine's memory, or the tightest limit on this process's control groups."""
    limits = [psutil.virtual_memory().total]
    for entry in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = entry.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUP_ROOT / "memory", "memory.limit_in_bytes") if controllers else (CGROUP_ROOT, "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            try:
                limits.append(int((root / folder / name).read_text()))
            except (OSError, ValueError):
                continue
    return min(limits)
