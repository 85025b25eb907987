"""Bounds the spare slabs of all the process's pools together, since torch's loader has no close().

A pool at work trims itself. Those at rest share 8 MiB, the last used first, and keep nothing after a minute.
Pinning a slab is slow, so the last two pinned pools keep theirs for that minute, as torch's allocator would.

The bound is enforced when a loader begins an epoch, and by one thread while there is a pool to watch. That
frees only slabs that nobody holds, in C and under the GIL, so neither a fork nor the trainer can find it half
done. It makes no CUDA call: a pinned slab is unregistered at the process's next pinned batch.
"""

import _thread
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from slabloader.slabs.backend import Pool
from slabloader.system.threads import with_signals_blocked

LOOK_S, IDLE_S = 1.0, 60.0
_PINNED_POOLS = 2
_BYTES_AT_REST = 8 << 20
_MOST_POOLS = 16  # Even an empty pool has a descriptor, and a program may have a loader for each client.


class Holder(Protocol):
    def pools(self) -> "list[Pool]": ...

    def let_go_of_pools(self) -> None: ...


class Watched:
    def __init__(self, holder: Callable[[], Holder | None], now: float) -> None:
        self.holder, self.active_at, self._uses = holder, now, 0

    def look(self, pools: "list[Pool]", now: float) -> None:
        if (uses := sum([pool.uses for pool in pools])) != self._uses:
            self.active_at, self._uses = now, uses


def sweep(watched: list[Watched], now: float, starting: Watched | None = None) -> None:
    """A holder is at work if it has taken a slab since the last sweep.

    When one is `starting`, the last to do so may just have finished. The others are then at work only if
    their workers have loaded ahead.
    """
    found = [(each, holder, holder.pools()) for each in watched if (holder := each.holder()) is not None]
    for each, _, pools in found:
        each.look(pools, now)
    found.sort(key=lambda entry: (entry[0] is starting, entry[0].active_at), reverse=True)
    left, pinned = _BYTES_AT_REST, 0
    for place, (each, holder, pools) in enumerate(found):
        is_pinned = any(pool.pinner for pool in pools)
        pinned += is_pinned
        is_at_work, is_idle = each.active_at == now, now - each.active_at >= IDLE_S
        if starting:
            is_at_work = each is starting or any(pool.bytes_in_flight for pool in pools)
        if is_at_work or (is_pinned and pinned <= _PINNED_POOLS and not is_idle):
            continue
        for pool in pools:
            left -= pool.trim(0 if is_idle else max(left, 0))
        if starting and place >= _MOST_POOLS:  # The thread could take a pool from under an iter().
            holder.let_go_of_pools()


class _Watcher:
    def __init__(self) -> None:
        self._pid = 0

    def watch(self, holder: Holder, is_starting: bool) -> None:
        if self._pid != os.getpid():  # A forked child has none of its parent's slabs, and no thread.
            self._lock, self._wakeups = threading.RLock(), queue.SimpleQueue[object]()
            self._watched: dict[int, Watched] = {}
            self._is_running, self._pid = False, os.getpid()
        with self._lock:
            now, each = time.monotonic(), self._watched.get(id(holder))
            if each is None or each.holder() is not holder:
                # The callback is C, so it cannot swallow a Ctrl-C.
                reference = weakref.ref(holder, self._wakeups.put)
                each = self._watched[id(holder)] = Watched(reference, now)
            each.active_at = now
            if not self._is_running:
                with_signals_blocked(self._start)
            if is_starting and len(self._watched) > 1:
                sweep(self._with_pools(), now, each)

    def forget(self, holder: Holder) -> None:
        if self._pid == os.getpid() and self._watched.pop(id(holder), None) is not None:
            self._wakeups.put(None)

    def _with_pools(self) -> list[Watched]:
        for key, each in self._watched.copy().items():
            if (holder := each.holder()) is None or not holder.pools():
                self._watched.pop(key, None)
        return list(self._watched.values())

    def _start(self) -> None:
        """It is no threading.Thread, since some programs join all of those."""
        with contextlib.suppress(RuntimeError):  # If no thread can start, the next iter() tries again.
            _thread.start_new_thread(self._run, ())
            self._is_running = True

    def _run(self) -> None:
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("slabloader idle")  # This name shows in top and gdb.
        swept_at = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=max(swept_at + LOOK_S - time.monotonic(), 0))
            with self._lock:
                if all(each.holder() is None for each in list(self._watched.values())):
                    self._is_running = False
                    self._watched.clear()
                    return
                if (now := time.monotonic()) >= swept_at + LOOK_S:
                    sweep(self._with_pools(), swept_at := now)


watcher = _Watcher()
