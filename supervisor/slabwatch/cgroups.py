"""What this process's cgroups say, in either version of the interface. Outside Linux there are none.

A limit on any ancestor binds too, so each question goes to the process's own cgroup and all above it.
A container may see its own cgroup as the root, so folders that do not exist are passed over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

ROOT = "/sys/fs/cgroup"
MEMBERSHIP = "/proc/self/cgroup"

_UNLIMITED = 1 << 60  # Version 1 writes "no limit" as a number near 2**63.

# By version: the limit, the usage, and the prefix of the keys in memory.stat that include descendants.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
_OOM_FILE = {1: "memory.oom_control", 2: "memory.events"}


class MemoryLimit(NamedTuple):
    limit: int
    headroom: int  # Page cache that can be reclaimed counts as free.


def memory_limits() -> Iterator[MemoryLimit]:
    """Yields one for each cgroup that has a limit, in bytes."""
    for version, folder in _folders("memory"):
        limit_file, usage_file, prefix = _MEMORY_FILES[version]
        with contextlib.suppress(ValueError):  # There is no such file, or the limit is "max".
            if (limit := int(read(f"{folder}/{limit_file}"))) < _UNLIMITED:
                stat = _counters(f"{folder}/memory.stat")
                cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield MemoryLimit(limit, max(0, limit - int(read(f"{folder}/{usage_file}")) + cache))


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the cgroups allow."""
    quotas = []
    for version, folder in _folders("cpu"):
        with contextlib.suppress(ValueError):  # There is no such file, or the quota is "max".
            quota, period = map(int, " ".join(read(f"{folder}/{n}") for n in _CPU_FILES[version]).split())
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def oom_counter_file() -> str | None:
    """The nearest file that has an `oom_kill` line."""
    paths = (f"{folder}/{_OOM_FILE[version]}" for version, folder in _folders("memory"))
    return next((path for path in paths if "oom_kill" in _counters(path)), None)


def _folders(controller: str) -> Iterator[tuple[int, str]]:
    """(version, folder) of each cgroup that may have this controller, from the process's own upwards."""
    for line in read(MEMBERSHIP).splitlines():
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, f"{ROOT}/{controller}") if controllers else (2, ROOT)
        names = [name for name in path.split("/") if name]
        for depth in range(len(names), -1, -1):
            yield version, "/".join([mount, *names[:depth]])


def _counters(path: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in read(path).splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


def read(path: str) -> str:
    """A small kernel file, or "" if it is not there."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="surrogateescape")
    except OSError:
        return ""
