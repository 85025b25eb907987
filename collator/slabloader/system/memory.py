"""What Linux says about the memory that this process may still use."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The controller's folder, then the names of its limit, its usage, and its page cache on the file lists.
_V2 = "", "memory.max", "memory.current", ("inactive_file", "active_file")
_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
_UNLIMITED = 1 << 60


def cgroup_limits() -> Iterator[tuple[int, int]]:
    """(limit, headroom) in bytes, for each cgroup above this process that has a memory limit."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_name, usage_name, reclaimable = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        # A container may see its own cgroup as the root, so folders that do not exist are passed over.
        for folder in (_CGROUP_ROOT / mount / ancestor for ancestor in (group, *group.parents)):
            try:
                limit = int((folder / limit_name).read_text())
                if limit < _UNLIMITED:
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    cache = sum(int(stat.get(name, 0)) for name in reclaimable)
                    yield limit, max(0, limit - int((folder / usage_name).read_text()) + cache)
            except (OSError, ValueError):
                continue


def available_memory() -> int:
    """The lesser of the machine's available memory and the cgroups' headroom."""
    return min([int(psutil.virtual_memory().available), *(headroom for _, headroom in cgroup_limits())])
