"""Keeps the deadlines of one attempt, for beats through the table and through systemd's notify protocol.

Each process has its own deadline, from its first beat until it exits, so one rank cannot hide another. Time
counts only as check() is given it, so a pause of the whole job strikes nobody.
"""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slabwatch import core, heartbeat_table, linux, tallies
from slabwatch.job.heartbeat_timeout import MARGIN, HeartbeatTimeout
from slabwatch.units import format_time

LONG_BLOCK_S = 600.0  # A no_heartbeat() block that is shorter is not worth a word.
PEERS_S = 300.0  # A torchrun whose ranks have finished waits so long for the other nodes.
_RATE_WINDOW_NS = 10 * 10**9
_ANONYMOUS = 0  # This stands for the senders of messages that had ended before we could look at them.


class Hang(NamedTuple):
    reason: str
    silence: bool = False  # It was the heartbeat timeout that ran out.


class _Source:
    def __init__(self, pid: int) -> None:
        self.pid, self.beat_ns = pid, 0
        self.stall = core.Stall()
        self.pause = 0.0  # Unlike the stall, it includes the time in no_heartbeat().
        self.rank: int | None = None

    def view(self) -> dict[str, object]:
        return {"pid": self.pid or None, "rank": self.rank, "beat_ns": self.beat_ns}

    def label(self) -> str:
        if self.pid == _ANONYMOUS:
            return "the job"
        return f"process {self.pid}" if self.rank is None else f"rank {self.rank} (process {self.pid})"


class _TableSource(_Source):
    """A Python process that owns a row of the table."""

    def __init__(self, pid: int, row: memoryview) -> None:
        super().__init__(pid)
        self.row = row
        self._history: collections.deque[tuple[int, int, int]] = collections.deque()
        # For the deadline of each bounded no_heartbeat() block: the seconds that it had, and has used.
        self.bounds: dict[int, tuple[float, float]] = {}

    def outlasts_bound(self, elapsed: float) -> bool:
        """It goes by our clock, since the deadline itself runs on through a Ctrl-Z."""
        earliest = self.row[heartbeat_table.RESUME_BY_NS]
        self.bounds = {
            deadline: (allowed, used + elapsed)
            for deadline, (allowed, used) in self.bounds.items()
            if 0 < earliest <= deadline
        }
        if not earliest:
            return False
        allowed, used = self.bounds.setdefault(earliest, ((earliest - time.monotonic_ns()) / 1e9, 0.0))
        return used > max(allowed, 0)

    def look(self, now: int) -> None:
        row, history = self.row, self._history
        self.beat_ns = row[heartbeat_table.BEAT_NS]
        self.rank = row[heartbeat_table.RANK] if row[heartbeat_table.RANK] >= 0 else None
        if history and row[heartbeat_table.SAMPLES] < history[-1][1]:
            history.clear()  # The last look was at the row's former owner.
        if row[heartbeat_table.SAMPLES] and (not history or row[heartbeat_table.SAMPLES] != history[-1][1]):
            history.append((self.beat_ns, row[heartbeat_table.SAMPLES], row[heartbeat_table.WAIT_NS]))
        while len(history) > 2 and now - history[1][0] > _RATE_WINDOW_NS:
            history.popleft()

    def view(self) -> dict[str, object]:
        row, rate, wait_share = self.row, None, None
        if len(self._history) > 1:
            span, samples, waited = (b - a for a, b in zip(self._history[0], self._history[-1], strict=True))
            # It counts from batch to batch, so slow steps read steadily. Only a longer silence lowers it.
            silence = time.monotonic_ns() - self._history[-1][0]
            rate = samples / max(span, silence, 1) * 1e9
            wait_share = min(waited / max(span, 1), 1.0)
        return {
            **super().view(),
            "suspending": row[heartbeat_table.SUSPENDED] > 0,
            "samples": row[heartbeat_table.SAMPLES],
            "samples_per_s": rate,
            "wait_share": wait_share,
            "restarts": row[heartbeat_table.RESTARTS],
            "restart_reason": heartbeat_table.read_text(row[heartbeat_table.REASON]) or None,
        }


