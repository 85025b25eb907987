"""Counts the CPUs, and the ranks that share them. Outside Linux each answer is the nearest that there is."""

import contextlib
import math
import os
import re

import psutil
import torch

from slabloader import messages
from slabwatch.cgroups import cpu_quota

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def visible_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    quota = cpu_quota()
    return visible_cpus() if quota is None else min(visible_cpus(), math.ceil(quota))


def local_ranks() -> int:
    """Counts the ranks on this machine. Unless a launcher says, all are here, up to one for each GPU."""
    for name in _LOCAL_RANKS:
        if count := re.match(r"\d+", os.environ.get(name, "")):  # SLURM writes 4(x2).
            return max(int(count[0]), 1)
    text = os.environ.get("WORLD_SIZE", "")
    ranks = max(int(text) if text.isdecimal() else 1, messages.distributed()[0])
    return ranks if ranks == 1 else min(ranks, torch.cuda.device_count() or ranks)


def cpus_of_this_rank() -> int:
    """A rank that is bound to fewer cores than its launcher has them to itself."""
    if (ranks := local_ranks()) == 1:
        return usable_cpus()
    of_all = visible_cpus()
    with contextlib.suppress(AttributeError, OSError):
        of_all = max(of_all, len(os.sched_getaffinity(os.getppid())))
    return max(1, min(usable_cpus(), int(min(of_all, cpu_quota() or of_all) / ranks)))


def idle_seconds() -> float:
    """Sums how long the CPUs that this process may use have been idle, since the machine started."""
    times = psutil.cpu_times(percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    return sum(each.idle + getattr(each, "iowait", 0.0) for at, each in enumerate(times) if at in own)


def runnable_per_core() -> float:
    """The average lags by a minute, so the processes that are runnable now count too, without this one."""
    try:
        with open("/proc/loadavg") as file:
            average, _, _, now, *_ = file.read().replace("/", " ").split()
    except OSError:
        return 0.0
    return max(float(average), int(now) - 1) / (os.cpu_count() or 1)
