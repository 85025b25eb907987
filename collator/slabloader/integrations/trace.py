"""Writes the timeline of `--trace` in Chrome's trace format, which Perfetto opens.

All processes of a run add to one array, in turns. It is whole after each turn, so a kill loses only the last
second. Times are those of the machine's monotonic clock.
"""

import json
import multiprocessing.util
import os
import threading
import time
from typing import Any

from slabloader import messages
from slabloader.integrations.registry import Record
from slabloader.loader.hooks import Stats
from slabloader.trace_file import END, START

MOST_BYTES = 64 << 20
_EVERY_S, _MOST_WAITING = 1.0, 4096


class Trace:
    def __init__(self, path: str) -> None:
        self._path, self._is_full = path, False
        self._events: list[dict[str, Any]] = []
        self._pid, self._written_at = 0, 0.0
        self._lock = threading.RLock()  # The lock on the file is the whole process's.
        self._named: set[tuple[int, int]] = set()

    def observer(self, record: Record) -> "_Timeline":
        if self._pid != os.getpid():
            self._pid, self._events, self._named, self._lock = os.getpid(), [], set(), threading.RLock()
            multiprocessing.util.Finalize(None, self.write, exitpriority=100)
            rank = messages.rank()
            self._name("process_name", 0, "trainer" if rank is None else f"rank {rank}")
        return _Timeline(self, record.name)

    def _name(self, what: str, track: int, name: str) -> None:
        self._events.append({"name": what, "ph": "M", "pid": self._pid, "tid": track, "args": {"name": name}})

    def add(self, track: int, track_name: str, name: str, began: float, ended: float, batch: int) -> None:
        if (self._pid, track) not in self._named:
            self._named.add((self._pid, track))
            self._name("thread_name", track, track_name)
        start = round(began * 1e6)
        times = {"ts": start, "dur": round(ended * 1e6) - start}
        self._events.append(
            {"name": name, "ph": "X", "pid": self._pid, "tid": track, **times, "args": {"batch": batch}}
        )

    def close(self) -> None:
        self.write()
        self._is_full = True

    def write_if_due(self) -> None:
        if len(self._events) > _MOST_WAITING or time.monotonic() > self._written_at + _EVERY_S:
            self.write()

    def write(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                events, self._written_at = self._events[:], time.monotonic()
                del self._events[: len(events)]
                if events and not self._is_full:
                    self._append(events)

    def _append(self, events: list[dict[str, Any]]) -> None:
        text = b",\n" + json.dumps(events)[1:-1].encode()
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
                os.lockf(file.fileno(), os.F_LOCK, 0)
                if (size := file.seek(0, os.SEEK_END)) + len(text) > MOST_BYTES:
                    raise OSError(f"it has reached {MOST_BYTES >> 20} MiB")
                file.seek(max(size - len(END), 0))
                file.write((b"" if size else START) + text + END)
        except OSError as error:
            self._is_full = True
            messages.warn(f"The trace in {self._path} ends here: {error}.")


class _Timeline:
    """One loader's. Its trainer has a track, and so has each process that loads for it."""

    _tracks = 0

    def __init__(self, trace: Trace, name: str) -> None:
        self._trace, self._name, self._last = trace, name, (0.0, 0.0)
        self._numbers: dict[int, int] = {}

    def _track(self, pid: int) -> int:
        if pid not in self._numbers:
            _Timeline._tracks += 1
            self._numbers[pid] = _Timeline._tracks
        return self._numbers[pid]

    def __call__(self, stats: Stats, is_at_the_end: bool) -> None:
        spans, stats.spans = stats.spans, []
        for pid, number, began, ended in spans:
            who = "loading in the trainer" if pid == os.getpid() else f"worker {pid}"
            self._trace.add(self._track(pid), f"{self._name}, {who}", "load", began, ended, number)
        if stats.last_wait != self._last:
            (began, ended), self._last, track = stats.last_wait, stats.last_wait, (self._track(0), self._name)
            self._trace.add(*track, "wait for data", began, ended, stats.batches - 1)
            self._trace.add(*track, "step", ended, time.perf_counter(), stats.batches - 1)
        self._trace.write_if_due()
