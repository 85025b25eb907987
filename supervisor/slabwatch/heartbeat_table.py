"""The shared memory in which a job's processes beat: a header, then one row of 32 words for each.

The job's supervisor makes a new table for each attempt, and names it in the environment. A process owns
row N while it holds a POSIX lock on byte N. The kernel drops that lock at exit and at exec, and a
fork does not inherit it, so a row never speaks for any process but the one that claimed it.

The words are plain memory, which Arm may show out of order. None vouches for another: the supervisor reads
them anew at each look, so one that arrives late costs one look.
"""

from __future__ import annotations

ENVIRONMENT = "SLABWATCH_PULSES"  # "SUPERVISOR_PID:MEMFD_NAME"
LAYOUT = 1  # changes if a word moves. One that was unused reads as 0 from an older slabwatch.

ROW = 32
ROWS = 1024
SIZE = ROWS * ROW * 8

# The header, which outlives the processes that write it. STEPS is one more than the furthest step.
VERSION, BEGUN, STEPS = range(3)
# RESUME_BY_NS is the earliest deadline of the process's open no_heartbeat() blocks, or 0.
CLAIMED, BEAT_NS, SUSPENDED, RANK, SAMPLES, WAIT_NS, RESTARTS, RESUME_BY_NS = range(8)
REASON = slice(8, ROW)


def row(table: memoryview, index: int) -> memoryview:
    return table[index * ROW : (index + 1) * ROW]


def write_text(words: memoryview, text: str) -> None:
    room = words.cast("B")
    room[:] = text.encode(errors="replace")[: len(room)].ljust(len(room), b"\0")


def read_text(words: memoryview) -> str:
    return words.tobytes().rstrip(b"\0").decode(errors="ignore")
