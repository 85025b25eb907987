"""Gives back the slabs of loaders that sit idle, since torch's class has no close().

One thread serves the process, for as long as there is a loader to watch. It frees only slabs that nobody
holds, in C and under the GIL, so neither a fork nor the trainer can find that half done. It makes no CUDA
call: a pinned slab is unregistered at the process's next pinned batch.
"""

import _thread
import contextlib
import os
import queue
import signal
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from slabloader.loader.report.stats import Stats

IDLE_S = 60.0
_LOOKS = 30  # in that time
_PATIENCE = 3  # times the longest rest from which a loader has come back, since epochs vary


class Holder(Protocol):
    stats: Stats

    def trim(self) -> None: ...


class Watched:
    def __init__(self, holder: Callable[[], Holder | None], stats: Stats, now: float) -> None:
        self.holder, self._stats = holder, stats
        self.active_at, self._steps, self.longest_rest = now, self._count_steps(), 0.0

    def _count_steps(self) -> int:
        return self._stats.batches + self._stats.epochs

    def look(self, now: float) -> None:
        if (steps := self._count_steps()) != self._steps:
            self.longest_rest = max(self.longest_rest, now - self.active_at)
            self.active_at, self._steps = now, steps


def sweep(loaders: list[Watched], now: float) -> None:
    """While another loader works, one that has come back from such a rest before is waiting for its turn."""
    for each in loaders:
        each.look(now)
    is_any_working = any(now - each.active_at < IDLE_S for each in loaders)
    for each in loaders:
        limit = max(IDLE_S, _PATIENCE * each.longest_rest) if is_any_working else IDLE_S
        if now - each.active_at >= limit and (holder := each.holder()) is not None:
            holder.trim()


class _Watcher:
    def __init__(self) -> None:
        self._pid = 0

    def watch(self, holder: Holder) -> None:
        if self._pid != os.getpid():  # a forked child has none of its parent's slabs, and no thread
            self._lock, self._wakeups = threading.RLock(), queue.SimpleQueue[object]()
            self._watched: dict[Stats, Watched] = {}
            self._is_running, self._pid = False, os.getpid()
        with self._lock:
            if holder.stats not in self._watched:
                reference = weakref.ref(holder, self._wakeups.put)  # in C, so it cannot swallow a Ctrl-C
                self._watched[holder.stats] = Watched(reference, holder.stats, time.monotonic())
            if not self._is_running:
                self._start()

    def forget(self, holder: Holder) -> None:
        if self._pid == os.getpid() and self._watched.pop(holder.stats, None) is not None:
            self._wakeups.put(None)

    def _start(self) -> None:
        """Not a threading.Thread, since some programs join all of those. Its mask keeps signals from it."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            with contextlib.suppress(RuntimeError):  # no more threads: the next iter() tries again
                _thread.start_new_thread(self._run, ())
                self._is_running = True
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("slabloader idle")  # for top and gdb
        while True:
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=IDLE_S / _LOOKS)
            with self._lock:
                for stats, each in self._watched.copy().items():
                    if each.holder() is None:
                        self._watched.pop(stats, None)
                if not self._watched:
                    self._is_running = False
                    return
            sweep(list(self._watched.values()), time.monotonic())


watcher = _Watcher()
