"""All that a job's supervisor writes: its messages, the events, the record and the live view.

No write may end or hold up the job. Messages wait here while stderr is full, and a file that cannot
be written is reported once.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import time
from collections.abc import Iterator
from typing import Any

from slabwatch import linux
from slabwatch.core import printable
from slabwatch.job import records

LIVE_MEMFD = "slabwatch-live"


class Journal:
    def __init__(self, record: records.Record, folder: str | None, log_dir: str | None) -> None:
        self.record = record
        self._folder, self._log_dir = folder, log_dir
        self._stderr = linux.reopen_without_blocking(2)
        self._pending = b""
        self._failed: set[str] = set()
        self._live = linux.new_memfd(LIVE_MEMFD)
        self._live_bytes = 0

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
        if self._log_dir is None:
            return
        common = {"version": records.VERSION, "time": time.time(), "job": self.record["name"], "event": kind}
        line = json.dumps({**common, "attempt": len(self.record["restarts"]), **details}).encode() + b"\n"
        path = os.path.join(self._log_dir, "events.jsonl")
        with self._writing(path), open(path, "a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a disk that was full
            file.write(b"\n" + line if torn else line)

    def update(self, **changes: Any) -> None:
        self.record.update(changes)  # type: ignore[typeddict-item]
        if self._folder is not None:
            with self._writing(f"the job's record in {self._folder}"):
                records.save(self.record)

    def end(self, state: str, exit_code: int, outcome: str) -> None:
        self.update(state=state, exit_code=exit_code, outcome=outcome, ended=time.time(), job_pid=None)
        self.event("end", state=state, exit_code=exit_code, outcome=outcome)

    def save_stacks(self, text: str) -> str | None:
        if (place := self._log_dir or self._folder) is not None:
            stamp = time.strftime("%Y%m%d-%H%M%S")
            path = os.path.join(place, f"stacks-{stamp}-{len(self.record['restarts'])}.txt")
            with self._writing(path):
                with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(text + "\n")
                self.update(stacks=path)
                return path
        return None

    def publish(self, view: object) -> None:
        """For `slabwatch status`. It changes too often for a disk."""
        data = json.dumps(view).encode().ljust(self._live_bytes)
        self._live_bytes = len(data)
        with contextlib.suppress(OSError):
            os.pwrite(self._live, data, 0)

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, records.CommandError) as error:
            if what not in self._failed:
                self._failed.add(what)
                self.log(cannot_write(what, error))


def cannot_write(what: str, error: Exception) -> str:
    return printable(f"cannot write {what} ({getattr(error, 'strerror', None) or error}). The job goes on.")


def read_live(supervisor: int) -> Any:
    """What the supervisor last published, or None."""
    if (fd := linux.open_memfd_of(supervisor, LIVE_MEMFD)) is None:
        return None
    try:
        for _ in range(5):
            data = os.pread(fd, 1 << 20, 0)
            if data == os.pread(fd, 1 << 20, 0):  # else the supervisor was just writing
                with contextlib.suppress(ValueError):
                    return json.loads(data)
        return None
    finally:
        os.close(fd)
