"""When a group is closed, its supervisor waits for the workers as long as torch does.

- Each worker in turn gets the whole grace, for its sample, its finalizers and its threads. None is killed
  until the last has had its turn.
- One that overstays gets SIGTERM. That ends it, unless it has set a handler, which gets one more grace.
- After a Ctrl-C, workers are interrupted first, as torch's are by the terminal.
- When the trainer exits, torch kills its workers at once, unless they are persistent and it pins. Ours get a
  moment, so that a short write is not cut off.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from slabwatch import core, linux
from slabwatch.workers import worker, worker_table
from slabwatch.workers.worker import GroupConfig

_SAMPLE_AT_EXIT_S, _ALL_AT_EXIT_S = 0.25, 2.0
_LONGEST_WAIT_S = 0.2  # A debugger's thread can take our SIGCHLD.


def let_workers_finish(
    config: GroupConfig, table: worker_table.WorkerTable, reaper: core.Reaper, indices: dict[int, int]
) -> None:
    """`indices` has the running workers by their pids. Those that end are taken out of it."""

    def wait_while(is_needed: Callable[[], object], deadline: float) -> None:
        # A trainer that will wait no longer says so in the table, and wakes us with SIGCONT.
        while table.header[worker_table.CLOSING] == worker_table.CLOSING_GRACEFULLY:
            for pid, status in reaper.reap():
                if core.has_ended(status) and pid in indices:
                    table.note_exit(indices.pop(pid), os.waitstatus_to_exitcode(status))
            if not is_needed() or reaper.parent_gone or (left := deadline - time.monotonic()) <= 0:
                return
            reaper.wait(min(left, _LONGEST_WAIT_S))

    def busy() -> list[int]:
        return [pid for pid, index in indices.items() if worker_table.is_busy(table.row(index))]

    for pid, index in indices.items():
        if table.row(index)[worker_table.PHASE] == worker_table.UNPICKLING:
            core.send_signal(pid, signal.SIGKILL)  # It has begun nothing that it should finish.
        elif table.header[worker_table.INTERRUPTED] and config.hears_ctrl_c:
            # This is for its programs, and for a handler of the dataset's.
            core.send_signal(-pid, signal.SIGINT)
            with contextlib.suppress(OSError):
                linux.signal_main_thread(pid, worker.NUDGE)
    began = time.monotonic()
    if table.header[worker_table.EXITING] and not config.is_patient_at_exit:
        wait_while(busy, began + min(config.grace, _SAMPLE_AT_EXIT_S))
        for pid in busy():
            core.send_signal(pid, signal.SIGTERM)
        wait_while(lambda: indices, began + min(config.grace, _ALL_AT_EXIT_S))
    else:
        for pid in sorted(indices, key=indices.__getitem__):
            wait_while(lambda: pid in indices, time.monotonic() + config.grace)  # noqa: B023
        for pid in indices:
            core.send_signal(pid, signal.SIGTERM)
        wait_while(lambda: indices, time.monotonic() + config.grace)
