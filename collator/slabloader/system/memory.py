"""Measures the memory that this process may still use."""

import psutil

from slabwatch.cgroups import memory_limits as cgroup_limits

__all__ = ["available_memory", "cgroup_limits"]


def available_memory() -> int:
    """Returns the lesser of the machine's available memory and the cgroups' headroom."""
    return min([int(psutil.virtual_memory().available), *(each.headroom for each in cgroup_limits())])
