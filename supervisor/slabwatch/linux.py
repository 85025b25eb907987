"""What slabwatch asks of Linux: facts from /proc, and the calls of the compiled bridge."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import fcntl
import os
import re
import socket
import stat
import struct
import termios
import time
from collections.abc import Iterable, Iterator
from typing import Any

from slabwatch import cgroups
from slabwatch._process import (  # noqa: F401
    KILL_TIMEOUT_S,
    MAX_PACKET,
    Mapping,
    SupervisorHandle,
    become_subreaper,
    descendants,
    die_with_parent,
    end_all_groups,
    handled_signals,
    memory_fence,
    open_pidfd,
    open_signalfd,
    read_stat,
    receive,
    send,
    set_tag,
    signal_main_thread,
    signal_on_parent_death,
    survive_signal,
    tag_of,
)
from slabwatch.cgroups import read
from slabwatch.dump import new_memfd  # noqa: F401

_FLOCK = struct.Struct("hhqqi4x")  # Its fields are type, whence, start, length and pid.
_CREDENTIALS = struct.Struct("iII")  # Its fields are pid, uid and gid.
_SHARED_PAGES = re.compile(r"Shared_(?:Clean|Dirty): +[1-9]")


# The next three skip the `signal` module's enums, which cost a fresh fork many copied pages.
def block_signals(signals: Iterable[int]) -> None:
    _signal.pthread_sigmask(_signal.SIG_BLOCK, signals)


def unblock_signals(keep: Iterable[int] = ()) -> None:
    _signal.pthread_sigmask(_signal.SIG_SETMASK, keep)


def reset_signal(signum: int, handler: object = _signal.SIG_DFL) -> None:
    _signal.signal(signum, handler)


def field(text: str, name: str) -> str:
    """The first word after `name` at the start of a line, or ""."""
    words = f"\n{text}".partition(f"\n{name}")[2].split(None, 1)
    return words[0] if words else ""


def start_time(pid: int) -> int | None:
    """With the pid, this names a process until the next boot. None once it runs no more."""
    found = read_stat(pid)
    if found is None or (found[0] in "ZX" and found[3] <= 1):
        return None
    return found[4]


def parent_of(pid: int) -> int:
    return found[1] if (found := read_stat(pid)) else 0


def state_of(pid: int) -> str:
    """The letter that ps shows, or ""."""
    return found[0] if (found := read_stat(pid)) else ""


def processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def running_with_tags(tags: range) -> set[int]:
    return {pid for pid in processes() if tag_of(pid) in tags and start_time(pid) is not None}


def is_stopped(pid: int) -> bool:
    return state_of(pid) in ("T", "t")


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").strip()


def working_folder() -> str:
    """Unlike os.getcwd, this has an answer for a folder that was deleted."""
    return os.readlink("/proc/self/cwd")


def environment_of(pid: int) -> dict[str, str]:
    """It is as it was when the process started."""
    entries = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
    return {key: value for key, _, value in entries}


def rank_of(pid: int) -> int | None:
    text = environment_of(pid).get("RANK", "")
    return int(text) if text.isdecimal() else None


def proportional_memory(pid: int) -> int:
    """Resident bytes, with each shared page divided among its users, so that a job's figures add up."""
    kilobytes = field(read(f"/proc/{pid}/smaps_rollup"), "Pss:") or field(
        read(f"/proc/{pid}/status"), "VmRSS:"
    )
    return int(kilobytes or 0) * 1024


def is_traced(pid: int) -> bool:
    return field(read(f"/proc/{pid}/status"), "TracerPid:") not in ("", "0")


def catches(pid: int, signum: int) -> bool:
    """Whether the signal would run a handler in the process's main thread. True if a sandbox does not say."""
    if (masks := _caught_and_blocked(pid, signum)) is None:
        return pid != os.getpid() or signum in handled_signals()
    return masks == (True, False)


