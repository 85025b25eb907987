"""What the system says about CPUs and memory. Outside Linux each answer is the nearest that there is."""

import contextlib
import math
import os

import psutil

from slabwatch.cgroups import cpu_quota as cpu_quota


def visible_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    quota = cpu_quota()
    return visible_cpus() if quota is None else min(visible_cpus(), math.ceil(quota))


def family_memory(pid: int | None = None) -> int:
    """The resident bytes of a process and those below it, with each shared page counted once."""
    total, own = 0, psutil.Process(pid)
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total
