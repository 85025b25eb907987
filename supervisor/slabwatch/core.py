"""The supervision core, on which a worker group's supervisor and `slabwatch run` both stand.

A Reaper makes its process the owner of a tree: orphans come to it, it sleeps in the kernel until a
child, its own parent or a descriptor needs attention, and it can kill everything below it. It owns
the process's children, so there is one for each process, in a process with one thread.

Where a sandbox has no subreapers, orphans go to init. They are then known by their tag: see proctree.h.

Some sandboxes refuse pidfds, so the parent-death signal is set as well. That also comes when only the thread
that started the process ends, so it is a mere wake-up, and getppid() decides. It is SIGCONT, which also
rouses a stopped process.

Silence is added up tick by tick. A long gap between two ticks means that the supervisor was not running
either, as on a suspended machine, and hardly counts.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import struct
import time
from collections.abc import Callable, Iterable

from slabwatch import linux
from slabwatch.errors import printable

_SIGINFO = struct.Struct("I 4x i 116x")  # It takes the number and the code of a signalfd_siginfo.
_SI_KERNEL = 0x80
_SIGNALS_AT_ONCE = 32  # A flood of them must not keep us from all else.

# Polling is needed only where the kernel offers neither a pidfd nor a signal for the parent's death.
_PARENT_POLL_S = 0.05
# Of the time that a kill may take, this much is left to resource trackers to end by themselves.
_TRACKERS_SHARE = 0.5


def new_first_tag() -> int:
    """It is random, to be unique on the machine, and far above any limit that someone would set."""
    return 1 << 62 | int.from_bytes(os.urandom(8), "little") >> 3


@functools.cache  # A job's supervisor is a fork of its runner, and either may have to clear up.
def _tag_of_this_tree() -> range | None:
    tag = new_first_tag()
    return range(tag, tag + 1) if linux.set_tag(tag) else None


class Reaper:
    def __init__(self, parent: int | None, signals: Iterable[int] = (), tags: range | None = None) -> None:
        """`parent` is the process to outlive by no more than a moment. `signals` wake wait().

        `tags` are those that its children give themselves, if they do.
        """
        self._parent = parent
        self._statuses: list[tuple[int, int]] = []
        self._unkillable: set[int] = set()
        self._signals: list[tuple[int, bool]] = []
        self._wanted = set(signals)
        watched = {signal.SIGCHLD, signal.SIGCONT, *self._wanted}
        self._tags_of_strays = None if linux.become_subreaper() else tags or _tag_of_this_tree()
        # A stray's SIGCHLD goes to init.
        self.orphan_poll_s = _PARENT_POLL_S if self._tags_of_strays else 3600.0
        linux.block_signals(watched)
        linux.reset_signal(signal.SIGCHLD)  # While it is ignored, children leave no status.
        self._signal_fd = linux.open_signalfd(watched)
        self._parent_fd = -1
        self._longest_wait = 3600.0
        if parent is not None:
            # This signal also comes when just the parent's thread ends, so it is only a wake-up.
            # SIGCONT does that even if we are stopped.
            signalled = linux.signal_on_parent_death(signal.SIGCONT)
            self._parent_fd = linux.open_pidfd(parent)
            if self._parent_fd < 0 and not signalled:
                self._longest_wait = _PARENT_POLL_S

    @property
    def parent_gone(self) -> bool:
        return self._parent is not None and os.getppid() != self._parent

    def close_in_child(self) -> None:
        os.close(self._signal_fd)
        if self._parent_fd >= 0:
            os.close(self._parent_fd)

    def wait(self, timeout: float | None, read: Iterable[int] = (), write: Iterable[int] = ()) -> set[int]:
        """Sleeps until something may have happened. Returns the descriptors that are ready."""
        masks = dict.fromkeys((self._signal_fd, *read), select.POLLIN)
        if self._parent_fd >= 0 and not self.parent_gone:
            masks[self._parent_fd] = select.POLLIN
        for fd in write:
            masks[fd] = masks.get(fd, 0) | select.POLLOUT
        poller = select.poll()
        for fd, mask in masks.items():
            poller.register(fd, mask)
        timeout = self._longest_wait if timeout is None else min(timeout, self._longest_wait)
        ready = {fd for fd, _ in poller.poll(0 if self._statuses else max(timeout, 0) * 1000)}
        if self._signal_fd in ready:
            self._read_signals()
        return ready

    def take_signals(self) -> list[tuple[int, bool]]:
        """Each signal since the last call, and whether it came from the terminal and not from a process."""
        signals, self._signals = self._signals, []
        return signals

    def reap(self) -> list[tuple[int, int]]:
        """The (pid, wait status) of each child that ended, stopped or went on since the last call."""
        self._collect()
        statuses, self._statuses = self._statuses, []
        return statuses

    def children(self) -> list[int]:
        """They include the orphans that a subreaper would have got."""
        return list(dict.fromkeys([*linux.descendants(os.getpid(), False), *self._strays()]))

    def _strays(self) -> list[int]:
        tagged = linux.running_with_tags(self._tags_of_strays) if self._tags_of_strays else set()
        return [pid for pid in tagged - {os.getpid(), self._parent} if linux.parent_of(pid) not in tagged]

    def kill_all(self, spare: Callable[[int], bool] = lambda child: False) -> list[int]:
        """Kills and reaps every descendant, but for the children to `spare` and what is below them.

        Returns those that newly outlasted SIGKILL. Nobody waits for them a second time.
        """
        deadline = time.monotonic() + linux.KILL_TIMEOUT_S
        trackers_until = time.monotonic() + linux.KILL_TIMEOUT_S * _TRACKERS_SHARE
        while self._collect() or self._strays():
            doomed = with_descendants(pid for pid in self.children() if not spare(pid))
            for pid in doomed:
                if time.monotonic() < trackers_until and is_resource_tracker(pid):
                    continue
                if not send_signal(pid, signal.SIGKILL):  # It may be a child of sudo.
                    deadline, trackers_until = min(deadline, time.monotonic() + 0.1), 0.0
            doomed = [pid for pid in doomed if pid not in self._unkillable]
            if not doomed:
                break
            if time.monotonic() > deadline:
                self._unkillable.update(doomed)
                return [pid for pid in doomed if linux.start_time(pid) is not None]
            poller = select.poll()
            poller.register(self._signal_fd, select.POLLIN)
            if poller.poll(10):
                self._read_signals()
        return []

    def give_up_on(self, pid: int) -> None:
        self._unkillable.add(pid)

    def _collect(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self._statuses.append((pid, status))
            if has_ended(status):
                self._unkillable.discard(pid)

    def _read_signals(self) -> None:
        """Each read takes one record, since a sandbox's may be longer than Linux's."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(_SIGNALS_AT_ONCE):
                number, code = _SIGINFO.unpack_from(os.read(self._signal_fd, _SIGINFO.size))
                if number in self._wanted:
                    self._signals.append((number, code == _SI_KERNEL))


