"""Makes a worker look like a multiprocessing.Process, for programs that watch or end a loader's workers."""

from __future__ import annotations

import math
import signal
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from slabwatch.workers import worker_table

_POLL_S = 0.001  # A worker is the supervisor's child, so there is nothing of ours to wait on.


class _Group(Protocol):
    def supervises(self, index: int) -> bool: ...

    def kill(self, index: int) -> None: ...


class WorkerProcess:
    """Stands for worker `index`, and then for each of its replacements. Any thread may use it.

    It does not keep its group alive, and still answers once that has gone.
    """

    daemon = True

    def __init__(self, group: _Group, index: int, row: memoryview) -> None:
        self._group, self._index, self._row = weakref.ref(group), index, row
        self.name = f"Process-{index + 1}"

    @property
    def pid(self) -> int | None:
        """Waits for a start that is under way. It is None if there was none."""
        self._wait(lambda: self._pid() is not None, None)
        return self._pid()

    ident = pid

    @property
    def exitcode(self) -> int | None:
        # This comes first: a supervisor writes the code, and then ends.
        is_supervised = self._is_supervised()
        if (code := worker_table.exit_code(self._row)) is not None:
            return code
        # A supervisor takes its workers with it.
        return None if is_supervised or self._pid() is None else -signal.SIGKILL

    def is_alive(self) -> bool:
        return self._is_supervised() and worker_table.exit_code(self._row) is None

    def join(self, timeout: float | None = None) -> None:
        self._wait(lambda: False, timeout)

    def kill(self) -> None:
        if (group := self._group()) is not None and group.supervises(self._index):
            group.kill(self._index)

    terminate = kill  # Workers leave SIGTERM to the trainer.

    def __repr__(self) -> str:
        return f"<WorkerProcess {self._index} pid={self._pid()} exitcode={self.exitcode}>"

    def _pid(self) -> int | None:
        return worker_table.latest_pid(self._row)

    def _is_supervised(self) -> bool:
        return (group := self._group()) is not None and group.supervises(self._index)

    def _wait(self, is_enough: Callable[[], bool], timeout: float | None) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not is_enough() and self.is_alive() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
