"""Tells a process that can never go on from one that is merely slow.

The proof: each of its threads sleeps, with no time limit, on a futex that only one of them could wake. That
leaves signals, whose handlers can end such a sleep. So a process that has set a handler of its own is never
taken for deadlocked. /proc shows that for most signals. For those that every worker catches, the worker is
asked: see worker.NUDGE.
"""

from __future__ import annotations

import os
import signal
from pathlib import Path

from slabwatch import dump, linux
from slabwatch.workers import worker

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_PRIVATE_WAITS = (0x80, 0x89)  # No other process can end such a FUTEX_WAIT or FUTEX_WAIT_BITSET.
_WITHOUT_CLOCK = 0xFF
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
_OF_THE_C_LIBRARY = (32, 33)
_OURS = (*worker.CAUGHT, worker.NUDGE, dump.DUMP_SIGNAL, dump.DUMP_AND_STOP_SIGNAL)
_WAKE_NOBODY = sum(1 << (signum - 1) for signum in (*_FAULTS, *_OF_THE_C_LIBRARY, *_OURS))


def _sleepers(pid: int) -> list[str] | None:
    """Returns each thread's count of context switches, or None if one of them can wake."""
    statuses = []
    for thread in sorted(Path(f"/proc/{pid}/task").iterdir()):
        number, _, operation, _, timeout, *_ = (thread / "syscall").read_text().split()
        if number != _FUTEX or int(operation, 16) & _WITHOUT_CLOCK not in _PRIVATE_WAITS or int(timeout, 16):
            return None
        status = (thread / "status").read_text(errors="replace")
        # A stopped thread shows its last call too, even if it has been woken from it.
        if linux.field(status, "State:") != "S" or int(linux.field(status, "SigCgt:"), 16) & ~_WAKE_NOBODY:
            return None
        statuses.append(status.partition("voluntary_ctxt_switches")[2])
    return statuses


def is_deadlocked(pid: int) -> bool:
    """Is true if the kernel shows that all its threads wait, with no time limit, for one another."""
    try:
        first = _sleepers(pid)
        return bool(first) and first == _sleepers(pid)  # The threads are not all read at one instant.
    except (OSError, ValueError):
        return False
