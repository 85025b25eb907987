"""Measures the memory that this process uses, and what it may still use."""

import contextlib

import psutil

from slabwatch.cgroups import memory_limits


def available_memory() -> int:
    """Returns the lesser of the machine's available memory and the cgroups' headroom."""
    return min([int(psutil.virtual_memory().available), *(each.headroom for each in memory_limits())])


def family_memory(pid: int | None = None) -> int:
    """Counts the resident bytes of a process and those below it, with each shared page counted once."""
    total, own = 0, psutil.Process(pid)
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total
