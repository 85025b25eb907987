"""Runs a function in a throwaway process, so that what it does to a dataset ends with that process.

A dataset that opens its file at the first load must not do so in the trainer: the workers forked later would
share one file offset, and read each other's samples.
"""

import functools
import os
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import wait
from time import monotonic

import torch
from torch.utils.data import get_worker_info

from slabloader.datasets import linux
from slabwatch.workers import WorkerContext, WorkerGroup

_ANSWER = 0  # in the heartbeat, plus one
_POLL_S = 0.002

_worker_pid = 0


def become_worker() -> None:
    global _worker_pid
    _worker_pid = os.getpid()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them never ends


def is_worker() -> bool:
    """Whether this process exists to load samples."""
    return _worker_pid == os.getpid() or get_worker_info() is not None


def run(function: Callable[[], int], timeout: float) -> int | None:
    """Its result, which must not be negative. None if it raised, died, hung or could not be started."""
    deadline = monotonic() + timeout
    target = functools.partial(_work, function)
    try:
        # Always a fork: the dataset need not pickle, and the program's main module need not be importable.
        group = WorkerGroup(target, 1, start_method="fork", title="slabloader compare", grace=0)
    except OSError:
        return None
    with closing(group):
        heartbeat = group.heartbeat(0)
        while not heartbeat[_ANSWER] and not group.exited(0) and monotonic() < deadline:
            wait([group.fileno()], _POLL_S)
            group.events()
        return heartbeat[_ANSWER] - 1 if heartbeat[_ANSWER] else None


def _work(function: Callable[[], int], context: WorkerContext) -> None:
    become_worker()
    with suppress(Exception):
        linux.unshare_read_offsets()
        context.heartbeat[_ANSWER] = function() + 1
    os._exit(0)  # the dataset's finalizers belong to the caller
