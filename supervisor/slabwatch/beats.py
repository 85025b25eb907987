"""What a job calls to show that it is alive.

A beat is a store into this process's row of the table in heartbeat_table.py. Outside `slabwatch run` there is
no row, and nothing of Linux is imported.
"""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Iterator
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, SupportsIndex

from slabwatch import heartbeat_table
from slabwatch.heartbeat_table import BEAT_NS, SAMPLES, STEPS, WAIT_NS
from slabwatch.tallies import Tally, new_tally
from slabwatch.units import parse_time

if TYPE_CHECKING:
    from datetime import timedelta

_LARGEST = 1 << 62  # This fits well within a word of the table.

_row: memoryview | None = None
_header: memoryview | None = None
_beating: memoryview | None = None  # It is the row again, from the first beat on.
_silent = False  # This process is known to have nobody to beat for.
_loader_worker = False
_resume_by: list[int] = []  # Each open no_heartbeat() block has its deadline here.


def heartbeat() -> None:
    """Tells `slabwatch run` that this process made progress. From then on it has to keep doing so.

    A slabloader loader beats for each batch by itself. A beat never waits, and outside `slabwatch run` it
    does nothing.
    """
    if _beating is not None:
        _beating[BEAT_NS] = monotonic_ns()
    elif not _silent:
        _first_beat()


def progress(step: SupportsIndex) -> None:
    """A heartbeat that also says how far the job is. `step` counts from the start of the whole training.

    A job that keeps failing without passing its furthest step is given up.
    """
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"step must be a whole number, not {type(step).__name__} {step!r}") from None
    if not 0 <= number < _LARGEST:
        raise ValueError(f"step must be 0 or more, and below 2**62, not {number}")
    heartbeat()
    if _beating is not None and _header is not None and number >= _header[STEPS]:
        _header[STEPS] = number + 1


def batch_delivered(samples: int, wait_s: float, tally: Tally | None = None) -> None:
    """A heartbeat that also feeds `slabwatch status`."""
    row = _beating
    if row is None and (_silent or (row := _first_beat()) is None):
        return
    row[BEAT_NS] = monotonic_ns()
    row[SAMPLES] += samples
    row[WAIT_NS] += int(wait_s * 1e9)
    if tally is not None and tally.row is row:  # A fork leaves its parent's row alone.
        row[tally.count] += 2


def begin_pass(loader: object) -> Tally | None:
    """Counts the batches of one pass over a loader, to compare with other ranks. It is no heartbeat."""
    if _silent or _is_loader_worker() or (row := _own_row()) is None:
        return None
    if row[heartbeat_table.RANK] < 0 and (distributed := initialized_distributed()):
        row[heartbeat_table.RANK] = distributed.get_rank()  # torch.multiprocessing.spawn sets no RANK.
    _answer_for_stacks()
    return new_tally(row, loader)


def end_pass(tally: Tally | None) -> None:
    """It is called for a pass whose data has ended, and not for one that is abandoned."""
    if tally is not None and tally.row is _row:
        tally.end()


def note_saved() -> None:
    """torchrun turns every exit code into 1, so the supervisor has to be told of this one."""
    if _own_row() is not None and _header is not None:
        _header[heartbeat_table.SAVED] = 1


def initialized_distributed() -> Any:
    """Returns torch.distributed, if the program has imported it and has a process group."""
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def worker_restarted(reason: str) -> None:
    """Counts a replaced worker for `slabwatch status`."""
    if (row := _own_row()) is not None:
        heartbeat_table.write_text(row[heartbeat_table.REASON], reason)
        row[heartbeat_table.RESTARTS] += 1


