"""Tells a process that can never go on from one that is merely slow."""

from __future__ import annotations

import os
from pathlib import Path

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_PRIVATE_WAITS = (0x80, 0x89)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, which no other process can end
_WITHOUT_CLOCK = 0xFF


def _sleepers(pid: int) -> list[str] | None:
    """Each thread's status, which counts its context switches. None if one of them can wake."""
    statuses = []
    for thread in sorted(Path(f"/proc/{pid}/task").iterdir()):
        number, _, operation, _, timeout, *_ = (thread / "syscall").read_text().split()
        if number != _FUTEX or int(operation, 16) & _WITHOUT_CLOCK not in _PRIVATE_WAITS or int(timeout, 16):
            return None
        statuses.append((thread / "status").read_text().partition("voluntary_ctxt_switches")[2])
    return statuses


def is_deadlocked(pid: int) -> bool:
    """Whether all its threads wait, with no time limit, for one another. False if the kernel will not say."""
    try:
        first = _sleepers(pid)
        return bool(first) and first == _sleepers(pid)  # the threads are not all read at one instant
    except (OSError, ValueError):
        return False
