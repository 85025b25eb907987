"""Takes the scheduler's warning to the processes that can take it, or else sends SIGTERM in its place.

docs/reference/jobs.md has the rules. Handlers are read from /proc, again at each tick, since a process that
has none may still be starting.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable

from slabwatch import core, linux


class WarningRelay:
    """Takes the warnings of one attempt to its processes."""

    def __init__(self, signum: int, grace: float) -> None:
        self._signum, self._patience = signum, grace / 2
        self._waiting: dict[tuple[int, int | None], float] = {}  # Each pid and start time has its deadline.
        self._seen_taking: set[int] = set()
        self.was_indirect = False  # Exit code 0 then does not show that the work is done.
        self._terminated: set[int] = set()  # A second SIGTERM could break into the handler that is saving.

    def add(self, pids: Iterable[int]) -> None:
        for pid in pids:
            self._waiting.setdefault((pid, linux.start_time(pid)), time.monotonic() + self._patience)

    def deliver(self, may_terminate: bool) -> list[int]:
        """Warns those that are ready for it now. Returns those that got SIGTERM in its place."""
        terminated = []
        for (pid, started), deadline in list(self._waiting.items()):
            if started is None or linux.start_time(pid) != started:
                pass
            elif takers := self._takers_of_warning(pid):
                self.was_indirect |= takers != [pid]
                for each in takers:
                    core.send_signal(each, self._signum)
            elif may_terminate and ((takers := _takers_of_sigterm(pid)) or time.monotonic() >= deadline):
                # It takes two looks, since the handler for the warning may be the next thing that it sets.
                if not self._seen_taking.issuperset(takers):
                    self._seen_taking.update(takers)
                    continue
                self.was_indirect = True
                terminated += [each for each in takers or [pid] if each not in self._terminated]
            else:
                continue
            del self._waiting[pid, started]
        for pid in terminated:
            core.send_signal(pid, signal.SIGTERM)
        self._terminated.update(terminated)
        return terminated

    def _takers_of_warning(self, pid: int, below_python: bool = False) -> list[int]:
        """A trainer's helpers in other languages do not count: Go has a handler for every signal."""
        if linux.blocks_all_signals(pid):  # It supervises a loader's workers, or has yet to exec.
            return []
        is_python = _is_python(pid)
        if (is_python or not below_python) and linux.takes(pid, self._signum):
            return [pid]
        children = linux.descendants(pid, False)
        return [
            each for child in children for each in self._takers_of_warning(child, below_python or is_python)
        ]


def _takers_of_sigterm(pid: int) -> list[int]:
    """It never looks below a Python, since torch's workers have a handler and die in it."""
    if linux.blocks_all_signals(pid):
        return []
    if linux.takes(pid, signal.SIGTERM):
        return [pid]
    children = [] if _is_python(pid) else linux.descendants(pid, False)
    return [each for child in children for each in _takers_of_sigterm(child)]


def _is_python(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    except OSError:
        return False
