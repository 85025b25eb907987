"""SharedCache.fill: worker processes load what is missing, and the caller shows the progress.

Nobody hands out work. Every worker of every rank walks the slots and takes what is neither cached
nor claimed, so a rank that comes late shares what is left, and one that dies leaves nothing to wait for.
"""

import multiprocessing
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import torch

from slabloader.datasets import linux
from slabloader.datasets.read_through import DifferentDataset, ReadThrough, warn
from slabloader.system._gate import gate

_REFRESH_S = 0.1
_STALL_S = 60.0
_MAX_MISFITS = 8  # in a row; then memory is short or nothing pickles, and loading on would be in vain
_SPARE_WORKERS = 8  # replacements beyond one for each worker


def fill(source: ReadThrough, num_workers: int | None, progress: bool) -> None:
    store = source.store
    source.verify()
    store.forget_failures()
    if num_workers is None:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        num_workers = max(1, linux.usable_cores() // max(1, int(ranks) if ranks.isdecimal() else 1))
    num_workers = min(num_workers, len(store.to_try()))
    with _watching(source, progress) as tick:
        if num_workers and not multiprocessing.current_process().daemon:  # a daemon may not have children
            _run_workers(source, num_workers, tick)
        else:
            _load_missing(source, 0, 1, tick)
    source.verify()
    source.report_full()
    if (failed := store.failed()) and not store.has_refused:
        shown = ", ".join(map(str, failed[:5])) + ", ..." * (len(failed) > 5)
        warn(
            "%d of %d samples could not be cached (%s): each raised, was None, would not pickle or killed "
            "its worker. Reading one loads it again.",
            len(failed),
            store.length,
            shown,
        )


def _load_missing(source: ReadThrough, worker: int, workers: int, tick: Callable[[], None]) -> None:
    store = source.store
    misfits = 0
    # Its own share first, then whatever is free, and last the samples that others have in hand.
    for first, step, patient in ((worker, workers, False), (0, 1, False), (0, 1, True)):
        for index in map(int, store.to_try(first, step)):
            if store.is_full or misfits >= _MAX_MISFITS:
                return
            if store.holds(index) or not store.claim(index, wait=patient):
                continue
            try:
                if store.begin_attempt(index) and _loads(source, index):
                    misfits = 0 if store.holds(index) else misfits + 1
                store.give_up(index)  # does nothing to a sample that is cached
            finally:
                store.release(index)
            tick()


def _loads(source: ReadThrough, index: int) -> bool:
    try:
        return source.load(index) is not None
    except DifferentDataset:
        raise
    except Exception:  # it is raised again when the sample is read, where the loader's policy applies
        return False


def _work(source: ReadThrough, worker: int, workers: int, parent: int, seed: int) -> None:
    linux.die_with_parent(parent)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller gets it too, and ends the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    with suppress(DifferentDataset):  # the caller finds that out for itself
        _load_missing(source, worker, workers, lambda: None)


def _run_workers(source: ReadThrough, workers: int, tick: Callable[[], None]) -> None:
    # A forkserver's children would not die with the caller, so spawn stands in for it.
    forks = multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    running: dict[int, Any] = {}

    def start(worker: int) -> None:
        seed = (torch.initial_seed() + worker) % 2**32
        arguments = (source, worker, workers, os.getpid(), seed)
        running[worker] = context.Process(target=_work, args=arguments, name="slabloader-fill", daemon=True)
        # Ctrl-C just after a fork would lose the worker's pid. A spawn may wait, so it is not gated.
        with gate if forks else nullcontext():
            running[worker].start()

    deaths = 0
    try:
        for worker in range(workers):
            start(worker)
        while running:
            ended = wait([process.sentinel for process in running.values()], _REFRESH_S)
            tick()
            for worker, process in list(running.items()):
                # The sentinel closes just before the exit, or never if the dataset's own child holds it.
                if process.sentinel in ended:
                    process.join()
                if (code := process.exitcode) is None:
                    continue
                running.pop(worker).close()
                if code:
                    deaths += 1
                    _report_death(source, code, is_last=deaths > workers + _SPARE_WORKERS)
                    start(worker)
    finally:
        started = [process for process in running.values() if process.pid is not None]
        for process in started:
            process.kill()
        for process in started:
            process.join(5)  # one in uninterruptible I/O outlives SIGKILL


def _report_death(source: ReadThrough, code: int, is_last: bool) -> None:
    how = f"signal {-code}" if code < 0 else f"exit code {code}"
    suspects = source.store.in_hand()[:8].tolist()
    if is_last:
        raise RuntimeError(
            f"SharedCache.fill: its workers keep dying, the last with {how}, while loading one of the "
            f"samples {suspects}. What is cached so far is kept. To see the fault in this process, use "
            "fill(num_workers=0)."
        )
    warn("a worker of fill() died with %s while loading one of the samples %s. Replacing it.", how, suspects)


@contextmanager
def _watching(source: ReadThrough, progress: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. It redraws the bar itself, because a thread must not meet a fork."""
    store = source.store
    bar = _progress_bar(store.length, store.count) if progress else None
    count = store.count
    drawn = advanced = time.monotonic()

    def tick() -> None:
        nonlocal count, drawn, advanced
        if (now := time.monotonic()) - drawn < _REFRESH_S:
            return
        drawn = now
        if store.count != count:
            count, advanced = store.count, now
        elif now - advanced > _STALL_S:
            advanced = now
            warn(
                "fill() has cached nothing for %g s. Being loaded: %s.",
                _STALL_S,
                store.in_hand()[:8].tolist(),
            )
        if bar:
            bar.update(bar.task_ids[0], completed=count, refresh=True)

    try:
        yield tick
    finally:
        if bar:
            bar.update(bar.task_ids[0], completed=store.count)
            bar.stop()


def _progress_bar(total: int, completed: int) -> Any:
    from rich import console, progress  # slow to import, and only needed here

    bar = progress.Progress(
        "Caching",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=total, completed=completed)
    bar.start()
    return bar
