"""OpenMP and MPI can bind the trainer to one core, and a worker inherits that.

The rule: every worker may run only on the one core to which the trainer is bound, and more are on offer.
"""

import concurrent.futures
import os

from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe
from slabloader.loader.config import Config
from slabloader.system.cpus import usable_cpus

_BINDERS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "SLURM_CPU_BIND")


def _cores_on_offer() -> int:
    """Unbinds the calling thread. The kernel then grants it what the container and the machine allow."""
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    return usable_cpus()


def _was_given_one_core() -> bool:
    if os.environ.get("SLURM_CPUS_PER_TASK", os.environ.get("SLURM_CPUS_ON_NODE")) == "1":
        return True
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(_cores_on_offer).result() == 1


class _Core(Probe):
    def wanted(self, config: Config) -> int:
        return int(config.workers > 1)

    def look(self, loaded: Loaded) -> int | None:
        cores = os.sched_getaffinity(0)
        return min(cores) if len(cores) == 1 else None


class OneCore(Check):
    probe = _Core
    _is_unavoidable = False

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._config, self._workers = config, set[int]()

    def weigh(self, worker: int, evidence: int, batch: object) -> str | None:
        if os.sched_getaffinity(0) == {evidence}:
            self._workers.add(worker)
        if len(self._workers) < self._config.workers or self._is_unavoidable:
            return None
        self._is_unavoidable = _was_given_one_core()
        if self._is_unavoidable:
            return None
        settings = ", ".join(f"{name}={os.environ[name]!r}" for name in _BINDERS if name in os.environ)
        return (
            f"All {len(self._workers)} workers are confined to core {evidence}, and take turns on it, though "
            "there are more. They inherited the trainer's CPU affinity, which may come from "
            f"{settings or 'taskset, mpirun or a library'}. Remove that binding, or call "
            "os.sched_setaffinity(0, range(os.cpu_count())) in worker_init_fn."
        )
