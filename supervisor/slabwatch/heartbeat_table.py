"""The shared memory in which a job's processes beat: a header, then one row of words for each.

The job's supervisor makes a new table for each attempt, and names it in the environment. A process owns
row N while it holds a POSIX lock on byte N. The kernel drops that lock at exit and at exec, and a
fork does not inherit it, so a row never speaks for any process but the one that claimed it.

The words are plain memory, which Arm may show out of order. None vouches for another: the supervisor reads
them anew at each look, so one that arrives late costs one look.
"""

from __future__ import annotations

ENVIRONMENT = "SLABWATCH_PULSES"  # Its value is "SUPERVISOR_PID:MEMFD_NAME".
LAYOUT = 2  # It changes if a word moves. One that was unused reads as 0 from an older slabwatch.

ROW = 64
ROWS = 1024
SIZE = ROWS * ROW * 8

# The header, which outlives the processes that write it. STEPS is one more than the furthest step.
# SAVED is set by exit_for_restart().
VERSION, BEGUN, STEPS, SAVED = range(4)
# RESUME_BY_NS is the earliest deadline of the process's open no_heartbeat() blocks, or 0.
CLAIMED, BEAT_NS, SUSPENDED, RANK, SAMPLES, WAIT_NS, RESTARTS, RESUME_BY_NS = range(8)
REASON = slice(8, 32)
# Where each of the latest passes over a loader has two words: its key, which is the same on every rank and
# never 0, and twice its batches so far, plus one once its data has ended.
PASSES = range(32, ROW, 2)


def row(table: memoryview, index: int) -> memoryview:
    return table[index * ROW : (index + 1) * ROW]


def write_text(words: memoryview, text: str) -> None:
    room = words.cast("B")
    room[:] = text.encode(errors="replace")[: len(room)].ljust(len(room), b"\0")


def read_text(words: memoryview) -> str:
    return words.tobytes().rstrip(b"\0").decode(errors="ignore")
