"""What the system says about CPUs and memory. Outside Linux each answer is the nearest that there is."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def visible_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the cgroups allow."""
    return min(_quotas(), default=None)


def usable_cpus() -> int:
    quota = cpu_quota()
    return visible_cpus() if quota is None else min(visible_cpus(), math.ceil(quota))


def _quotas() -> Iterator[float]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, *names = ("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("", "cpu.max")
        group = Path(path.lstrip("/"))
        for folder in (_CGROUP_ROOT / mount / ancestor for ancestor in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such folder, or the quota is "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


def family_memory(pid: int | None = None) -> int:
    """The resident bytes of a process and those below it, with each shared page counted once."""
    total, own = 0, psutil.Process(pid)
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total
