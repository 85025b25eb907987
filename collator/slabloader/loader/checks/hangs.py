"""A fork copies a thread pool without its threads, so a worker that gives it work waits for ever."""

import re
from typing import Any

from slabloader.errors import is_from_a_handler
from slabloader.loader.checks.base import TO_TURN_OFF, are_on, roots_of
from slabloader.loader.config import Config
from slabloader.loader.sampling.held_generators import held_by_path
from slabwatch.workers import Stalled

_POOL_MODULES = ("concurrent.futures.thread", "concurrent.futures.process", "multiprocessing.pool")
_WAITS_FOR_A_POOL = re.compile(r'/(concurrent/futures/_base|multiprocessing/pool)\.py", line \d+ in \w+')
_SERVES_A_POOL = re.compile(r" in (_worker|_handle_results|wait_result_broken_or_wakeup)$", re.MULTILINE)


def _is_pool(value: Any) -> bool:
    return any(kind.__module__ in _POOL_MODULES and hasattr(kind, "map") for kind in type(value).__mro__)


def explain_stall(config: Config, event: Stalled, who: str, activity: str) -> str | None:
    """The warning, if the stall is of this kind. The pool's threads would show in the worker's stack."""
    waits_in_vain = _WAITS_FOR_A_POOL.search(event.stack) and not _SERVES_A_POOL.search(event.stack)
    if not are_on() or not (event.is_deadlocked or waits_in_vain):
        return None
    try:
        pools = " or ".join(held_by_path(roots_of(config), _is_pool)) if waits_in_vain else ""
    except Exception as error:
        if is_from_a_handler(error):
            raise
        pools = ""
    if not (pools or event.is_deadlocked):
        return None
    if waits_in_vain:
        cause = (
            f"It waits for {pools or 'a pool'}, which is a thread pool or process pool from before the fork."
        )
    else:
        cause = (
            "All its threads wait for one another. The usual cause is a thread pool or a lock that was in "
            "use before the fork, as in OpenMP, OpenCV, Polars or tokenizers."
        )
    return (
        f"{who} hangs for good while {activity}. {cause} A fork copies a pool without its threads. Make the "
        f'pool in worker_init_fn, or pass multiprocessing_context="spawn". {TO_TURN_OFF}\n{event.stack}'
    )
