"""A worker group shares a table with a header, and then one row of 32 words for each worker.

A row opens with the worker's heartbeat, alone on its cache line. The rest is for the supervisor and for
`slabwatch status`, which opens the memfd through /proc. csrc/supervisor_handle.h names the words that
C touches.

The words are plain memory, which Arm may show out of order. While a worker runs, each word of its heartbeat
is therefore a hint by itself, and blame is taken from them only after it has ended. Only the words that say
that it has ended vouch for others, so they are written and read behind fences.
"""

from __future__ import annotations

from slabwatch.heartbeat_table import read_text, write_text
from slabwatch.linux import memory_fence

MEMFD_NAME = "slabwatch-board"
LAYOUT = 1  # Raise it whenever the words below change.

ROW = 32
VERSION, COUNT, CLOSING, BOOTING, CLEAN, TRAINER, EXITING, INTERRUPTED = range(8)  # These are the header's.
CLOSING_GRACEFULLY, CLOSING_NOW = 1, 2
ALL_ENDED, NEED_NOT_WAIT = 1, 2  # These are the values of CLEAN.

HEARTBEAT_WORDS = 8
PROGRESS, ALLOWANCE, STOP = 0, 1, 4  # These are words of the heartbeat.
PID, PHASE, MOVED_NS, RESTARTS, ENDED, ENDED_PID, EXIT_CODE, AWAITS_SIGNALS = range(8, 16)
WORKING, UNPICKLING, RETURNED, RAISED = range(4)  # These are the values of PHASE.
_REASON = slice(16, ROW)


def size(workers: int) -> int:
    return (workers + 1) * ROW * 8


def exit_code(row: memoryview) -> int | None:
    has_ended = row[ENDED]
    memory_fence()
    return row[EXIT_CODE] if has_ended else None


def is_busy(row: memoryview) -> bool:
    return row[PHASE] == WORKING and row[ALLOWANCE] > 0


def latest_pid(row: memoryview) -> int | None:
    pid = row[PID]
    memory_fence()
    return pid or row[ENDED_PID] or None


class WorkerTable:
    def __init__(self, memory: memoryview) -> None:
        self.header = memory.cast("q")

    def row(self, index: int) -> memoryview:
        if not 0 <= index < self.header[COUNT]:
            raise IndexError(f"this group has no worker {index}")
        return self.header[(index + 1) * ROW : (index + 2) * ROW]

    def heartbeat(self, index: int) -> memoryview:
        return self.row(index)[:HEARTBEAT_WORDS]

    def clear(self, index: int) -> None:
        row = self.row(index)
        for word in (*range(RESTARTS), AWAITS_SIGNALS, ENDED_PID, EXIT_CODE, ENDED):
            row[word] = 0

    def note_exit(self, index: int, code: int) -> None:
        """`code` is negative for a signal. The order of the stores lets a reader always find the pid."""
        row = self.row(index)
        row[ENDED_PID], row[EXIT_CODE] = row[PID], code
        memory_fence()
        row[ENDED], row[PID] = 1, 0

    def note_restart(self, index: int, reason: str) -> None:
        row = self.row(index)
        row[RESTARTS] += 1
        write_text(row[_REASON], reason)

    def reason(self, index: int) -> str:
        return read_text(self.row(index)[_REASON])