class StallClock:
    """Counts the time in which progress could have been made.

    Its owner ticks it at least every `interval`. A much longer gap means that the owner was not
    running either (a suspended machine, a frozen container, a stopped job), so it hardly counts.
    """

    def __init__(self, shortest_limit: float) -> None:
        self.interval = min(max(shortest_limit / 8, 0.01), 1.0)
        self._last = time.monotonic()

    def due_in(self) -> float:
        return self._last + self.interval - time.monotonic()

    def tick(self) -> float:
        """The seconds to count since the last tick."""
        last, self._last = self._last, time.monotonic()
        return min(self._last - last, 2 * self.interval)


class Stall:
    """How long one process has shown the same sign of life."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.reported = False
        self._sign: object = None

    def moved(self, sign: object) -> bool:
        """Starts again from zero if the sign has changed."""
        if sign == self._sign:
            return False
        self._sign, self.seconds, self.reported = sign, 0.0, False
        return True


def with_descendants(roots: Iterable[int]) -> list[int]:
    return [pid for root in roots for pid in (root, *linux.descendants(root))]


def is_resource_tracker(pid: int) -> bool:
    """That of multiprocessing or joblib deletes its dead clients' files in /dev/shm, and then exits."""
    return ".resource_tracker import main" in linux.command_line(pid)


def has_ended(status: int) -> bool:
    return os.WIFEXITED(status) or os.WIFSIGNALED(status)


def send_signal(pid: int, signum: int) -> bool:
    """A negative pid stands for a group. Returns False if the signal is not permitted."""
    try:
        os.kill(pid, signum)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    return True


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def describe_process(pid: int) -> str:
    return f"process {pid} ({printable(linux.program_of(pid))[:200]})"


def describe_survivor(pid: int) -> str:
    return (
        f"{describe_process(pid)} survived SIGKILL and was left behind: "
        "it is stuck in the kernel (a dead network mount or device?) or belongs to another user"
    )