@contextlib.contextmanager
def no_heartbeat(timeout: float | str | timedelta | None = None) -> Iterator[None]:
    """Suspends every deadline on this node, until the block ends or this process does.

    A block that lasts longer than `timeout`, such as 600 or `"10m"`, is a hang. One with no timeout is never
    struck, and slabwatch mentions it once after five heartbeat timeouts and at least ten minutes.
    """
    seconds = 0.0 if timeout is None else parse_time(timeout, "timeout")
    row = _own_row()
    deadline = monotonic_ns() + int(min(seconds * 1e9, _LARGEST))
    if row is not None:
        if seconds:
            _resume_by.append(deadline)
            _publish_resume_by(row)
        row[heartbeat_table.SUSPENDED] += 1
    try:
        yield
    finally:
        if row is not None and row is _row:  # A fork leaves its parent's row alone.
            if _beating is not None:
                heartbeat()
            row[heartbeat_table.SUSPENDED] -= 1
            if seconds:
                _resume_by.remove(deadline)
                _publish_resume_by(row)


def restart_count() -> int:
    """How often `slabwatch run` has restarted this job."""
    text = os.environ.get("SLABWATCH_RESTART_COUNT", "")
    return int(text) if text.isdecimal() else 0


def become_loader_worker() -> None:
    """A worker rests whenever its trainer does not need it, so its silence means nothing."""
    global _loader_worker
    _loader_worker = True


def _publish_resume_by(row: memoryview) -> None:
    # It is checked again after the store, since another thread may have entered or left a block meanwhile.
    while row[heartbeat_table.RESUME_BY_NS] != (earliest := min(_resume_by[:], default=0)):
        row[heartbeat_table.RESUME_BY_NS] = earliest


def _is_loader_worker() -> bool:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return _loader_worker or bool(worker_info and worker_info())


def _first_beat() -> memoryview | None:
    global _beating, _silent
    if _is_loader_worker() or (row := _own_row()) is None:
        _silent = True
        return None
    assert _header is not None
    row[BEAT_NS] = monotonic_ns()
    _header[heartbeat_table.BEGUN] = 1
    _beating = row
    return row


def _own_row() -> memoryview | None:
    if _row is None and sys.platform == "linux" and os.environ.get(heartbeat_table.ENVIRONMENT):
        try:
            _claim_row(os.environ[heartbeat_table.ENVIRONMENT])
        except (OSError, ValueError, ImportError) as error:
            import logging

            os.environ.pop(heartbeat_table.ENVIRONMENT, None)  # One warning is enough.
            logging.getLogger("slabwatch").warning(
                "the heartbeats of process %d do not reach `slabwatch run`: %s", os.getpid(), error
            )
    return _row


def _claim_row(address: str) -> None:
    global _row, _header
    from slabwatch import linux

    supervisor, _, name = address.partition(":")
    # It is never closed, since to close any descriptor of the table would drop this process's lock.
    fd = linux.open_memfd_of(int(supervisor), name)
    if fd is None:
        raise OSError(f"its process {supervisor} has ended, or runs in another container or as another user")
    table = memoryview(linux.Mapping(fd, heartbeat_table.SIZE)).cast("q")
    if table[heartbeat_table.VERSION] != heartbeat_table.LAYOUT:
        raise ValueError("it is another version of slabwatch. Start the job with the one in this Python")
    # Threads that race to here all get the same row, because the lock is the process's.
    index = next((index for index in range(1, heartbeat_table.ROWS) if linux.lock_byte(fd, index)), None)
    if index is None:
        raise OSError(f"at most {heartbeat_table.ROWS - 1} processes of one job can send heartbeats")
    row, rank = heartbeat_table.row(table, index), os.environ.get("RANK", "")
    if _row is None:
        if _header is None:
            os.register_at_fork(after_in_child=_forget_row)
        _row, _header = row, table
        heartbeat_table.write_text(row, "")
        row[heartbeat_table.RANK] = int(rank) if rank.isdecimal() and len(rank) < 18 else -1
        row[heartbeat_table.CLAIMED] = 1
        _answer_for_stacks()


def _answer_for_stacks() -> None:
    """`python -I` skips boot/sitecustomize.py, and Lightning resets every signal after each fit."""
    from slabwatch import dump, linux

    if dump.DUMP_SIGNAL not in linux.handled_signals():
        dump.arm()


def _forget_row() -> None:
    global _row, _beating, _silent
    _row, _beating, _silent = None, None, False
    _resume_by.clear()
