"""A fork copies a thread pool without its threads, so a worker that gives it work waits for ever."""

import re
from typing import TYPE_CHECKING, Any

from slabloader.introspect.walk import held_by_path
from slabloader.loader.checks.base import TO_TURN_OFF, are_on
from slabloader.loader.config import Config

if TYPE_CHECKING:
    from slabwatch.workers import Stalled

_ADVICE = (
    "A fork copies a pool without its threads. Make the pool in worker_init_fn, or pass "
    'multiprocessing_context="spawn".'
)
_POOL_MODULES = ("concurrent.futures.thread", "concurrent.futures.process", "multiprocessing.pool")
_WAITS_FOR_A_POOL = re.compile(r'/(concurrent/futures/_base|multiprocessing/pool)\.py", line \d+ in \w+')
_SERVES_A_POOL = re.compile(r" in (_worker|_handle_results|wait_result_broken_or_wakeup)$", re.MULTILINE)


def _is_pool(value: Any) -> bool:
    return any(kind.__module__ in _POOL_MODULES and hasattr(kind, "map") for kind in type(value).__mro__)


def _waits_in_vain(stack: str) -> bool:
    """The pool's threads would show in the worker's stack."""
    return bool(_WAITS_FOR_A_POOL.search(stack)) and not _SERVES_A_POOL.search(stack)


def _pools(config: Config) -> str:
    return " or ".join(held_by_path(config.roots(), _is_pool))


def explain_deadlock(config: Config, stack: str) -> str:
    """Says what to do about a deadlock that is proven."""
    if _waits_in_vain(stack):
        return f"It waited for {_pools(config) or 'a pool'}, which is from before the fork. {_ADVICE}"
    return (
        "All its threads waited for one another. The usual cause is a thread pool or a lock that was in use "
        f"before the fork, as in OpenMP, OpenCV, Polars or tokenizers. {_ADVICE}"
    )


def explain_stall(config: Config, event: "Stalled", who: str, activity: str) -> str | None:
    """Warns of a stall that looks like such a wait. That is no proof, since other threads still run."""
    if not (are_on() and _waits_in_vain(event.stack) and (pools := _pools(config))):
        return None
    return (
        f"{who} seems to hang while {activity}. It waits for {pools}, which may be from before the fork. "
        f"{_ADVICE} {TO_TURN_OFF}\n{event.stack}"
    )