def takes(pid: int, signum: int) -> bool:
    """Whether it has a handler, or blocks the signal or waits for it. True if a sandbox does not say."""
    masks = _caught_and_blocked(pid, signum)
    # sigwait() unblocks its signals while it sleeps.
    return masks is None or any(masks) or "sigtimedwait" in read(f"/proc/{pid}/wchan")


def blocks_all_signals(pid: int) -> bool:
    """No program blocks SIGSEGV by name."""
    return (_caught_and_blocked(pid, _signal.SIGSEGV) or (False, False))[1]


def _caught_and_blocked(pid: int, signum: int) -> tuple[bool, ...] | None:
    status = read(f"/proc/{pid}/status")
    if status and not field(status, "SigCgt:"):
        return None
    masks = (int(field(status, name) or "0", 16) for name in ("SigCgt:", "SigBlk:"))
    return tuple(bool(mask >> (signum - 1) & 1) for mask in masks)


def command_line(pid: int) -> str:
    return read(f"/proc/{pid}/cmdline").replace("\0", " ").strip() or read(f"/proc/{pid}/comm").strip()


def program_of(pid: int) -> str:
    """The program or title, and its script. For logs that others may read, since arguments can be secrets."""
    first, *rest = read(f"/proc/{pid}/cmdline").split("\0")
    # A title may have been made of the whole command line.
    title = re.split(r" -|\s\S*[=/]", first)[0] if " " in first and not os.path.exists(first) else first
    scripts = [word for word in rest if re.fullmatch(r"[^-=:\s][^=:\s]*\.(py|sh)", word)]
    return " ".join([title, *scripts[:1]]).strip() or read(f"/proc/{pid}/comm").strip()


def open_files(pid: int) -> dict[int, str]:
    files = {}
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return {}
    for name in names:
        try:
            files[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
        except OSError:
            continue
    return files


def open_memfds_of(pid: int, name: str) -> Iterator[int]:
    """Opens the memfds of that name that a process of this user holds. It takes no right to trace it."""
    for fd, path in open_files(pid).items():
        if path.split(" ")[0] != f"/memfd:{name}":
            continue
        try:
            opened = os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError:
            continue
        if os.readlink(f"/proc/self/fd/{opened}") == path:
            yield opened
        else:  # The number has just gone to another file.
            os.close(opened)


def open_memfd_of(pid: int, name: str) -> int | None:
    return next(open_memfds_of(pid, name), None)


def lock_file(fd: int) -> bool:
    """The lock lasts until every copy of the descriptor is closed. Returns False if another has it."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_byte(fd: int, offset: int) -> bool:
    """The lock is this process's, and not its forks'. Returns False if another has it."""
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True


def byte_owner(fd: int, offset: int) -> int | None:
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def datagram_socket_with_senders() -> socket.socket:
    receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    receiver.setblocking(False)
    return receiver


def receive_with_sender(receiver: socket.socket) -> tuple[bytes, int, int] | None:
    """A datagram, and its sender's pid and uid. None if nothing is waiting."""
    try:
        # With no room for descriptors the kernel closes them, which is the answer that BARRIER=1 wants.
        data, extras, _, _ = receiver.recvmsg(4096, socket.CMSG_LEN(_CREDENTIALS.size))
    except BlockingIOError:
        return None
    pid, uid, _ = _CREDENTIALS.unpack(extras[0][2])
    return data, pid, uid


def has_terminal() -> bool:
    return read("/proc/self/stat").rpartition(")")[2].split()[4] != "0"


def terminal_modes(group: int) -> list[Any] | None:
    """Returns those of stdin if `group` has that terminal to itself, in the foreground and with no pager."""
    with contextlib.suppress(termios.error, OSError):
        if os.tcgetpgrp(0) == group and os.isatty(1):
            return termios.tcgetattr(0)
    return None


def set_terminal_modes(modes: list[Any]) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetattr(0, termios.TCSANOW, modes)


def reopen_without_blocking(fd: int) -> int:
    """Our own way into a pipe or terminal, since O_NONBLOCK on `fd` would change it for all who share it."""
    if stat.S_ISFIFO(os.fstat(fd).st_mode) or os.isatty(fd):
        with contextlib.suppress(OSError):
            return os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    return fd


def terminal_like(fd: int) -> tuple[int, int] | None:
    """If `fd` is a terminal, the two ends of a new one of its size, which passes output on unchanged."""
    try:
        settings = termios.tcgetattr(fd)
        near, far = os.openpty()
    except (termios.error, OSError):
        return None
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(far, termios.TCSANOW, settings)
    copy_window_size(fd, near)
    return near, far


def copy_window_size(source: int, target: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))


