"""The shared memory in which a job's processes beat: a header, then one row of 32 words for each.

The job's supervisor makes a new table for each attempt, and names it in the environment. A process owns
row N while it holds a POSIX lock on byte N. The kernel drops that lock at exit and at exec, and a
fork does not inherit it, so a row never speaks for any process but the one that claimed it.
"""

from __future__ import annotations

ENVIRONMENT = "SLABWATCH_PULSES"  # "SUPERVISOR_PID:MEMFD_NAME"
LAYOUT = 1  # changes with the words below

ROW = 32
ROWS = 1024
SIZE = ROWS * ROW * 8

VERSION, BEGUN = range(2)  # the header. BEGUN outlives the process that beat first.
CLAIMED, BEAT_NS, SUSPENDED, RANK, SAMPLES, WAIT_NS, RESTARTS = range(7)
REASON = slice(8, ROW)


def row(table: memoryview, index: int) -> memoryview:
    return table[index * ROW : (index + 1) * ROW]


def write_text(words: memoryview, text: str) -> None:
    room = words.cast("B")
    room[:] = text.encode(errors="replace")[: len(room)].ljust(len(room), b"\0")


def read_text(words: memoryview) -> str:
    return words.tobytes().rstrip(b"\0").decode(errors="ignore")
