"""Starts the workers by the method that the user asked for.

With none, torch's own class gets torch's method. The drop-in gets the program's, or else one that works.
"""

import functools
import io
import multiprocessing
import pickle
import sys
from typing import Any

import numpy as np
import torch

from slabloader.loader.execution.process.files import shared_files, unbuffered
from slabloader.loader.execution.process.worker import WorkerMain
from slabwatch.workers import WorkerGroup, default_start_method

REPORT_AFTER_S = 60.0
_LOKY = ("loky", "loky_init_main")  # These are joblib's, whose classes only a fork can pass on.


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


def start_workers(target: WorkerMain, started: int, decided: dict[str, str]) -> WorkerGroup:
    """`decided` is the loader's own record of the method that each default came to."""
    config = target.setup.config

    def start(method: str) -> WorkerGroup:
        return WorkerGroup(
            target,
            config.workers,
            start_method="fork" if method in _LOKY else method,
            title="slabloader" if config.log_rank is None else f"slabloader rank {config.log_rank}",
            stall_timeout=config.sample_timeout,
            report_after=REPORT_AFTER_S,
            is_patient_at_exit=config.persistent and config.pin_memory,
            is_like_torchs=config.is_installed,
            shared_files=functools.partial(shared_files, config),
            continued_files=functools.partial(unbuffered, config),
            started=started,
        )

    if config.start_method is not None or config.is_installed:
        return start(config.start_method or multiprocessing.get_start_method())
    default = default_start_method()
    if default in decided:
        return start(decided[default])
    if default != "fork" and not _needs_this_process(target):
        try:
            group, decided[default] = start(default), default
            return group
        except (pickle.PicklingError, AttributeError, TypeError):
            target.was_pickled = False
    decided[default] = "fork"
    return start("fork")
