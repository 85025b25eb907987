"""Takes the Python stacks of other processes that called dump.arm(). It needs neither root nor ptrace."""

from __future__ import annotations

import functools
import os
import signal
import time
from collections.abc import Iterable

from slabwatch import dump, linux
from slabwatch.core import send_signal

_LAUNCHER = "/slabwatch/workers/worker.py"
ANSWER_S = 0.5  # A process that takes longer is stuck in the kernel, or starved.
_DUMP_S = 5.0  # One that has begun to answer gets so long.
_POLL_S = 0.002
_NOTE_MEMFD = "slabwatch-note"
CRASH_LOG_MEMFD = "slabwatch-last-words"


def show_instead(stack: str) -> None:
    """A process calls this if it knows better than its threads show what it waits for. "" takes it back."""
    fd = _note_of(os.getpid())
    os.ftruncate(fd, os.pwrite(fd, stack.encode(errors="backslashreplace"), 0))


@functools.cache
def _note_of(pid: int) -> int:
    return linux.new_memfd(_NOTE_MEMFD)


class _StackRequest:
    def __init__(self, pid: int, fd: int, halt: bool) -> None:
        self.pid, self.fd = pid, fd
        self._asked_at, self._begun = time.monotonic(), False
        # A stopped process has to run in order to answer, and stops itself right after.
        was_stopped = linux.is_stopped(pid)
        self._stops = halt or was_stopped
        os.ftruncate(fd, 0)
        linux.signal_main_thread(pid, dump.DUMP_AND_STOP_SIGNAL if self._stops else dump.DUMP_SIGNAL)
        if was_stopped:
            send_signal(pid, signal.SIGCONT)

    def settled(self) -> bool:
        size = os.fstat(self.fd).st_size
        self._begun |= size > 0
        if (
            size
            and os.pread(self.fd, 1, size - 1) == b"\0"
            and (not self._stops or linux.is_stopped(self.pid))
        ):
            return True
        is_late = time.monotonic() - self._asked_at > (_DUMP_S if self._begun else ANSWER_S)
        return is_late or linux.start_time(self.pid) is None

    def answer(self) -> str:
        if (fd := linux.open_memfd_of(self.pid, _NOTE_MEMFD)) is not None:
            with open(fd, errors="replace") as file:
                if note := file.read().strip():
                    return note
        return without_launch_frames(
            os.pread(self.fd, 1 << 20, 0).replace(b"\0", b"").decode(errors="replace")
        )


def without_launch_frames(stack: str) -> str:
    """Below its target, a forked worker's stack goes on through the supervisor into the trainer."""
    lines, skipping = [], False
    for line in stack.splitlines():
        launcher = _LAUNCHER in line and line.endswith(" in _work") and ", in " not in line
        skipping = launcher or (skipping and line.startswith("  "))
        if not skipping and not line.startswith("Extension modules: "):
            lines.append(line)
    return "\n".join(lines).strip()


def take(pids: Iterable[int], *, halt: bool = False) -> dict[int, str]:
    """Each process's stacks, or "" where there is no answer. `halt` leaves them stopped on the spot."""
    stacks = dict.fromkeys(pids, "")
    waiting, patience = list(stacks), time.monotonic() + ANSWER_S
    while waiting:
        asked: dict[int, _StackRequest] = {}  # The key is the memfd's inode.
        later = []
        for pid in waiting:
            if (fd := linux.open_memfd_of(pid, dump.MEMFD_NAME)) is None:
                continue
            inode = os.fstat(fd).st_ino
            try:
                if inode in asked or len(asked) == 32:
                    later.append(pid)
                # Where the kernel shows no handlers, the memfd vouches for one.
                elif linux.catches(pid, dump.DUMP_SIGNAL):
                    asked[inode] = _StackRequest(pid, fd, halt)
                    continue
                elif time.monotonic() < patience:
                    later.append(pid)  # The signal is blocked while the last answer is still being finished.
            except OSError:
                pass  # It has just ended.
            os.close(fd)
        time.sleep(_POLL_S)
        while not all([question.settled() for question in asked.values()]):  # noqa: C419
            time.sleep(_POLL_S)
        for question in asked.values():
            stacks[question.pid] = question.answer()
            os.close(question.fd)
        waiting = later
    return stacks