class _NotifySource(_Source):
    """A process that sent WATCHDOG=1, or on whose behalf it was sent."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self.started, self.parent = linux.start_time(pid), linux.parent_of(pid)
        self.rank = linux.rank_of(pid)
        self.messages = 0


class Watchdog:
    def __init__(
        self, timeout: HeartbeatTimeout, startup_timeout: float | None, log: Callable[[str], None]
    ) -> None:
        self._timeout, self._startup_timeout, self._log = timeout, startup_timeout, log
        name = f"slabwatch-pulses-{os.urandom(6).hex()}"  # A stale address must find nothing.
        self.address = f"{os.getpid()}:{name}"
        self._fd = linux.new_memfd(name)
        os.ftruncate(self._fd, heartbeat_table.SIZE)
        self._table = memoryview(linux.Mapping(self._fd, heartbeat_table.SIZE)).cast("q")
        self._table[heartbeat_table.VERSION] = heartbeat_table.LAYOUT
        self._rows: dict[tuple[int, int], _TableSource] = {}
        self._notifiers: dict[int, _NotifySource] = {}
        self._starting_s = 0.0
        self._vacancy = core.Stall()  # It runs once the last process that beat has gone.
        self._has_peers = False  # This is one of several nodes.
        self._notified_ns = 0
        self._unbounded = core.Stall()  # It runs in no_heartbeat() blocks that have no timeout.
        self._ready = False  # READY=1 ends the startup, but promises no beats.
        self._triggered = False
        self.ending = False  # The job has been told to end.

    @property
    def begun(self) -> bool:
        return self._ready or bool(self._table[heartbeat_table.BEGUN])

    @property
    def step(self) -> int | None:
        steps = self._table[heartbeat_table.STEPS]
        return steps - 1 if steps else None

    @property
    def saved(self) -> bool:
        return bool(self._table[heartbeat_table.SAVED])

    def unequal_batches(self) -> str | None:
        """Ranks that have exited count too, since their rows stay."""
        claimed = self._table[heartbeat_table.CLAIMED :: heartbeat_table.ROW].tolist()
        rows = [heartbeat_table.row(self._table, at) for at, is_set in enumerate(claimed) if at and is_set]
        return tallies.describe_unequal(rows)

    def close(self) -> None:
        os.close(self._fd)

    def notify(self, pid: int, message: dict[str, str]) -> None:
        watchdog = message.get("WATCHDOG")
        self._triggered |= watchdog == "trigger"
        self._ready |= message.get("READY") == "1"
        if watchdog == "1":
            self._table[heartbeat_table.BEGUN] = 1
            self._notified_ns = time.monotonic_ns()
            self._credit(pid, self._notified_ns).messages += 1

    def check(self, elapsed: float) -> Hang | None:
        """Counts `elapsed` seconds against every deadline. Returns why the job is hung, if it is."""
        self._look_at_rows()
        self._look_at_notifiers()
        if self._triggered:
            return Hang("the job reported a hang itself, with WATCHDOG=trigger")
        suspending = [each for each in self._rows.values() if each.row[heartbeat_table.SUSPENDED] > 0]
        counted = 0.0 if suspending else elapsed
        self._mention_unbounded(suspending, elapsed)
        hangs = (
            self._check_bounds(elapsed),
            self._check_beats(elapsed, counted),
            self._check_vacancy(counted),
        )
        if any(hangs) and any(linux.is_traced(each.pid) for each in self._rows.values()):
            self.reset_deadlines()  # The others wait for the one in the debugger.
            return None
        return next(filter(None, hangs), None) or self._check_startup(counted)

    def reset_deadlines(self) -> bool:
        """Starts every deadline over. False if the job has reported a hang itself."""
        self._starting_s = self._vacancy.seconds = 0.0
        for each in self._sources():
            each.stall.seconds = each.pause = 0.0
        for row in self._rows.values():
            row.bounds = {deadline: (allowed, 0.0) for deadline, (allowed, _) in row.bounds.items()}
        return not self._triggered

    def _check_bounds(self, elapsed: float) -> Hang | None:
        late = [each for each in self._rows.values() if each.outlasts_bound(elapsed)]
        return Hang(f"{_labels(late)} outlasted the timeout of a no_heartbeat() block") if late else None

    def _check_beats(self, elapsed: float, counted: float) -> Hang | None:
        beating = [each for each in self._sources() if each.beat_ns]
        for each in beating:
            if not each.stall.moved(self._last_beat(each)):
                each.stall.seconds += counted
                each.pause += elapsed
            elif each.pause:
                # It began and ended between two looks.
                self._timeout.after_pause(each.pause + elapsed, self.ending)
                each.pause = 0.0
        if (limit := self._timeout.seconds) is None:
            return None
        overdue = [each for each in beating if each.stall.seconds >= limit]
        overdue = sorted([each for each in overdue if each.pid] or overdue, key=lambda each: each.beat_ns)
        return (
            Hang(f"no heartbeat from {_labels(overdue)} for {format_time(limit)}", True) if overdue else None
        )

    def _check_vacancy(self, counted: float) -> Hang | None:
        """What follows the last process that beat is an ending or another start. Both can be slow."""
        if self._timeout.seconds is None or not self._table[heartbeat_table.BEGUN]:
            return None
        # A process may come, beat and go between two looks, but its beat stays in its row.
        latest = max(self._notified_ns, *self._table[heartbeat_table.BEAT_NS :: heartbeat_table.ROW])
        vacant_s = self._vacancy.seconds
        if self._vacancy.moved(latest) or any(each.beat_ns for each in self._sources()):
            self._timeout.after_pause(vacant_s, self.ending)
            return None
        self._vacancy.seconds += counted
        peers_s = PEERS_S if self._has_peers else 0.0
        limit = max(MARGIN * self._timeout.seconds + peers_s, self._startup_timeout or 0)
        if self._vacancy.seconds < limit:
            return None
        return Hang(f"no heartbeat for {format_time(limit)} since the last process that beat has ended", True)

    def _check_startup(self, counted: float) -> Hang | None:
        self._starting_s += counted
        if self.begun or self._startup_timeout is None or self._starting_s < self._startup_timeout:
            return None
        return Hang(f"no first heartbeat within {format_time(self._startup_timeout)} of the start")

    def _mention_unbounded(self, suspending: list[_TableSource], elapsed: float) -> None:
        """Such a block was promised all the time that it takes, so it gets a word and no strike."""
        stall = self._unbounded
        unbounded = [each for each in suspending if not each.row[heartbeat_table.RESUME_BY_NS]]
        if stall.moved([(each.pid, each.beat_ns) for each in unbounded]) or not unbounded:
            return
        stall.seconds += elapsed
        limit = self._timeout.seconds
        if limit is not None and stall.seconds >= max(MARGIN * limit, LONG_BLOCK_S) and not stall.reported:
            stall.reported = True
            self._log(
                f"{_labels(unbounded)} has been in no_heartbeat() for {format_time(stall.seconds)}. "
                "To have that count as a hang, give the block a timeout."
            )

    def _sources(self) -> tuple[_Source, ...]:
        return (*self._rows.values(), *self._notifiers.values())

    def view(self) -> dict[str, object]:
        by_pid = {each.pid: each for each in (*self._notifiers.values(), *self._rows.values())}
        sources = [{**each.view(), "beat_ns": self._last_beat(each)} for each in by_pid.values()]
        return {"sources": sources, "step": self.step, "unequal_batches": self.unequal_batches()}

    def _last_beat(self, source: _Source) -> int:
        """A process may beat in both ways, and a nameless beat may be anyone's."""
        if source.pid not in self._notifiers:
            return source.beat_ns
        return max(each.beat_ns for each in self._sources() if source.pid in (each.pid, _ANONYMOUS))

    def _credit(self, pid: int, beat_ns: int) -> _NotifySource:
        if pid == os.getpid() or linux.start_time(pid) is None:
            pid = _ANONYMOUS
        if pid not in self._notifiers:
            self._notifiers[pid] = _NotifySource(pid)
            self._has_peers |= _has_peers(pid)
        for each in self._notifiers.values():
            # Those who beat through helpers may have sent the nameless one.
            if each.pid == pid or (pid == _ANONYMOUS and not each.messages):
                each.beat_ns = max(each.beat_ns, beat_ns)
        return self._notifiers[pid]

    def _look_at_rows(self) -> None:
        now, rows = time.monotonic_ns(), {}
        for index, claimed in enumerate(self._table[heartbeat_table.CLAIMED :: heartbeat_table.ROW].tolist()):
            if index and claimed and (pid := linux.byte_owner(self._fd, index)):
                key = (index, pid)
                self._has_peers |= key not in self._rows and _has_peers(pid)
                rows[key] = self._rows.get(key) or _TableSource(pid, heartbeat_table.row(self._table, index))
                rows[key].look(now)
        self._rows = rows

    def _look_at_notifiers(self) -> None:
        for pid, each in list(self._notifiers.items()):
            if pid != _ANONYMOUS and (each.started is None or linux.start_time(pid) != each.started):
                del self._notifiers[pid]
                # One that sent a single message is a helper such as systemd-notify, and spoke for its parent.
                if each.messages == 1 and (each.started is None or linux.start_time(each.parent) is not None):
                    self._credit(each.parent, each.beat_ns)


def _has_peers(pid: int) -> bool:
    return linux.environment_of(pid).get("GROUP_WORLD_SIZE", "1") != "1"  # This counts torchrun's nodes.


def _labels(sources: Sequence[_Source]) -> str:
    return ", ".join(each.label() for each in sources[:4]) + (" and more" if sources[4:] else "")
