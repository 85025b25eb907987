"""SharedCache.fill: supervised workers load what is missing, and the caller shows the progress.

Nobody hands out work. Every worker of every rank walks the slots and takes what is neither cached
nor claimed, so a rank that comes late shares what is left, and one that dies leaves nothing to wait for.
"""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from multiprocessing.connection import wait

import torch

from slabloader.datasets.cache.read_through import ReadThrough, refusal, report_full
from slabloader.datasets.cache.store import Store, warn
from slabloader.errors import is_from_a_handler
from slabloader.system.cpus import visible_cpus
from slabwatch.workers import Stalled, WorkerContext, WorkerGroup, default_start_method

_REFRESH_S = 0.1
STALL_S = 60.0
# If so many samples in a row are not kept, memory is short or nothing pickles, and loading on is in vain.
_MAX_MISFITS = 8
_SPARE_WORKERS = 8  # Each worker may be replaced once, and there are so many replacements more.
_PROGRESS, _BUSY, _DONE = range(3)  # These are the words of a worker's heartbeat.


def fill(source: ReadThrough, num_workers: int | None, progress: bool) -> None:
    source.member.refresh()
    if (store := source.member.store) is None:
        return
    store.forget_failures()
    if num_workers is None:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        num_workers = max(1, visible_cpus() // max(1, int(ranks) if ranks.isdecimal() else 1))
    num_workers = min(num_workers, len(store.to_try()))
    with _progress_bar(store) if progress else nullcontext(lambda: None) as tick:
        if num_workers and not multiprocessing.current_process().daemon:  # A daemon may not have children.
            _run_workers(source, store, num_workers, tick)
        else:
            _load_missing(source, store, 0, 1, tick)
    if store.random_sample is not None:
        raise refusal(store.random_sample)
    report_full(store)
    if (failed := store.failed()) and not store.has_refused:
        shown = ", ".join(map(str, failed[:5])) + ", ..." * (len(failed) > 5)
        warn(
            f"{len(failed)} of {store.length} samples could not be cached ({shown}): each raised, was None, "
            "would not pickle or killed its worker. Reading one loads it again."
        )


def _load_missing(
    source: ReadThrough, store: Store, worker: int, workers: int, tick: Callable[[], None]
) -> None:
    misfits = 0
    # Its own share first, then whatever is free, and last the samples that others have in hand.
    for first, step, patient in ((worker, workers, False), (0, 1, False), (0, 1, True)):
        for index in map(int, store.to_try(first, step)):
            if store.is_full or misfits >= _MAX_MISFITS or store.random_sample is not None:
                return
            if store.holds(index) or not store.claim(index, wait=patient):
                continue
            try:
                if store.begin_attempt(index) and _loads(source, store, index):
                    misfits = 0 if store.holds(index) else misfits + 1
                store.give_up(index)  # This does nothing to a sample that is cached.
            finally:
                store.release(index)
            tick()


def _loads(source: ReadThrough, store: Store, index: int) -> bool:
    try:
        return source.load(store, index) is not None
    except Exception as error:
        if is_from_a_handler(error):
            raise
        return False  # It is raised again when the sample is read, where the loader's policy applies.


def _work(source: ReadThrough, store: Store, workers: int, context: WorkerContext) -> None:
    heartbeat = context.heartbeat

    def beat() -> None:
        heartbeat[_PROGRESS] += 1

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them never ends.
    heartbeat[_BUSY] = 1
    source.member.enter_process()
    _load_missing(source, store, context.index, workers, beat)
    heartbeat[_BUSY], heartbeat[_DONE] = 0, 1


def _run_workers(source: ReadThrough, store: Store, workers: int, tick: Callable[[], None]) -> None:
    group = WorkerGroup(
        functools.partial(_work, source, store, workers),
        workers,
        start_method=default_start_method(),
        title="slabloader fill",
        report_after=STALL_S,
    )
    with closing(group):
        try:
            _supervise(group, store, workers, tick)
        except BaseException:
            for worker in range(workers):  # Otherwise close() would wait for their samples.
                group.kill(worker)
            raise


def _supervise(group: WorkerGroup, store: Store, workers: int, tick: Callable[[], None]) -> None:
    deaths = 0
    # Done is not exited: a thread or a process that the dataset left running can hold up the exit for ever.
    while not all(group.heartbeat(worker)[_DONE] or group.exited(worker) for worker in range(workers)):
        wait([group.fileno()], _REFRESH_S)
        tick()
        for event in group.events():
            in_hand = f"while loading one of the samples {store.in_hand()[:8].tolist()}"
            stack = f" Its stack:\n{event.stack}" if event.stack else ""
            if isinstance(event, Stalled):
                warn(f"a worker of fill() has made no progress for {event.seconds:.0f} s, {in_hand}.{stack}")
            elif event.exit_code != 0 and not event.heartbeat[_DONE]:
                how = f"signal {event.signal}" if event.signal else f"exit code {event.exit_code}"
                how += " from the kernel's out-of-memory killer" * event.oom_killed
                if (deaths := deaths + 1) > workers + _SPARE_WORKERS:
                    raise RuntimeError(
                        f"SharedCache.fill: its workers keep dying, the last with {how}, {in_hand}. What is "
                        "cached so far is kept. To see the fault in this process, use fill(num_workers=0)."
                        + stack
                    )
                warn(f"a worker of fill() died with {how} {in_hand}. Replacing it.{stack}")
                group.note_restart(event.index, event.describe())
                group.restart(event.index)


@contextmanager
def _progress_bar(store: Store) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. It redraws the bar itself, because a thread must not meet a fork."""
    from rich import console, progress  # It is slow to import, and only needed here.

    times = progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        *("Caching", progress.BarColumn(), progress.MofNCompleteColumn(), *times),
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, drawn = bar.add_task("", total=store.length, completed=store.count), 0.0

    def tick() -> None:
        nonlocal drawn
        if (now := time.monotonic()) - drawn >= _REFRESH_S:
            drawn = now
            bar.update(task, completed=store.count, refresh=True)

    with bar:
        yield tick
        bar.update(task, completed=store.count)
