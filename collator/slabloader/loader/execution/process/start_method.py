"""Starts the workers by the method that the user asked for, or else by one that works."""

import io
import multiprocessing
import pickle
import sys
from typing import Any

import numpy as np
import torch

from slabloader.loader.execution.process.worker import WorkerMain
from slabwatch.workers import WorkerGroup

REPORT_AFTER_S = 60.0
_LOKY = ("loky", "loky_init_main")  # joblib's. Its jobs hold classes that only a fork can pass on.


class _MainFinder(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        module = getattr(value, "__module__", None)
        if module == "__main__":
            raise pickle.PicklingError
        skipped = isinstance(value, torch.Tensor | np.ndarray) or str(module).startswith("multiprocessing.")
        return (int, ()) if skipped else NotImplemented


def _needs_this_process(target: WorkerMain) -> bool:
    """Whether it uses what a notebook or a prompt defined, which no new interpreter can import."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) or str(getattr(main, "__file__", "<")).endswith(".py"):
        return False
    try:
        _MainFinder(io.BytesIO()).dump(target.setup.config)
    except Exception:
        return True
    return False


def start_workers(target: WorkerMain, started: int) -> WorkerGroup:
    config = target.setup.config

    def start(method: str) -> WorkerGroup:
        return WorkerGroup(
            target,
            config.workers,
            start_method=method,
            title="slabloader" if config.log_rank is None else f"slabloader rank {config.log_rank}",
            stall_timeout=config.sample_timeout,
            report_after=REPORT_AFTER_S,
            started=started,
        )

    if config.start_method is not None:
        return start("fork" if config.start_method in _LOKY else config.start_method)
    # Python 3.14 makes forkserver the default, and fixes it as soon as anything uses multiprocessing.
    default = multiprocessing.get_start_method(allow_none=True) or "fork"
    if default in ("spawn", "forkserver") and not _needs_this_process(target):
        try:
            return start(default)
        except (pickle.PicklingError, AttributeError, TypeError):
            target.was_pickled = False
    return start("fork")