def release_gpu_fds() -> None:
    """A fork that holds these keeps a dead trainer's GPU memory. The numbers stay taken."""
    if os.access("/dev/nvidiactl", os.F_OK):
        null = os.open(os.devnull, os.O_RDWR)
        for fd, path in open_files(os.getpid()).items():
            if path.startswith("/dev/nvidia"):
                os.dup2(null, fd, inheritable=False)
        os.close(null)


def lower_priority(workers: int) -> None:
    """Never preempt the trainer, and all together weigh no more than one process for each CPU."""
    steps, weight = 0, workers / len(os.sched_getaffinity(0))
    while weight > 1 and steps < 19:
        steps, weight = steps + 1, weight / 1.25  # This is the scheduler's ratio of two nice levels.
    try:
        if steps:
            os.nice(steps)
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except OSError:
        pass  # A sandbox may refuse, and the work is the same.


def private_memory(pid: int | None = None) -> int:
    """Bytes that a worker (by default this process) alone holds, in memory or swapped out.

    Pages still shared with its parent, shared memory and mapped files do not count. Where the kernel does not
    tell which pages are shared, this is what it has beyond its parent, whose fork it is taken to be.
    """
    pid = pid or os.getpid()
    smaps = read(f"/proc/{pid}/smaps")
    if _SHARED_PAGES.search(smaps):
        return _in_private_mappings(smaps, "Private_Dirty:", "Private_Hugetlb:", "SwapPss:")
    inherited = _in_private_mappings(read(f"/proc/{parent_of(pid)}/smaps"), "Anonymous:")
    return max(_in_private_mappings(smaps, "Anonymous:") - inherited, 0)


def tells_shared_pages() -> bool:
    """Only a worker may ask, since it shares at least the interpreter's code with its parent."""
    with contextlib.suppress(OSError), open("/proc/self/smaps", errors="replace") as smaps:
        return any(map(_SHARED_PAGES.match, smaps))
    return False


def _in_private_mappings(smaps: str, *names: str) -> int:
    """The summary cannot do: it counts a slab's page as private while one process has touched it."""
    total, private = 0, False
    for line in smaps.splitlines():
        if line[0] in "0123456789abcdef":
            private = line.split(" ", 2)[1].endswith("p")
        elif private and line.startswith(names):
            total += int(line.split()[1])
    return total * 1024


class OomKills:
    """Tells whether a SIGKILL came from the kernel's out-of-memory killer, by watching its counter."""

    # A large victim takes seconds to die. A kill older than this was someone else's.
    MEMORY_S = 10.0

    def __init__(self) -> None:
        self._path = cgroups.oom_counter_file() or "/proc/vmstat"
        self._explained = self._seen = self._count()
        self._seen_at = time.monotonic()

    def forget_old(self) -> None:
        if time.monotonic() - self._seen_at > self.MEMORY_S:
            self._explained = max(self._explained, self._seen)
            self._seen, self._seen_at = self._count(), time.monotonic()

    def claim(self) -> bool:
        """Call once for each process that died of a SIGKILL which we did not send."""
        unexplained = self._count() > self._explained
        self._explained += unexplained
        return unexplained

    def _count(self) -> int:
        return int(field(read(self._path), "oom_kill ") or 0)
