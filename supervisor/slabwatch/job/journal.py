"""All that a job's supervisor writes: its messages, events, record, stacks and live view.

No write may hold up or end the job, so each failure is reported once and then passed over. The events are a
stored format, which docs/reference/jobs.md defines.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import stat
import time
from collections.abc import Iterator
from typing import Any

from slabwatch import linux
from slabwatch.errors import CommandError, printable
from slabwatch.job import records

_LIVE_MEMFD = "slabwatch-summary"
_HOOKED = ("hang", "restart", "end")


class Journal:
    def __init__(
        self, record: records.Record, lock: int | None, log_dir: str | None, hooks: int | None
    ) -> None:
        """`lock` holds the record's folder, and `hooks` is the pipe to the process that runs `--on-event`."""
        self.record = record
        self._lock, self._log_dir, self._hooks = lock, log_dir, hooks
        self._folder = None if lock is None else os.readlink(records.claimed_folder(lock))
        self._stderr = linux.reopen_without_blocking(2)
        self._pending = b""
        self._failed: set[str] = set()
        self._live = linux.new_memfd(_LIVE_MEMFD)

    def log(self, text: str) -> None:
        self._pending += f"slabwatch: {text}\n".encode(errors="backslashreplace")
        self.flush()

    def flush(self) -> tuple[int, ...]:
        """Says what stderr takes now. Returns the descriptors to wait on for the rest."""
        poller = select.poll()
        poller.register(self._stderr, select.POLLOUT)
        try:
            while self._pending and poller.poll(0):
                self._pending = self._pending[os.write(self._stderr, self._pending[: select.PIPE_BUF]) :]
        except BlockingIOError:
            pass
        except OSError:
            self._pending = b""
        return (self._stderr,) if self._pending else ()

    def event(self, kind: str, **details: object) -> None:
        common = {"version": records.VERSION, "time": time.time(), "job": self.record["name"], "event": kind}
        line = json.dumps({**common, "attempt": len(self.record["restarts"]), **details}).encode() + b"\n"
        if self._hooks is not None and kind in _HOOKED:
            with self._writing("to the process that runs --on-event"):
                os.write(self._hooks, line)
        if self._log_dir is None:
            return
        path = os.path.join(self._log_dir, "events.jsonl")
        with self._writing(path), open(path, "a+b", buffering=0, opener=_open_privately) as file:
            size = file.seek(0, os.SEEK_END)
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # A full disk tears a line.
            file.write(b"\n" + line if torn else line)

    def earlier_events(self, kind: str) -> Iterator[dict[str, Any]]:
        """Yields those that jobs of this name have left in the log folder."""
        if self._log_dir is None or not os.path.isfile(path := os.path.join(self._log_dir, "events.jsonl")):
            return
        with contextlib.suppress(OSError), open(path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, KeyError, TypeError):  # The line is torn, or not ours.
                    event = json.loads(line)
                    if (event["event"], event["job"]) == (kind, self.record["name"]):
                        yield event

    def update(self, **changes: Any) -> None:
        self.record.update(changes)  # type: ignore[typeddict-item]
        if self._lock is not None:
            with self._writing(f"the job's record in {self._folder}"):
                records.save(self.record, self._lock)

    def end(self, state: str, exit_code: int, outcome: str, after_warning: bool = False) -> None:
        self.update(state=state, exit_code=exit_code, outcome=outcome, ended=time.time(), job_pid=None)
        details = {"after_warning": True} if after_warning else {}
        self.event("end", state=state, exit_code=exit_code, outcome=outcome, **details)

    def save_stacks(self, text: str) -> str | None:
        own = None if self._lock is None else records.claimed_folder(self._lock)
        if (place := self._log_dir or own) is not None:
            name = f"stacks-{time.strftime('%Y%m%d-%H%M%S')}-{len(self.record['restarts'])}.txt"
            path = os.path.join(self._log_dir or self._folder or place, name)
            with self._writing(path):
                with open(
                    os.path.join(place, name), "a", encoding="utf-8", errors="backslashreplace"
                ) as file:
                    file.write(text + "\n")
                self.update(stacks=path)
                return path
        return None

    def publish(self, **view: object) -> None:
        """`slabwatch status` and `check` read this view. It changes too often for a disk."""
        with contextlib.suppress(OSError):
            os.pwrite(self._live, json.dumps(view).encode().ljust(os.fstat(self._live).st_size), 0)

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, CommandError) as error:
            if what not in self._failed:
                self._failed.add(what)
                self.log(cannot_write(what, error))


def _open_privately(path: str, flags: int) -> int:
    fd = os.open(path, flags, 0o600)
    found = os.fstat(fd)
    if stat.S_ISREG(found.st_mode) and found.st_mode & 0o077:  # An earlier job has left it.
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.fchmod(fd, 0o600)
    return fd


def cannot_write(what: str, error: Exception) -> str:
    return printable(f"cannot write {what} ({getattr(error, 'strerror', None) or error}). The job goes on.")


def read_live(supervisor: int) -> dict[str, Any]:
    """What the supervisor last published, which is empty if it has not yet."""
    if (fd := linux.open_memfd_of(supervisor, _LIVE_MEMFD)) is not None:
        with open(fd, "rb"):
            for _ in range(5):
                data = os.pread(fd, 1 << 20, 0)
                if data == os.pread(fd, 1 << 20, 0):  # Otherwise the supervisor was just writing.
                    with contextlib.suppress(ValueError):
                        return dict(json.loads(data))
    return {}
