"""Keeps a copy of a job's output, and still passes it on.

The job writes into pipes, or into a pseudo-terminal where the output was a terminal. Threads of the
runner copy from there, so a reader that is slow holds up the job, as it would have, but not the supervisor.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading

from slabwatch import linux
from slabwatch.job.journal import cannot_write


class Tee:
    def __init__(self, path: str) -> None:
        self._path = path
        self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._failed: set[str] = set()
        self.lost_stdout = False  # A file that stdout goes to lacks some of the output.
        self._ended, self._end = os.pipe()
        self._threads: list[threading.Thread] = []
        # Each has our end, the job's end, and the descriptors that it stands for.
        self._streams: list[tuple[int, int, tuple[int, ...]]] = []

    def open_streams(self) -> None:
        # Where both go to one place they share a stream, which keeps their order.
        for fds in [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]:
            near, far = linux.terminal_like(fds[0]) or os.pipe()
            self._streams.append((near, far, fds))

    def redirect(self) -> None:
        """A fork of the runner calls this."""
        for near, far, fds in self._streams:
            for fd in fds:
                os.dup2(far, fd)
            os.close(near)
            os.close(far)

    def start(self) -> None:
        """The runner calls this after it has forked the supervisor."""
        for near, far, fds in self._streams:
            os.close(far)
            self._threads.append(threading.Thread(target=self._copy, args=(near, fds[0]), daemon=True))
            self._threads[-1].start()

    def resize(self) -> None:
        for near, _, fds in self._streams:
            linux.copy_window_size(fds[0], near)

    def finish(self) -> None:
        """Copies what is left, without waiting for a process that could not be killed to let go."""
        os.close(self._end)
        for thread in self._threads:
            thread.join()

    def log(self, text: str) -> None:
        """It writes to both places, since either may be the one that is full."""
        for fd in (2, self._log):
            with contextlib.suppress(OSError):
                os.write(fd, f"slabwatch: {text}\n".encode())

    def _copy(self, source: int, target: int) -> None:
        poller, terminal = select.poll(), os.isatty(target)
        for fd in (source, self._ended):
            poller.register(fd, select.POLLIN)
        # A pseudo-terminal ends with EIO. If our reader has gone, closing tells the job as much.
        with contextlib.suppress(OSError):
            while source in dict(poller.poll()) and (data := os.read(source, 1 << 16)):
                self._keep(data)
                try:
                    _write_all(target, data)
                except BrokenPipeError:
                    break
                except OSError as error:  # The disk is full, or the terminal has hung up.
                    self.lost_stdout |= target == 1 and not terminal
                    self._complain("to stdout" if target == 1 else "to stderr", error)
        os.close(source)

    def _keep(self, data: bytes) -> None:
        try:
            _write_all(self._log, data)
        except OSError as error:
            self._complain(self._path, error)

    def _complain(self, what: str, error: OSError) -> None:
        if what not in self._failed:
            self._failed.add(what)
            self.log(cannot_write(what, error))


def _write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
